import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.compile.mode import get_mode
from pytensor.gradient import grad
from pytensor.tensor.subtensor import IncSubtensor

import ofg
from ofg.backends.loops.ir.plan import Storage
from tests.backends.loops.support import launcher
from tests.support import PLAIN, REWRITTEN, X, compile_enabled, evaluate, loops_of, ops_of, plan_for_host

x, y, M = pt.dvector("x"), pt.dvector("y"), pt.dmatrix("M")


def one_kernel(inputs, output):
    compiled = compile_enabled(inputs, output, "NUMBA")
    assert ops_of(compiled) == loops_of(compiled)
    return compiled


def temporaries(compiled):
    return [b for b in plan_for_host(*loops_of(compiled)).buffers if b.storage is Storage.TEMPORARY and b.shape]


def test_the_pieces_of_a_split_s_gradient_are_computed_in_place():
    first, _, third, _ = ofg.split(M, [1, 2, 2, 1], axis=1)
    gradient, point = grad((first**2).sum() + (third**3).sum(), M), np.arange(18.0).reshape(3, 6)
    compiled = one_kernel([M], gradient)
    assert not temporaries(compiled)
    assert_allclose(compiled(point), evaluate(gradient, {M: point}, PLAIN))


@pytest.mark.parametrize(
    "mode", ["NUMBA", pytest.param(get_mode("NUMBA").excluding("ofg_loops"), id="no regions", marks=pytest.mark.slow)]
)
def test_some_rows_of_a_shared_variable_are_updated_where_they_are(mode):
    state, at = pytensor.shared(np.zeros((300, 2))), pt.lvector()
    address, change = state.get_value(borrow=True).ctypes.data, pt.zeros_like(state)[at].inc(M)[0].inc(1)
    with ofg.enable():
        step = pytensor.function([M, at], state[at].sum(), updates={state: state + change}, mode=mode)
    assert [step(np.ones((2, 2)), [5, 0]) for _ in range(3)] == [0, 6, 12]
    assert state.get_value(borrow=True).ctypes.data == address


def test_a_write_leaves_the_old_values_to_whatever_else_reads_them():
    joined = pt.concatenate([x, y])
    outputs = [joined[0].set(9)[1:].inc(joined[:-1]), pt.exp(joined)]
    for n in (2, 400):
        values = {x: np.arange(n) * 1.0, y: X}
        for got, expected in zip(
            launcher([x, y], outputs)(*values.values()), evaluate(outputs, values, PLAIN), strict=True
        ):
            assert_allclose(got, expected)


def test_the_last_of_a_repeated_index_is_what_is_set():
    at = pt.lvector()
    kernel = launcher([M, at], [M[at].set(M[: at.shape[0]]), M[at].inc(1.0, ignore_duplicates=True)])
    for shape in [(90, 3), (90, 70)]:
        array, indices = np.random.default_rng(0).normal(size=shape), np.arange(80) % 7
        first, second = array.copy(), array.copy()
        first[indices] = array[:80]
        second[indices] += 1
        assert_array_equal(kernel(array, indices), [first, second])


def test_a_computed_value_broadcasts_or_is_refused_as_in_stock():
    compiled = one_kernel([x, y], (2 * x)[1:].inc(y * y))
    assert_allclose(compiled(X, [2.0, 3.0]), 2 * X + [0, 4, 9])
    assert_allclose(compiled(X, [2.0]), 2 * X + [0, 4, 4])
    with pytest.raises(ValueError, match="does not have the shape"):
        compiled(X, X)


def test_operands_of_a_computed_value_must_match_each_other():
    z = pt.dvector()
    compiled = one_kernel([x, y, z], (2 * x)[1:].inc(y * z))
    with pytest.raises(ValueError, match="different lengths"):
        compiled(X, [2.0], [1.0, 1.0])


def test_a_value_that_reads_the_buffer_is_computed_first():
    doubled = 2 * x
    compiled = one_kernel([x], doubled[1:].set(doubled[:-1] * 3 + 1))
    assert_array_equal(compiled(np.arange(5.0)), [0, 1, 7, 13, 19])


def test_an_index_out_of_range_raises():
    at = pt.lvector()
    compiled = one_kernel([x, at], grad(x[1:][at].sum(), x))
    assert_array_equal(compiled(X, [0, -2, 1]), [0, 2, 1])
    for outside in (2, -3):
        with pytest.raises(IndexError):
            compiled(X, [outside])


@pytest.mark.sampled(4)
@pytest.mark.parametrize(("dtype", "total"), [("bool", 1), ("int8", -56), ("uint8", 200)])
@pytest.mark.parametrize("write", ["set", "inc"])
def test_a_computed_value_takes_its_own_dtype_before_it_lands(write, dtype, total):
    p, q, hundreds = pt.vector(dtype=dtype), pt.vector(dtype=dtype), np.full(2, 100).astype(dtype)
    compiled = one_kernel([x, p, q], getattr((2 * x)[1:], write)(p + q))
    assert_array_equal(compiled(np.zeros(3), hundreds, hundreds), [0, total, total])


@pytest.mark.parametrize("mode", [REWRITTEN, "NUMBA"], ids=["python", "numba"])
def test_a_nested_write_broadcasts_at_run_time_or_is_refused(mode):
    n = pt.lscalar()
    inner = [pt.zeros_like(y)[0].inc(5.0), pt.zeros(n)[-1].inc(5.0), pt.zeros_like(y[::-1])[:1].inc(5.0)[::-1]]
    compiled = compile_enabled([x, y, n], [pt.zeros_like(x)[1:].inc(value) for value in inner], mode)
    assert_array_equal(compiled(X, [1.0], 1), [[0, 5, 5]] * 3)
    assert_array_equal(compiled(X, [1.0, 1.0], 2), [[0, 5, 0], [0, 0, 5], [0, 0, 5]])
    with pytest.raises(ValueError, match=r"broadcast|shape"):
        compiled(X, X, 3)


def test_a_sum_of_writes_refuses_terms_of_different_lengths():
    terms = [pt.zeros_like(vector)[:1].inc(1.0)[::-1] for vector in (x, y)]
    compiled = compile_enabled([x, y], pt.add(*terms))
    assert_array_equal(compiled(X, X), [0, 0, 2])
    with pytest.raises(ValueError, match="broadcast"):
        compiled(X, X[:2])


def test_the_same_slice_of_another_array_may_broadcast_at_run_time():
    compiled = compile_enabled([x, y], pt.tanh(pt.zeros_like(x)[1:].inc(pt.exp(y[1:]))), "NUMBA")
    assert_allclose(compiled(X, [9.0, 0.0]), np.tanh([0, 1, 1]))


def test_lengths_that_are_equal_by_construction_keep_their_writes_in_a_region():
    compiled = compile_enabled([x], grad(pt.sin(pt.diff(x, 2)).sum(), x), "NUMBA")
    (region,) = loops_of(compiled)
    assert sum(isinstance(node.op, IncSubtensor) for node in region.fgraph.apply_nodes) >= 2
    assert not hasattr(compiled.maker.fgraph, "known_lengths")
    assert_allclose(compiled(X), np.cos(np.diff(X, 2)) * [1, -2, 1])


def test_a_scattered_value_may_broadcast_at_run_time():
    at = pt.lvector()
    compiled = compile_enabled([M, y, at], pt.exp(M)[at, :].inc(pt.tanh(y)), "NUMBA")
    assert_array_equal(compiled(np.zeros((2, 3)), [np.inf], [1, 1]), [[1, 1, 1], [3, 3, 3]])
