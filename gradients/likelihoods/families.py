"""The log density and both log tails of each family that has them in log space, and of one censored row."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import pytensor.tensor as pt

from ofg.composite.decorator import op
from ofg.gradients.likelihoods import tails
from ofg.gradients.likelihoods.slopes import with_finite_slopes

_LOG_ROOT_2PI = math.log(2 * math.pi) / 2


class Status(IntEnum):
    """What a row says of its value. The codes are those of brms."""

    NONE = 0
    LEFT = -1
    RIGHT = 1
    INTERVAL = 2


class Family:
    """Functions of `x, *parameters`. Their derivatives must be finite, even where they are -inf."""

    is_discrete = False
    is_smooth = True  # the density makes sense, and is smooth, between any two points of the support
    narrow = 0.02  # an interval is integrated if its two log tails differ by less than this
    positive: tuple[int, ...] = ()  # the parameters that must be above zero

    def log_density(self, x: Any, *parameters: Any) -> Any:
        raise NotImplementedError

    def log_at_most(self, x: Any, *parameters: Any) -> Any:
        raise NotImplementedError

    def log_above(self, x: Any, *parameters: Any) -> Any:
        raise NotImplementedError

    def log_at_least(self, x: Any, *parameters: Any) -> Any:
        return self.log_above(pt.ceil(x) - 1 if self.is_discrete else x, *parameters)

    def log_tails(self, start: Any, end: Any, *parameters: Any) -> list[Any]:
        """The lower tail at both ends of an interval, and then the upper."""
        return [tail(point, *parameters) for tail in (self.log_at_most, self.log_above) for point in (start, end)]

    def log_probability(self, status: Status, x: Any, end: Any, *parameters: Any) -> Any:
        if status is not Status.INTERVAL:
            functions = {Status.NONE: self.log_density, Status.LEFT: self.log_at_most, Status.RIGHT: self.log_at_least}
            return functions[status](x, *parameters)
        if self.is_discrete:
            x, end = pt.floor(x), pt.floor(end)
        ends = self.log_tails(x, end, *parameters)
        difference = with_finite_slopes(_log_difference, *ends)
        if not self.is_smooth:
            return difference
        # A narrow interval's tails cancel. Three-point Gauss quadrature is exact there, as is its form for sums.
        width, spacing = end - x, int(self.is_discrete)
        middle, spread = x + (width + spacing) / 2, 3 - 7 * spacing / width**2 if spacing else np.float64(3)
        offset = pt.switch(spread > 0, width * pt.sqrt(spread / 20), 0)
        side_weight = 5 * (1 - spacing / width**2 if spacing else 1) / (6 * spread)
        nodes = [self.log_density(point, *parameters) for point in (middle - offset, middle, middle + offset)]
        is_narrow = (abs(_gap(*ends)[1]) < self.narrow) & (abs(nodes[0] - nodes[2]) < 0.04) & (width > 0)
        return pt.switch(
            is_narrow, with_finite_slopes(_log_quadrature, width, pt.as_tensor(side_weight), *nodes), difference
        )


def _gap(below_start: Any, below_end: Any, above_start: Any, above_end: Any) -> tuple[Any, Any]:
    """Of the two smaller tails: the log of the one that holds the interval, and the other's less that."""
    is_low = below_start < above_end
    larger = pt.switch(is_low, below_end, above_start)
    return larger, pt.switch(is_low, below_start, above_end) - larger


def _log_difference(*ends: Any) -> Any:
    larger, gap = _gap(*ends)
    return pt.switch((gap >= 0) | pt.isinf(larger), -np.inf, larger + pt.log1mexp(gap))


def _log_quadrature(width: Any, side_weight: Any, left: Any, middle: Any, right: Any) -> Any:
    return middle + pt.log(width) + pt.log1p(side_weight * (pt.expm1(left - middle) + pt.expm1(right - middle)))


@dataclass(frozen=True)
class Formulas(Family):
    density: Callable[..., Any]
    tails: Callable[..., tails.Tails]
    positive: tuple[int, ...] = ()
    is_discrete: bool = False

    def _lower(self, x: Any, *parameters: Any) -> Any:
        return self.tails(x, *parameters)[0]

    def _upper(self, x: Any, *parameters: Any) -> Any:
        return self.tails(x, *parameters)[1]

    def log_density(self, x: Any, *parameters: Any) -> Any:
        return with_finite_slopes(self.density, x, *parameters)

    def log_at_most(self, x: Any, *parameters: Any) -> Any:
        return with_finite_slopes(self._lower, x, *parameters)

    def log_above(self, x: Any, *parameters: Any) -> Any:
        return with_finite_slopes(self._upper, x, *parameters)


