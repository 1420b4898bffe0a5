"""Wrapping is free: nothing is computed twice or in vain, and nothing becomes less stable."""

import math
from collections import Counter

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.gradient import grad
from pytensor.graph.basic import equal_computations

import ofg
from ofg import OpFromGraph
from ofg.rewriting.inline_policy import MANY_CALLS
from tests.ofg.routes import FORWARD, each_inline
from tests.support import PLAIN, REWRITTEN, Counted, T, X, Y, compile_graph, evaluate, loops_of, ops_of

x, y = pt.dvectors("xy")
each_mode = pytest.mark.parametrize("mode", [PLAIN, REWRITTEN], ids=["plain", "rewritten"])


def calls_of(function):
    return [op for op in ops_of(function) if isinstance(op, OpFromGraph)]


def nested(body, inlines):
    op = body
    for inline in inlines:
        op = OpFromGraph([x], [pt.sin(op(x))], inline=inline)
    return op


@each_mode
@pytest.mark.parametrize("inlines", [[None], [False], [False] * 4, [None, False, True, False], [False, None]], ids=str)
def test_value_and_derivatives_share_one_forward_pass(inlines, mode):
    sinh = Counted()

    def derivatives(out):
        slope = grad(out.sum(), x)
        return [out, slope, ofg.jvp(out, x, T), grad(slope @ T, x)]

    inline = sinh(x)
    for _ in inlines:
        inline = pt.sin(inline)
    compiled = compile_graph([x], derivatives(nested(sinh, inlines)(x)), mode)
    got = compiled(X)
    assert sinh.calls == 1
    assert bool(calls_of(compiled)) == (False in inlines)
    assert_allclose(got, evaluate(derivatives(inline), {x: X}))


@each_mode
@each_inline
def test_unused_outputs_and_gradients_cost_nothing(inline, mode):
    sinh = Counted()
    inner = OpFromGraph([x, y], [x * x, sinh(y)], inline=inline)
    square, both = OpFromGraph([x, y], [inner(x, y)[0], pt.add(*inner(x, y))], inline=inline)(x, y)
    assert_allclose(evaluate([square, ofg.vjp(both, x, T)], {x: X, y: Y}, mode), [X * X, 2 * X * T])
    assert sinh.calls == 0


@each_inline
def test_a_gradient_alone_does_not_compute_the_value(inline):
    sinh = Counted()
    out = OpFromGraph([x, y], [pt.exp(x) + sinh(y)], inline=inline)(x, y)
    assert_allclose(evaluate(grad(out.sum(), x), {x: X, y: Y}), np.exp(X))
    assert sinh.calls == 0


def test_an_inlined_op_does_the_work_of_its_body():
    def formula(x, y):
        return (pt.log1p(pt.exp(x + y)) / y).sum()

    first, second = (
        compile_graph([x, y], [cost, *grad(cost, [x, y])], REWRITTEN.excluding("fusion", "inplace")).maker.fgraph
        for cost in (formula(x, y), ofg.op(formula)(x, y))
    )
    assert Counter(node.op for node in first.apply_nodes) == Counter(node.op for node in second.apply_nodes)


def test_a_chain_of_kept_calls_shares_a_few_ops():
    step, out = OpFromGraph([x, y], [pt.tanh(x * y) + x], inline=False), x
    for _ in range(30):
        out = step(out, y)
    calls = calls_of(compile_graph([x, y], [out, grad(out @ T, x)]))
    assert len(calls) == 60
    assert len(set(calls)) <= 4


@pytest.mark.parametrize(("n_calls", "kept"), [(MANY_CALLS - 1, False), (MANY_CALLS, True)])
def test_by_default_an_op_that_is_called_many_times_is_kept(n_calls, kept):
    sinh = Counted()
    step, out, inline = ofg.op(lambda v: pt.sin(sinh(v))), x, x
    for _ in range(n_calls):
        out, inline = step(out), pt.sin(sinh(inline))
    compiled = compile_graph([x], [out, grad(pt.log(out).sum(), x)], PLAIN)
    got = compiled(X)
    assert bool(calls_of(compiled)) == kept
    assert sinh.calls == n_calls
    assert_allclose(got, evaluate([inline, grad(pt.log(inline).sum(), x)], {x: X}, PLAIN))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("inside", "outside"),
    [
        (pt.special.softmax, pt.log),
        (pt.exp, lambda v: pt.log(1 + v)),
        (lambda v: 1 - pt.sigmoid(v), lambda v: ofg.op(lambda u: pt.log(u))(v)),
    ],
)
def test_by_default_a_call_that_a_rewrite_must_cross_is_inlined_however_many_there_are(inside, outside):
    def derivatives(function):
        costs = [outside(function(x + shift))[0] for shift in range(MANY_CALLS)]
        return evaluate(
            [*costs, *(grad(cost, x) for cost in costs)], {x: [900.0, 1800.0]}, REWRITTEN.excluding("fusion")
        )

    for got, expected in zip(derivatives(ofg.op(lambda v: inside(v))), derivatives(inside), strict=True):
        assert np.isfinite(got).all()
        assert_allclose(got, expected)


