"""The tails of the normal, Wald, gamma, beta and Student distributions, in log space.

Each function gives `log P(X <= x), log P(X > x)`. It computes the tail on the far side of x from the bulk
directly, and the other from that. Arguments are float64. Untaken branches may be NaN, so differentiate these
through `with_finite_slopes`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt

from ofg.autodiff.api import jvp
from ofg.composite.decorator import op
from ofg.gradients.likelihoods.fractions import beta_fraction_levels, gamma_fraction_level, gamma_series_ratio
from ofg.gradients.likelihoods.series import Jet, series

type Tails = tuple[Any, Any]

_ROOT_2PI = math.sqrt(2 * math.pi)


def _both(direct: Any, is_upper: Any) -> Tails:
    other = pt.log1mexp(direct)
    return pt.switch(is_upper, other, direct), pt.switch(is_upper, direct, other)


def tails_at(probability: Any) -> Tails:
    """Those at this probability's quantile."""
    probability = probability.astype("float64")
    return pt.log(probability), pt.log1p(-probability)


def normal_tails(z: Any) -> Tails:
    return _log_normal_cdf(z), _log_normal_cdf(-z)


def normal_parts(z: Any) -> tuple[Any, Any]:
    """Two factors of the smaller tail. Only the second can underflow."""
    return pt.erfcx(abs(z) * math.sqrt(0.5)) / 2, pt.exp(z * z * -0.5)


@op(inline=True)
def _log_normal_cdf(z: Any) -> Any:
    scaled, decay = normal_parts(z)
    return pt.switch(z < 0, pt.log(scaled) - z * z / 2, pt.log1p(-scaled * decay))


@_log_normal_cdf.pushforward
def _log_normal_cdf_pushforward(inputs: list[Any], tangents: list[Any]) -> Any:
    return _density_over_cdf(inputs[0]) * tangents[0]


@op(inline=True)
def _density_over_cdf(z: Any) -> Any:
    scaled, decay = normal_parts(z)
    return pt.switch(z < 0, 1, decay) / (_ROOT_2PI * pt.switch(z < 0, scaled, 1 - scaled * decay))


@_density_over_cdf.pushforward
def _density_over_cdf_pushforward(inputs: list[Any], tangents: list[Any]) -> Any:
    (z,), ratio = inputs, _density_over_cdf(inputs[0])
    # z + ratio cancels far below zero, where it is Laplace's fraction 1 / (|z| + 2 / (|z| + 3 / ...)).
    excess = 0
    for k in range(8, 0, -1):
        excess = k / (excess - z)
    return -ratio * pt.switch(z < -25, excess, z + ratio) * tangents[0]


def half_normal_tails(z: Any) -> Tails:
    is_upper = z > 1
    return _both(pt.switch(is_upper, _log_normal_cdf(-z) + math.log(2), pt.log(pt.erf(z * math.sqrt(0.5)))), is_upper)


def wald_tails(x: Any, mu: Any, lam: Any) -> Tails:
    """P(X <= x) = Phi(a) + exp(2 lam / mu) Phi(-b). As b**2 - a**2 = 4 lam / mu, both terms share the density at a."""
    root = pt.sqrt(lam / x)
    a, b, is_upper = root * (x / mu - 1), root * (x / mu + 1), x > mu
    near, far = (1 / _density_over_cdf(z) for z in (pt.switch(is_upper, -a, a), -b))  # Mills' ratios
    # Far out those are 1 / a and 1 / b, whose difference would cancel.
    total = pt.switch(is_upper, pt.switch(a > 1e4, 2 * root / (a * b), near - far), near + far)
    return _both(pt.log(total / _ROOT_2PI) - a * a / 2, is_upper)


