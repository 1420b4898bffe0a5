"""Value and gradient of the defective-fraction Weibull likelihood."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt

import ofg
from benchmarks.timing import duration, print_row, race, seconds, warm_up
from examples.defective_circuits import compile_value_and_gradient, formula


def with_a_power(hours, failed, fraction, shape, scale, *, xp=pt):
    hazard = (hours / scale) ** shape
    log_density = xp.log(fraction * shape / scale) + (shape - 1) * xp.log(hours / scale) - hazard
    return xp.where(failed, log_density, xp.log1p(fraction * xp.expm1(-hazard))).sum()


def demo_in_jax(hours, failed, fraction, shape, scale):
    log_age = jnp.log(hours / scale)
    hazard = jnp.exp(shape * log_age)
    log_density = jnp.log(fraction * shape / scale) + (shape - 1) * log_age - hazard
    return jnp.where(failed, log_density, jnp.log1p(fraction * jnp.expm1(-hazard))).sum()


def make_rows(n):
    """Distinct times, a tenth of them failures, and parameters near the circuits' fit."""
    rng = np.random.default_rng(0)
    return [rng.uniform(0.1, 1370, n), rng.random(n) < 0.1, *map(np.array, (0.0067, 0.5, 28.0))]


def compile_in_jax(likelihood):
    def flat(*arguments):
        value, gradient = jax.value_and_grad(likelihood, argnums=(2, 3, 4))(*arguments)
        return value, *gradient

    jitted = jax.jit(flat)
    return lambda *arguments: jax.block_until_ready(jitted(*arguments))


def first_call(build, arguments):
    function = build()
    function(*arguments)
    return function


def main():
    warm_up()
    print_row("Formula", "Rows", "ofg", "Stock Numba", "JAX", "vs stock", "vs JAX", header=True)
    spellings = {
        "demo": (formula, demo_in_jax),
        "with a power": (with_a_power, partial(with_a_power, xp=jnp)),
    }
    for name, (in_pytensor, in_jax) in spellings.items():
        builders = {
            "ofg": partial(compile_value_and_gradient, ofg.op(in_pytensor)),
            "stock": partial(compile_value_and_gradient, in_pytensor),
            "jax": partial(compile_in_jax, in_jax),
        }
        built = {key: seconds(partial(first_call, build, make_rows(10))) for key, build in builders.items()}
        for n in (100, 4156, 100_000, 1_000_000):
            rows = make_rows(n)
            arguments = {"ofg": rows, "stock": rows, "jax": jax.device_put(rows)}
            report(name, f"{n:,}", race({key: partial(built[key][0], *arguments[key]) for key in built}))
        report(name, "first call", {key: elapsed for key, (_, elapsed) in built.items()})


def report(name, size, times):
    ratios = (f"{times[peer] / times['ofg']:.2f}x" for peer in ("stock", "jax"))
    print_row(name, size, *map(duration, times.values()), *ratios)
