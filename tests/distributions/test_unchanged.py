"""Under `enable()`, a model in stock's spelling computes what it did."""

from collections import Counter

import jax
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pymc.sampling.jax import get_jaxified_logp
from pytensor.graph import vectorize_graph
from scipy import stats

import ofg
from tests.distributions import random_models
from tests.distributions.models import REWRITTEN, logp_and_gradient, rows, with_slopes

W, LAW = np.array([0.4, 0.6]), stats.norm([0, 1])


@pytest.fixture
def enabled():
    with ofg.enable():
        yield


def censored_mixture(mu=(0.0, 1.0), **limits):
    return pm.Censored.dist(pm.Mixture.dist(W, pm.Normal.dist(pt.as_tensor(mu))), **limits)


def mixture_of_censored(mu=(0.0, 1.0), shape=None, **limits):
    return pm.Mixture.dist(W, [pm.Censored.dist(pm.Normal.dist(mu[k]), **limits) for k in range(2)], shape=shape)


def observe(dist, values):
    pm.modelcontext(None).register_rv(dist, "y", observed=np.array(values))


each_spelling = pytest.mark.parametrize("spelling", [censored_mixture, mixture_of_censored])


@pytest.mark.slow
def test_random_models_keep_every_number_that_stock_has_right():
    totals = sum(map(random_models.check, seeds := range(4)), Counter())
    assert totals["through_ofg"] >= len(seeds) / 2
    assert totals["compared_through_ofg"] >= totals["numbers"] / 2


@each_spelling
def test_a_row_is_censored_only_if_it_equals_its_limit(spelling, enabled):
    limits, y = np.array([2 + 1e-9, 0.7, 2]), [2.0, np.float32(0.7), 2.0]
    expected = np.log([LAW.pdf(2) @ W, LAW.pdf(y[1]) @ W, LAW.sf(2) @ W])
    assert_allclose(rows(lambda: observe(spelling(upper=limits), y)), expected)


@each_spelling
def test_a_censored_mixture_keeps_its_cdf_and_may_be_censored_again(spelling, enabled):
    expected = np.log([LAW.cdf(0) @ W, LAW.pdf(1) @ W, LAW.sf(4) @ W])
    assert_allclose(
        rows(lambda: observe(pm.Censored.dist(spelling(lower=0.0), upper=4.0, shape=3), [0, 1, 4.0])), expected
    )
    assert_allclose(pm.logcdf(pt.exp(spelling(lower=0.0)), np.e).eval(mode=REWRITTEN), np.log(LAW.cdf(1) @ W))


def test_a_value_is_spread_over_the_distribution_s_shape(enabled):
    got = pm.logp(censored_mixture(upper=2.0, shape=3), 2.0).eval(mode=REWRITTEN)
    assert_allclose(got, np.full(3, np.log(LAW.sf(2) @ W)), strict=True)


@pytest.mark.slow
@each_spelling
def test_limits_that_are_parameters_keep_stock_s_gradient(spelling):
    def add(t):
        observe(spelling(t[:2], lower=t[2], upper=t[3], shape=3), [0.0, 1.0, 2.0])

    stock = logp_and_gradient(add, [0.0, 1.0, 0.0, 2.0])
    with ofg.enable():
        assert_allclose(logp_and_gradient(add, [0.0, 1.0, 0.0, 2.0]), stock)


def test_the_log_density_can_be_batched_over_values(enabled):
    x, table = pt.dvector(), np.array([[2.0, 2.0], [0.5, 2.0]])
    batched = vectorize_graph(pm.logp(censored_mixture(upper=2.0), x), {x: pt.constant(table)})
    assert_allclose(batched.eval(mode=REWRITTEN), np.log(np.where(table == 2, LAW.sf(2) @ W, LAW.pdf(0.5) @ W)))


def test_one_batched_censored_component_works_only_under_enable(enabled):
    def add():
        pm.Mixture("y", W, pm.Censored.dist(pm.Normal.dist([0.0, 1.0]), upper=50.0), observed=[1.0, 50.0])

    assert_allclose(rows(add), [np.log(LAW.pdf(1) @ W), np.log(0.6) + stats.norm.logsf(49)])


def test_a_user_s_logp_gets_the_parameters_that_it_was_given(enabled):
    def add(t):
        own = pm.CustomDist.dist(
            t[0],
            logp=lambda x, mu: pm.logp(pm.Normal.dist(mu.sum()), x),
            logcdf=lambda x, mu: pm.logcdf(pm.Normal.dist(mu.sum()), x),
        )
        pm.Censored("y", pm.Mixture.dist(W, [own, pm.Normal.dist(1)]), upper=2.0, observed=[0.5, 2.0])

    def exact(mu):
        return np.log(stats.norm([mu, 1]).pdf(0.5) @ W * (stats.norm([mu, 1]).sf(2) @ W))

    assert_allclose(logp_and_gradient(add, [0.3]), with_slopes(exact, [0.3]))


@pytest.mark.slow
def test_jax_s_own_gradient_is_right(enabled):
    y = np.array([0.5, 1.0, 3.0])
    with pm.Model() as model:
        t = pm.Flat("t", shape=2)
        pm.Censored("y", pm.Mixture.dist(W, [pm.Weibull.dist(*t), pm.Logistic.dist(*t)]), 0.5, 3.0, observed=y)

    def exact(a, b):
        laws = stats.weibull_min(a, scale=b), stats.logistic(a, b)
        return np.log(W @ [[law.cdf(y[0]), law.pdf(y[1]), law.sf(y[2])] for law in laws]).sum()

    value, (gradient,) = jax.value_and_grad(get_jaxified_logp(model))([np.array([3.0, 2.0])])
    assert_allclose([value, *gradient], with_slopes(exact, [3.0, 2.0]))
