"""Models that were written after the compiler was tuned."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from benchmarks.models import SIZES, against_stock, prepared, title, warm_up
from benchmarks.ordinary_models import covariates, given, predictor

__all__ = ["CASES", "measure", "warm_up"]


def effects(name, n_levels):
    return pm.HalfNormal(f"sd_{name}") * pm.Normal(name, shape=n_levels)


def paired_comparisons(n):
    rng = np.random.default_rng(0)
    home, away, strength = given(rng.integers(30, size=n)), given(rng.integers(30, size=n)), effects("strength", 30)
    logit = pm.Normal("advantage") + strength[home] - strength[away]
    pm.Bernoulli("won", logit_p=logit, observed=given(rng.integers(2, size=n)))


def survey(n):
    rng = np.random.default_rng(0)
    levels = {"state": 50, "age": 6, "education": 5, "income": 5}
    logit = sum(effects(name, k)[given(rng.integers(k, size=n))] for name, k in levels.items())
    pm.Bernoulli("agrees", logit_p=pm.Normal("mean") + logit, observed=given(rng.integers(2, size=n)))


def growth_curves(n):
    rng = np.random.default_rng(0)
    subject, age = given(rng.integers(n // 10, size=n)), given(rng.uniform(0, 10, n))
    height, middle = (pm.Normal(name, 3) + effects(f"own_{name}", n // 10) for name in ("height", "middle"))
    mean = height[subject] * pm.math.invlogit((age - middle[subject]) * pm.LogNormal("rate"))
    pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=given(rng.normal(2, 1, n)))


def varying_scale(n):
    rng, X, signal = covariates(n, 15)
    sigma = pt.exp(given(X[:, :4].copy()) @ pm.Normal("log_scale", shape=4))
    pm.Normal("y", predictor(X), sigma, observed=given(rng.normal(signal)))


def quantile_regression(n):
    rng, X, signal = covariates(n, 12)
    pm.AsymmetricLaplace("y", mu=predictor(X), b=pm.HalfNormal("b"), q=0.9, observed=given(rng.normal(signal)))


def mixed_model_with_covariates(n):
    rng, X, signal = covariates(n, 12)
    mean = predictor(X) + effects("school", 120)[given(rng.integers(120, size=n))]
    pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=given(rng.normal(signal)))


def discrete_choice(n):
    rng, X, _ = covariates(n, 20)
    utility = pt.concatenate([pt.zeros((n, 1)), given(X) @ pm.Normal("taste", shape=(20, 3))], axis=1)
    pm.Categorical("choice", logit_p=utility, observed=given(rng.integers(4, size=n)))


def change_point(n):
    rng = np.random.default_rng(0)
    after = pm.math.invlogit(20 * (given(np.linspace(0, 1, n)) - pm.Beta("switch", 2, 2)))
    rate = (1 - after) * pm.Exponential("early", 1) + after * pm.Exponential("late", 1)
    pm.Poisson("y", rate, observed=given(rng.poisson(2, n)))


def ratings(n):
    rng = np.random.default_rng(0)
    users = pm.Normal("users", shape=(n // 50, 5))[given(rng.integers(n // 50, size=n))]
    films = pm.Normal("films", shape=(100, 5))[given(rng.integers(100, size=n))]
    pm.Normal("y", 3 + (users * films).sum(1), pm.HalfNormal("sigma"), observed=given(rng.integers(1, 6, n) * 1.0))


def errors_in_variables(n):
    rng = np.random.default_rng(0)
    true = pm.Normal("true", pm.Normal("mean"), pm.HalfNormal("spread"), shape=n)
    pm.Normal("x", true, 0.3, observed=given(rng.normal(size=n)))
    pm.LogNormal(
        "y", pm.Normal("a") + pm.Normal("b") * true, pm.HalfNormal("sd"), observed=given(rng.lognormal(size=n))
    )


MODELS = [paired_comparisons, survey, growth_curves, varying_scale, quantile_regression]
MODELS += [mixed_model_with_covariates, discrete_choice, change_point, ratings, errors_in_variables]
CASES = {title(model.__name__): model for model in MODELS}


def measure(name):
    inputs = {size: prepared(partial(CASES[name], n)) for size, n in SIZES.items()}
    return [against_stock(name, inputs, "Held-out models")]
