"""Log density and gradient of censored mixtures, through `pm.Model`."""

from functools import partial

import jax
import numpy as np
import pymc as pm
import pytensor.tensor as pt

import ofg
from benchmarks.models import gradient, prepared, warm_up
from benchmarks.ordinary_models import given
from benchmarks.results import row
from benchmarks.timing import race
from ofg.distributions import CensoredMixture

__all__ = ["CASES", "measure", "warm_up"]


def ours(w, family, parameters, observed, **limits):
    CensoredMixture("y", w, family(*parameters), observed=observed, **limits)


def mixture_of_censored(w, family, parameters, observed, **limits):
    components = [family(*(p[..., k] for p in parameters)) for k in range(parameters[-1].type.shape[-1])]
    pm.Mixture("y", w, [pm.Censored.dist(component, **limits) for component in components], observed=observed)


def censored_of_mixture(w, family, parameters, observed, **limits):
    pm.Censored("y", pm.Mixture.dist(w, family(*parameters)), observed=observed, **limits)


def normal(likelihood, n, k=3):
    rng, centres = np.random.default_rng(0), np.linspace(-2, 2, k)
    y = rng.normal(rng.choice(centres, n), 0.7).clip(-2.5, 2.3)
    parameters = pm.Normal("mu", centres, 0.5), pm.HalfNormal("sigma", shape=k)
    likelihood(pm.Dirichlet("w", np.ones(k)), pm.Normal.dist, parameters, given(y), lower=-2.5, upper=2.3)


def experts(likelihood, n):
    rng = np.random.default_rng(0)
    X, lower, upper = rng.normal(size=(n, 4)), rng.uniform(-3, -1, n), rng.uniform(1, 3, n)
    y = rng.normal(X[:, 0] * rng.choice([-1, 0, 1], n), 1).clip(lower, upper)
    slopes, gates = (pm.Normal(name, rng.normal(0, 0.3, (4, 3))) for name in ("slopes", "gates"))
    X, lower, upper = given(X), given(lower), given(upper)
    parameters = X @ slopes, pm.HalfNormal("sigma", shape=3)
    likelihood(pt.special.softmax(X @ gates, -1), pm.Normal.dist, parameters, given(y), lower=lower, upper=upper)


def lifetimes(likelihood, n, family):
    rng = np.random.default_rng(0)
    upper = rng.uniform(1, 6, n)
    y = np.minimum(np.where(rng.random(n) < 0.5, 4 * rng.weibull(0.8, n), 3 * rng.weibull(2.5, n)), upper)
    parameters = pm.LogNormal("shape", np.log([0.8, 2.5]), 0.3), pm.LogNormal("scale", np.log([4, 3]), 0.3)
    likelihood(pm.Dirichlet("w", np.ones(2)), family, parameters, given(y), upper=given(upper))


CASES = {
    "Normal, 3 components": normal,
    "Normal experts": experts,
    "Weibull, 2 components": partial(lifetimes, family=pm.Weibull.dist),
    "Gamma, 2 components": partial(lifetimes, family=lambda shape, scale: pm.Gamma.dist(shape, shape / scale)),
}


def start(likelihood, models, **options):
    call = gradient(models[likelihood], **options)
    return lambda: [np.asarray(result) for result in call()]  # which waits for JAX


def measure(name):
    spellings, sizes = (ours, mixture_of_censored, censored_of_mixture), {"small": 1000, "usual": 10**5, "large": 10**6}
    inputs = {size: {s: prepared(partial(CASES[name], s, n)) for s in spellings} for size, n in sizes.items()}
    peers = {
        "Mixture of Censored": partial(start, mixture_of_censored),
        "Censored Mixture": partial(start, censored_of_mixture),
    }
    # Stock has no JAX lowering for the loop in its gamma gradient, and would be borrowing ofg's.
    if not name.startswith("Gamma"):
        peers["Stock on JAX"] = partial(start, mixture_of_censored, mode="JAX")
    entries = {name: partial(start, ours)}
    if name.startswith("Normal, "):
        entries["The same, unchanged under `enable()`"] = partial(start, mixture_of_censored, switch=ofg.enable)
    figures = race(entries | peers, inputs, tolerance=1e-6, prepare=jax.devices)
    return [row(entry, "PyMC, `CensoredMixture`", figures, entry, peers, "Censored Mixture") for entry in entries]
