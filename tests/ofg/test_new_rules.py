"""A rule that is set on an op in use applies to the calls made after it, however deep within other ops."""

import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.compile.builders import OpFromGraph as StockOpFromGraph
from pytensor.gradient import grad
from pytensor.graph.replace import vectorize_graph

import ofg
from ofg import OpFromGraph
from tests.support import PLAIN, X, evaluate

x, narrow = pt.dvector("x"), pt.fvector("narrow")


def set_slope(op, slope):
    op.pullback(lambda inputs, outputs, cotangents: slope * cotangents[0])


def slopes(*outputs):
    return evaluate([grad(out.sum(), x) for out in outputs], {x: [1.0]}, PLAIN)


def as_op(function, kind=OpFromGraph):
    return kind([x], [function(x)])


def scanned(function):
    return lambda v: pytensor.scan(function, outputs_info=v, n_steps=1, return_updates=False)[-1]


def vectorized(function):
    return lambda v: vectorize_graph(function(x), {x: v[None]})[0]


def retyped(function):
    op = OpFromGraph([narrow], [function(narrow)])
    return lambda v: op(v)


WRAPPERS = {
    "op": lambda f: ofg.op(lambda v: f(v)),
    "three ops": lambda f: ofg.op(ofg.op(ofg.op(lambda v: f(v)))),
    "graph": as_op,
    "graph in op": lambda f: ofg.op(as_op(f).__call__),
    "op in graphs": lambda f: as_op(as_op(ofg.op(lambda v: f(v)))),
    "stock graph in graph": lambda f: as_op(as_op(f, StockOpFromGraph)),
    "scan in graph": lambda f: as_op(scanned(f)),
    "batch in graph": lambda f: as_op(vectorized(f)),
    "batch of graph": lambda f: vectorized(as_op(f)),
    "retyped graph": retyped,
}


def test_a_rule_set_after_a_call_applies_to_later_calls():
    double = ofg.op(lambda v: 2 * v)
    before = double(x)
    double.pullback(lambda inputs, outputs, cotangents: cotangents)
    assert_allclose(evaluate([grad(out.sum(), x) for out in (before, double(x))], {x: X}), [[2] * 3, [1] * 3])


@pytest.mark.parametrize("name", WRAPPERS)
def test_new_calls_of_an_outer_op_get_the_new_rule_and_old_calls_keep_theirs(name):
    inner = ofg.op(lambda v: 2 * v)
    outer = WRAPPERS[name](inner)
    calls = []
    for slope in (7, 11, None):
        calls.append(outer(x))
        grad(calls[-1].sum(), x)
        if slope:
            set_slope(inner, slope)
    assert_allclose(slopes(*calls), [[2], [7], [11]])


@pytest.mark.parametrize("traced", [False, True])
def test_a_new_rule_reaches_the_calls_that_another_rule_makes(traced):
    def rule(inputs, outputs, cotangents):
        return inner(inputs[0]) * cotangents[0]

    inner, outer = ofg.op(lambda v: 2 * v), ofg.op(lambda v: v**2)
    outer.pullback(rule)
    outer = outer if traced else OpFromGraph([x], [x**2], pullback=rule)
    before = grad(outer(x).sum(), x)
    set_slope(inner, 7)
    assert_allclose(slopes(before, grad(outer(x).sum(), x)), [[2], [7]])


def test_a_new_rule_reaches_a_gradient_that_a_function_takes():
    inner = ofg.op(lambda v: 2 * v)
    outer = ofg.op(lambda v: grad(inner(v).sum(), v))
    before = outer(x)
    set_slope(inner, 7)
    assert_allclose(evaluate([before, outer(x)], {x: [1.0]}, PLAIN), [[2], [7]])


def test_wrapping_an_old_call_keeps_its_rule():
    inner, other = ofg.op(lambda v: 2 * v), ofg.op(lambda v: 3 * v)
    old = inner(x) + other(x)
    set_slope(inner, 7)
    outer = OpFromGraph([x], [old])
    set_slope(other, 100)
    assert_allclose(slopes(outer(x)), [[102]])


def test_the_rules_of_an_op_that_is_not_yet_in_use_leave_all_traces_in_place():
    outer = ofg.op(lambda v: 2 * v)
    before = outer(x)
    set_slope(ofg.op(lambda v: v), 7)
    assert outer(x).owner.op is before.owner.op
