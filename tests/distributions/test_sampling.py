"""A wear-out model on which stock's gradient is NaN, through PyMC's whole workflow."""

import threading

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ofg
from examples import ammonium, cure_model
from ofg.backends.loops.runtime.variants import Variants
from ofg.distributions import CensoredMixture, membership, uncensored

pytestmark = pytest.mark.slow

rng = np.random.default_rng(1)
LIMIT = 4.5
TIMES = np.where(rng.random(300) < 0.5, 4 * rng.weibull(0.7, 300), 2 * rng.weibull(8, 300)).clip(None, LIMIT)
CENTRES = np.log([[0.7, 8], [4, 2]])
QUIET = {"progressbar": False, "random_seed": 0}


def wear_out():
    with pm.Model(coords={"unit": range(300)}) as model:
        w, theta = pm.Beta("w", 2, 2), pm.LogNormal("theta", CENTRES, 0.5)
        CensoredMixture("y", [w, 1 - w], pm.Weibull.dist(theta[0], theta[1]), upper=LIMIT, observed=TIMES, dims="unit")
    return model


def log_terms(w, theta):
    """By SciPy, for draws on the first axis: each row's weighted term for each component."""
    weibull, times = stats.weibull_min(theta[:, None, 0], scale=theta[:, None, 1]), TIMES[:, None]
    return np.log(np.stack([w, 1 - w], -1))[:, None] + np.where(
        times == LIMIT, weibull.logsf(times), weibull.logpdf(times)
    )


@pytest.fixture(scope="module")
def reference():
    """The posterior's mean and deviation of (logit w, log theta), by importance sampling in log space."""
    mean, covariance = np.r_[0, CENTRES.ravel()], np.eye(5) * 0.02
    for _ in range(3):
        proposal = stats.multivariate_t(mean, covariance, df=6, seed=0)
        draws = proposal.rvs(6000)
        w, log_theta = stats.logistic.cdf(draws[:, 0]), draws[:, 1:].reshape(-1, 2, 2)
        with np.errstate(all="ignore"):
            log_weights = np.logaddexp.reduce(log_terms(w, np.exp(log_theta)), -1).sum(-1) - proposal.logpdf(draws)
        log_weights += 2 * np.log(w * (1 - w)) + stats.norm.logpdf(log_theta, CENTRES, 0.5).sum((1, 2))
        weights = np.exp(np.nan_to_num(log_weights - np.nanmax(log_weights), nan=-np.inf))
        mean, covariance = np.average(draws, 0, weights), np.cov(draws.T, aweights=weights)
    return mean, np.sqrt(np.diag(covariance))


def unconstrained(w, theta):
    return np.column_stack([stats.logistic.ppf(np.ravel(w)), np.log(np.reshape(theta, (-1, 4)))])


@pytest.fixture(scope="module")
def trace():
    with wear_out():
        return pm.sample(400, tune=400, chains=2, cores=2, nuts_sampler="pymc", mp_ctx="spawn", **QUIET)


def assert_matches(trace, reference):
    draws, (mean, deviation) = unconstrained(trace.posterior["w"].values, trace.posterior["theta"].values), reference
    assert not trace.sample_stats["diverging"].any()
    assert_allclose((draws.mean(0) - mean) / deviation, 0, atol=0.25)
    assert_allclose(draws.std(0), deviation, rtol=0.2)


def test_nuts_in_several_processes_matches_the_log_space_posterior(trace, reference):
    assert_matches(trace, reference)


def test_nutpie_matches_it_too(reference):
    with wear_out():
        assert_matches(pm.sample(500, tune=400, chains=2, nuts_sampler="nutpie", **QUIET), reference)


def test_find_map_and_advi_land_in_the_posterior(reference):
    mean, deviation = reference
    with wear_out():
        mode, fitted = pm.find_MAP(progressbar=False), pm.fit(6000, obj_optimizer=pm.adam(learning_rate=0.01), **QUIET)
    assert_allclose((unconstrained(mode["w"], mode["theta"])[0] - mean) / deviation, 0, atol=1)
    assert_allclose((fitted.mean.eval() - mean) / deviation, 0, atol=1)


def test_pointwise_likelihood_and_membership(trace):
    terms = log_terms(trace.posterior["w"].values[0], trace.posterior["theta"].values[0])
    with wear_out() as model:
        with_likelihood = pm.compute_log_likelihood(trace.copy(), progressbar=False)
        pm.Deterministic("member", membership(model["y"]))
        member = pm.compute_deterministics(trace.posterior.to_dataset(), progressbar=False)["member"]
    total = np.logaddexp.reduce(terms, -1)
    assert_allclose(with_likelihood.log_likelihood["y"][0], total)
    assert_allclose(member[0], np.exp(terms - total[..., None]), atol=1e-12)
    assert 2 < az.loo(with_likelihood).p < 8


def test_predictive_draws_are_clipped_and_uncensored_ones_are_not(trace):
    with wear_out() as model, pytensor.config.change_flags(mode="FAST_COMPILE"):  # an example draws on Numba
        prior = pm.sample_prior_predictive(20, random_seed=0).prior_predictive["y"]
        uncensored("lifetime", model["y"])
        draws = pm.sample_posterior_predictive(trace, var_names=["y", "lifetime"], **QUIET).posterior_predictive
    assert prior.dims[-1] == draws["lifetime"].dims[-1] == "unit"
    assert prior.max() == draws["y"].max() == LIMIT
    censored = np.mean(TIMES == LIMIT)
    assert_allclose([(draws["y"] == LIMIT).mean(), (draws["lifetime"] > LIMIT).mean()], censored, atol=0.03)


@pytest.mark.parametrize("example", [ammonium, cure_model])
def test_the_examples_fit_their_data_and_plot(example, tmp_path):
    observed, fitted = example.main(tmp_path / "plot.png", draws=150)
    assert_allclose(fitted, observed, atol=0.12 * observed.max())
    assert (tmp_path / "plot.png").stat().st_size > 5000


def test_nutpie_s_threads_compile_a_scan_for_the_lengths_of_its_data(monkeypatch):
    """A linear recursion, so that the posterior of its start is known."""
    compiling_threads, compile_variant = [], Variants._compile

    def recorded(self, assumptions):
        compiling_threads.append(threading.get_ident())
        compile_variant(self, assumptions)

    monkeypatch.setattr(Variants, "_compile", recorded)
    decay, signal = np.array([0.9, 0.5]), np.random.default_rng(0).normal(1, 0.5, (30, 2))
    with pm.Model(), ofg.enable():
        start, rates, y = pm.Normal("start"), pm.Data("decay", decay), pm.Data("signal", signal)
        first = start * pytensor.tensor.ones_like(rates)
        path = pytensor.scan(lambda x: x * rates, outputs_info=first, n_steps=y.shape[0], return_updates=False)
        pm.Normal("y", path, observed=y)
        draws = pm.sample(1000, tune=300, chains=2, nuts_sampler="nutpie", **QUIET).posterior["start"].values
    assert set(compiling_threads) - {threading.get_ident()}
    weights = decay ** np.arange(1, 31)[:, None]
    precision = 1 + (weights**2).sum()
    assert_allclose([draws.mean(), draws.std()], [(weights * signal).sum() / precision, precision**-0.5], rtol=0.1)
