"""Elementary functions on vectors, without branches or tables.

Numba has no vector maths library, and one call to the C library would make a whole loop scalar. These
give IEEE results for NaN, infinities, signed zeros and subnormals. LLVM merges the work that two of them
share on one argument, such as `exp` and `expm1`.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from ofg.backends.loops.simd.coefficients import EXP, LN2, LOG, LOG_TAIL
from ofg.backends.loops.simd.vectors import Operand, Vector, patched, where


def _format(x: Vector) -> tuple[int, int]:
    """The number of fraction bits, and the exponent's bias."""
    info = np.finfo(x.dtype)
    return info.nmant, info.maxexp - 1


def _estrin(x: Vector, terms: Sequence[Operand]) -> Vector:
    """Estrin's scheme: neighbours are paired, so that the longest chain grows with the logarithm of the degree."""
    level = [x.like(term) for term in terms]
    while len(level) > 1:
        pairs = [high.multiply_add(x, low) for low, high in zip(level[::2], level[1::2], strict=False)]
        level, x = pairs + level[2 * len(pairs) :], x * x
    return level[0]


def polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Horner's rule on the even and odd terms apart, which halves the chain of dependent operations."""
    if x.lanes.is_awaited:
        return _estrin(x, coefficients)
    square, halves = x * x, []
    for *lower, highest in (coefficients[0::2], coefficients[1::2]):
        total = x.like(highest)
        for coefficient in reversed(lower):
            total = total.multiply_add(square, x.lanes.coefficient(coefficient, x.dtype))
        halves.append(total)
    return halves[1].multiply_add(x, halves[0])


def _keep_sign(result: Vector, x: Vector) -> Vector:
    """For a function that has its argument's sign everywhere but, as computed, at -0.0."""
    return (result.bits | (x.bits & x.like(-0.0).bits)).view(x.dtype)


def _exp_limit(x: Vector) -> float:
    """Beyond this magnitude exp has underflowed or overflowed."""
    fraction_bits, bias = _format(x)
    return math.ceil((bias + fraction_bits + 1) * math.log(2))


def _exp_parts(x: Vector, correction: Vector | None = None) -> tuple[Vector, Vector, Vector]:
    """`q, a, b` with exp(x + correction) = (1 + q) * a * b.

    With x = k log(2) + r, q is expm1(r). 2**k is split into two normal numbers, so that the last
    multiplication alone overflows, or rounds to a subnormal.
    """
    (fraction_bits, bias), limit = _format(x), _exp_limit(x)
    x = where(x < -limit, -limit, x)
    x = where(x > limit, limit, x)
    # Adding this rounds to a whole number, and leaves k + 2 * bias in the lowest bits.
    shift = 1.5 * 2**fraction_bits + 2 * bias
    shifted = x.multiply_add(1 / math.log(2), shift)
    k, (ln2_head, ln2_rest) = shifted - shift, LN2[x.dtype.name]
    r = k.multiply_add(-ln2_head, x)
    r = k.multiply_add(-ln2_rest, r) if correction is None else r + k.multiply_add(-ln2_rest, correction)
    q = polynomial(r, EXP[x.dtype.name]).multiply_add(r * r, r)
    half = shifted.bits >> 1
    return q, (half << fraction_bits).view(x.dtype), ((shifted.bits - half) << fraction_bits).view(x.dtype)


def _nearest_power_of_two(x: Vector, factor: float = 1) -> tuple[Vector, Vector, Vector]:
    """`k, 2**k, r` with factor * x = k log(2) + r but for the rounding of log(2). 2**k must be a normal number."""
    fraction_bits, bias = _format(x)
    shift = 1.5 * 2**fraction_bits + bias
    shifted = x.multiply_add(factor / math.log(2), shift)
    k = shifted - shift
    return k, (shifted.bits << fraction_bits).view(x.dtype), k.multiply_add(-math.log(2), x * factor)


