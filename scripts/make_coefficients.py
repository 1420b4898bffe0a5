"""Print backends/loops/simd/coefficients.py: the polynomials of the vector maths, fitted with mpmath.

Each polynomial is the Chebyshev interpolant of a kernel on its reduced range, which is within a small factor of
the best of its degree. Each ratio interpolates at nodes that are moved until its error is about level.

All inexact arithmetic is mpmath's, which is done in integers. The last digit of NumPy's `sin` or `power` depends
on the processor, and a node that moves by that much changes the digits of a coefficient.
"""

from itertools import accumulate, pairwise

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


def fit_ratio(kernel, end, degrees, spacing=lambda t: t):
    """Numerator and denominator for a kernel on [0, end], of least relative error. `spacing` warps [0, 1]."""
    n_terms = sum(degrees) + 1
    # A little off centre, since a kernel may be 0 / 0 in the very middle of its range.
    chebyshev = [mp.sinpi(mp.mpf(2 * k + 1) / (4 * n_terms)) ** 2 + 1e-15 for k in range(n_terms)]
    gaps = [high - low for low, high in pairwise([0, *chebyshev, 1])]
    for _ in range(6):
        *sums, total = accumulate(gaps)
        edges = [partial / total for partial in sums]
        nodes = [end * spacing(t) for t in edges]
        values = [kernel(x) for x in nodes]
        rows = [
            [x**k for k in range(degrees[0] + 1)] + [-y * x**k for k in range(1, degrees[1] + 1)]
            for x, y in zip(nodes, values, strict=True)
        ]
        solution = list(mp.lu_solve(mp.matrix(rows), mp.matrix(values)))
        above, below = solution[: degrees[0] + 1], [1, *solution[degrees[0] + 1 :]]
        middles = [(low + high) / 2 for low, high in pairwise(edges)]
        peaks = [end * spacing(t) for t in (mp.mpf(1e-9), *middles, 1 - mp.mpf(1e-9))]
        errors = [mp.polyval(above, x, asc=True) / mp.polyval(below, x, asc=True) / kernel(x) - 1 for x in peaks]
        gaps = [gap / mp.root(abs(error), 10) for gap, error in zip(gaps, errors, strict=True)]
    return above, below


def ratio_tables(name, comment, kernel, end, float64, float32, **options):
    fits = {
        np.float64: fit_ratio(kernel, end, float64, **options),
        np.float32: fit_ratio(kernel, end, float32, **options),
    }
    lines = ["", f"# {comment}", f"{name} = {{"]
    for dtype, parts in fits.items():
        lines.append(f'    "{dtype.__name__}": (')
        for part in parts:
            lines += ["        (", *(f"            {float(dtype(value))!r}," for value in part), "        ),"]
        lines.append("    ),")
    return [*lines, "}"]


def erf_kernel(z):
    return (mp.sqrt(z) / mp.erf(mp.sqrt(z)) - mp.sqrt(mp.pi) / 2) / z - 0.25


def erfcx_kernel(x):
    return (mp.sqrt(mp.pi) - (mp.exp(-x * x) / mp.erfc(x) - 1) / x) / 2


def sin_kernel(z):
    return mp.nsum(lambda n: -((-z) ** n) / mp.factorial(2 * n + 3), [0, 30])


def cot_kernel(z):
    return (mp.pi * mp.sqrt(z) * mp.cot(mp.pi * mp.sqrt(z)) / (1 - 4 * z) - 1) / z


def gammaln_kernel(u):
    t = u - 0.5
    return (t * (t - 1) / mp.loggamma(1 + t) - 1 / mp.euler) / t


def stirling_kernel(w):
    x = 1 / mp.sqrt(w)
    return (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x


def digamma_root():
    return mp.findroot(mp.digamma, 1.46)


def digamma_kernel(root):
    return lambda x: (x * mp.digamma(x) / (x - root) - 1 / root) / x


def digamma_tail_kernel(w):
    x = 1 / mp.sqrt(w)
    return (mp.log(x) - 0.5 / x - mp.digamma(x)) / w


def pieces(value, bits, n_pieces):
    """Floats that sum to the value. All but the last are so short that small multiples of them are exact."""
    heads = []
    for _ in range(n_pieces - 1):
        with mp.workprec(bits):
            heads.append(+value)
        value -= heads[-1]
    return [float(piece) for piece in (*heads, value)]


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
        *table("PI", "pi in pieces of 32 bits", float64=pieces(mp.pi, 32, 4)),
        *table(
            "SIN",
            "(sin(r) - r) / r**3 in z = r**2, for |r| <= pi / 2",
            float64=fit(sin_kernel, [0, 2.47], 8, np.float64),
            float32=fit(sin_kernel, [0, 2.47], 5, np.float32),
        ),
        *table(
            "DIGAMMA_ROOT",
            "The positive zero of digamma as a head and a remainder",
            float64=split(digamma_root(), 52, np.float64),
            float32=split(digamma_root(), 23, np.float32),
        ),
        "",
        "# The rest are ratios: a numerator, then a denominator.",
        *ratio_tables(
            "ERF",
            "(x / erf(x) - sqrt(pi) / 2) / z - 1 / 4 in z = x**2, for |x| <= 2.25",
            erf_kernel,
            mp.mpf(2.25) ** 2,
            (6, 7),
            (3, 4),
        ),
        *ratio_tables(
            "ERFCX",
            "(sqrt(pi) - (1 / erfcx(x) - 1) / x) / 2, for x >= 0",
            erfcx_kernel,
            4,
            (9, 10),
            (4, 5),
            spacing=lambda t: t / (1.02 - t),
        ),
        *ratio_tables(
            "COT",
            "(pi r cot(pi r) / (1 - 4 z) - 1) / z in z = r**2, for |r| <= 1 / 2",
            cot_kernel,
            0.25,
            (3, 4),
            (1, 2),
        ),
        *ratio_tables(
            "GAMMALN",
            "(t (t - 1) / gammaln(1 + t) - 1 / euler) / t in u = t + 1 / 2, for 0 <= u <= 3",
            gammaln_kernel,
            3,
            (8, 8),
            (3, 4),
        ),
        *ratio_tables(
            "STIRLING",
            "x times the error of Stirling's formula, in w = 1 / x**2, for x >= 3.5",
            stirling_kernel,
            mp.mpf(3.5) ** -2,
            (4, 4),
            (1, 1),
        ),
        *ratio_tables(
            "DIGAMMA",
            "(x digamma(x) / (x - root) - 1 / root) / x, for 0 <= x <= 3.5",
            digamma_kernel(digamma_root()),
            3.5,
            (7, 8),
            (3, 4),
        ),
        *ratio_tables(
            "DIGAMMA_TAIL",
            "(log(x) - 1 / (2 x) - digamma(x)) / w in w = 1 / x**2, for x >= 3.5",
            digamma_tail_kernel,
            mp.mpf(3.5) ** -2,
            (4, 4),
            (1, 1),
        ),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(render(), end="")
