"""Measure the vector maths against mpmath. As a program, print the table in docs/numba.md."""

import sys

import mpmath as mp
import numpy as np
import pytensor.tensor as pt

import ofg
from tests.support import compile_graph, loops_of


def log1mexp(x):
    return mp.log1p(-mp.exp(x)) if x < -1 else mp.log(-mp.expm1(x))


# name: (PyTensor's function, mpmath's, the open domain of the first argument)
FUNCTIONS = {
    "exp": (pt.exp, mp.exp, (-800, 800)),
    "expm1": (pt.expm1, mp.expm1, (-800, 800)),
    "log": (pt.log, mp.log, (0, np.inf)),
    "log1p": (pt.log1p, mp.log1p, (-1, np.inf)),
    "log1mexp": (pt.log1mexp, log1mexp, (-800, 0)),
    "sigmoid": (pt.sigmoid, lambda x: 1 / (1 + mp.exp(-x)), (-800, 800)),
    "softplus": (pt.softplus, lambda x: mp.log1p(mp.exp(x)), (-800, 800)),
    "tanh": (pt.tanh, mp.tanh, (-800, 800)),
    "pow": (pt.pow, mp.power, (0, np.inf)),
}


def compile_in_loop(function, dtype, n_arguments=1):
    inputs = [pt.vector(dtype=dtype) for _ in range(n_arguments)]
    compiled = compile_graph(inputs, ofg.op(lambda *xs: function(*xs))(*inputs), "NUMBA")
    assert len(loops_of(compiled)) == 1
    return compiled


def sample(name, dtype, size):
    """Points of every magnitude, with more where the reductions change case or cancel."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    lowest, highest = np.log(float(info.smallest_subnormal)), np.log(float(info.max))
    signs = rng.choice([-1, 1], size)
    near = signs * np.exp(rng.uniform(np.log(info.eps), 0, size))
    magnitudes = signs * np.exp(rng.uniform(lowest, highest, size))
    spread = [
        rng.uniform(-3, 3, size),
        rng.uniform(-40, 40, size),
        rng.uniform(lowest - 1, highest + 1, size),
    ]
    x = np.concatenate([magnitudes, near, 1 + near, -1 + near, *spread]).astype(dtype)
    low, high = FUNCTIONS[name][2]
    x = x[(x > low) & (x < high)]
    if name != "pow":
        return [x]
    x = x[x != 1]
    # Exponents that send the result anywhere in its range are the hard ones.
    extreme = rng.uniform(lowest, highest, len(x)) / np.log(x.astype(float))
    return [x, np.where(rng.random(len(x)) < 0.7, extreme, rng.uniform(-5, 5, len(x))).astype(dtype)]


@mp.workprec(150)
def worst_error(name, dtype, size):
    """The largest error, in units in the last place of the exact result."""
    function, reference, _ = FUNCTIONS[name]
    arguments, info = sample(name, dtype, size), np.finfo(dtype)
    worst = 0.0
    for got, *point in zip(compile_in_loop(function, dtype, len(arguments))(*arguments), *arguments, strict=True):
        exact = reference(*(mp.mpf(float(value)) for value in point))
        if abs(exact) > float(info.max):
            error = 0 if got == np.inf else np.inf
        else:
            unit = max(mp.ldexp(1, mp.frexp(exact)[1] - info.nmant - 1), float(info.smallest_subnormal))
            error = float(abs(mp.mpf(float(got)) - exact) / unit) if np.isfinite(got) else np.inf
        worst = max(worst, error)
    return worst


if __name__ == "__main__":
    size = int(sys.argv[1]) if len(sys.argv) > 1 else 30_000
    print("| Function | float64 | float32 |\n|---|---|---|")
    for name in FUNCTIONS:
        print(f"| `{name}` | {worst_error(name, 'float64', size):.2f} | {worst_error(name, 'float32', size):.2f} |")
