"""The log density and both log tails of each family that has them in log space."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt

from ofg.composite.decorator import op
from ofg.gradients.likelihoods import tails
from ofg.gradients.likelihoods.family import Family, Formulas, log_difference, log_quadrature, within

_LOG_ROOT_2PI = math.log(2 * math.pi) / 2
_log_difference, _log_quadrature = log_difference, log_quadrature  # as stored graphs name them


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

    def log_below(self, x: Any, *parameters: Any) -> Any:
        return _log_of(pt.lt(*parameters, x))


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


def _log_age(x: Any, scale: Any) -> Any:
    return _log_of_positive(x) - pt.log(scale)


def _of_hazard(log_hazard: Any) -> tails.Tails:
    """From the log of the cumulative hazard."""
    return pt.switch(log_hazard < -40, log_hazard, pt.log1mexp(-pt.exp(log_hazard))), -pt.exp(log_hazard)


def _log_power_slope(log_age: Any, shape: Any, scale: Any) -> Any:
    """Of (x / scale) ** shape, in x. A regression's scale is an exponential, whose log by itself costs nothing."""
    return pt.log(shape) - pt.log(scale) + _times_log(shape - 1, log_age)


def _weibull_density(x: Any, shape: Any, scale: Any) -> Any:
    log_age = _log_age(x, scale)
    return _on_half_line(x, _log_power_slope(log_age, shape, scale) - pt.exp(shape * log_age))


def _weibull_tails(x: Any, shape: Any, scale: Any) -> tails.Tails:
    return _of_hazard(shape * _log_age(x, scale))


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


def _log_logistic_density(x: Any, shape: Any, scale: Any) -> Any:
    log_age = _log_age(x, scale)
    return _on_half_line(x, _log_power_slope(log_age, shape, scale) - 2 * pt.softplus(shape * log_age))


def _log_logistic_tails(x: Any, shape: Any, scale: Any) -> tails.Tails:
    logit = shape * _log_age(x, scale)
    return -pt.softplus(-logit), -pt.softplus(logit)


def _gompertz_density(x: Any, eta: Any, scale: Any) -> Any:
    return _on_half_line(x, pt.log(eta) - pt.log(scale) + x / scale - eta * pt.expm1(x / scale))


def _gompertz_tails(x: Any, eta: Any, scale: Any) -> tails.Tails:
    upper = pt.switch(x < 0, 0, -eta * pt.expm1(x / scale))
    return pt.log1mexp(upper), upper


def _generalized_gamma_density(x: Any, a: Any, power: Any, scale: Any) -> Any:
    log_age, constant = _log_age(x, scale), pt.log(abs(power)) - pt.log(scale) - pt.gammaln(a)
    decay = pt.exp(power * log_age)
    return _on_half_line(x, pt.switch(pt.isinf(decay), -np.inf, constant + _times_log(a * power - 1, log_age) - decay))


def _generalized_gamma_tails(x: Any, a: Any, power: Any, scale: Any) -> tails.Tails:
    lower, upper = tails.gamma_tails_at_log(a, power * _log_age(x, scale))
    return pt.switch(power > 0, lower, upper), pt.switch(power > 0, upper, lower)


def _inverse_gamma_density(x: Any, shape: Any, scale: Any) -> Any:
    density = shape * pt.log(scale) - pt.gammaln(shape) - (shape + 1) * pt.log(x) - scale / x
    return pt.switch(x <= 0, -np.inf, density)


def _inverse_gamma_tails(x: Any, shape: Any, scale: Any) -> tails.Tails:
    return tails.gamma_tails(shape, pt.switch(x <= 0, np.inf, scale / x))[::-1]


def _gumbel_density(x: Any, mu: Any, scale: Any) -> Any:
    return pt.switch(pt.isinf(x), -np.inf, (mu - x) / scale - pt.exp((mu - x) / scale) - pt.log(scale))


def _gumbel_tails(x: Any, mu: Any, scale: Any) -> tails.Tails:
    return _of_hazard((mu - x) / scale)[::-1]


def _half_normal_density(x: Any, start: Any, sigma: Any) -> Any:
    return pt.switch(x < start, -np.inf, _normal_density(x, start, sigma) + math.log(2))


def _half_normal_tails(x: Any, start: Any, sigma: Any) -> tails.Tails:
    return tails.half_normal_tails(pt.switch(x < start, 0, (x - start) / sigma))


def _wald_density(x: Any, mu: Any, lam: Any, start: Any) -> Any:
    age = x - start
    density = (pt.log(lam) - 3 * pt.log(age) - lam / age * pt.sqr(age / mu - 1)) / 2 - _LOG_ROOT_2PI
    return pt.switch((age <= 0) | pt.isinf(age), -np.inf, density)


def _wald_tails(x: Any, mu: Any, lam: Any, start: Any) -> tails.Tails:
    return within(x <= start, pt.eq(x, np.inf), tails.wald_tails(x - start, mu, lam))


def _beta_density(x: Any, a: Any, b: Any) -> Any:
    density = _times_log(a - 1, pt.log(x)) + _times_log(b - 1, pt.log1p(-x)) - tails.log_beta(a, b)
    return pt.switch((x < 0) | (x > 1), -np.inf, density)