class Truncated(Family):
    """A continuous family between two bounds, which are its last parameters and may be infinite."""

    def __init__(self, whole: Family) -> None:
        self._whole, self.positive = whole, whole.positive

    def _log_mass(self, start: Any, end: Any, parameters: Sequence[Any]) -> Any:
        return with_finite_slopes(_log_difference, *self._whole.log_tails(start, end, *parameters[:-2]))

    def _normalized(self, log_part: Any, is_possible: Any, parameters: Sequence[Any]) -> Any:
        lower, upper = parameters[-2:]
        return pt.switch(is_possible & (lower < upper), log_part - self._log_mass(lower, upper, parameters), -np.inf)

    def log_density(self, x: Any, *parameters: Any) -> Any:
        *own, lower, upper = parameters
        return self._normalized(self._whole.log_density(x, *own), (x >= lower) & (x <= upper), parameters)

    def log_at_most(self, x: Any, *parameters: Any) -> Any:
        lower, upper = parameters[-2:]
        return self._normalized(self._log_mass(lower, pt.clip(x, lower, upper), parameters), x > lower, parameters)

    def log_above(self, x: Any, *parameters: Any) -> Any:
        lower, upper = parameters[-2:]
        return self._normalized(self._log_mass(pt.clip(x, lower, upper), upper, parameters), x < upper, parameters)


class PointMass(Family):
    is_smooth = False

    def log_density(self, x: Any, *parameters: Any) -> Any:
        return _log_of(pt.eq(*parameters, x))

    def log_at_most(self, x: Any, *parameters: Any) -> Any:
        return _log_of(pt.le(*parameters, x))

    def log_above(self, x: Any, *parameters: Any) -> Any:
        return _log_of(pt.gt(*parameters, x))

    def log_at_least(self, x: Any, *parameters: Any) -> Any:
        return _log_of(pt.ge(*parameters, x))


def _log_of(is_certain: Any) -> Any:
    return pt.switch(is_certain, np.float64(0), np.float64(-np.inf))


def _log_of_positive(x: Any) -> Any:
    return pt.log(pt.switch(x < 0, 0, x))


def _on_half_line(x: Any, log_density: Any) -> Any:
    return pt.switch((x < 0) | pt.isinf(x), -np.inf, log_density)


def _times_log(factor: Any, log: Any) -> Any:
    """With 0 log 0 = 0."""
    return pt.switch(pt.eq(factor, 0) & pt.isinf(log), 0, factor * log)


@op(inline=True)
def _normal_density(x: Any, mu: Any, sigma: Any) -> Any:
    return pt.sqr((x - mu) / sigma) * -0.5 - (pt.log(sigma) + _LOG_ROOT_2PI)


@_normal_density.pushforward
def _normal_density_pushforward(inputs: list[Any], tangents: list[Any]) -> Any:
    # The chain rule would give the same in twice as many operations.
    (x, mu, sigma), (along_x, along_mu, along_sigma) = inputs, tangents
    z = (x - mu) / sigma
    return z / sigma * (along_mu - along_x) + (pt.sqr(z) - 1) / sigma * along_sigma


def _normal_tails(x: Any, mu: Any, sigma: Any) -> tails.Tails:
    return tails.normal_tails((x - mu) / sigma)


def _log_normal_density(x: Any, mu: Any, sigma: Any) -> Any:
    return pt.switch(x > 0, _normal_density(pt.log(x), mu, sigma) - pt.log(x), -np.inf)


def _log_normal_tails(x: Any, mu: Any, sigma: Any) -> tails.Tails:
    return _normal_tails(_log_of_positive(x), mu, sigma)


def _weibull_density(x: Any, shape: Any, scale: Any) -> Any:
    log_age = _log_of_positive(x) - pt.log(scale)
    return _on_half_line(x, pt.log(shape / scale) + _times_log(shape - 1, log_age) - pt.exp(shape * log_age))


