"""The families whose quantile needs no search. Each function takes both log tails, so as to be exact in either."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt

from ofg.gradients.likelihoods import families
from ofg.gradients.likelihoods.family import Family
from ofg.gradients.likelihoods.tails import normal_parts, tails_at

_FLAT = 1e-8  # a window over which the log tails change by less has a uniform density, to about as much


def _log_hazard(lower: Any, upper: Any) -> Any:
    return pt.switch(lower < -40, lower, pt.log(-upper))


def _standard_normal(lower: Any, upper: Any) -> Any:
    """Newton's method on the smaller log tail, from formula 26.2.22 of Abramowitz and Stegun, which is good to 3e-3."""
    tail = pt.minimum(lower, upper)
    z = pt.sqrt(-2 * tail)
    z -= (2.30753 + 0.27061 * z) / (1 + z * (0.99229 + 0.04481 * z))
    for _ in range(3):
        scaled, _ = normal_parts(z)
        z += (pt.log(scaled) - z * z / 2 - tail) * scaled * np.sqrt(2 * math.pi)
    return pt.switch(lower < upper, -1, 1) * pt.switch(pt.isinf(tail), np.inf, z)


INVERSES: dict[Family, Callable[..., Any]] = {
    families.NORMAL: lambda lower, upper, mu, sigma: mu + sigma * _standard_normal(lower, upper),
    families.LOG_NORMAL: lambda lower, upper, mu, sigma: pt.exp(mu + sigma * _standard_normal(lower, upper)),
    families.WEIBULL: lambda lower, upper, shape, scale: scale * pt.exp(_log_hazard(lower, upper) / shape),
    families.EXPONENTIAL: lambda lower, upper, scale: -scale * upper,
    families.GUMBEL: lambda lower, upper, mu, scale: mu - scale * _log_hazard(upper, lower),
    families.LOGISTIC: lambda lower, upper, mu, scale: mu + scale * (lower - upper),
    families.LOG_LOGISTIC: lambda lower, upper, shape, scale: scale * pt.exp((lower - upper) / shape),
    families.GOMPERTZ: lambda lower, upper, eta, scale: scale * pt.log1p(-upper / eta),
}


def inverted(family: Family, probability: Any, *parameters: Any) -> Any:
    return INVERSES[family](*tails_at(probability), *parameters)


def inverted_between(family: Family, probability: Any, low: Any, high: Any, *parameters: Any) -> Any:
    """The quantile given `low < X <= high`, where each tail is an average of its values at the two bounds."""
    ends = [[tail(x, *parameters) for x in (low, high)] for tail in (family.log_at_most, family.log_above)]
    share, rest = tails_at(probability)
    lower, upper = (pt.logaddexp(rest + a, share + b) for a, b in ends)
    # The larger tail has lost its distance from 1.
    other, is_low = pt.log1mexp(pt.minimum(lower, upper)), lower < upper
    root = INVERSES[family](pt.switch(is_low, lower, other), pt.switch(is_low, other, upper), *parameters)
    is_flat = pt.and_(*(abs(b - a) < _FLAT for a, b in ends))
    return pt.switch(is_flat, low + probability * (high - low), root)
