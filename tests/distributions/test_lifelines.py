"""Maximum-likelihood fits of public data agree with those of lifelines."""

import lifelines
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from lifelines import datasets
from numpy.testing import assert_allclose
from scipy.optimize import minimize

from ofg.distributions import Censored, LogLogistic

pytestmark = pytest.mark.slow


def fit(add_likelihood, start):
    """The estimates, and then the log-likelihood."""
    with pm.Model() as model:
        add_likelihood(pm.Flat("t", shape=len(start)))
    function = model.compile_fn([-model.logp(), -model.dlogp()], mode="NUMBA")
    result = minimize(lambda t: function({"t": t}), np.array(start, float), jac=True, method="BFGS", tol=1e-8)
    return [*result.x, -result.fun]


def assert_same_fit(ours, estimates, fitter):
    assert_allclose(ours[:-1], estimates, rtol=2e-3, atol=2e-4)  # lifelines stops early
    assert_allclose(ours[-1], fitter.log_likelihood_, rtol=1e-8)


def test_a_weibull_regression():
    data = datasets.load_rossi()[["week", "arrest", "fin", "age", "prio"]]
    theirs = lifelines.WeibullAFTFitter().fit(data, "week", "arrest")
    names = ["fin", "age", "prio"]

    def add(t):
        life = pm.Weibull.dist(pt.exp(t[4]), pt.exp(t[3] + data[names].to_numpy(float) @ t[:3]))
        Censored("week", life, event=data.arrest, observed=data.week)

    estimates = [*theirs.params_["lambda_"][[*names, "Intercept"]], theirs.params_["rho_", "Intercept"]]
    assert_same_fit(fit(add, [0, 0, 0, 4, 0]), estimates, theirs)


def test_interval_censored_data():
    data = datasets.load_diabetes().astype({"right": float})
    data.loc[data.index[::7], "right"] = np.inf
    theirs = lifelines.LogLogisticFitter().fit_interval_censoring(data.left, data.right)

    def add(t):
        Censored("years", LogLogistic.dist(*pt.exp(t)), observed=data.left, interval_end=data.right)

    assert_same_fit(fit(add, [0, 2]), np.log([theirs.beta_, theirs.alpha_]), theirs)


def test_late_entry_with_counts():
    data = datasets.load_multicenter_aids_cohort_study()
    counts = 1 + np.arange(len(data)) % 3
    theirs = lifelines.WeibullFitter().fit(data["T"], data["D"], entry=data["W"], weights=counts)

    def add(t):
        life = pm.Weibull.dist(*pt.exp(t))
        Censored("years", life, event=data["D"], truncation=(data["W"], None), counts=counts, observed=data["T"])

    assert_same_fit(fit(add, [0, 1]), np.log([theirs.rho_, theirs.lambda_]), theirs)
