"""Both modes of scans, branches and stock's calls. Each scan is compared with the same steps written out."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.compile import builders
from pytensor.conditional.op import ifelse
from pytensor.gradient import NullTypeGradError, grad, undefined_grad
from pytensor.graph.replace import vectorize_graph
from pytensor.scan.op import Scan
from pytensor.scan.utils import until
from pytensor.tensor.blockwise import Blockwise

import ofg
from tests.support import PLAIN, REWRITTEN, T, X, Y, compile_enabled, compile_graph, evaluate, ops_of

x, y = pt.dvectors("xy")
POINT, STEPS = {x: X, y: Y}, len(X)
each_mode = pytest.mark.parametrize("mode", [PLAIN, REWRITTEN, "NUMBA"], ids=["plain", "rewritten", "numba"])


def scan(*arguments, **options):
    return pytensor.scan(*arguments, return_updates=False, **options)


def written_out(step, rows, *past):
    states = list(past)
    for row in rows:
        states.append(step(row, *states[-len(past) :]))
    return pt.stack(states[len(past) :])


def entries(v):
    return [v[i] for i in range(STEPS)]


def mix(e, s):
    return pt.sin(e * s) + s


def gaps(e, a, b):
    return pt.sin(a * e) + b * a


# name: (as a scan, written out)
SCANS = {
    "one state": (lambda x, y: scan(mix, [x], [y]), lambda x, y: written_out(mix, entries(x), y)),
    "last state": (lambda x, y: scan(mix, [x], [y])[-1], lambda x, y: written_out(mix, entries(x), y)[-1]),
    "no state": (lambda x, y: scan(mix, [x], non_sequences=[y]), lambda x, y: mix(x[:, None], y)),
    "backwards": (
        lambda x, y: scan(mix, [x], [y], go_backwards=True),
        lambda x, y: written_out(mix, entries(x)[::-1], y),
    ),
    "fewer steps than rows": (
        lambda x, y: scan(mix, [x], [y], n_steps=2),
        lambda x, y: written_out(mix, entries(x)[:2], y),
    ),
    "taps with a gap": (
        lambda x, y: scan(gaps, [x], [{"initial": y, "taps": [-3, -1]}]),
        lambda x, y: written_out(lambda e, a, _, b: gaps(e, a, b), entries(x), *entries(y)),
    ),
    "taps of a sequence": (
        lambda x, y: scan(gaps, [{"input": x, "taps": [-1, 0]}], [y]),
        lambda x, y: written_out(lambda e, s: gaps(*e, s), [(x[0], x[1]), (x[1], x[2])], y),
    ),
    "stops early": (
        lambda x, y: scan(lambda e, s: (mix(e, s), until(e > 0.5)), [x], [y]),
        lambda x, y: written_out(mix, entries(x)[:2], y),
    ),
    "a count among the states": (
        lambda x, y: scan(lambda i, s: (i + 1, mix(x[i], s)), None, [np.int64(0), y], n_steps=STEPS)[1],
        lambda x, y: written_out(mix, entries(x), y),
    ),
    "states that swap": (
        lambda x, y: scan(lambda a, b: (b, mix(a, b)), None, [x, y], n_steps=STEPS)[0][1:],
        lambda x, y: written_out(lambda _, a, b: mix(a, b), range(2), x, y),
    ),
    "nested": (
        lambda x, y: scan(lambda e, s: scan(mix, [x * e], [s])[-1], [x], [y]),
        lambda x, y: written_out(lambda e, s: written_out(mix, entries(x * e), s)[-1], entries(x), y),
    ),
    "stock's gradient of one": (
        lambda x, y: grad(scan(mix, [x], [y]).sum(), y),
        lambda x, y: grad(written_out(mix, entries(x), y).sum(), y),
    ),
}


def derivatives(result):
    """Both modes, and all four ways to the second order."""
    cost, directions = pt.sin(result).sum(), [T, T[::-1]]
    gradient, slope = ofg.vjp(cost, [x, y], 1.0), ofg.jvp(cost, [x, y], directions)
    return [
        *(result, *gradient, slope, ofg.jvp(slope, [x, y], directions), *ofg.vjp(slope, [x, y], 1.0)),
        *(*ofg.jvp(gradient, [x, y], directions), *ofg.vjp(gradient, [x, y], directions)),
    ]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *(pytest.param(name, PLAIN, id=name) for name in SCANS),
        *((name, "NUMBA") for name in ("taps with a gap", "stops early", "a count among the states")),
    ],
)
def test_a_scan_has_the_derivatives_of_its_steps(name, mode):
    looped, flat = (derivatives(formula(x, y)) for formula in SCANS[name])
    for got, expected in zip(compile_enabled([x, y], looped, mode)(X, Y), evaluate(flat, POINT, PLAIN), strict=True):
        assert_allclose(got, expected, rtol=1e-10, atol=1e-12, strict=True)


def test_forward_mode_is_one_scan_with_no_pass_backward():
    tangent = ofg.jvp(scan(mix, [x], [y])[-1], y, T)
    assert sum(isinstance(op, Scan) for op in ops_of(compile_graph([x, y], tangent, PLAIN))) == 1


def test_a_truncated_gradient_is_stock_s():
    cost = scan(mix, [x], [y], truncate_gradient=2)[-1].sum()
    ours, stock = ofg.vjp(cost, x, 1.0), grad(cost, x)
    got, expected, slope = evaluate([ours, stock, ofg.jvp(cost, x, T)], POINT)
    assert expected[0] == 0
    assert_allclose([*got, slope], [*expected, expected @ T])


def test_a_step_that_draws_is_differentiated_at_its_own_draws():
    def step(s, rng):
        rng, draw = pt.random.normal(size=3, rng=rng, return_next_rng=True)
        return s * draw, rng

    states, _ = scan(step, None, [y, pytensor.shared(np.random.default_rng(0))], n_steps=4)
    last, gradient, tangent = evaluate([states[-1], ofg.vjp(states[-1], y, T), ofg.jvp(states[-1], y, T)], {y: Y})
    assert_allclose([gradient, tangent], [last / Y * T] * 2)


def test_a_null_in_a_step_poisons_only_what_it_reaches():
    op = ofg.op(lambda x, y: scan(lambda a, b: (a * undefined_grad(b), b * b), None, [x, y], n_steps=2))
    assert ofg.connections(op(x, y)).tolist() == [["connected", "disconnected"], ["null", "connected"]]
    with pytest.raises(NullTypeGradError):
        grad(op(x, y)[0].sum(), y)
    assert_allclose(evaluate(grad(op(x, y)[1][-1].sum(), y), POINT), 4 * Y**3)


@each_mode
def test_a_left_to_right_hidden_markov_model_has_a_finite_gradient(mode):
    with np.errstate(divide="ignore"):
        start, moves = np.log([1.0, 0, 0]), np.log([[0.75, 0.25, 0], [0, 0.5, 0.5], [0, 0, 1.0]])

    @ofg.op
    def likelihood(emitted):
        return pt.logsumexp(scan(lambda e, a: pt.logsumexp(a[:, None] + moves, 0) + e, [emitted], [start])[-1])

    emitted = pt.dmatrix()
    occupancy = evaluate(grad(likelihood(emitted), emitted), {emitted: np.zeros((2, 3))}, mode)
    assert_allclose(occupancy, [[0.75, 0.25, 0], [0.5625, 0.3125, 0.125]])


def in_scan(f):
    return lambda v: scan(f, non_sequences=[v], n_steps=2)[-1]


def in_branch(f):
    return lambda v: ifelse(v[0] > 0, [f(v), v], [-f(v), v])[0]


def in_stock_call(f):
    return lambda v: builders.OpFromGraph([row := v.type()], [f(row)])(v)


def in_stock_batch(f):
    return lambda v: Blockwise(builders.OpFromGraph([row := v.type()], [f(row)]), "(n)->()")(v[None])[0]


@pytest.mark.parametrize("holder", [in_scan, in_branch, in_stock_call, in_stock_batch])
@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda v: v[[0, 0]].set(v[1:]).sum(), [0, 1, 2]),
        (lambda v: pt.sqrt(v * [0, 0, 5]).sum(), [0, 0, 0.5]),
        (lambda v: v.cumprod().sum(), [1, 18, 0]),
    ],
    ids=["overwritten", "root of zero", "cumprod"],
)
def test_an_inner_graph_gets_our_rules(holder, formula, expected):
    result = ofg.op(holder(formula))(x)
    gradient, slope = evaluate([grad(result, x), ofg.jvp(result, x, T)], {x: [3.0, 0.0, 5.0]})
    assert_allclose([*gradient, slope], [*expected, T @ expected])


def test_a_stock_call_keeps_its_own_rule():
    def pullback(inputs, outputs, cotangents):
        return [3 * cotangents[0]]

    result = builders.OpFromGraph([x], [pt.round(x)], pullback=pullback)(y)
    assert_allclose(evaluate([ofg.vjp(result, y, T), ofg.jvp(result, y, T)], POINT), [3 * T] * 2)


def test_the_gradient_of_ifelse_does_not_run_the_other_branch():
    result = ofg.op(lambda x: ifelse(x.size > 5, x[7] * x[8], x[0] * x[1]))(x)
    assert_allclose(evaluate(grad(result, x), {x: X}, pytensor.Mode("vm", "fast_run")), [X[1], X[0], 0])


def test_a_batch_may_share_the_condition_of_a_branch():
    a, row = pt.dscalars(2)
    batched = vectorize_graph(ofg.op(lambda a, v: ifelse(a > 0, a * v, a))(a, row), {row: x})
    assert_allclose(evaluate([batched, grad(batched.sum(), x)], {a: 2.0, x: X}, PLAIN), [2 * X, [2] * 3])


@each_mode
def test_rows_of_a_batched_solver_stop_at_their_own_steps(mode):
    def solve(a):
        return scan(lambda z: (pt.cos(a * z), until(abs(pt.cos(a * z) - z) < 1e-14)), None, [a], n_steps=300)[-1]

    a, values = pt.dscalar(), np.array([0.1, 0.9])
    roots = vectorize_graph(ofg.op(solve)(a), {a: x})
    z, gradient, tangent = evaluate([roots, grad(roots.sum(), x), ofg.jvp(roots, x, np.ones(2))], {x: values}, mode)
    assert_allclose(z, np.cos(values * z))
    assert_allclose([gradient, tangent], [-z * np.sin(values * z) / (1 + values * np.sin(values * z))] * 2, rtol=1e-9)
