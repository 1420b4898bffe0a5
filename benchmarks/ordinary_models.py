"""Everyday PyMC models, spelled as PyMC's users spell them. Each takes a number of rows and knows nothing of ofg."""

from contextvars import ContextVar

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy.special import expit, softmax

MODELS = []
IN_CONTAINERS = ContextVar("IN_CONTAINERS", default=False)


def given(array):
    """The array itself, or else the same in a `pm.Data`."""
    return pm.Data(f"data_{len(pm.modelcontext(None).data_vars)}", array) if IN_CONTAINERS.get() else array


def model(define):
    MODELS.append(define)
    return define


def covariates(n, k=6):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, k))
    return rng, X, X @ rng.normal(0, 0.3, k)


def predictor(X):
    return pm.Normal("intercept") + given(X) @ pm.Normal("slopes", shape=X.shape[1])


@model
def linear(n):
    rng, X, signal = covariates(n)
    pm.Normal("y", predictor(X), pm.HalfNormal("sigma"), observed=given(rng.normal(signal)))


@model
def linear_with_data_containers(n):
    rng, X, signal = covariates(n, 8)
    mean = pm.Normal("intercept") + pm.Data("X", X) @ pm.Normal("slopes", shape=8)
    pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=pm.Data("observed", rng.normal(signal)))


@model
def robust(n):
    rng, X, signal = covariates(n)
    y = signal + rng.standard_t(4, n)
    pm.StudentT("y", nu=pm.Gamma("nu", 2, 0.1), mu=predictor(X), sigma=pm.HalfCauchy("sigma", 1), observed=given(y))


@model
def logistic(n):
    rng, X, signal = covariates(n)
    pm.Bernoulli("y", logit_p=predictor(X), observed=given(rng.binomial(1, expit(signal))))


@model
def poisson_with_data_containers(n):
    rng, X, signal = covariates(n)
    exposure = rng.uniform(1, 9, n)
    X, y = pm.Data("X", X), pm.Data("counts", rng.poisson(exposure * np.exp(signal)))
    pm.Poisson("y", pm.Data("exposure", exposure) * pt.exp(pm.Normal("a") + X @ pm.Normal("b", shape=6)), observed=y)


@model
def negative_binomial(n):
    rng, X, signal = covariates(n)
    y = rng.poisson(rng.gamma(3, np.exp(1 + signal) / 3))
    pm.NegativeBinomial("y", mu=pt.exp(predictor(X)), alpha=pm.Exponential("alpha", 0.5), observed=given(y))


@model
def gamma(n):
    rng, X, signal = covariates(n)
    shape = pm.HalfNormal("shape", 5)
    pm.Gamma("y", shape, shape / pt.exp(predictor(X)), observed=given(rng.gamma(3, np.exp(signal) / 3)))


@model
def beta(n):
    rng, X, signal = covariates(n)
    y = rng.beta(12 * expit(signal), 12 * expit(-signal))
    pm.Beta("y", mu=pm.math.invlogit(predictor(X)), nu=pm.Gamma("precision", 4, 0.3), observed=given(y))


@model
def zero_inflated_poisson(n):
    rng, X, signal = covariates(n)
    y = rng.poisson(np.exp(1 + signal)) * (rng.random(n) < 0.7)
    pm.ZeroInflatedPoisson("y", pm.Beta("psi", 2, 2), pt.exp(predictor(X)), observed=given(y))


@model
def ordinal(n):
    rng, X, signal = covariates(n)
    y = np.digitize(rng.logistic(signal), [-1.5, -0.5, 0.5, 1.5])
    cuts = pm.Normal("cuts", [-1.5, -0.5, 0.5, 1.5], transform=pm.distributions.transforms.ordered)
    pm.OrderedLogistic("y", given(X) @ pm.Normal("slopes", shape=6), cuts, observed=given(y))


@model
def categorical(n):
    rng, X, _ = covariates(n)
    y = rng.multinomial(1, softmax(X[:, :4], axis=1)).argmax(axis=1)
    logits = pm.Normal("intercepts", shape=4) + given(X) @ pm.Normal("slopes", shape=(6, 4))
    pm.Categorical("y", p=pm.math.softmax(logits, axis=1), observed=given(y))


@model
def multinomial(n):
    rng, X, _ = covariates(n)
    p = pm.math.softmax(given(X) @ pm.ZeroSumNormal("slopes", shape=(6, 5)), axis=-1)
    pm.Multinomial("y", 20, p, observed=given(rng.multinomial(20, softmax(X[:, :5], axis=1))))


@model
def varying_intercepts_and_slopes(n):
    rng, X, signal = covariates(n, 1)
    county = given(rng.integers(85, size=n))
    a, b = (pm.Normal(f"mu_{v}") + pm.Exponential(f"sd_{v}", 1) * pm.Normal(f"z_{v}", shape=85) for v in "ab")
    pm.Normal(
        "y", a[county] + b[county] * given(X[:, 0]), pm.Exponential("sigma", 1), observed=given(rng.normal(signal))
    )