@pytest.mark.parametrize(
    ("inside", "outside", "point", "expected"),
    [
        (pt.exp, lambda v: v - 1, 1e-20, 1e-20),
        (pt.sigmoid, lambda v: ofg.op(lambda u: 1 - u)(v), 100.0, np.exp(-100)),
        (pt.erf, lambda v: 1 - v, 10.0, math.erfc(10)),
    ],
)
def test_by_default_no_call_is_kept_between_a_function_and_the_one_that_it_cancels(inside, outside, point, expected):
    op = ofg.op(lambda v: inside(v))
    outputs = [outside(op(x[i])) for i in range(MANY_CALLS)]
    assert_allclose(evaluate(outputs, {x: [point] * MANY_CALLS}, REWRITTEN.excluding("fusion")), expected, rtol=1e-13)


def test_a_kept_call_gets_loops():
    out = OpFromGraph([x], [pt.exp(x).sum()], inline=False)(x)
    (call,) = calls_of(compile_graph([x], out, "NUMBA"))
    assert [str(node.op) for node in call.fgraph.apply_nodes] == ["Region{Sum, Exp}"]
    assert not loops_of(compile_graph([x], out, "NUMBA"))


FRAGILE = {
    "softplus inside": (lambda wrap, v: wrap(lambda u: pt.log(1 + pt.exp(u)))(v), [800.0, -800.0]),
    "mask after": (lambda wrap, v: pt.switch(v > 0, 3 * wrap(lambda u: pt.log(u))(v), 0), [0.0, 2.0]),
    "mask inside": (lambda wrap, v: wrap(lambda u: pt.switch(u > 0, u * u, 0))(pt.sqrt(v)), [0.0, 2.0]),
    "mask two calls on": (
        lambda wrap, v: pt.switch(v <= 0, 1, wrap(lambda u: pt.exp(u))(2 * wrap(lambda u: pt.log(u))(pt.sqrt(v)))),
        [0.0, 2.0],
    ),
    "mask after nested calls": (
        lambda wrap, v: pt.switch(v > 0, wrap(lambda u: u + wrap(lambda w: pt.sqrt(w))(u))(v), 0),
        [0.0, 2.0],
    ),
}


@each_inline
@pytest.mark.parametrize("case", FRAGILE)
def test_a_gradient_that_is_finite_inline_stays_finite(case, inline):
    build, point = FRAGILE[case]
    expected, got = (
        evaluate(grad(build(wrap, x).sum(), x), {x: point}) for wrap in (lambda f: f, ofg.op(inline=inline))
    )
    assert np.isfinite(expected).all()
    assert_allclose(got, expected)


@pytest.mark.parametrize("inline", [None, True])
def test_rewrites_see_through_an_inlined_op(inline):
    out = pt.log(OpFromGraph([x], [pt.special.softmax(x)], inline=inline)(x))[0]
    value, slope, tangent = evaluate([out, grad(out, x), ofg.jvp(out, x, T)], {x: [-900.0, 0.0, 900.0]})
    assert_allclose([value, *slope, tangent], [-1800, 1, 0, -1, T[0] - T[2]])


@each_inline
def test_stock_s_zero_tangent_for_another_input_does_not_make_a_nan(inline):
    out = OpFromGraph([x, y], [x**y], inline=inline)(x, y)
    assert_allclose(evaluate(FORWARD["direct"](out, x, pt.constant([1.0])), {x: [-3.0], y: [2.0]}), [-6])


def test_a_function_without_ops_is_left_alone():
    cost = pt.exp(x).sum()
    mode = pytensor.compile.get_mode("NUMBA")
    ours, stock = (
        compile_graph([x], [cost, grad(cost, x)], m).maker.fgraph for m in (mode, mode.excluding("ofg_inline"))
    )
    assert equal_computations(ours.outputs, stock.outputs, ours.inputs, stock.inputs)


@pytest.mark.slow
@pytest.mark.parametrize("inline", [None, False])
def test_deep_nesting_and_long_chains_do_not_overflow_the_stack(inline):
    value, slope = X, 1.0
    for _ in range(50):
        value, slope = np.sin(value), slope * np.cos(value)
    out = nested(lambda v: v, [inline] * 50)(x)
    assert_allclose(evaluate([out, grad(out.sum(), x), ofg.jvp(out, x, T)], {x: X}, PLAIN), [value, slope, slope * T])

    step, out = OpFromGraph([x], [1.001 * x], inline=inline), x
    for _ in range(2000):
        out = step(out)
    got = evaluate([ofg.vjp(out, x, T), ofg.jvp(out, x, T)], {x: X}, PLAIN)
    assert_allclose(got, [1.001**2000 * T] * 2)
