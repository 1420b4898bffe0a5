"""Trigonometric, error and gamma functions on vectors.

Where a function has two forms, a vector skips the one that none of its lanes needs. Most forms are a simple
leading term plus a ratio of polynomials, which keeps the ratio's rounding errors from counting in full.
"""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ofg.backends.loops.simd import coefficients as fitted
from ofg.backends.loops.simd.elementary import exact_product, exp, log, polynomial
from ofg.backends.loops.simd.vectors import MutableVector, Vector, patched, where

_HALF_ROOT_PI = 0.886226925452758  # math.sqrt(math.pi) / 2 is one unit too low
_ERF_EDGE = 2.25
_GAMMA_EDGE = 3.5
_BERNOULLI = list(
    map(Fraction, ["1/6", "-1/30", "1/42", "-1/30", "5/66", "-691/2730", "7/6", "-3617/510", "43867/798"])
)


def _parts(x: Vector, table: Mapping[str, Sequence[Sequence[float]]]) -> tuple[Vector, Vector]:
    above, below = table[x.dtype.name]
    return polynomial(x, above), polynomial(x, below)


def _ratio(x: Vector, table: Mapping[str, Sequence[Sequence[float]]]) -> Vector:
    above, below = _parts(x, table)
    return above / below


def _sine(x: Vector, quarter_turns: int) -> Vector:
    """sin(|x| + quarter_turns * pi / 2), for |x| below a million. The reduction is in float64."""
    wide, shift = abs(x).astype("float64"), 1.5 * 2**52
    shifted = (wide * (1 / math.pi) + quarter_turns / 2 if quarter_turns else wide * (1 / math.pi)) + shift
    half_turns = shifted - shift - quarter_turns / 2
    for piece in fitted.PI["float64"][: 3 if x.dtype == np.float32 else 4]:
        wide = half_turns.multiply_add(-piece, wide)
    r = (wide.bits ^ shifted.bits << 63).view("float64").astype(x.dtype)
    z = r * r
    return polynomial(z, fitted.SIN[x.dtype.name]).multiply_add(z * r, r)


def sin(x: Vector) -> Vector:
    signed = (_sine(x, 0).bits ^ (x.bits & x.like(-0.0).bits)).view(x.dtype)
    return patched(signed, abs(x) > 1e6, lambda: x.from_libm("sin"))


def cos(x: Vector) -> Vector:
    return patched(_sine(x, 1), abs(x) > 1e6, lambda: x.from_libm("cos"))


def _scaled_tail(x: Vector, factor: Vector | None = None) -> Vector:
    """`factor * erfcx(x)` for x >= 0. The reciprocal of erfcx is 1 + x (sqrt(pi) - h), halved so as not to overflow."""
    far = 1e18 if x.dtype == np.float64 else 2e7
    slope = _HALF_ROOT_PI - _ratio(where(x > far, far, x), fitted.ERFCX)
    return (0.5 if factor is None else factor * 0.5) / x.multiply_add(slope, 0.5)


def _exp_of_square(x: Vector, sign: int) -> Vector:
    """With the rounding error of the square, which exp would magnify."""
    size = where(abs(x) > 30, 30, abs(x))
    return exp(*exact_product(size * sign, size))


def erfc(x: Vector) -> Vector:
    tail = _scaled_tail(abs(x), _exp_of_square(x, -1))
    return where(x < 0, 2 - tail, tail)


def erfcx(x: Vector) -> Vector:
    tail = _scaled_tail(abs(x))
    return patched(tail, x < 0, lambda: _exp_of_square(x, 1) * 2 - tail, is_rare=False)


def erf(x: Vector) -> Vector:
    z = x * x
    above, below = _parts(z, fitted.ERF)
    central = x * below / below.multiply_add(z.multiply_add(0.25, _HALF_ROOT_PI), above * z)
    return patched(central, z > _ERF_EDGE**2, lambda: (1 - _scaled_tail(abs(x), exp(-z))).intrinsic("copysign", x))


def _either(x: Vector, is_small: Vector, small: Any, large: Any) -> Vector:
    return patched(patched(x, is_small, small, is_rare=False), ~is_small, large, is_rare=False)


def gammaln(x: Vector) -> Vector:
    def small() -> Vector:
        # gammaln(1 + t) has zeros at t = 0 and 1. Below 1 / 2, gammaln(x) = gammaln(1 + x) - log(x).
        t = where(x < 0.5, x, x - 1)
        zeros = t.multiply_add(t, -t) if x.lanes.target.has_fma else t * (t - 1)
        near = zeros / _ratio(t + 0.5, fitted.GAMMALN).multiply_add(t, 1 / np.euler_gamma) + 0
        return patched(near, x < 0.5, lambda: near - log(x), is_rare=False)

    def stirling() -> Vector:
        inverse = 1 / x
        correction = _ratio(inverse * inverse, fitted.STIRLING).multiply_add(inverse, math.log(2 * math.pi) / 2 - 0.5)
        return (x - 0.5).multiply_add(log(x, plus=-1), correction)

    # The zeros on the negative axis each need an expansion of their own, which the C library has.
    return patched(_either(x, x < _GAMMA_EDGE, small, stirling), x < 0, lambda: x.from_libm("lgamma"))