def _beta_tails(x: Any, a: Any, b: Any) -> tails.Tails:
    inside = pt.switch((x <= 0) | (x >= 1), 0.5, x)
    return within(x <= 0, x >= 1, tails.beta_tails(a, b, pt.log(inside) - pt.log1p(-inside)))


def _of_counts(x: Any, at_count: Callable[[Any], tails.Tails]) -> tails.Tails:
    """`at_count` takes the first count above x, and gives the tails of a variable that is high when X is low."""
    return within(x < 0, pt.isinf(x), at_count(pt.switch((x < 0) | pt.isinf(x), 1, pt.floor(x) + 1))[::-1])


def _poisson_density(x: Any, mu: Any) -> Any:
    return _on_half_line(x, pt.switch(pt.eq(x, 0), 0, x * pt.log(mu)) - mu - pt.gammaln(x + 1))


def _poisson_tails(x: Any, mu: Any) -> tails.Tails:
    return _of_counts(x, lambda count: tails.gamma_tails(count, mu))


def _negative_binomial_density(x: Any, n: Any, logit: Any) -> Any:
    failures = pt.switch(pt.eq(x, 0), 0, x * pt.softplus(logit))
    return _on_half_line(x, tails.log_rising(n, x) - pt.gammaln(x + 1) - n * pt.softplus(-logit) - failures)


def _negative_binomial_tails(x: Any, n: Any, logit: Any) -> tails.Tails:
    return _of_counts(x, lambda count: tails.beta_tails(count, n, -logit))


def _binomial_density(x: Any, n: Any, logit: Any) -> Any:
    trials = _times_log(x, -pt.softplus(-logit)) + _times_log(n - x, -pt.softplus(logit))
    return pt.switch((x < 0) | (x > n), -np.inf, tails.log_rising(n - x + 1, x) - pt.gammaln(x + 1) + trials)


def _binomial_tails(x: Any, n: Any, logit: Any) -> tails.Tails:
    is_inside, count = (x >= 0) & (x < n), pt.floor(x) + 1
    shapes = (pt.switch(is_inside, shape, 1) for shape in (count, n - count + 1))
    return within(x < 0, x >= n, tails.beta_tails(*shapes, logit)[::-1])  # type: ignore[call-arg]


def _geometric_density(x: Any, logit: Any) -> Any:
    return _on_half_line(x - 1, _times_log(x - 1, -pt.softplus(logit)) - pt.softplus(-logit))


def _geometric_tails(x: Any, logit: Any) -> tails.Tails:
    upper = -pt.floor(x) * pt.softplus(logit)
    return within(x < 1, pt.isinf(x), (pt.log1mexp(upper), upper))


def _last_is_not_negative(*parameters: Any) -> Any:
    return parameters[-1] >= 0


def _is_a_logit(*parameters: Any) -> Any:
    """A probability outside [0, 1] has a NaN one."""
    return ~pt.isnan(parameters[-1])


def _are_trials(n: Any, logit: Any) -> Any:
    return (n >= 0) & _is_a_logit(logit)


def _has_a_power(a: Any, power: Any, scale: Any) -> Any:
    return abs(power) > 0


NORMAL = Formulas(_normal_density, _normal_tails, positive=(1,))
HALF_NORMAL = Formulas(_half_normal_density, _half_normal_tails, positive=(1,))
LOG_NORMAL = Formulas(_log_normal_density, _log_normal_tails, positive=(1,))
WEIBULL = Formulas(_weibull_density, _weibull_tails, positive=(0, 1))
EXPONENTIAL = Formulas(_exponential_density, _exponential_tails, positive=(0,))
GAMMA = Formulas(_gamma_density, _gamma_tails, positive=(0, 1))
INVERSE_GAMMA = Formulas(_inverse_gamma_density, _inverse_gamma_tails, positive=(0, 1))
GENERALIZED_GAMMA = Formulas(_generalized_gamma_density, _generalized_gamma_tails, (0, 2), is_valid=_has_a_power)
LOGISTIC = Formulas(_logistic_density, _logistic_tails, positive=(1,))
LOG_LOGISTIC = Formulas(_log_logistic_density, _log_logistic_tails, positive=(0, 1))
GOMPERTZ = Formulas(_gompertz_density, _gompertz_tails, positive=(0, 1))
GUMBEL = Formulas(_gumbel_density, _gumbel_tails, positive=(1,))
WALD = Formulas(_wald_density, _wald_tails, positive=(0, 1), is_valid=_last_is_not_negative)
STUDENT_T = Formulas(_student_density, _student_tails, positive=(0, 2))
BETA = Formulas(_beta_density, _beta_tails, positive=(0, 1))
POISSON = Formulas(_poisson_density, _poisson_tails, is_discrete=True, is_valid=_last_is_not_negative)
# The last parameter of these is the logit of the probability of success.
NEGATIVE_BINOMIAL = Formulas(_negative_binomial_density, _negative_binomial_tails, (0,), True, _is_a_logit)
BINOMIAL = Formulas(_binomial_density, _binomial_tails, is_discrete=True, is_valid=_are_trials)
GEOMETRIC = Formulas(_geometric_density, _geometric_tails, is_discrete=True, is_valid=_is_a_logit)
POINT_MASS = PointMass()
