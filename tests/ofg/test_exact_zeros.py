"""What does not move adds exactly zero, and a zero that moves is never taken for one that does not."""

import mpmath as mp
import numpy as np
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pytensor.gradient import grad

import ofg
from tests.support import PLAIN, REWRITTEN, compile_graph, evaluate, loops_of, ops_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
a, b, data = pt.dscalar("a"), pt.dscalar("b"), pt.dvector("data")
INF = np.inf


def matern(xp, distance):
    return (1 + distance) * xp.exp(-distance)


class Exact:
    sqrt, exp, log, erf, tanh = mp.sqrt, mp.exp, mp.log, mp.erf, mp.tanh

    @staticmethod
    def switch(condition, x, y):
        return x if condition else y


# name: (a formula in two parameters and one datum, the data)
FORMULAS = {
    "power of zero spend": (lambda xp, a, b, d: (a * d) ** b, [0, 2]),
    "Hill curve": (lambda xp, a, b, d: (d / a) ** b / (1 + (d / a) ** b), [0, 2]),
    "root of a sum of zeros": (lambda xp, a, b, d: xp.sqrt(a * d + b * b * d), [0, 2]),
    "kernel at zero distance": (lambda xp, a, b, d: b * matern(xp, xp.sqrt(3 * (d / a) ** 2)), [0, 2]),
    "Weibull at time zero": (lambda xp, a, b, d: xp.exp(-xp.exp(b * xp.log(d / a))), [0, 2]),
    "infinite limits": (lambda xp, a, b, d: xp.erf((d - a) / b), [INF, 2, -INF]),
    "infinite time": (lambda xp, a, b, d: xp.exp(-((d / a) ** b)), [INF, 2]),
    "infinite dose": (lambda xp, a, b, d: 1 / (1 + xp.exp(-(a + b * d))), [INF, 2, -INF]),
    "untaken branch": (lambda xp, a, b, d: xp.switch(d > 0, xp.log(a * d) * xp.sqrt(b + d), a * b), [-3, 0, 2]),
    "nested branches": (
        lambda xp, a, b, d: xp.switch(d > 9, a, xp.switch(d > 0, gap := (d - a * b) ** 2, -gap)),
        [INF, 3, -1],
    ),
}
POINT = 1.3, 0.6


def exact(formula, values, order):
    return float(sum(mp.diff(lambda a, b, d=d: formula(Exact, a, b, mp.mpf(d)), POINT, order) for d in values))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("inline", "mode"), [(None, PLAIN), (False, REWRITTEN), (None, "NUMBA")], ids=["plain", "kept", "numba"]
)
@pytest.mark.parametrize("name", FORMULAS)
def test_both_modes_and_the_second_order_match_mpmath(name, inline, mode):
    formula, values = FORMULAS[name]
    cost = ofg.op(lambda a, b, d: formula(pt, a, b, d), inline=inline)(a, b, data).sum()
    gradient = grad(cost, [a, b])
    terms = [*gradient, ofg.jvp(cost, a, 1.0), ofg.jvp(cost, b, 1.0), *ofg.jvp(gradient, a, 1.0)]
    terms += ofg.vjp(gradient[1], [a, b], 1.0)
    orders = [(1, 0), (0, 1), (1, 0), (0, 1), (2, 0), (1, 1), (1, 1), (0, 2)]
    got = evaluate(terms, {a: POINT[0], b: POINT[1], data: values}, mode)
    assert_allclose(got, [exact(formula, values, order) for order in orders], rtol=1e-9, atol=1e-12)


def both_modes(result, wrt, values):
    return evaluate([ofg.vjp(result, wrt, 1.0), ofg.jvp(result, wrt, pt.ones_like(wrt))], values, PLAIN)