@model
def correlated_effects(n):
    rng, X, signal = covariates(n, 1)
    group = given(rng.integers(40, size=n))
    factor, _, _ = pm.LKJCholeskyCov("factor", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
    effects = pm.Normal("mean", shape=2) + (factor @ pm.Normal("z", shape=(2, 40))).T
    p = pm.math.invlogit(effects[group, 0] + effects[group, 1] * given(X[:, 0]))
    pm.Binomial("y", 10, p, observed=given(rng.binomial(10, expit(signal))))


@model
def item_response(n):
    rng = np.random.default_rng(0)
    person, item = given(rng.integers(n // 20, size=n)), given(rng.integers(30, size=n))
    ability, difficulty = pm.Normal("ability", shape=n // 20), pm.Normal("difficulty", 0, pm.HalfNormal("sd"), shape=30)
    logit = pm.LogNormal("discrimination", 0, 0.5, shape=30)[item] * (ability[person] - difficulty[item])
    pm.Bernoulli("y", logit_p=logit, observed=given(rng.binomial(1, 0.6, n)))


@model
def two_way_panel(n):
    y = np.random.default_rng(0).normal(size=(n // 20, 20))
    pm.Normal(
        "y",
        pm.Normal("unit", shape=(len(y), 1)) + pm.Normal("period", shape=20),
        pm.HalfNormal("sd"),
        observed=given(y),
    )


@model
def meta_analysis(n):
    rng = np.random.default_rng(0)
    effect = pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * pm.Normal("z", shape=n)
    pm.Normal("y", effect, given(rng.uniform(9, 18, n)), observed=given(rng.normal(8, 10, n)))


@model
def normal_mixture(n):
    rng = np.random.default_rng(0)
    mu = pm.Normal("mu", [-3, 0, 3], transform=pm.distributions.transforms.ordered)
    y = rng.normal(rng.choice([-3, 0, 3], n))
    pm.NormalMixture("y", pm.Dirichlet("w", np.ones(3)), mu, pm.HalfNormal("sigma", shape=3), observed=given(y))


@model
def poisson_mixture(n):
    rng = np.random.default_rng(0)
    components = [pm.Poisson.dist(pm.Gamma(f"rate_{mean}", mean, 1)) for mean in (2, 9)]
    pm.Mixture("y", pm.Dirichlet("w", np.ones(2)), components, observed=given(rng.poisson(rng.choice([2, 9], n))))


@model
def gaussian_process(n):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, (n, 1))
    covariance = pm.HalfNormal("eta") ** 2 * pm.gp.cov.Matern52(1, pm.Gamma("ell", 2, 1))
    pm.gp.Marginal(cov_func=covariance).marginal_likelihood(
        "y", given(x), given(rng.normal(np.sin(x[:, 0]))), pm.HalfNormal("sd")
    )


@model
def approximate_gaussian_process(n):
    rng = np.random.default_rng(0)
    x, covariance = rng.uniform(0, 10, (n, 1)), pm.HalfNormal("eta") ** 2 * pm.gp.cov.ExpQuad(1, pm.Gamma("ell", 2, 1))
    curve = pm.gp.HSGP(m=[20], c=1.5, cov_func=covariance).prior("curve", given(x))
    pm.Normal("y", curve, pm.HalfNormal("sd"), observed=given(rng.normal(np.sin(x[:, 0]))))


@model
def stochastic_volatility(n):
    returns = np.random.default_rng(0).standard_t(5, n)
    walk = pm.GaussianRandomWalk("walk", sigma=pm.Exponential("step", 10), init_dist=pm.Normal.dist(), shape=n)
    pm.StudentT("y", nu=pm.Exponential("nu", 0.1), lam=pt.exp(-2 * walk), observed=given(returns))


@model
def autoregression(n):
    y = np.convolve(np.random.default_rng(0).normal(size=n), [1, 0.6, 0.3], "same")
    rho, start = pm.Normal("rho", 0, 0.5, shape=3), pm.Normal.dist(shape=2)
    pm.AR("y", rho, sigma=pm.HalfNormal("sigma"), constant=True, init_dist=start, observed=given(y))


@model
def smoothing_with_scan(n):
    y = np.random.default_rng(0).normal(size=n).cumsum()
    levels = pytensor.scan(
        lambda seen, level, rate: level + rate * (seen - level),
        sequences=[pt.as_tensor(given(y[:-1]))],
        outputs_info=[pm.Normal("first")],
        non_sequences=[pm.Beta("rate", 2, 2)],
        return_updates=False,
    )
    pm.Normal("y", levels, pm.HalfNormal("sigma"), observed=given(y[1:]))
