"""Print backends/numba/coefficients.py: the polynomials of the vector maths, fitted with mpmath.

Each is the Chebyshev interpolant of a kernel on its reduced range, which is within a small factor of the
best polynomial of its degree.
"""

import mpmath as mp
import numpy as np


def exp_kernel(r):
    """exp(r) = 1 + r + r**2 * kernel(r)."""
    return mp.nsum(lambda n: r**n / mp.factorial(n + 2), [0, 40])


def log_kernel(skipped):
    """log((1 + s) / (1 - s)) is the sum of 2 * s**(2n + 1) / (2n + 1). This is its tail, in z = s**2."""
    return lambda z: mp.nsum(lambda n: 2 * z**n / (2 * (n + skipped) + 1), [0, 40])


def fit(kernel, interval, n_terms, dtype):
    highest_first = mp.chebyfit(kernel, interval, n_terms, asc=False)
    return [float(dtype(coefficient)) for coefficient in reversed(highest_first)]


def split(value, bits, dtype):
    """A head of so few bits that its product with any exponent is exact, and the rest."""
    head = mp.floor(value * 2**bits) / 2**bits
    return [float(head), float(dtype(value - head))]


def table(name, comment, **by_dtype):
    lines = ["", f"# {comment}", f"{name} = {{"]
    for dtype, values in by_dtype.items():
        lines += [f'    "{dtype}": (', *(f"        {value!r}," for value in values), "    ),"]
    return [*lines, "}"]


@mp.workdps(60)
def render():
    half_ln2, largest_z = mp.log(2) / 2, (3 - 2 * mp.sqrt(2)) ** 2
    exp_range, log_range = [-half_ln2, half_ln2], [0, largest_z]
    lines = [
        '"""Constants of the vector maths, lowest order first. Written by scripts/make_coefficients.py."""',
        *table(
            "LN2",
            "log(2) as a short head and a remainder",
            float64=split(mp.log(2), 40, np.float64),
            float32=split(mp.log(2), 15, np.float32),
        ),
        *table(
            "EXP",
            "(exp(r) - 1 - r) / r**2, for |r| <= log(2) / 2",
            float64=fit(exp_kernel, exp_range, 10, np.float64),
            float32=fit(exp_kernel, exp_range, 6, np.float32),
        ),
        *table(
            "LOG",
            "(log((1 + s) / (1 - s)) - 2 * s) / s**3 in z = s**2, for |s| <= 3 - 2 * sqrt(2)",
            float64=fit(log_kernel(1), log_range, 7, np.float64),
            float32=fit(log_kernel(1), log_range, 3, np.float32),
        ),
        *table(
            "LOG_TAIL",
            "The same less its first term, 2 / 3, and divided by z",
            float64=fit(log_kernel(2), log_range, 8, np.float64),
        ),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(render(), end="")