@pytest.mark.parametrize(
    ("formula", "slope"),
    [
        (lambda a: (data * pt.sqrt(a + data)).sum(), 1.0),
        (lambda a: pt.sqrt(a + data)[1], 0.25),
        (lambda a: pt.sqrt(pt.maximum(a + data - 3, 0)).sum(), 0.5),
        (lambda a: ((a + data) ** np.array([0, 1])).sum(), 1.0),
        (lambda a: pt.sqrt(pt.stack([0.0, 4 + a])).sum(), 0.25),
        (lambda a: pt.sqrt((((1 + a) * data[:, None] * [0.6, 0.8]) ** 2).sum(1)).sum(), 4.0),
        (lambda a: pt.special.xlogy(data, a + data).sum(), 1.0),
        (lambda a: ((1 + a) / data)[1] + ((1 + a) * np.array([1, INF]))[0], 1.25),
    ],
    ids=["weight", "index", "hinge", "exponent", "padding", "norm", "xlogy", "infinite element"],
)
def test_a_zero_stops_an_infinite_slope(formula, slope):
    assert_allclose(both_modes(formula(a), a, {a: 0.0, data: [0.0, 4.0]}), [slope] * 2)


def test_the_log_of_a_constant_zero_has_no_curvature():
    gradient = ofg.vjp(pt.exp(2 * pt.log(pt.stack([[a, 1 - a], [0, 1]]))).sum(), a, 1.0)
    assert_allclose(both_modes(gradient, a, {a: 0.3}), [4, 4])


def test_a_zero_outside_an_op_stops_a_slope_inside_it():
    result = ofg.op(lambda v: pt.sqrt(v))(a * data).sum()
    assert_allclose(both_modes(result, a, {a: 1.0, data: [0.0, 4.0]}), [1, 1])


@pytest.mark.parametrize("product", [ofg.vjp, ofg.jvp])
def test_stock_s_grad_of_our_derivative_of_an_op_keeps_our_rules(product):
    slope = product(ofg.op(lambda a: ((a * data) ** 0.5).sum())(a), a, 1.0)
    assert_allclose(evaluate(grad(slope, a), {a: 1.0, data: [0.0, 4.0]}), -0.5)
    assert loops_of(compile_graph([a, data], slope, "NUMBA"))


@pytest.mark.parametrize("inline", [None, False])
def test_arguments_that_move_together_are_not_constants_to_each_other(inline):
    root = ofg.op(lambda u, v: pt.sqrt(u * v), inline=inline)
    for result in root(a, a), root(a, pt.sin(a)):
        assert np.isnan([evaluate(grad(result, a), {a: 0.0}, PLAIN), *both_modes(result, a, {a: 0.0})]).all()
    assert evaluate(grad(root(a, b), a), {a: 1.0, b: 0.0}, PLAIN) == 0


MIXED = {
    "factor": (lambda a, b: b * pt.sqrt(a), 0.25),
    "quotient": (lambda a, b: b / pt.sqrt(a + b * b), -1 / 16),
    "exponent": (lambda a, b: a**b, 0.25),
    "inside a root": (lambda a, b: pt.sqrt(1 + b * pt.log(a)), 0.125),
    "indexed": (lambda a, b: (b * np.array([1.0, 2]) * pt.sqrt(a * np.array([1.0, 4]))[::-1]).sum(), 1),
    "broadcast": (lambda a, b: (pt.stack([b, 2 * b])[:, None] * pt.sqrt(pt.stack([a, 4 * a]))).sum(), 2.25),
}


@pytest.mark.parametrize("wrap", [lambda formula: formula, ofg.op], ids=["plain", "op"])
@pytest.mark.parametrize(("formula", "expected"), MIXED.values(), ids=MIXED)
def test_a_zero_that_one_derivative_holds_still_moves_in_the_next(formula, expected, wrap):
    for product in (ofg.vjp, ofg.jvp):
        slope, at = product(wrap(formula)(a, b), a, 1.0), {a: 4.0, b: 0.0}
        assert_allclose([*both_modes(slope, b, at), evaluate(grad(slope, b), at, PLAIN)], expected)


@pytest.mark.parametrize("product", [ofg.vjp, ofg.jvp])
def test_a_zero_that_hid_an_infinite_slope_meets_it_once_it_moves(product):
    slope = product(pt.sqrt(a * b), a, 1.0)
    assert evaluate(slope, {a: 1.0, b: 0.0}) == 0
    assert not np.isfinite(both_modes(slope, b, {a: 1.0, b: 0.0})).any()
    held = product(pt.sqrt(a * (b * data)).sum(), a, 1.0)
    assert_allclose(both_modes(held, b, {a: 1.0, b: 1.0, data: [0.0, 4.0]}), 0.5)


