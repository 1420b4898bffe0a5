import mpmath as mp
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.scalar.loop import ScalarLoop
from scipy import special

import ofg
from ofg.gradients.likelihoods import families, series, tails
from ofg.gradients.likelihoods.family import Status
from ofg.gradients.likelihoods.mixture import log_mixture
from ofg.testing import check_op
from tests.gradients.exact_families import FAMILIES, compiled, errors, gauss_fraction
from tests.support import PLAIN, REWRITTEN, compile_graph, evaluate, ops_of

# One for each kind of tail. `python -m tests.gradients.exact_families` takes every family to second order.
TO_SECOND_ORDER = {"normal", "weibull", "gamma", "binomial"}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_every_status_and_truncation_matches_mpmath_with_its_derivatives(name):
    order = 2 if name in TO_SECOND_ORDER else 1
    error, *where = max(errors(name, 10, order=order))
    assert error < 1e-9, where

    # At both ends of the support, each status is certain or impossible, and no slope is NaN.
    _, *parameters = (case := FAMILIES[name]).draw(np.random.default_rng(0))
    results = compiled(name, order)([-np.inf, case.low - 1, case.high(*parameters) + 1, np.inf], np.inf, *parameters)
    below, above = [-np.inf, -np.inf, 0, 0], [0, 0, -np.inf, -np.inf]
    for event, result in results.items():
        assert_array_equal(result[0], {Status.NONE: [-np.inf] * 4, Status.LEFT: below}.get(event, above), event.name)
        assert np.isfinite(result[1:]).all()
        assert not (result[1:] * (result[:1] == 0)).any()


def test_the_oracle_s_continued_fraction_is_the_hypergeometric_function():
    with mp.workdps(40):
        a, b, x = mp.mpf(300), mp.mpf(2.5), mp.mpf(0.9)
        assert mp.almosteq(gauss_fraction(a, b, x), mp.hyp2f1(a + b, 1, a + 1, x), 1e-35)


@pytest.mark.parametrize("family", [families.GAMMA, families.NEGATIVE_BINOMIAL], ids=["gamma", "counts"])
def test_a_tail_and_its_gradient_share_one_loop(family):
    parameters, values = pt.dscalars(2), (2.5, 0.7)
    tail = family.log_above(pt.constant([1.0, 9.0]), *parameters).sum()
    outputs = [tail, *pytensor.grad(tail, parameters)]
    function = compile_graph(parameters, outputs, REWRITTEN.excluding("fusion"))
    assert sum(isinstance(getattr(op, "scalar_op", None), ScalarLoop) for op in ops_of(function)) == 1
    assert_allclose(function(*values), compile_graph(parameters, outputs, PLAIN)(*values), rtol=1e-13)


def test_the_mixture_s_modes_agree_with_finite_differences():
    check_op(log_mixture, np.array([[0.3, -1.0], [2.0, 0.5]]), np.array([[0.2, 0.8]]))


def test_forward_mode_goes_through_a_series():
    a = pt.dscalar("a")
    tail = families.GAMMA.log_above(np.float64(9), a, np.float64(1.5))
    expected = mp.diff(lambda a: mp.log(mp.gammainc(a, 6, regularized=True)), 2)
    assert_allclose(evaluate(ofg.jvp(tail, a, pt.ones_like(a)), {a: 2.0}, PLAIN), float(expected))


def test_a_zero_weight_has_exact_derivatives_at_second_order():
    w, terms = pt.dscalar("w"), np.array([1.0, -0.5])
    value = log_mixture(terms, pt.stack([w, 1 - w]))
    slope = pytensor.grad(value, w)
    expected = [mp.diff(lambda w: mp.log(w * mp.e + (1 - w) * mp.exp(-0.5)), 0, order) for order in range(3)]
    assert_allclose(evaluate([value, slope, pytensor.grad(slope, w)], {w: 0.0}), np.array(expected, float))


def test_a_row_that_nothing_explains_has_a_zero_gradient():
    terms, weights = pt.dvectors(2)
    value = log_mixture(terms, weights)
    results = evaluate([value, *pytensor.grad(value, [terms, weights])], {terms: [-np.inf] * 2, weights: [0.5] * 2})
    assert_array_equal(np.hstack(results), [-np.inf, 0, 0, 0, 0])


def test_a_series_converges_for_a_shape_of_a_billion_and_gives_nan_if_it_cannot():
    a = pt.dvector("a")
    shapes = np.array([1e9, float(series.MAX_STEPS) ** 2 * 100])
    expected = [np.log(special.gammainc(1e9, 1e9)), np.nan]
    assert_allclose(evaluate(tails.gamma_tails(a, a)[0], {a: shapes}, "NUMBA"), expected, atol=1e-5)


def test_stock_s_rewrites_of_signs_look_past_a_series():
    a = pt.dscalar()
    with pytensor.config.change_flags(on_opt_error="raise"):
        assert evaluate(pt.sign(tails.gamma_tails(a, 2 * a)[0] * a), {a: 2.0}) == -1