def _fraction(numerator: Jet, denominator: Jet) -> Callable[[Jet], tuple[Jet, Jet]]:
    """A continued fraction 1 / (1 + d1 / (1 + d2 / ...)) is a series (Euler), in which d gives this ratio."""

    def ratio(last: Jet) -> tuple[Jet, Jet]:
        carried = numerator * (last + 1)
        return -carried, denominator + carried

    return ratio


def _gamma_step(k: Any, a: Jet, x: Jet, side: Jet) -> list[Callable[[Jet], Jet]]:
    """Legendre's continued fraction for the upper tail, or the power series for the lower."""
    is_upper, (numerator, before, after) = side.parts[0] > 0, gamma_fraction_level(k, a, x)
    fraction, lower = _fraction(numerator, before * after), gamma_series_ratio(k, a, x)

    def ratio(last: Jet) -> Jet:
        above, below = fraction(last)
        return above.where(is_upper, lower[0]) / below.where(is_upper, lower[1])

    return [ratio]


def _summed_gamma_factor(a: Any, x: Any, is_upper: Any) -> Any:
    """The chosen tail's integral, over x**a exp(-x)."""
    return series(_gamma_step, a, x, is_upper.astype("float64")) / pt.switch(is_upper, x + 1 - a, a)


_gamma_factor = op(_summed_gamma_factor, inline=True)


def _along(summed: Callable[..., Any], inputs: list[Any], position: int) -> Any:
    return jvp(summed(*inputs), inputs[position], pt.ones_like(inputs[position]))


@_gamma_factor.pushforward
def _gamma_factor_pushforward(inputs: list[Any], tangents: list[Any]) -> Any:
    return _along(_summed_gamma_factor, inputs, 0) * tangents[0] + _gamma_factor_slope(*inputs) * tangents[1]


@op(inline=True)
def _gamma_factor_slope(a: Any, x: Any, is_upper: Any) -> Any:
    """In x the integral's slope is its integrand, which saves a loop."""
    return (pt.switch(is_upper, -1, 1) + (x - a) * _gamma_factor(a, x, is_upper)) / x


@_gamma_factor_slope.pushforward
def _gamma_factor_slope_pushforward(inputs: list[Any], tangents: list[Any]) -> Any:
    # Far from the mode that sum cancels, and its own slopes would have few digits.
    return jvp(_along(_summed_gamma_factor, inputs, 1), inputs[:2], tangents[:2])


def gamma_tails(a: Any, x: Any) -> Tails:
    """Of shape `a` and scale 1."""
    x = pt.switch(x < 0, 0, x)
    return _gamma_tails(a, x, pt.log(x))


def gamma_tails_at_log(a: Any, log_x: Any) -> Tails:
    """The same, also where x underflows."""
    return _gamma_tails(a, pt.exp(pt.switch(log_x < -100, -100, log_x)), log_x)


def _gamma_tails(a: Any, x: Any, log_x: Any) -> Tails:
    # The two forms take equally long near a + 4. A small shape changes earlier, while 1 - P keeps its digits.
    is_upper = x > a + 4 - 2 / (1 + 10 * a)
    direct = a * log_x - x - pt.gammaln(a) + pt.log(_gamma_factor(a, x, is_upper))
    return _both(pt.switch(pt.isinf(x), -np.inf, direct), is_upper)


def log_rising(a: Any, b: Any) -> Any:
    """gammaln(a + b) - gammaln(a). For a large `a` those cancel, and Stirling's formula is subtracted term by term."""
    stirling = (a - 0.5) * pt.log1p(b / a) + b * (pt.log(a + b) - 1) - b / (12 * a * (a + b))
    return pt.switch(a > 2000, stirling, pt.gammaln(a + b) - pt.gammaln(a))


def log_beta(a: Any, b: Any) -> Any:
    small, large = pt.switch(a < b, a, b), pt.switch(a < b, b, a)
    return pt.gammaln(small) - log_rising(large, small)


_log_beta = log_beta  # as stored graphs name it


