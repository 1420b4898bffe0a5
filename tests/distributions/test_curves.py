"""Tails and quantiles of censored variables, and survival and hazard curves."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

from ofg.distributions import Censored, CensoredMixture, hazard, membership, survival
from tests.distributions.models import REWRITTEN, with_slopes
from tests.support import PLAIN

W, PARTS, TIMES = np.array([0.3, 0.7]), stats.weibull_min([1, 2], scale=3), np.array([0.5, 3.0, 7.0])
QUIET = {"progressbar": False, "compile_kwargs": {"mode": REWRITTEN}}


def mixture(scale=3.0, **arguments):
    return CensoredMixture.dist(W, pm.Weibull.dist([1.0, 2], scale), **arguments)


def cdf(x):
    return PARTS.cdf(np.asarray(x)[..., None]) @ W


def value(variable):
    return variable.eval(mode=PLAIN)


def test_a_mixture_has_both_tails_however_far_out():
    assert_allclose(value(pm.logcdf(mixture(), [1e-200, 2])), [np.log(0.1e-200), np.log(cdf(2))])
    assert_allclose(value(pm.logccdf(mixture(shape=(2, 1)), [3000, -1])), [[np.log(0.3) - 1000, 0]] * 2, atol=1e-15)


def test_tails_and_quantiles_are_of_the_truncated_variable_at_its_limits():
    dist, x = mixture(truncation=(1, 8), lower=2, upper=6), np.array([1.5, 2, 4, 6, 7])
    expected = np.where(x >= 6, 1, (x >= 2) * (cdf(x) - cdf(1)) / (cdf(8) - cdf(1)))
    assert_allclose(np.exp(value(pm.logcdf(dist, x))), expected)
    assert_allclose(np.exp(value(pm.logccdf(dist, x))), 1 - expected)
    assert_allclose(value(pm.icdf(dist, [0, 0.01, expected[2], 0.999, 1, 2])), [2, 2, 4, 6, 6, np.nan])


def test_quantiles_reach_the_ends_of_the_support():
    q = np.array([0, 1e-250, 0.5, 1 - 1e-15, 1])
    assert_allclose(value(pm.icdf(Censored.dist(pm.Normal.dist(1, 2)), q)), stats.norm.ppf(q, 1, 2), rtol=1e-13)
    assert_allclose(value(pm.icdf(Censored.dist(pm.Gamma.dist(3, 1)), q)), stats.gamma.ppf(q, 3), 1e-13, 1e-299)


def test_a_cured_fraction_has_infinite_quantiles():
    dist = CensoredMixture.dist([0.6, 0.4], [pm.Exponential.dist(1.0), pm.DiracDelta.dist(np.inf)])
    assert_allclose(value(pm.icdf(dist, [0.3, 0.7])), [np.log(2), np.inf])
    assert_allclose(value(pm.logccdf(dist, [1e4, np.inf])), [np.log(0.4), -np.inf])


def test_a_count_is_the_quantile_of_its_own_probability():
    dist, k = Censored.dist(pm.Poisson.dist(4.0), truncation=(1, None)), np.arange(2, 9)
    q = (stats.poisson.cdf(k, 4) - stats.poisson.cdf(1, 4)) / stats.poisson.sf(1, 4)
    assert_array_equal(value(pm.icdf(dist, [q, q + 1e-6])), [k, k + 1])


def test_a_quantile_has_a_gradient():
    def exact(scale, q):
        return optimize.brentq(lambda x: cdf(3 * x / scale) - q, 0, 99, xtol=1e-14)

    scale, q = pt.dscalars(2)
    root = pm.icdf(mixture(scale), q)
    got = pytensor.function([scale, q], [root, *pytensor.grad(root, [scale, q])], "NUMBA")(2.0, 0.9)
    assert_allclose(got, with_slopes(exact, [2.0, 0.9]), rtol=1e-7)


def test_invalid_parameters_are_refused():
    for function in (pm.logcdf, pm.logccdf, pm.icdf):
        with pytest.raises(pm.logprob.utils.ParameterValueError):
            value(function(mixture(-1.0), 0.5))


SPELLINGS = {
    "ours": lambda **rows: CensoredMixture("y", W, pm.Weibull.dist([1.0, 2], 3), upper=4.0, **rows),
    "one mixture": lambda **rows: Censored("y", pm.Mixture.dist(W, pm.Weibull.dist([1.0, 2], 3)), upper=4.0, **rows),
    "outside": lambda **rows: pm.Censored("y", pm.Mixture.dist(W, pm.Weibull.dist([1.0, 2], 3)), upper=4.0, **rows),
    "inside": lambda **rows: pm.Mixture(
        "y", W, [pm.Censored.dist(pm.Weibull.dist(shape, 3), upper=4.0) for shape in (1, 2)], **rows
    ),
}
each_spelling = pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=SPELLINGS)


@each_spelling
def test_curves_ignore_the_rows_censoring(spelling):
    with pm.Model():
        y = spelling(observed=[1.0, 4.0])
    assert_allclose(value(survival(y, TIMES)), [1 - cdf(TIMES)] * 2, strict=True)
    assert_allclose(value(hazard(y, TIMES)), [PARTS.pdf(TIMES[:, None]) @ W / (1 - cdf(TIMES))] * 2)
    assert_allclose(value(hazard(y, 6000)), [1 / 3] * 2, strict=True)


@each_spelling
def test_membership_takes_each_spelling_observed_or_not(spelling):
    shares = W * [PARTS.pdf(1), PARTS.sf(4)]
    shares /= shares.sum(-1, keepdims=True)
    with pm.Model():
        assert_allclose(membership(spelling(observed=[1.0, 4.0])).eval(mode=REWRITTEN), shares)
    with pm.Model():
        pm.Deterministic("source", membership(spelling(shape=2, default_transform=None)))
        posterior = xr.Dataset({"y": (("chain", "draw", "row"), [[[1.0, 4.0]]])}, {"chain": [0], "draw": [0]})
        assert_allclose(pm.compute_deterministics(posterior, **QUIET)["source"][0, 0], shares)


def test_membership_reads_the_model_s_parameters_through_limits_that_differ():
    with pm.Model():
        mu = pm.Normal("mu")
        parts = [pm.Censored.dist(pm.Laplace.dist(mu, 1), upper=2), pm.Censored.dist(pm.Normal.dist(mu), upper=3)]
        got = membership(pm.Mixture("y", W, parts, observed=[2.0, 3.0])).eval({mu: 0.5}, mode=REWRITTEN)
    shares = W * [stats.laplace.sf(1.5), stats.norm.pdf(1.5)]
    assert_allclose(got, [shares / shares.sum(), [0, 1]])


@pytest.mark.parametrize("follows", [False, True], ids=["fixed shape", "shape of the data"])
def test_curves_follow_new_covariates(follows):
    with pm.Model():
        x = pm.Data("x", [0.0, 1.0])
        life = pm.Weibull.dist(1.5, pt.exp(pm.Normal("slope") * x))
        rows = {"event": [1, 0], "truncation": ([0, 1], None), "observed": [1.0, 4.0]}
        y = Censored("y", life, **rows, shape=x.shape if follows else None)
        pm.Deterministic("alive", survival(y, TIMES))
        pm.Deterministic("risk", hazard(y, TIMES))
        pm.set_data({"x": (new := np.array([0.5, 2, 3]))})
        posterior = xr.Dataset({"slope": (("chain", "draw"), [[0.4]])}, {"chain": [0], "draw": [0]})
        found = pm.compute_deterministics(posterior, **QUIET)
    law = stats.weibull_min(1.5, scale=np.exp(0.4 * new)[:, None])
    assert_allclose(found["alive"][0, 0], law.sf(TIMES))
    assert_allclose(found["risk"][0, 0], law.pdf(TIMES) / law.sf(TIMES))


def test_a_count_s_hazard_is_its_chance_given_that_it_is_reached():
    assert_allclose(value(hazard(Censored.dist(pm.Geometric.dist(0.2)), [0, 1, 5000])), [0, 0.2, 0.2])


def test_any_family_has_curves():
    law = stats.laplace(np.array([[0.0], [1.0]]), 2)
    assert_allclose(value(survival(pm.Laplace.dist([0.0, 1.0], 2), TIMES)), law.sf(TIMES))


@pytest.mark.parametrize("thing", [pt.dvector(), np.ones(2), pm.Dirichlet.dist([1, 1])])
def test_only_a_univariate_variable_has_curves(thing):
    with pytest.raises(TypeError, match="univariate random variable"):
        survival(thing, TIMES)


@pytest.mark.filterwarnings("error:overflow encountered in cast")
def test_quantiles_and_tails_keep_their_range_when_floatx_is_float32():
    with pytensor.config.change_flags(floatX="float32"):
        dist = Censored.dist(pm.StudentT.dist(1.0, mu=0, sigma=1), truncation=(0, None))
        assert_allclose(value(pm.icdf(dist, 0.5)), 1, rtol=1e-6)
        assert_allclose(value(pm.logccdf(dist, pt.constant(1e200, dtype="float64"))), np.log(2 / np.pi / 1e200))
