"""The quantiles of any distribution, by bisection on its log-space tails."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.scalar import ScalarType

from ofg.composite.decorator import op
from ofg.composite.op_from_graph import OpFromGraph
from ofg.gradients.implicit import solved
from ofg.gradients.likelihoods.family import Family
from ofg.gradients.likelihoods.inverses import INVERSES, inverted_between
from ofg.gradients.likelihoods.restricted import Truncated
from ofg.gradients.likelihoods.tails import Tails
from ofg.graph.rebuilding import captured_variables, placeholder

_TINY, _FAR, _FAR_COUNT = np.array([1e-300, 1e150, 2.0**53])  # a Python float would be cast to floatX
_N_STEPS = 66  # one finds the sign, 11 the exponent, and the rest every digit
_NONE_LEFT = -1e30  # the log tail that stands for an end of the support


def _middle(low: Any, high: Any, least: Any) -> Any:
    near, far = pt.maximum(pt.minimum(abs(low), abs(high)), least), pt.maximum(abs(low), abs(high))
    geometric = pt.sign(low + high) * pt.sqrt(near) * pt.sqrt(far)
    return pt.switch((low < 0) & (high > 0), 0, pt.switch(far > 2 * near, geometric, low + (high - low) / 2))


def _tails(family: Family, x: Any, parameters: Sequence[Any]) -> Tails:
    return family.log_at_most(x, *parameters), family.log_above(x, *parameters)


def _targets(probability: Any) -> Tails:
    probability = probability.astype("float64")
    return pt.log(probability), pt.log1p(-probability)


def _has_reached(family: Family, x: Any, probability: Any, parameters: Sequence[Any]) -> Any:
    lower, upper = _tails(family, x, parameters)
    below, above = (pt.maximum(target, _NONE_LEFT) for target in _targets(probability))
    slack = 1e-12 * family.is_discrete  # so that the quantile of a count's own probability is that count
    return pt.switch(above < below, upper <= above + slack, lower >= below - slack)


def _search(has_reached: Callable[[Any, Any], Any], probability: Any, is_discrete: bool) -> Any:
    x = placeholder(probability)
    test, given = _closed(x, has_reached(x, probability), inline=True)

    def step(low: Any, high: Any, *given: Any) -> Any:
        is_past = test(middle := _middle(low, high, np.float64(0.5) if is_discrete else _TINY), *given)
        halves = [pt.switch(is_past, low, middle), pt.switch(is_past, middle, high)]
        if not is_discrete:
            return halves
        # Most counts are found in a dozen steps, but JAX has no scan that stops early.
        return pytensor.ifelse((pt.floor(high) - pt.floor(low) > 1).any(), halves, [low, high])

    far = _FAR_COUNT if is_discrete else _FAR
    ends = [pt.full_like(probability, end) for end in (-far, far)]
    low, high = (rows[-1] for rows in pytensor.scan(step, None, ends, given, n_steps=_N_STEPS, return_updates=False))
    root = pt.floor(high) if is_discrete else pt.switch(abs(high) < _TINY, 0, high)
    root = pt.switch(high >= far, np.inf, pt.switch(low <= -far, -np.inf, root))
    return pt.switch(probability >= 0, root, np.nan)


def _closed(argument: Any, result: Any, inline: bool) -> tuple[OpFromGraph, list[Any]]:
    """An op, and what it takes after the argument: tensors, as a scan needs, and not the generators behind them."""
    given = captured_variables([argument], [result], is_own=lambda node: isinstance(node.outputs[0].type, ScalarType))
    return OpFromGraph([argument, *given], [result], inline=inline, name="bisection"), given


def _least(has_reached: Callable[[Any, Any], Any], probability: Any, is_discrete: bool) -> Any:
    # PyTensor would fold a scan of constants by compiling each op of its step to C, which takes half a minute.
    own = placeholder(probability := probability.astype("float64"))
    search, given = _closed(own, _search(has_reached, own, is_discrete), inline=False)
    return disconnected_grad(search(probability, *given))


def bisected(family: Family, probability: Any, *parameters: Any) -> Any:
    """The least x at which P(X <= x) has reached the probability, which has the result's shape. It has no slope."""
    return _least(lambda x, own: _has_reached(family, x, own, parameters), probability, family.is_discrete)


def truncated_draws(family: Truncated, uniform: Any, *parameters: Any) -> Any:
    """A draw needs relative accuracy in one tail only, so a search skips the other, which is a costly interval."""
    *own, low, high = parameters

    def has_reached(x: Any, probability: Any) -> Any:
        below, above = _targets(probability)
        if family.has_upper:
            return family.log_at_most(x, *parameters) > below
        return family.log_above(x, *parameters) < above

    if family.whole in INVERSES:
        draws = disconnected_grad(_by_inverse(uniform.astype("float64"), low, high, *own, family=family.whole))
    else:
        draws = _least(has_reached, uniform, family.is_discrete)
    return pt.clip(draws, low, high)


@op(inline=True)
def _by_inverse(*arguments: Any, family: Family) -> Any:
    return inverted_between(family, *arguments)


def quantile(family: Family, probability: Any, *parameters: Any) -> Any:
    """The same, differentiable, and infinite at the end of an unbounded support."""
    root, targets = bisected(family, probability, *parameters), _targets(probability)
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
