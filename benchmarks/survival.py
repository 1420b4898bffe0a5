"""Log density and gradient of censored and truncated regressions on one family, through `pm.Model`."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import ofg
from benchmarks.models import SIZES, gradient, prepared, warm_up
from benchmarks.ordinary_models import given
from benchmarks.results import row
from benchmarks.timing import race
from ofg.distributions import Censored, define_family

__all__ = ["CASES", "measure", "warm_up"]


def predictor(n):
    """A generator, the true linear predictor on three covariates, and the model's."""
    rng = np.random.default_rng(0)
    X, slopes = rng.normal(size=(n, 3)), np.array([0.3, -0.2, 0.1])
    return rng, 1 + X @ slopes, pm.Normal("intercept", 1, 1) + given(X) @ pm.Normal("slopes", slopes, 1)


def shape(median):
    return pm.LogNormal("shape", np.log(median), 0.5)


def censored(rng, dist, draws):
    """Each row has a limit of its own, which about a third of them reach."""
    upper = rng.permutation(np.quantile(draws, rng.uniform(0.35, 0.98, len(draws)), method="nearest"))
    pm.Censored("y", dist, upper=given(upper), observed=given(np.minimum(draws, upper)))


def weibull(n):
    rng, true, eta = predictor(n)
    censored(rng, pm.Weibull.dist(shape(1.5), pt.exp(eta)), np.exp(true) * rng.weibull(1.5, n))


def normal(n):
    rng, true, eta = predictor(n)
    censored(rng, pm.Normal.dist(eta, shape(1)), rng.normal(true))


def gamma(n):
    rng, true, eta = predictor(n)
    censored(rng, pm.Gamma.dist(alpha := shape(2.5), alpha / pt.exp(eta)), rng.gamma(2.5, np.exp(true) / 2.5))


def negative_binomial(n):
    rng, true, eta = predictor(n)
    draws = rng.negative_binomial(4, 4 / (4 + np.exp(true)))
    censored(rng, pm.NegativeBinomial.dist(mu=pt.exp(eta), alpha=shape(4)), draws)


def student_t(n):
    rng, true, eta = predictor(n)
    censored(rng, pm.StudentT.dist(shape(5), mu=eta, sigma=pm.LogNormal("sigma")), true + rng.standard_t(5, n))


def truncated_normal(n):
    rng, true, eta = predictor(n)
    pm.TruncatedNormal("y", eta, shape(1), lower=0, observed=given(abs(rng.normal(true))))


def hurdle(n):
    rng, true, eta = predictor(n)
    y = np.where(rng.random(n) < 0.3, 0, 1 + rng.poisson(np.exp(true)))
    pm.HurdleNegativeBinomial("y", pm.Beta("psi", 2, 2), mu=pt.exp(eta), alpha=shape(4), observed=given(y))


def probit(n):
    rng, true, eta = predictor(n)
    cutpoints = pm.Normal("cutpoints", edges := np.arange(4.0) - 0.5, transform=pm.distributions.transforms.ordered)
    pm.OrderedProbit("y", eta, cutpoints, observed=given(np.searchsorted(edges, rng.normal(true))), compute_p=False)


def late_entry(n, family=None):
    """Stock's spelling, or ours with that family."""
    rng, true, eta = predictor(n)
    entry = rng.uniform(0.1, 1, n)
    upper = entry + rng.uniform(1, 6, n)
    y = np.minimum(np.exp(true) * ((entry / np.exp(true)) ** 1.5 + rng.exponential(size=n)) ** (1 / 1.5), upper)
    life = (family or pm.Weibull).dist(shape(1.5), pt.exp(eta))
    if family:
        Censored("y", life, event=given(y < upper), truncation=(given(entry), None), observed=given(y))
    else:
        pm.Censored("y", pm.Truncated.dist(life, lower=given(entry)), upper=given(upper), observed=given(y))


def own_weibull():
    def logccdf(x, alpha, scale):
        return -pt.exp(alpha * (pt.log(x) - pt.log(scale)))

    def logp(x, alpha, scale):
        return pt.log(alpha) - pt.log(x) + alpha * (pt.log(x) - pt.log(scale)) + logccdf(x, alpha, scale)

    return define_family("OwnWeibull", logp, logccdf=logccdf, support=(0, None), positive=["alpha", "scale"])


CASES = {
    "Censored Weibull": weibull,
    "Censored Normal": normal,
    "Censored Gamma": gamma,
    "Censored NegativeBinomial": negative_binomial,
    "Censored StudentT": student_t,
    "TruncatedNormal": truncated_normal,
    "HurdleNegativeBinomial": hurdle,
    "OrderedProbit": probit,
    "Late entry": late_entry,
}


def start(spelling, models, **options):
    return gradient(models[spelling], **options)


def measure(name):
    spellings, entries = {None: CASES[name]}, {name: partial(start, None, switch=ofg.enable)}
    if name == "Late entry":
        families = {"The same, as `Censored`": pm.Weibull, "The same, by `define_family`": own_weibull()}
        spellings |= {title: partial(late_entry, family=family) for title, family in families.items()}
        entries |= {title: partial(start, title) for title in families}
    inputs = {size: {key: prepared(partial(add, n)) for key, add in spellings.items()} for size, n in SIZES.items()}
    figures = race(entries | {"Stock": partial(start, None)}, inputs, tolerance=1e-6)
    return [row(entry, "PyMC, one family", figures, entry, ["Stock"]) for entry in entries]
