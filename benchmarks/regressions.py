"""The commonest models at their real sizes, through the calls of PyMC's sampler and of nutpie."""

from functools import partial

import numpy as np
import pymc as pm
from scipy.special import expit

from benchmarks.models import THROUGH, against_stock, prepared, warm_up
from benchmarks.ordinary_models import given, predictor

__all__ = ["CASES", "measure", "warm_up"]

SIZES = {"small": 1000, "usual": 12_573, "large": 100_000}
N_GROUPS = 386


def varying(n, has_slopes):
    rng = np.random.default_rng(0)
    group, x = given(rng.integers(N_GROUPS, size=n)), given(rng.normal(size=n))

    def effect(name):
        return pm.Normal(f"mu_{name}") + pm.Exponential(f"sd_{name}", 1) * pm.Normal(f"z_{name}", shape=N_GROUPS)

    mean = effect("a")[group] + (effect("b")[group] if has_slopes else pm.Normal("b")) * x
    pm.Normal("y", mean, pm.Exponential("sigma", 1), observed=given(rng.normal(size=n)))


def linear(n, width):
    rng = np.random.default_rng(0)
    pm.Normal("y", predictor(rng.normal(size=(n, width))), pm.HalfNormal("sigma"), observed=given(rng.normal(size=n)))


def logistic(n, width):
    rng = np.random.default_rng(0)
    pm.Bernoulli("y", logit_p=predictor(rng.normal(size=(n, width))), observed=given(rng.integers(2, size=n)))


def horseshoe(n):
    """54 rows, with 122, 1,536 and 12,217 columns."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(54, width := round(n * 1536 / SIZES["usual"])))
    slopes = pm.Normal("z", shape=width) * pm.HalfCauchy("local", 1, shape=width) * pm.HalfCauchy("tau", 0.01)
    pm.Bernoulli("y", logit_p=pm.Normal("a") + given(X) @ slopes, observed=given(rng.binomial(1, expit(X[:, 0]))))


CASES = {
    "Varying intercepts": partial(varying, has_slopes=False),
    "Varying intercepts and slopes": partial(varying, has_slopes=True),
    "Varying intercepts, in `pm.Data`": partial(varying, has_slopes=False),
    **{f"Linear, {width} columns": partial(linear, width=width) for width in (10, 24, 50, 200)},
    **{f"Logistic, {width} columns": partial(logistic, width=width) for width in (10, 200)},
    "Horseshoe logistic": horseshoe,
}


def measure(name):
    inputs = {size: prepared(partial(CASES[name], n), "pm.Data" in name) for size, n in SIZES.items()}
    return [against_stock(name, inputs, f"Regressions, {through}", start) for through, start in THROUGH.items()]
