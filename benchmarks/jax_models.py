"""Log density and gradient as NumPyro and BlackJAX take them, with ofg and without."""

from functools import partial

import jax
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.sampling.jax import get_jaxified_logp

import ofg
from benchmarks import models, survival
from benchmarks.models import SIZES, prepared, warm_up
from benchmarks.results import row
from benchmarks.timing import race
from ofg.distributions import Censored

__all__ = ["CASES", "measure", "warm_up"]

_STEPS = 20  # in one call, as a sampler's loop is compiled too


def inspected(n, is_ours):
    """Lifetimes that are known to the nearest visit, for six visits after a late entry."""
    rng, true, eta = survival.predictor(n)
    entry = rng.uniform(0.1, 1, n)
    life = np.exp(true) * ((entry / np.exp(true)) ** 1.5 + rng.exponential(size=n)) ** (1 / 1.5)
    start, shape = entry + np.minimum(np.floor(life - entry), 6), survival.shape(1.5)
    has_failed = life < entry + 6
    if is_ours:
        end = np.where(has_failed, start + 1, np.inf)
        Censored("y", pm.Weibull.dist(shape, pt.exp(eta)), interval_end=end, truncation=(entry, None), observed=start)
    else:
        first, before, after = ((t / pt.exp(eta)) ** shape for t in (entry, start, start + 1))
        pm.Potential("y", first - before + has_failed * pt.log1mexp(before - after))


def unchanged(define):
    return lambda n, is_ours: define(n)


_EVERYDAY = ["Linear", "Logistic", "Gamma", "Ordinal", "Varying intercepts and slopes", "Normal mixture"]
CASES = {
    **{name: unchanged(models.CASES[name]) for name in [*_EVERYDAY, "Stochastic volatility", "Smoothing with scan"]},
    **{name: unchanged(survival.CASES[name]) for name in ["Censored Weibull", "Censored Normal"]},
    "Intervals and late entry": inspected,
}


def start(is_ours, cases):
    model, initial, point = cases[is_ours]
    info = pm.blocking.DictToArrayBijection.map(initial).point_map_info
    values = pm.blocking.DictToArrayBijection.rmap(pm.blocking.RaveledVars(point, info))
    with ofg.enable() if is_ours else ofg.disable():
        gradient = jax.value_and_grad(get_jaxified_logp(model))

    def step(state, _):
        logp, slopes = gradient(state[0])
        return ([x + 1e-12 * slope for x, slope in zip(state[0], slopes, strict=True)], logp, slopes), None

    walk = jax.jit(lambda point: jax.lax.scan(step, (point, 0.0, point), length=_STEPS)[0][1:])
    point = [jax.device_put(values[variable.name]) for variable in model.value_vars]
    return lambda: jax.block_until_ready(jax.tree.leaves(walk(point)))


def measure(name):
    inputs = {size: [prepared(partial(CASES[name], n, own)) for own in (False, True)] for size, n in SIZES.items()}
    figures = race({"JAX": partial(start, False), "ofg": partial(start, True)}, inputs, prepare=jax.devices)
    for own in figures.values():
        own.seconds = {size: seconds / _STEPS for size, seconds in own.seconds.items()}
    return [row(name, "PyMC on JAX", figures, "ofg", ["JAX"])]