def _awaited_exp(x: Vector) -> Vector:
    """A third shorter in its longest chain, as only a result near either end of the range takes two scales."""
    (fraction_bits, bias), limit = _format(x), _exp_limit(x)
    k, scale, r = _nearest_power_of_two(where(x < -limit, -limit, x))
    lost = float(sum(map(Fraction, LN2[x.dtype.name])) - Fraction(float(x.dtype.type(math.log(2)))))
    q, correction = _estrin(r, [-0.0, 1, *EXP[x.dtype.name]]), k * -lost

    def scaled(scale: Vector) -> Vector:
        corrected = correction.multiply_add(scale, scale)
        return q.multiply_add(corrected, corrected)

    def near_the_ends() -> Vector:
        far = where(x < 0, x.like(2.0 ** -(bias // 2)), 2.0 ** (bias // 2))
        return where(x > limit, math.inf, scaled((scale.bits + x.like(1).bits - far.bits).view(x.dtype)) * far)

    edge = math.floor((bias - fraction_bits) * math.log(2))
    return patched(scaled(where(x < -edge, 0, scale)), (abs(x) > edge) & (x > -limit), near_the_ends)


def exp(x: Vector, correction: Vector | None = None) -> Vector:
    if x.lanes.is_awaited and x.lanes.target.has_fma and correction is None:
        return _awaited_exp(x)
    q, a, b = _exp_parts(x, correction)
    return q.multiply_add(a, a) * b


def expm1(x: Vector) -> Vector:
    (fraction_bits, bias), (q, a, b) = _format(x), _exp_parts(x)
    inverse_b = ((2 * bias << fraction_bits) - b.bits).view(x.dtype)
    return _keep_sign(q.multiply_add(a, a - inverse_b) * b, x)


def _log_parts(x: Vector, subnormal: Vector | None = None) -> tuple[Vector, Vector, Vector]:
    """`k, f` with x = 2**k * (1 + f) and 1 + f between sqrt(1/2) and sqrt(2), then k + bias as bits.

    `x` must be positive, and normal outside the lanes that `subnormal` marks.
    """
    fraction_bits, bias = _format(x)
    # Before AVX-512 there is no vector conversion from int64, so k's bits go under those of a large float.
    large = 2.0**fraction_bits
    excess = x.like(large + bias)
    if subnormal is not None:
        x, excess = where(subnormal, x * large, x), where(subnormal, excess + fraction_bits, excess)
    low, one = (int(np.array(value, x.dtype).view(f"u{x.dtype.itemsize}")) for value in (math.sqrt(0.5), 1))
    moved = x.bits + (one - low)
    exponent = moved >> fraction_bits
    f = ((moved & (1 << fraction_bits) - 1) + low).view(x.dtype) - 1
    return (exponent | x.like(large).bits).view(x.dtype) - excess, f, exponent


def _log_parts_of_any_size(x: Vector) -> tuple[Vector, Vector]:
    return _log_parts(x, subnormal=x < float(np.finfo(x.dtype).tiny))[:2]


def _log_from_parts(k: Vector, f: Vector, plus: float = 0) -> Vector:
    # With s = f / (2 + f), log(1 + f) = 2 s + s**3 P(s**2). As 2 s = f - s f, the exact f can lead the sum.
    s = f / (f + 2)
    z = s * s
    ln2_head, ln2_rest = LN2[f.dtype.name]
    series = polynomial(z, LOG[f.dtype.name])
    if f.lanes.is_awaited:  # two more operations, but off the longest chain
        small = (s * z).multiply_add(series, s.multiply_add(-f, k * ln2_rest))
        return (k.multiply_add(ln2_head, plus) if plus else k * ln2_head) + (f + small)
    small = s.multiply_add(z.multiply_add(series, -f), k * ln2_rest)
    return k.multiply_add(ln2_head, plus) + (f + small) if plus else k.multiply_add(ln2_head, f + small)


def _with_edges(k: Vector, x: Vector, pole: float = 0) -> Vector:
    """`k`, or log(x - pole) where that is not finite, and so is the whole of any sum that it goes into."""
    beyond = x - float(np.finfo(x.dtype).max)  # far below any k, unless x is inf or NaN
    k = where(x.equals(pole), -math.inf, where(k > beyond, k, beyond))
    return k.nan_where(x < pole)


def _is_unusual(x: Vector) -> Vector:
    """Anything but a positive normal number."""
    info = np.finfo(x.dtype)
    low, high = np.array([info.tiny, info.max]).view(x.bits.dtype).tolist()
    return x.bits - low > high - low


def _log_at_edges(x: Vector) -> Vector:
    """Right for zeros, negative numbers, infinities and NaN."""
    return where(x.equals(0), -math.inf, x).nan_where(x < 0)


def log(x: Vector, plus: float = 0) -> Vector:
    """`plus` is a small integer, which is added before the last rounding."""

    def unusual() -> Vector:
        is_subnormal = (x > 0) & (x < float(np.finfo(x.dtype).tiny))
        if x.lanes.is_awaited:  # any call, however rare, makes LLVM keep the loop's values on the stack
            return where(is_subnormal, _log_from_parts(*_log_parts_of_any_size(x), plus), _log_at_edges(x))
        return patched(_log_at_edges(x), is_subnormal, lambda: x.from_libm("log") + plus)

    return patched(_log_from_parts(*_log_parts(x)[:2], plus), _is_unusual(x), unusual)


def log1p(x: Vector) -> Vector:
    fraction_bits, bias = _format(x)
    rounded = x + 1
    k, f, exponent = _log_parts(rounded)
    # Put back what rounding 1 + x lost, scaled by 2**-k. That underflows only where it could not count.
    scale = ((2 * bias - exponent) << fraction_bits).view(x.dtype)
    usual = _keep_sign(_log_from_parts(k, (x - (rounded - 1)).multiply_add(scale, f)), x)

    def unusual() -> Vector:
        is_huge = (x > float(np.finfo(x.dtype).max) / 4) & (x < math.inf)
        return patched(_log_at_edges(rounded), is_huge, lambda: x.from_libm("log"))

    return patched(usual, _is_unusual(rounded * 2), unusual)


def exact_product(a: Vector, factor: Operand) -> tuple[Vector, Vector]:
    """The rounded product, and its rounding error."""
    b = a.like(factor)
    product = a * b
    if a.lanes.target.has_fma:
        return product, a.multiply_add(b, -product)
    half = _format(a)[0] // 2 + 1
    a_head, b_head = ((v.bits >> half << half).view(v.dtype) for v in (a, b))
    a_rest, b_rest = a - a_head, b - b_head
    return product, a_head * b_head - product + a_head * b_rest + a_rest * b_head + a_rest * b_rest


def _exact_sum(larger: Vector, smaller: Vector) -> tuple[Vector, Vector]:
    total = larger + smaller
    return total, smaller - (total - larger)


def _extended_log(x: Vector) -> tuple[Vector, Vector]:
    """log(x) as the sum of two float64, to about 63 bits: the exponent of a power may reach 745."""
    k, f = _log_parts_of_any_size(x)
    inverse = 1 / (f + 2)
    s = f * inverse
    sf, sf_error = exact_product(s, f)
    s_error = (f - (s + s) - sf - sf_error) * inverse

    # 2 s and (2 / 3) s**3 need both halves. The series' slope, 2 / (1 - z), carries the error of s.
    z, z_error = exact_product(s, s)
    cube, cube_error = exact_product(z, s)
    third, third_error = exact_product(cube, 2 / 3)
    ln2_head, ln2_rest = LN2["float64"]
    rest = z_error.multiply_add(s, cube_error).multiply_add(2 / 3, third_error)
    rest = (s_error + s_error).multiply_add(z.multiply_add(z, z) + 1, rest)
    rest = k.multiply_add(ln2_rest, rest)
    tail = z.multiply_add(polynomial(z, LOG_TAIL["float64"]), float(Fraction(2, 3) - Fraction(2 / 3)))

    head, first_error = _exact_sum(k * ln2_head, s + s)
    head, second_error = _exact_sum(head, third)
    head, rest = _exact_sum(head, cube.multiply_add(tail, rest + (first_error + second_error)))
    return _with_edges(head, x), rest


def log_of_base(x: Vector) -> Vector:
    """log(x) at almost no cost where a float64 power of x is also taken, as in that power's gradient."""
    return _with_edges(_extended_log(abs(x))[0], x)


def power(x: Vector, y: Vector) -> Vector:
    base = abs(x)
    if x.dtype == np.float32:
        magnitude = exp(y.astype("float64") * log(base.astype("float64"))).astype(x.dtype)
    else:
        head, rest = _extended_log(base)
        exponent, error = exact_product(head, y)
        magnitude = exp(exponent, where(abs(exponent) < _exp_limit(x), y.multiply_add(rest, error), 0))

    # The cases of C's pow. An infinite y counts as an even integer.
    whole = y.intrinsic("floor").equals(y)
    odd = whole & ((y * 0.5).intrinsic("floor") * 2).differs(y)
    one = y.equals(0) | x.equals(1) | (base.equals(1) & whole)
    magnitude = where(one, 1, magnitude)
    result = where(odd, magnitude.intrinsic("copysign", x), magnitude)
    return where((x < 0) & (x > -math.inf) & ~whole, math.nan, result)


def inverse_root_cubed(x: Vector) -> Vector:
    """x ** -1.5, which is in the derivative of every 1 / sqrt(x), and shares its work."""
    return where(x.equals(-math.inf), 0, 1 / x.intrinsic("sqrt") / x)


def divider(divisor: Vector) -> tuple[Vector, Vector, Vector]:
    """`head, rest, is_safe`: where safe, `x * head + x * rest` in one rounding is x / divisor to 0.501 ULP.

    So a quotient that is a float comes out exactly. Both parts have the divisor's sign and are not zero, which
    keeps infinities and signed zeros right.
    """
    rounded = 1 / divisor
    head = (rounded.bits - (divisor.multiply_add(rounded, -1) >= 0).astype(rounded.bits.dtype)).view(divisor.dtype)
    limit = 2.0 ** (_format(divisor)[1] // 2)
    return head, (-divisor).multiply_add(head, 1) * rounded, (abs(divisor) < limit) & (abs(divisor) > 1 / limit)


def sigmoid(x: Vector) -> Vector:
    small = exp(-abs(x))
    return where(x >= 0, 1, small) / (small + 1)


def softplus(x: Vector) -> Vector:
    # 1 + small is between 1 and 2, so its logarithm needs no special cases, and one comparison to reduce it.
    small = exp(-abs(x))
    is_halved = small > math.sqrt(2) - 1
    f = where(is_halved, small.multiply_add(0.5, -0.5), small)
    return where(x < 0, 0, x) + _log_from_parts(where(is_halved, x.like(1), 0), f)


def log1mexp(x: Vector) -> Vector:
    """log(1 - exp(x)), in whichever form does not cancel."""
    return where(x < -math.log(2), log1p(-exp(x)), log(-expm1(x)))


def tanh(x: Vector) -> Vector:
    # With exp(-2 |x|) = (1 + q) * scale. What rounding log(2) loses shrinks with the scale, and so never counts.
    _, scale, r = _nearest_power_of_two(where(abs(x) > 20, 20, abs(x)), -2)
    q = polynomial(r, EXP[x.dtype.name]).multiply_add(r * r, r)
    return (q.multiply_add(scale, scale - 1) / q.multiply_add(scale, scale + 1)).intrinsic("copysign", x)
