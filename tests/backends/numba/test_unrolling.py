"""Work on tall matrices of a few columns, written out column by column."""

import numpy as np
import pytensor.tensor as pt
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pytensor.gradient import grad
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.tensor.math import Dot

from ofg.backends.loops.fusion.region import Region
from ofg.backends.loops.ir.tuning import TUNINGS
from ofg.backends.loops.rewriting.unrolling import unroll_short_axes
from tests.support import PLAIN, compile_enabled, compile_graph, loops_of, ops_of, plan_for_host

rng = np.random.default_rng(0)
N = 50
ROWS = np.arange(N)


def choices(a, rng):
    return rng.integers(-a.type.shape[1], a.type.shape[1], N)


def small(rng, *shape):
    return pt.constant(rng.normal(size=shape) / 2)


# Each takes two N x k matrices and gives another.
MOVES = [
    lambda a, b, rng: pt.tanh(a) * b + a[:, :1],
    lambda a, b, rng: pt.switch(a > 0.2, a, b - small(rng, a.type.shape[1])),
    lambda a, b, rng: a - pt.max(a, 1, keepdims=True) + pt.min(b, 1)[:, None] * pt.prod(pt.sin(b), 1)[:, None],
    lambda a, b, rng: a / (1 + pt.mean(b * b, 0)) + a.mean(),
    lambda a, b, rng: a * pt.any(b > 0.5, 1)[:, None] + pt.sum(a > 0, 1)[:, None] + pt.all(b > -2, 0),
    lambda a, b, rng: pt.concatenate([a[:, 1:], pt.cos(b[:, :1])], 1)[:, ::-1],
    lambda a, b, rng: pt.concatenate([pt.zeros((a.shape[0], 1)), a], 1)[:, :-1] - pt.ones_like(b) * b[:, -1:],
    lambda a, b, rng: pt.concatenate(pt.split(a, [1, a.type.shape[1] - 1], axis=1)[::-1], 1),
    lambda a, b, rng: a[:, 0].set(b[:, -1])[:, 1:].inc(0.5),
    lambda a, b, rng: a[:, ::2].inc(b[:, ::2])[:, -1].set(2.0),
    lambda a, b, rng: a * b[ROWS, choices(b, rng)][:, None],
    lambda a, b, rng: a + pt.take_along_axis(b, choices(b, rng)[:, None], 1),
    lambda a, b, rng: a + b[ROWS[::-1], choices(b, rng)][:, None],
    lambda a, b, rng: a * b[rng.integers(-N, N, N)] + b[:3][rng.integers(3, size=N)],
    lambda a, b, rng: pt.tanh(a @ small(rng, *a.type.shape[1:] * 2)) + (b @ small(rng, a.type.shape[1]))[:, None],
    lambda a, b, rng: a @ pt.tanh(a.T @ b / N),
    lambda a, b, rng: small(rng, N, 9) @ pt.tanh(small(rng, 9, N) @ a),
    lambda a, b, rng: (pt.exp(-(a.T**2)) / pt.exp(-(b.T**2)).sum(0) + small(rng, a.type.shape[1], 1) @ b.T[:1]).T,
    lambda a, b, rng: pt.cumsum(a, 1) + b[::-1],
]


def unrolled(inputs, outputs, tuning=TUNINGS[32]):
    fgraph = FunctionGraph(inputs, outputs)
    rewrite_graph(fgraph, include=("canonicalize", "specialize"), exclude=("BlasOpt",))
    before = set(fgraph.apply_nodes)
    unroll_short_axes(fgraph, tuning)
    return fgraph, set(fgraph.apply_nodes) != before


def check(seed):
    """Whether anything was unrolled. The Python linker runs the result, so that many graphs are quick to try."""
    rng = np.random.default_rng(seed)
    k, length = int(rng.integers(2, 5)), [N, N, None][rng.integers(3)]
    inputs = [pt.matrix(shape=(length, k)), pt.matrix(shape=(length, k))]
    pool = [*inputs, small(rng, N, k)]
    for move in rng.choice(MOVES, 3):
        pool.insert(0, pt.specify_shape(move(pool[0], pool[rng.integers(len(pool))], rng), (None, k)))
    cost = pt.sin(pool[0]).sum()
    outputs = [cost, pool[1], *grad(cost, inputs, disconnected_inputs="ignore")]
    fgraph, has_changed = unrolled(inputs, outputs, TUNINGS[rng.choice(list(TUNINGS))])
    arrays = rng.normal(size=(2, N, k))
    got = compile_graph(fgraph.inputs, fgraph.outputs, PLAIN)(*arrays)
    for ours, expected in zip(got, compile_graph(inputs, outputs, PLAIN)(*arrays), strict=True):
        assert_allclose(ours, expected, rtol=1e-9, atol=1e-10, strict=True, err_msg=f"{seed=}")
    return has_changed


@settings(max_examples=5, phases=[Phase.generate])
@given(st.integers(0, 2**32))
def test_random_graphs_keep_their_values_and_gradients(seed):
    assert sum(check(seed + i) for i in range(4))


