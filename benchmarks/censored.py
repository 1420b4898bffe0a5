"""Log density and gradient of censored mixtures, through `pm.Model`."""

import logging
import subprocess
import sys
from functools import partial

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt

import ofg
from benchmarks.timing import duration, print_row, race, seconds, warm_up
from ofg.distributions import CensoredMixture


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
    likelihood(pm.Dirichlet("w", np.ones(k)), pm.Normal.dist, parameters, y, lower=-2.5, upper=2.3)


def experts(likelihood, n):
    rng = np.random.default_rng(0)
    X, lower, upper = rng.normal(size=(n, 4)), rng.uniform(-3, -1, n), rng.uniform(1, 3, n)
    y = rng.normal(X[:, 0] * rng.choice([-1, 0, 1], n), 1).clip(lower, upper)
    slopes, gates = (pm.Normal(name, rng.normal(0, 0.3, (4, 3))) for name in ("slopes", "gates"))
    parameters = X @ slopes, pm.HalfNormal("sigma", shape=3)
    likelihood(pt.special.softmax(X @ gates, -1), pm.Normal.dist, parameters, y, lower=lower, upper=upper)


def lifetimes(likelihood, n, family):
    rng = np.random.default_rng(0)
    upper = rng.uniform(1, 6, n)
    y = np.minimum(np.where(rng.random(n) < 0.5, 4 * rng.weibull(0.8, n), 3 * rng.weibull(2.5, n)), upper)
    parameters = pm.LogNormal("shape", np.log([0.8, 2.5]), 0.3), pm.LogNormal("scale", np.log([4, 3]), 0.3)
    likelihood(pm.Dirichlet("w", np.ones(2)), family, parameters, y, upper=upper)


weibull = partial(lifetimes, family=pm.Weibull.dist)
gamma = partial(lifetimes, family=lambda shape, scale: pm.Gamma.dist(shape, shape / scale))
MODELS = {
    "Normal, 3 components, 100,000 rows": partial(normal, n=100_000),
    "The same, 1,000 rows": partial(normal, n=1000),
    "Normal experts, 100,000 rows": partial(experts, n=100_000),
    "Weibull, 100,000 rows": partial(weibull, n=100_000),
    "Gamma, 100,000 rows": partial(gamma, n=100_000),
}


def first_gradient(model, likelihood, mode="NUMBA", switch=ofg.disable):
    """The function that PyMC's NUTS calls, after one call."""
    with switch(), pm.Model() as built:
        model(likelihood)
        function = built.logp_dlogp_function(ravel_inputs=True, mode=mode)
        function.set_extra_values({})
        point = pm.blocking.DictToArrayBijection.map(built.initial_point(random_seed=0)).data

    def call():
        return [np.asarray(result) for result in function(point)]

    call()
    return call


CONTENDERS = {
    "Class": (ours,),
    "Unchanged": (mixture_of_censored, "NUMBA", ofg.enable),
    "Stock Numba": (mixture_of_censored,),
    "Stock Numba, other spelling": (censored_of_mixture,),
    "Stock JAX": (mixture_of_censored, "JAX"),
}


def compare():
    print_row("Model", *CONTENDERS, "vs Numba", "vs JAX", header=True)
    for name in MODELS:
        # Stock has no JAX lowering for the loop in its gamma gradient, and would be borrowing ofg's.
        entered = {key: how for key, how in CONTENDERS.items() if not (name.startswith("Gamma") and "JAX" in key)}
        built = {key: seconds(partial(first_gradient, MODELS[name], *how)) for key, how in entered.items()}
        report(name, race({key: call for key, (call, _) in built.items()}, rounds=5, rtol=1e-6, atol=1e-6))
        report("  first gradient", {key: elapsed for key, (_, elapsed) in built.items()})


def report(name, times):
    slower = max(times["Class"], times["Unchanged"])
    peers = min(times["Stock Numba"], times["Stock Numba, other spelling"]), times.get("Stock JAX")
    cells = (duration(times[key]) if key in times else "fails" for key in CONTENDERS)
    print_row(name, *cells, *(f"{peer / slower:.1f}x" if peer else "" for peer in peers))


def sample():
    print_row("Normal, 2,000 rows", "Time", "Smallest bulk ESS", "ESS per second", header=True)
    for name, likelihood in {"Class": ours, "Stock": mixture_of_censored}.items():
        with pm.Model():
            normal(likelihood, 2000)
            run = partial(
                pm.sample, 500, tune=500, chains=2, cores=1, nuts_sampler="pymc", random_seed=0, progressbar=False
            )
            trace, elapsed = seconds(run)
        ess = min(float(values.min()) for values in az.ess(trace.posterior).data_vars.values())
        print_row(name, duration(elapsed), f"{ess:.0f}", f"{ess / elapsed:.1f}")


def measure(likelihood, n, k):
    """Run in a process of its own, whose peak memory is then this model's."""
    call = first_gradient(partial(normal, n=n, k=k), likelihood)
    with open("/proc/self/status") as status:
        (peak,) = (int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    print_row(likelihood.__name__, f"{n:,}", k, duration(race({"": call}, rounds=3)[""]), f"{peak / 1024:.0f} MB")


def scale():
    print_row("Normal", "Rows", "Components", "Gradient", "Peak memory of the process", header=True)
    sizes = ["ours, 100_000, 3", "ours, 1_000_000, 3", "ours, 100_000, 50", "mixture_of_censored, 1_000_000, 3"]
    for size in sizes:
        subprocess.run([sys.executable, "-c", f"from benchmarks.censored import *; measure({size})"], check=True)


def main():
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warm_up()
    for part in (compare, sample, scale):
        part()
        print()