def digamma(x: Vector) -> Vector:
    size = where(x < 0, 1 - x, x)

    def small() -> Vector:
        head, rest = fitted.DIGAMMA_ROOT[x.dtype.name]
        return _ratio(size, fitted.DIGAMMA).multiply_add(size, 1 / (head + rest)) * (size - head - rest) / size

    def asymptotic() -> Vector:
        inverse = 1 / size
        return log(size) - _ratio(inverse * inverse, fitted.DIGAMMA_TAIL).multiply_add(inverse, 0.5) * inverse

    def reflected() -> Vector:
        # digamma(x) = digamma(1 - x) - pi cot(pi x), and the cotangent has period 1.
        r = x - x.intrinsic("rint")
        # pi cot(pi r) = 1 / r - 4 r + a small rest, which takes in the rounding error of 1 / r.
        inverse = 1 / r
        product, error = exact_product(inverse, r)
        lost = where(abs(r) > 1e-10, (1 - product - error) * inverse, 0)
        rest = (r * 4).multiply_add(r, -1).multiply_add(_ratio(r * r, fitted.COT) * r, -lost)
        return where(r.equals(0), math.nan, (r * 4 - inverse + positive) + rest)

    positive = _either(x, size < _GAMMA_EDGE, small, asymptotic)
    return patched(positive, x < 0, reflected)


def _factorial_over_power(n: Vector, x: Vector) -> Vector:
    """n! / x**(n + 1), a factor at a time, so that neither overflows by itself."""
    inverse = 1 / x
    result, k = MutableVector(inverse), MutableVector(x.like(1))
    with x.lanes.code.while_(lambda: (k.get() <= n).any()):
        result.set(where(k.get() <= n, result.get() * (k.get() * inverse), result.get()))
        k.set(k.get() + 1)
    return result.get()


def _zeta_sum(n: Vector, x: Vector) -> Vector:
    """n! times the sum of (x + k)**-(n + 1) over k >= 0, for x >= 0: the first terms, then Euler and Maclaurin's."""
    total, y, edge = MutableVector(x.like(0)), MutableVector(x), n.multiply_add(1.25, 10)
    with x.lanes.code.while_(lambda: (y.get() < edge).any()):
        is_near = y.get() < edge
        total.set(total.get() + where(is_near, _factorial_over_power(n, y.get()), 0))
        y.set(where(is_near, y.get() + 1, y.get()))
    square, series = 1 / (y.get() * y.get()), x.like(0)
    for j, number in reversed(list(enumerate(_BERNOULLI, start=1))):
        series = ((n + 2 * j) * (n + (2 * j + 1)) * square).multiply_add(series, float(number / math.factorial(2 * j)))
    correction = n * ((n + 1) * square).multiply_add(series, 0.5 / y.get())
    leading = _factorial_over_power(n - 1, y.get())
    return total.get() + leading.multiply_add(correction, leading)


def polygamma(order: Vector, given: Vector) -> Vector:
    """In float64. As in SciPy, an order above 170 overflows, and a negative one gives NaN."""
    x, wanted = given.astype("float64"), order.astype("float64")
    n = where((wanted >= 1) & (wanted <= 170), wanted, 1)
    sign = where(((wanted * 0.5).intrinsic("floor") * 2).equals(wanted), x.like(-1), 1)

    def reflected() -> Vector:
        # The terms below zero are those of a sum that starts at 1 - fraction, less those from 1 - x on.
        fraction, sums = x - x.intrinsic("floor"), MutableVector(x.like(0))
        with x.lanes.code.loop(3) as part:
            which = x.lanes.of_int(part, "int64")
            start = where(which.equals(0), x.intrinsic("ceil") - x, where(which.equals(1), fraction, 1 - x))
            weight = where(which.equals(0), sign, where(which.equals(1), 1, -sign))
            sums.set(_zeta_sum(n, abs(start)).multiply_add(weight, sums.get()))
        return where(x.equals(x.intrinsic("floor")), math.inf, sums.get())

    result = patched(_zeta_sum(n, abs(x)), x < 0, reflected)
    result = (where(wanted > 170, math.inf, result) * sign).nan_where(wanted < 0)
    return patched(result, wanted.equals(0), lambda: digamma(x)).astype(given.dtype)
