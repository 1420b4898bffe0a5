"""A traced function that compares a positional Python value gets the answer that it would get inline."""

import numpy as np
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.gradient import disconnected_type, grad
from pytensor.graph.replace import graph_replace

import ofg
from tests.support import PLAIN, X, evaluate

x = pt.dvector("x")
QUESTIONS = {
    "==": lambda n: n == 2,
    "reflected": lambda n: np.int64(2) == n,
    "!=": lambda n: n != 2,
    "in tuple": lambda n: n in (1, 2),
    "in set": lambda n: n in {1, 2},
    "in range": lambda n: n in range(3),
    "get": lambda n: {2: True}.get(n, False),
    "in a pair": lambda n: (n, 1) == (2, 1),
    "remainder": lambda n: n % 2 == 0,
    "arithmetic": lambda n: abs(1 - n * n) in {3},
}


@pytest.mark.parametrize("kind", [int, float, np.int32, np.float64])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", QUESTIONS)
def test_python_sees_each_value(name, nested, kind):
    def formula(v, n):
        return v + n if QUESTIONS[name](n) else v - n

    inner = ofg.op(formula)
    op = ofg.op(lambda v, n: inner(v, n)) if nested else inner
    values = list(map(kind, (3, 2, 5, 2)))
    inner(x, values[0]), inner(x, pt.constant(values[0], dtype=np.dtype(kind)))  # traces that must not be shared
    assert_allclose(evaluate([op(x, n) for n in values], {x: X}, PLAIN), [formula(X, n) for n in values])


@pytest.mark.parametrize(
    ("formula", "calls"),
    [
        (lambda v, m, n: v * m if m == n else v * n + 1, [(2, 3), (2, 2), (3, 3.0)]),
        (lambda v, pair: v if pair == (2, 3) else -v, [[(2, 4)], [(2, 3)]]),
        (lambda v, pair: v if pair[1] == 3 else -v, [[(2, 4)], [(2, 3)]]),
        (lambda v, w: v * (w == 0), [[np.array([0.0, 1, 0])], [np.array([1.0, 0, 0])]]),
    ],
    ids=["two numbers", "tuple", "element", "array"],
)
def test_other_comparisons(formula, calls):
    op = ofg.op(formula)
    assert_allclose(evaluate([op(x, *call) for call in calls], {x: X}, PLAIN), [formula(X, *call) for call in calls])


def test_a_function_is_traced_again_only_for_a_new_value_that_it_looks_at():
    traced = []

    @ofg.op
    def power(v, n, *, looks):
        traced.append(looks)
        return v * v if looks and n == 2 else v ** (n + 1) / v

    for n in (2, 3, 2, 3, 4):
        power(x, n, looks=False), power(x, n, looks=True)
    assert sorted(traced) == [False, True, True, True]


def test_a_number_is_still_a_variable():
    @ofg.op
    def formula(v, a, b):
        total = (a * v + b * b).sum() / a.astype("float64")
        return graph_replace(total, {v: 2 * v}), grad(total, b), pt.log(a)

    assert_allclose(evaluate(formula(x, 2.0, 2.0), {x: X}, PLAIN), [2 * X.sum() + 6, 6, np.log(2)], rtol=1e-14)


@pytest.mark.parametrize("formula", [lambda v, n: v if n > 1 else -v, lambda v, n: sum(v for _ in range(n))])
def test_what_needs_a_python_value_is_refused(formula):
    with pytest.raises(TypeError, match="keyword-only"):
        ofg.op(formula)(x, 2)


@pytest.mark.parametrize("setting", [2, 0.5, "sum", True])
def test_a_rule_may_not_compare_an_input_with_a_python_value(setting):
    op = ofg.op(lambda v, setting: v)
    op.pullback(lambda inputs, outputs, g: [g[0] if inputs[1] == setting else -g[0], disconnected_type()])
    with pytest.raises(TypeError, match="Input 1 is symbolic in a rule"):
        grad(op(x, setting).sum(), x)


def test_a_branch_of_piecewise_may_not_compare_an_input_with_a_python_value():
    op = ofg.op(lambda v, n: ofg.piecewise(v > 0, lambda u, k: u if k == 2 else -u, pt.pow, v, n))
    with pytest.raises(TypeError, match="Compare anything else with"):
        op(x, 2)


def test_check_op_does_not_check_the_other_branch():
    with pytest.raises(TypeError, match="Give a setting with a lambda"):
        ofg.testing.check_op(ofg.op(lambda v, n: v * v if n == 2 else v), X, 2)
    assert ofg.testing.check_op(ofg.op(lambda v, n: v ** (n + 1)), X, 2, order=1, backends="python").checked


def test_a_rule_may_compute_with_a_number():
    op = ofg.op(lambda v, n: v * n)
    op.pushforward(lambda inputs, tangents: op(tangents[0], inputs[1]) * (inputs[1] + 1))
    assert_allclose(evaluate([grad(op(x, n).sum(), x) for n in (2, 3)], {x: [1.0]}, PLAIN), [[6], [12]])
