import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.gradient import grad

import ofg
from tests.ofg.routes import FORWARD
from tests.support import REWRITTEN, T, X, compile_graph, evaluate, ops_of

x, sizes = pt.dvector("x"), pt.lvector("sizes")


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(
    "given",
    [[1, 0, 2], np.array([1, 0, 2], "int8"), pt.stack([1, x.shape[0] - 3, 2])],
    ids=["list", "int8", "symbolic"],
)
def test_pieces_are_stock_s(axis, given):
    cube = pt.dtensor3()
    ours, stock = (split(cube, given, axis=axis) for split in (ofg.split, pt.split))
    assert [piece.type for piece in ours] == [piece.type for piece in stock]
    point = np.arange(27.0).reshape(3, 3, 3)
    for got, expected in zip(evaluate(ours, {cube: point, x: X}), np.split(point, [1, 1], axis), strict=True):
        assert_array_equal(got, expected, strict=True)


def test_a_single_piece_is_not_in_a_list():
    assert_allclose(evaluate(grad(ofg.split(x, [3]) @ T, x), {x: X}), T)


@pytest.mark.parametrize("route", FORWARD.values(), ids=FORWARD)
def test_forward_mode_with_sizes_from_a_shape(route):
    _, tail = ofg.split(x, [1, x.shape[0] - 1])
    assert_allclose(evaluate(route(tail, x, pt.constant(T)), {x: X}), T[1:])


@pytest.mark.parametrize("split", [ofg.split, ofg.op(lambda x, n, *, n_splits: pt.split(x, n, n_splits=n_splits))])
def test_the_gradient_of_some_pieces_fills_one_buffer(split):
    pieces = split(x, sizes, n_splits=4)
    compiled = compile_graph([x, sizes], grad((pieces[1] ** 2).sum() + pieces[3].sum(), x))
    assert_array_equal(compiled(np.arange(6.0), [1, 2, 1, 2]), [0, 2, 4, 0, 1, 1])
    allocations = [
        op for op in ops_of(compiled) if isinstance(op, pt.basic.Alloc | pt.basic.AllocEmpty | pt.basic.Join)
    ]
    assert len(allocations) == 1


@pytest.mark.parametrize("mode", [REWRITTEN, "CVM", "NUMBA"], ids=["python", "c", "numba"])
@pytest.mark.parametrize("only_gradient", [False, True])
def test_wrong_sizes_raise_at_run_time(mode, only_gradient):
    piece = ofg.split(x, sizes, n_splits=2)[0]
    compiled = compile_graph([x, sizes], grad(piece.sum(), x) if only_gradient else piece, mode)
    for wrong in ([1, 1], [4, -1], [1, 1, 1], [1, 2, 5], [3]):
        with pytest.raises(ValueError, match=r"(?i)split"):
            compiled(X, wrong)


def test_wrong_sizes_raise_on_jax():
    with pytest.raises(ValueError, match="Split sizes"):
        evaluate(ofg.split(x, [1, 1])[0], {x: X}, "JAX")


@pytest.mark.filterwarnings("ignore:Skipping")
@pytest.mark.parametrize("used", [[0], [1], [0, 1]], ids=str)
def test_a_gradient_alone_notices_wrong_sizes_on_jax(used):
    pieces = ofg.split(x, [1, 2])
    compiled = compile_graph([x], grad(sum(pieces[i].sum() for i in used), x), "JAX")
    assert_array_equal(compiled(X), np.isin([0, 1, 1], used))
    for wrong in (np.ones(2), np.ones(4)):
        with pytest.raises(ValueError, match="shape"):
            compiled(wrong)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ofg.split(X, [1, 1]), ValueError, "sum to 2, but axis 0 has length 3"),
        (lambda: ofg.split(x, [4, -1]), ValueError, "cannot be negative"),
        (lambda: ofg.split(x, [1, 2], n_splits=3), ValueError, "2 split sizes for 3 pieces"),
        (lambda: ofg.split(x, [1.5, 1.5]), TypeError, "vector of integers"),
        (lambda: ofg.split(x, [1, 2], axis=1), np.exceptions.AxisError, "axis 1"),
    ],
)
def test_wrong_arguments_are_refused_at_once(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_nothing_is_written_through_a_piece():
    matrix, y = pt.dmatrices(2)
    compiled = compile_graph([matrix, sizes, y], ofg.split(matrix, sizes, n_splits=2, axis=1)[0] + y, "NUMBA")
    mine = np.zeros((2, 3))
    for _ in range(2):
        assert_array_equal(compiled(mine, [2, 1], np.ones((2, 2))), np.ones((2, 2)))
    assert not mine.any()


def test_zero_sum_normal_has_the_same_gradient_in_both_rows():
    with pm.Model() as model:
        pm.ZeroSumNormal("z", shape=(2, 2))
    with ofg.enable():
        gradient = model.compile_dlogp(mode="NUMBA")
    assert_allclose(gradient({"z_zerosum__": np.ones((2, 1))}), [-1, -1])
