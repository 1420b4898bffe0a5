"""A family of distributions in log space, and the probability that it gives to one censored row."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import Any

import numpy as np
import pytensor.tensor as pt

from ofg.gradients.likelihoods.slopes import with_finite_slopes
from ofg.gradients.likelihoods.tails import Tails


class Status(IntEnum):
    """What a row says of its value. The codes are those of brms."""

    NONE = 0
    LEFT = -1
    RIGHT = 1
    INTERVAL = 2


class Window(Enum):
    """The further events that truncation asks for."""

    ABOVE = auto()  # x < X
    CLOSED = auto()  # x <= X <= end


type Event = Status | Window


class Family:
    """Functions of `x, *parameters`. Their derivatives must be finite, even where they are -inf."""

    is_discrete = False
    is_smooth = True  # the density makes sense, and is smooth, between any two points of the support
    narrow = 0.02  # an interval is integrated if its two log tails differ by less than this
    positive: tuple[int, ...] = ()  # the parameters that must be above zero

    def conditions(self, *parameters: Any) -> list[Any]:
        return [parameters[position] > 0 for position in self.positive]

    def log_density(self, x: Any, *parameters: Any) -> Any:
        raise NotImplementedError

    def log_at_most(self, x: Any, *parameters: Any) -> Any:
        raise NotImplementedError

    def log_above(self, x: Any, *parameters: Any) -> Any:
        raise NotImplementedError

    def log_at_least(self, x: Any, *parameters: Any) -> Any:
        return self.log_above(pt.ceil(x) - 1 if self.is_discrete else x, *parameters)

    def log_below(self, x: Any, *parameters: Any) -> Any:
        return self.log_at_most(pt.ceil(x) - 1 if self.is_discrete else x, *parameters)

    def log_probability(self, event: Event, x: Any, end: Any, *parameters: Any) -> Any:
        if event in (Status.INTERVAL, Window.CLOSED):
            return self.log_between(x, end, *parameters, is_closed=event is Window.CLOSED)
        functions = {Status.NONE: self.log_density, Status.LEFT: self.log_at_most, Status.RIGHT: self.log_at_least}
        return functions.get(event, self.log_above)(x, *parameters)  # type: ignore[arg-type]

    def log_between(self, x: Any, end: Any, *parameters: Any, is_closed: bool = False) -> Any:
        if self.is_discrete:
            x, end, is_closed = pt.ceil(x) - 1 if is_closed else pt.floor(x), pt.floor(end), False
        below, above = (self.log_below, self.log_at_least) if is_closed else (self.log_at_most, self.log_above)
        ends = [below(x, *parameters), self.log_at_most(end, *parameters)]
        ends += [above(x, *parameters), self.log_above(end, *parameters)]
        difference = log_difference(*ends)
        if not self.is_smooth:
            return difference
        # A narrow interval's tails cancel. Three-point Gauss quadrature is exact there, as is its form for sums.
        width, spacing = end - x, int(self.is_discrete)
        middle, spread = x + (width + spacing) / 2, 3 - 7 * spacing / width**2 if spacing else np.float64(3)
        offset = pt.switch(spread > 0, width * pt.sqrt(spread / 20), 0)
        side_weight = 5 * (1 - spacing / width**2 if spacing else 1) / (6 * spread)
        nodes = [self.log_density(point, *parameters) for point in (middle - offset, middle, middle + offset)]
        is_narrow = (abs(_gap(*ends)[1]) < self.narrow) & (abs(nodes[0] - nodes[2]) < 0.04) & (width > 0)
        return pt.switch(is_narrow, log_quadrature(width, pt.as_tensor(side_weight), *nodes), difference)


def _gap(below_start: Any, below_end: Any, above_start: Any, above_end: Any) -> tuple[Any, Any]:
    """Of the two smaller tails: the log of the one that holds the interval, and the other's less that."""
    is_low = below_start < above_end
    larger = pt.switch(is_low, below_end, above_start)
    return larger, pt.switch(is_low, below_start, above_end) - larger


def log_difference(*ends: Any) -> Any:
    # Here and below, logs are subtracted first. Otherwise their slopes would be squared first, and then cancel.
    larger, gap = _gap(*ends)
    return pt.switch((gap >= 0) | pt.isinf(larger), -np.inf, larger + with_finite_slopes(log_complement, gap))


def log_complement(log: Any) -> Any:
    return pt.log1mexp(log)


def log_quadrature(width: Any, side_weight: Any, left: Any, middle: Any, right: Any) -> Any:
    return middle + with_finite_slopes(_log_effective_width, width, side_weight, left - middle, right - middle)


def _log_effective_width(width: Any, side_weight: Any, left: Any, right: Any) -> Any:
    return pt.log(width) + pt.log1p(side_weight * (pt.expm1(left) + pt.expm1(right)))


@dataclass(frozen=True)
class Formulas(Family):
    density: Callable[..., Any]
    tails: Callable[..., Tails]
    positive: tuple[int, ...] = ()
    is_discrete: bool = False
    is_valid: Callable[..., Any] | None = None  # what the parameters must meet besides

    def conditions(self, *parameters: Any) -> list[Any]:
        return [*super().conditions(*parameters), *([self.is_valid(*parameters)] if self.is_valid else [])]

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


def within(is_before: Any, is_past: Any, inside: Tails) -> Tails:
    """Both tails, also on either side of the support."""
    return (
        pt.switch(is_before, -np.inf, pt.switch(is_past, 0, inside[0])),
        pt.switch(is_before, 0, pt.switch(is_past, -np.inf, inside[1])),
    )
