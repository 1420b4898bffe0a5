"""Gradients of indexings and splits, on 1,000,000 elements of unknown length."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytensor
import pytensor.tensor as pt

import ofg
from benchmarks.timing import duration, print_row, race

N = 1_000_000
QUARTERS = [N // 4] * 4
READS = {
    "`x[1:][-1]`": lambda x: x[1:][-1],
    "A chain of five": lambda x: x[1:][:-1][::2][1:][-1],
    "16 scalar reads through slices": lambda x: sum(x[k:][k] ** 2 for k in range(1, 17)),
}


def two_pieces(split, x):
    pieces = split(x)
    return (pieces[0] ** 2).sum() + (pieces[2] ** 2).sum()


def compile_gradient(cost):
    x = pt.dvector()
    return pytensor.function([x], [pytensor.grad(cost(x), x)], mode="NUMBA")


def compare(name, ours, stock, in_jax, point, fill):
    with ofg.enable():
        calls = {"ofg": partial(compile_gradient(ours), point)}
    calls["stock"] = partial(compile_gradient(stock), point)
    jitted, on_device = jax.jit(jax.grad(in_jax)), jnp.asarray(point)
    calls["jax"] = lambda: [jitted(on_device).block_until_ready()]
    times = race(calls, unchecked={"fill": fill})
    print_row(name, *(f"{duration(times[key])} ({times[key] / times['fill']:.2f} fills)" for key in calls))


def main():
    x, point = pt.dvector(), np.random.default_rng(0).normal(size=N)
    fill = partial(pytensor.function([x], pt.zeros_like(x), mode="NUMBA"), point)
    print_row("Gradient of", "ofg", "Stock Numba", "JAX", header=True)
    for name, cost in READS.items():
        compare(name, cost, cost, cost, point, fill)
    splits = [lambda v: ofg.split(v, QUARTERS), lambda v: pt.split(v, QUARTERS), lambda v: jnp.split(v, 4)]
    compare("Two pieces of a four-way split", *(partial(two_pieces, split) for split in splits), point, fill)