def _beta_step(k: Any, a: Jet, b: Jet, x: Jet) -> list[Callable[[Jet], Jet]]:
    odd, even = (_fraction(*level) for level in beta_fraction_levels(k, a, b, x))
    return [lambda last: Jet.__truediv__(*odd(last)), lambda last: Jet.__truediv__(*even(last))]


def _either_beta_step(k: Any, a: Jet, b: Jet, x: Jet, side: Jet) -> list[Callable[[Jet], Jet]]:
    """The shapes change places in here, so that a derivative in one of them takes one loop."""
    is_upper = side.parts[0] > 0
    return _beta_step(k, b.where(is_upper, a), a.where(is_upper, b), x)


def _summed_beta_factor(a: Any, b: Any, logit: Any, is_upper: Any) -> Any:
    return series(_either_beta_step, a, b, pt.sigmoid(logit), is_upper.astype("float64"))


_beta_factor = op(_summed_beta_factor, inline=True)


@_beta_factor.pushforward
def _beta_factor_pushforward(inputs: list[Any], tangents: list[Any]) -> Any:
    along_a, along_b = (_along(_summed_beta_factor, inputs, position) for position in range(2))
    return along_a * tangents[0] + along_b * tangents[1] + _beta_factor_slope(*inputs) * tangents[2]


@op(inline=True)
def _beta_factor_slope(a: Any, b: Any, logit: Any, is_upper: Any) -> Any:
    """From the integrand, as for the gamma."""
    near = pt.switch(is_upper, b, a)
    return near - (near - (a + b) * pt.sigmoid(logit)) * _beta_factor(a, b, logit, is_upper)


@_beta_factor_slope.pushforward
def _beta_factor_slope_pushforward(inputs: list[Any], tangents: list[Any]) -> Any:
    return jvp(_along(_summed_beta_factor, inputs, 2), inputs[:3], tangents[:3])


def beta_tails(a: Any, b: Any, logit: Any) -> Tails:
    """At x = sigmoid(logit), which keeps both x and 1 - x accurate."""
    is_upper = logit > pt.log((a + 1) / (b + 1))
    factor = _beta_factor(a, b, pt.switch(is_upper, -logit, logit), is_upper) / pt.switch(is_upper, b, a)
    return _both(pt.log(factor) - a * pt.softplus(-logit) - b * pt.softplus(logit) - log_beta(a, b), is_upper)


def student_log_spread(nu: Any, z: Any) -> Any:
    """log(1 + z**2 / nu), without overflow."""
    # The slope of `abs` would be the sign of a quotient, on which a stock rewrite fails if the two broadcast.
    size = pt.switch(z < 0, -z, z)
    return pt.switch(size > 1e100, 2 * pt.log(size) - pt.log(nu), pt.log1p(z * z / nu))


def student_log_constant(nu: Any) -> Any:
    """-log B(nu / 2, 1 / 2)."""
    return log_rising(nu / 2, np.float64(0.5)) - math.log(math.pi) / 2


def student_tails(nu: Any, z: Any) -> Tails:
    # The smaller tail is half a beta's, at nu / (nu + z**2). Near zero, its complement is written so as to be
    # smooth in z.
    half, spread, is_central = nu / 2, student_log_spread(nu, z), z * z * (nu + 2) < 3 * nu
    x = pt.switch(is_central, z * z / (nu + z * z), 1 / (1 + z * z / nu))
    total = series(_beta_step, pt.switch(is_central, 0.5, half), pt.switch(is_central, half, 0.5), x)
    log_common = student_log_constant(nu) - half * spread
    from_middle = z / pt.sqrt(nu + z * z) * pt.exp(log_common) * total
    lower, upper = _both(log_common + pt.log(total / nu) - pt.log1p(nu / (z * z)) / 2, z > 0)
    return pt.switch(is_central, pt.log(0.5 + from_middle), lower), pt.switch(
        is_central, pt.log(0.5 - from_middle), upper
    )