def is_one_loop(function):
    (region,) = ops_of(function)
    ranks = [len(nest.dims) for nest in plan_for_host(region).nests if nest.steps[20:]]
    return isinstance(region, Region) and ranks == [1]


@pytest.mark.parametrize("has_constant_data", [True, False])
def test_a_softmax_regression_is_one_loop_over_rows(has_constant_data):
    flat, data, labels = pt.vector(shape=(18,)), rng.normal(size=(700, 6)), rng.integers(3, size=700)
    X = pt.constant(data) if has_constant_data else pt.matrix(shape=(700, 6))
    inputs = {flat: rng.normal(size=18)} | ({} if has_constant_data else {X: data})
    value = pt.special.log_softmax(X @ flat.reshape((6, 3)), 1)[np.arange(700), labels].sum()
    outputs = [value, grad(value, flat)]
    ours = compile_enabled(inputs, outputs, "NUMBA")
    assert is_one_loop(ours)
    for got, expected in zip(
        ours(*inputs.values()), compile_graph(inputs, outputs, PLAIN)(*inputs.values()), strict=True
    ):
        assert_allclose(got, expected, rtol=1e-12)


@pytest.mark.slow
def test_a_matrix_of_unknown_shape_takes_its_width_from_the_other_factor():
    X, B, weights = pt.dmatrix(), pt.matrix(shape=(3, 2)), rng.normal(size=(3, 2))
    value = pt.softplus(X @ B).sum()
    compiled = compile_enabled([X, B], [value, grad(value, B)], "NUMBA")
    assert not any(isinstance(op, Dot) for op in ops_of(compiled))
    for data in (rng.normal(size=(n, 3)) for n in (0, 1, 9, 1030)):
        value, gradient = compiled(data, weights)
        assert_allclose(value, np.logaddexp(0, data @ weights).sum())
        assert_allclose(gradient, data.T @ (1 / (1 + np.exp(-data @ weights))))
    for width in (1, 2, 4):
        with pytest.raises(ValueError, match="different lengths"):
            compiled(np.ones((5, width)), weights)


def test_a_width_is_not_taken_for_a_height():
    X, Y, B = pt.dmatrix(), pt.dmatrix(), pt.matrix(shape=(3, 3))
    fgraph, has_changed = unrolled([X, Y, B], [pt.exp(X @ B), pt.exp(B @ Y), pt.exp(X @ Y)])
    x, y = rng.normal(size=(5, 3)), rng.normal(size=(3, 7))
    assert has_changed
    assert_allclose(compile_graph(fgraph.inputs, fgraph.outputs, PLAIN)(x, y, np.eye(3))[2], np.exp(x @ y))


def test_the_logsumexp_of_no_rows_is_minus_infinity():
    x = pt.matrix(shape=(None, 3))
    compiled = compile_enabled([x], pt.logsumexp(x, 0), "NUMBA")
    assert {len(nest.dims) for nest in plan_for_host(loops_of(compiled)[0]).nests} == {0, 1}
    assert_allclose([compiled(np.ones((0, 3))), compiled(np.zeros((2, 3)))], [[-np.inf] * 3, [np.log(2)] * 3])


def test_float32_rows_are_still_summed_in_float64():
    x = pt.matrix(shape=(None, 3), dtype="float32")
    fgraph, has_changed = unrolled([x], [x.sum(1), pt.exp(x)])
    assert has_changed
    assert compile_graph(fgraph.inputs, fgraph.outputs[0], PLAIN)(np.array([[1e8, 1, -1e8]], "float32")) == 1


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: pt.exp(x) + x,
        lambda x: (x * x).sum(0),
        lambda x: pt.exp(pt.cumsum(pt.concatenate([x, x], 1), 1)).sum(1),
        lambda x: pt.exp(x @ np.ones((4, 30))),
        lambda x: pt.exp(x @ np.arange(4.0)),
        lambda x: pt.exp(x.astype("int64") @ np.ones((4, 2), "int64")),
        lambda x: sum(pt.exp(x * i) for i in range(2, 40)).sum(1),
        lambda x: pt.exp(x)[ROWS, np.full(N, 4)],
    ],
    ids=[
        "no work across columns",
        "plain arithmetic",
        "a wide reduction",
        "a wide product",
        "one vector",
        "an integer product",
        "too much code",
        "an index out of range",
    ],
)
def test_what_would_not_gain_is_left_whole(formula):
    x = pt.matrix(shape=(N, 4))
    assert not unrolled([x], [formula(x)])[1]


def test_a_vector_is_reshaped_and_a_small_matrix_flattened_inside_a_region():
    x, array = pt.vector(shape=(24,)), rng.normal(size=24)
    compiled = compile_enabled([x], pt.exp(x[::-1].reshape((2, 3, 4)).max(1)).T.ravel(), "NUMBA")
    assert ops_of(compiled) == loops_of(compiled)
    assert_allclose(compiled(array), np.exp(array[::-1].reshape((2, 3, 4)).max(1)).T.ravel())
