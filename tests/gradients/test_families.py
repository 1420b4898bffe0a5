import mpmath as mp
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import ofg
from ofg.gradients.likelihoods import families, series, tails
from ofg.gradients.likelihoods.family import Status
from ofg.gradients.likelihoods.mixture import log_mixture
from ofg.testing import check_op
from tests.gradients.exact_families import FAMILIES, compiled, worst_error
from tests.support import PLAIN, evaluate


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_every_status_matches_mpmath_in_value_and_gradient(name):
    error, *where = worst_error(name, 15)
    assert error < 1e-9, where

    # At both ends of the support, each status is certain or impossible, and no slope is NaN.
    _, *parameters = FAMILIES[name][2](np.random.default_rng(0))
    x = np.array([-np.inf if name in ("normal", "logistic", "student_t") else -1.0, np.inf])
    function = compiled(name, tuple(Status), len(parameters), 1)
    columns = [np.full(2, value) for value in (np.inf, *parameters)]  # contiguous, or Numba would compile again
    results = np.reshape(function(x, *columns), (len(Status), -1, 2))
    assert_array_equal(results[:, 0], [[-np.inf, -np.inf], [-np.inf, 0], [0, -np.inf], [0, -np.inf]])
    assert np.isfinite(results[:, 1:]).all()
    assert not (results[:, 1:] * (results[:, :1] == 0)).any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["normal", "gamma"])
def test_second_derivatives_match_mpmath(name):
    error, *where = worst_error(name, 8, (Status.RIGHT,), order=2)
    assert error < 1e-8, where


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