def _weibull_tails(x: Any, shape: Any, scale: Any) -> tails.Tails:
    log_hazard = shape * (_log_of_positive(x) - pt.log(scale))
    return pt.switch(log_hazard < -40, log_hazard, pt.log1mexp(-pt.exp(log_hazard))), -pt.exp(log_hazard)


def _exponential_density(x: Any, scale: Any) -> Any:
    return _on_half_line(x, -x / scale - pt.log(scale))


def _exponential_tails(x: Any, scale: Any) -> tails.Tails:
    return _weibull_tails(x, np.float64(1), scale)[0], pt.switch(x < 0, 0, -x / scale)


def _gamma_density(x: Any, shape: Any, scale: Any) -> Any:
    constant = pt.gammaln(shape) + shape * pt.log(scale)
    return _on_half_line(x, _times_log(shape - 1, _log_of_positive(x)) - x / scale - constant)


def _gamma_tails(x: Any, shape: Any, scale: Any) -> tails.Tails:
    return tails.gamma_tails(shape, x / scale)


def _logistic_density(x: Any, mu: Any, scale: Any) -> Any:
    return pt.add(*_logistic_tails(x, mu, scale)) - pt.log(scale)


def _logistic_tails(x: Any, mu: Any, scale: Any) -> tails.Tails:
    z = (x - mu) / scale
    return -pt.softplus(-z), -pt.softplus(z)


def _student_density(x: Any, nu: Any, mu: Any, sigma: Any) -> Any:
    constant = tails.student_log_constant(nu) - pt.log(nu) / 2 - pt.log(sigma)
    return constant - (nu + 1) / 2 * tails.student_log_spread(nu, (x - mu) / sigma)


def _student_tails(x: Any, nu: Any, mu: Any, sigma: Any) -> tails.Tails:
    return tails.student_tails(nu, (x - mu) / sigma)


def _of_counts(x: Any, at_count: Callable[[Any], tails.Tails]) -> tails.Tails:
    """`at_count` takes the first count above x, and gives the tails of a variable that is high when X is low."""
    above, at_most = at_count(pt.switch((x < 0) | pt.isinf(x), 1, pt.floor(x) + 1))
    return (
        pt.switch(x < 0, -np.inf, pt.switch(pt.isinf(x), 0, at_most)),
        pt.switch(x < 0, 0, pt.switch(pt.isinf(x), -np.inf, above)),
    )


def _poisson_density(x: Any, mu: Any) -> Any:
    return _on_half_line(x, pt.switch(pt.eq(x, 0), 0, x * pt.log(mu)) - mu - pt.gammaln(x + 1))


def _poisson_tails(x: Any, mu: Any) -> tails.Tails:
    return _of_counts(x, lambda count: tails.gamma_tails(count, mu))


def _negative_binomial_density(x: Any, n: Any, logit: Any) -> Any:
    failures = pt.switch(pt.eq(x, 0), 0, x * pt.softplus(logit))
    return _on_half_line(x, tails.log_rising(n, x) - pt.gammaln(x + 1) - n * pt.softplus(-logit) - failures)


def _negative_binomial_tails(x: Any, n: Any, logit: Any) -> tails.Tails:
    return _of_counts(x, lambda count: tails.beta_tails(count, n, -logit))


NORMAL = Formulas(_normal_density, _normal_tails, positive=(1,))
TRUNCATED_NORMAL = Truncated(NORMAL)
LOG_NORMAL = Formulas(_log_normal_density, _log_normal_tails, positive=(1,))
WEIBULL = Formulas(_weibull_density, _weibull_tails, positive=(0, 1))
EXPONENTIAL = Formulas(_exponential_density, _exponential_tails, positive=(0,))
GAMMA = Formulas(_gamma_density, _gamma_tails, positive=(0, 1))
LOGISTIC = Formulas(_logistic_density, _logistic_tails, positive=(1,))
STUDENT_T = Formulas(_student_density, _student_tails, positive=(0, 2))
POISSON = Formulas(_poisson_density, _poisson_tails, positive=(), is_discrete=True)
# Its second parameter is the logit of the probability of success.
NEGATIVE_BINOMIAL = Formulas(_negative_binomial_density, _negative_binomial_tails, positive=(0,), is_discrete=True)
POINT_MASS = PointMass()