@pytest.mark.parametrize("product", [ofg.vjp, ofg.jvp])
@pytest.mark.parametrize(
    "formula",
    [
        lambda factor: pt.sqrt((a * factor)[1:]).sum(),
        lambda factor: pt.sqrt((a * factor).sum()),
        lambda factor: (pt.sqrt(a - 1) * factor).sum(),
        lambda factor: (pt.sqrt((a - 1) * np.ones(3))[1:] * factor).sum(),
    ],
    ids=["index, then root", "sum, then root", "root, then broadcast", "root, then index"],
)
def test_a_zero_meets_the_slope_across_an_indexing_or_a_sum(formula, product):
    point = {a: 1.0, b: 1.0, data: np.zeros(2)}
    slope, held = (product(formula(factor), a, 1.0) for factor in (data + (b - 1), b * data))
    assert evaluate(slope, point) == 0
    assert not np.isfinite(both_modes(slope, b, point)).any()
    assert not np.any(both_modes(held, b, point))


def test_a_compiled_mask_tests_only_for_the_zero():
    slope = grad(ofg.op(lambda a, d: pt.sqrt(a * d).sum())(a, data), a)
    function = compile_graph([a, data], slope, REWRITTEN.excluding("fusion"))
    assert function(1.0, [0.0, 4.0]) == 1
    assert "isnan" not in str(ops_of(function)).lower()


def test_a_formula_without_hazards_gets_no_masks():
    cost = ofg.op(lambda a, b, d: pt.exp(a + b) * d - (d - a) ** 2 / b)(a, b, data).sum()
    assert "witch" not in str(ops_of(compile_graph([a, b, data], grad(cost, [a, b]), PLAIN)))


UNARY = {"sqrt": (pt.sqrt, mp.sqrt), "square": (pt.sqr, lambda v: v * v), "tanh": (pt.tanh, mp.tanh)}
UNARY |= {"log1p": (pt.log1p, mp.log1p), "cube root": (lambda v: v ** (1 / 3), mp.cbrt)}
TREES = st.recursive(
    st.sampled_from(["a", "a", "zero", "one"]),
    lambda parts: st.tuples(st.sampled_from(list(UNARY)), parts) | st.tuples(st.sampled_from("+*"), parts, parts),
    max_leaves=5,
)


def value_of(tree, side, leaves):
    if isinstance(tree, str):
        return leaves[tree]
    first, *rest = (value_of(part, side, leaves) for part in tree[1:])
    return UNARY[tree[0]][side](first) if not rest else first + rest[0] if tree[0] == "+" else first * rest[0]


@settings(max_examples=150)
@given(TREES)
def test_a_finite_slope_at_a_zero_is_never_wrong(tree):
    with mp.workdps(4000):
        at = [value_of(tree, 1, {"a": h, "zero": mp.mpf(0), "one": mp.mpf(1)}) for h in (0, mp.mpf(10) ** -1000)]
        slope = float((at[1] - at[0]) * mp.mpf(10) ** 1000)
    result = value_of(tree, 0, {"a": a, "zero": data[0], "one": data[1]})
    for got in both_modes(result, a, {a: 0.0, data: [0.0, 1.0]}):
        assert not np.isfinite(got) or got == pytest.approx(slope, abs=1e-12)


@settings(max_examples=100)
@given(TREES)
def test_a_finite_mixed_derivative_at_a_zero_is_never_wrong(tree):
    def exact(a, zero):
        return value_of(("*", ("+", "zero", tree), ("sqrt", "a")), 1, {"a": a, "zero": zero, "one": mp.mpf(1)})

    with mp.workdps(4000):
        h, start = mp.mpf(10) ** -1000, mp.mpf(1.5)
        mixed = float((exact(start + h, h) - exact(start, h) - exact(start + h, 0 * h) + exact(start, 0 * h)) / h**2)
    result = value_of(("*", ("+", "zero", tree), ("sqrt", "a")), 0, {"a": a, "zero": b, "one": data[1]})
    for product in (ofg.vjp, ofg.jvp):
        for got in both_modes(product(result, a, 1.0), b, {a: 1.5, b: 0.0, data: [0.0, 1.0]}):
            assert not np.isfinite(got) or got == pytest.approx(mixed, abs=1e-9)
