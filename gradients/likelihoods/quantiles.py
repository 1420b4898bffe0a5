"""The quantiles of any distribution, by a search of its log-space tails."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad

from ofg.composite.decorator import op
from ofg.gradients.implicit import solved
from ofg.gradients.likelihoods.family import Family
from ofg.gradients.likelihoods.inverses import INVERSES, inverted_between
from ofg.gradients.likelihoods.restricted import Truncated
from ofg.gradients.likelihoods.searches import bisection, interpolation
from ofg.gradients.likelihoods.tails import Tails, tails_at

_NONE_LEFT = -1e30  # the log tail that stands for an end of the support


def _tails(family: Family, x: Any, parameters: Sequence[Any]) -> Tails:
    return family.log_at_most(x, *parameters), family.log_above(x, *parameters)


def _has_reached(family: Family, x: Any, probability: Any, parameters: Sequence[Any]) -> Any:
    lower, upper = _tails(family, x, parameters)
    below, above = (pt.maximum(target, _NONE_LEFT) for target in tails_at(probability))
    slack = 1e-12 * family.is_discrete  # so that the quantile of a count's own probability is that count
    return pt.switch(above < below, upper <= above + slack, lower >= below - slack)


def bisected(family: Family, probability: Any, *parameters: Any) -> Any:
    """The least x at which P(X <= x) has reached the probability, which has the result's shape. It has no slope."""
    return bisection(lambda x, own: _has_reached(family, x, own, parameters), probability, family.is_discrete)


def truncated_draws(family: Truncated, uniform: Any, *parameters: Any) -> Any:
    """A uniform has no relative accuracy near 1, so one tail will do. The other is a costly interval."""
    *own, low, high = parameters

    def cdf(x: Any) -> Any:
        if family.has_upper:
            return pt.exp(family.log_at_most(x, *parameters))
        return -pt.expm1(family.log_above(x, *parameters))

    if family.whole in INVERSES:
        draws = disconnected_grad(_by_inverse(uniform.astype("float64"), low, high, *own, family=family.whole))
    elif family.is_discrete:
        draws = bisection(lambda x, own: cdf(x) > own, uniform, is_discrete=True)
    else:
        draws = interpolation(cdf, uniform, low, high)
    return pt.clip(draws, low, high)


@op(inline=True)
def _by_inverse(*arguments: Any, family: Family) -> Any:
    return inverted_between(family, *arguments)


def quantile(family: Family, probability: Any, *parameters: Any) -> Any:
    """The same, differentiable, and infinite at the end of an unbounded support."""
    root, targets = bisected(family, probability, *parameters), tails_at(probability)
    if family.is_discrete:
        return root
    is_upper = targets[1] < targets[0]
    target, inside = pt.switch(is_upper, *targets[::-1]), pt.switch(pt.isinf(root), 0, root)

    def tail(x: Any) -> Any:
        return pt.switch(is_upper, *_tails(family, x, parameters)[::-1])

    reached = disconnected_grad(tail(inside))
    is_unbounded = pt.isinf(target) & pt.isfinite(reached) & (reached < _NONE_LEFT / 10) & (is_upper | (root < 0))
    # Where the tail jumps past its target, the quantile is a point mass, and stays there.
    moves = pt.isfinite(root) & (abs(reached - target) < 1e-9 * (1 - target))
    root = pt.switch(moves, solved(lambda x: tail(x) - target, inside, is_elementwise=True), root)
    return pt.switch(is_unbounded, pt.switch(is_upper, np.inf, -np.inf), root)
