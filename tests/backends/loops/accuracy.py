"""Measure the vector maths against mpmath. As a program, print the table in docs/numba.md."""

import sys
from functools import cache, partial

import mpmath as mp
import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.scan.utils import until

from tests.backends.loops.support import launcher


def log1mexp(x):
    return mp.log1p(-mp.exp(x)) if x < -1 else mp.log(-mp.expm1(x))


def erfcx(x):
    return mp.exp(x * x) * mp.erfc(x) if x < 1e9 else (1 - 0.5 / x**2) / (x * mp.sqrt(mp.pi))


def digamma(x):
    return mp.digamma(x) if x > 0 else mp.digamma(1 - x) - mp.pi * mp.cospi(x) / mp.sinpi(x)


def polygamma(n, x):
    if x > 0:
        return mp.polygamma(n, x)
    fraction = x - mp.floor(x)
    return mp.polygamma(n, fraction) - (-1) ** n * (mp.polygamma(n, mp.ceil(x) - x) - mp.polygamma(n, 1 - x))


def magnitude(name, x, exact):
    """What the error is measured against. Among the zeros on the negative axis, that is not the result alone."""
    if x < 0 and name in ("gammaln", "digamma"):
        return max(abs(exact), 1, digamma(1 - x) if name == "digamma" else 0)
    if x < 0 and name.startswith("polygamma"):
        return max(abs(exact), 24 * 2**5)
    return exact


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
    "erf": (pt.erf, mp.erf, (-800, 800)),
    "erfc": (pt.erfc, mp.erfc, (-800, 800)),
    "erfcx": (pt.erfcx, erfcx, (-800, np.inf)),
    "sin": (pt.sin, mp.sin, (-np.inf, np.inf)),
    "cos": (pt.cos, mp.cos, (-np.inf, np.inf)),
    "gammaln": (pt.gammaln, lambda x: mp.loggamma(x).real, (-1e5, np.inf)),
    "digamma": (pt.digamma, digamma, (-1e5, np.inf)),
    "trigamma": (partial(pt.polygamma, 1), partial(polygamma, 1), (-1e5, np.inf)),
    "polygamma(4, x)": (partial(pt.polygamma, 4), partial(polygamma, 4), (-1e5, np.inf)),
    "pow": (pt.pow, mp.power, (0, np.inf)),
}


@cache
def compile_in_loop(function, dtype, n_arguments=1, target=None, in_scan=False):
    """A scan's step has forms of its own for some functions, which take less time from argument to result."""
    inputs = [pt.vector(dtype=dtype) for _ in range(n_arguments)]

    def step(*row):  # with `until`, nothing moves out of the loop
        return function(*row), until(row[0] < row[0])

    kernel = launcher(
        inputs, [pytensor.scan(step, inputs, return_updates=False) if in_scan else function(*inputs)], target
    )
    assert not kernel.variants.plan.lane_calls
    assert bool(kernel.variants.plan.tile_loops) != in_scan
    return lambda *arrays: kernel(*arrays)[0]


def sample(name, dtype, size):
    """Points of every magnitude, with more where the reductions change case or cancel."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    lowest, highest = np.log(float(info.smallest_subnormal)), np.log(float(info.max))
    signs = rng.choice([-1, 1], size)
    near = signs * np.exp(rng.uniform(np.log(info.eps), 0, size))
    magnitudes = signs * np.exp(rng.uniform(lowest, highest, size))
    spread = [
        rng.uniform(-3, 3, size),
        rng.uniform(-8, 8, size),
        rng.uniform(-40, 40, size),
        rng.uniform(lowest - 1, highest + 1, size),
    ]
    if name in ("sin", "cos"):
        spread.append(np.round(np.exp(rng.uniform(0, 16, size))) * (np.pi / 2))
    x = np.concatenate([magnitudes, near, 1 + near, -1 + near, *spread]).astype(dtype)
    low, high = FUNCTIONS[name][2]
    x = x[(x > low) & (x < high)]
    if "gamma" in name:
        x = x[(x > 0) | (x != np.round(x))]
    if name != "pow":
        return [x]
    x = x[x != 1]
    # Exponents that send the result anywhere in its range are the hard ones.
    extreme = rng.uniform(lowest, highest, len(x)) / np.log(x.astype(float))
    return [x, np.where(rng.random(len(x)) < 0.7, extreme, rng.uniform(-5, 5, len(x))).astype(dtype)]


@mp.workprec(150)
def worst_error(name, dtype, size, target=None, in_scan=False):
    """The largest error, in units in the last place of the exact result."""
    function, reference, _ = FUNCTIONS[name]
    arguments, info = sample(name, dtype, size), np.finfo(dtype)
    worst, results = 0.0, compile_in_loop(function, dtype, len(arguments), target, in_scan)(*arguments)
    for got, *point in zip(results, *arguments, strict=True):
        exact = reference(*(mp.mpf(float(value)) for value in point))
        if abs(exact) > float(info.max):
            error = 0 if got == mp.sign(exact) * np.inf else np.inf
        else:
            scale = magnitude(name, mp.mpf(float(point[0])), exact)
            unit = max(mp.ldexp(1, mp.frexp(scale)[1] - info.nmant - 1) * (scale != 0), float(info.smallest_subnormal))
            error = float(abs(mp.mpf(float(got)) - exact) / unit) if np.isfinite(got) else np.inf
        worst = max(worst, error)
    return worst


if __name__ == "__main__":
    size = int(sys.argv[1]) if len(sys.argv) > 1 else 30_000
    print("| Function | float64 | float32 | In a scan: float64 | float32 |\n|---|---|---|---|---|")
    for name in FUNCTIONS:
        errors = (
            worst_error(name, dtype, size, in_scan=flag) for flag in (False, True) for dtype in ("float64", "float32")
        )
        print(f"| `{name}` | {' | '.join(f'{error:.2f}' for error in errors)} |")
