"""Families that are another one with part of its support taken away, or moved onto a limit."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt

from ofg.gradients.likelihoods.family import Family, log_complement
from ofg.gradients.likelihoods.slopes import with_finite_slopes


class _Restricted(Family):
    whole: Family

    @property
    def is_discrete(self) -> bool:  # type: ignore[override]
        return self.whole.is_discrete


@dataclass(frozen=True)
class Truncated(_Restricted):
    """The last two parameters are the bounds, which belong to the support. One that is not used is infinite."""

    whole: Family
    has_lower: bool = True
    has_upper: bool = True

    def conditions(self, *parameters: Any) -> list[Any]:
        return [*self.whole.conditions(*parameters[:-2]), pt.le(*parameters[-2:])]

    def _log_mass(self, start: Any, end: Any, parameters: Any) -> Any:
        """That of the whole family, above `start` and up to `end` and within the bounds. None is no limit."""
        *own, lower, upper = parameters
        if self.has_lower:
            lower = pt.ceil(lower) - 1 if self.is_discrete else lower
            start = lower if start is None else pt.maximum(start, lower)
        if self.has_upper:
            end = upper if end is None else pt.minimum(end, upper)
        if start is None:
            return pt.constant(0.0, dtype="float64") if end is None else self.whole.log_at_most(end, *own)
        if end is None:
            return self.whole.log_above(start, *own)
        return pt.switch(start >= end, -np.inf, self.whole.log_between(start, end, *own))

    def _normalized(self, log_part: Any, parameters: Any) -> Any:
        return pt.switch(pt.eq(log_part, -np.inf), -np.inf, log_part - self._log_total(parameters))

    def _log_total(self, parameters: Any) -> Any:
        return self._log_mass(None, None, parameters)

    def log_density(self, x: Any, *parameters: Any) -> Any:
        *own, lower, upper = parameters
        density = pt.switch((x < lower) | (x > upper), -np.inf, self.whole.log_density(x, *own))
        return self._normalized(density, parameters)

    def log_at_most(self, x: Any, *parameters: Any) -> Any:
        return self._normalized(self._log_mass(None, x, parameters), parameters)

    def log_above(self, x: Any, *parameters: Any) -> Any:
        return self._normalized(self._log_mass(x, None, parameters), parameters)

    def log_between(self, x: Any, end: Any, *parameters: Any, is_closed: bool = False) -> Any:
        start = pt.ceil(x) - 1 if is_closed and self.is_discrete else x
        return self._normalized(self._log_mass(start, end, parameters), parameters)


@dataclass(frozen=True)
class WithoutZero(Truncated):
    """Counts from 1, of a family that starts at 0. Their mass needs no series."""

    def _log_total(self, parameters: Any) -> Any:
        return with_finite_slopes(log_complement, self.whole.log_density(pt.constant(0.0), *parameters[:-2]))


@dataclass(frozen=True)
class PastHurdle(_Restricted):
    """A zero is the hurdle's alone, whatever density the family has there."""

    whole: Family

    def conditions(self, *parameters: Any) -> list[Any]:
        return self.whole.conditions(*parameters)

    def log_density(self, x: Any, *parameters: Any) -> Any:
        return pt.switch(pt.eq(x, 0), -np.inf, self.whole.log_density(x, *parameters))

    def log_at_most(self, x: Any, *parameters: Any) -> Any:
        return self.whole.log_at_most(x, *parameters)

    def log_above(self, x: Any, *parameters: Any) -> Any:
        return self.whole.log_above(x, *parameters)


@dataclass(frozen=True)
class Clipped(Family):
    """The last two parameters are the limits, which take all the mass beyond them. One that is not used is infinite."""

    whole: Family
    has_lower: bool = True
    has_upper: bool = True
    is_smooth = False

    def conditions(self, *parameters: Any) -> list[Any]:
        return [*self.whole.conditions(*parameters[:-2]), pt.le(*parameters[-2:])]

    def _moved(self, x: Any, lower: Any, upper: Any, is_before: bool = False) -> Any:
        """Where the whole family has the tails that this has at x, or just before x."""
        is_low, is_high = (x <= lower, x > upper) if is_before else (x < lower, x >= upper)
        x = pt.switch(is_high, np.inf, x) if self.has_upper else x
        return pt.switch(is_low, -np.inf, x) if self.has_lower else x

    def log_density(self, x: Any, *parameters: Any) -> Any:
        *own, lower, upper = parameters
        density = self.whole.log_density(x, *own)
        density = pt.switch(pt.eq(x, upper), self.whole.log_at_least(x, *own), density) if self.has_upper else density
        density = pt.switch(pt.eq(x, lower), self.whole.log_at_most(x, *own), density) if self.has_lower else density
        return pt.switch((x < lower) | (x > upper), -np.inf, density)

    def log_at_most(self, x: Any, *parameters: Any) -> Any:
        return self.whole.log_at_most(self._moved(x, *parameters[-2:]), *parameters[:-2])

    def log_above(self, x: Any, *parameters: Any) -> Any:
        return self.whole.log_above(self._moved(x, *parameters[-2:]), *parameters[:-2])

    def log_at_least(self, x: Any, *parameters: Any) -> Any:
        *own, lower, upper = parameters
        return pt.switch(x > upper, -np.inf, self.whole.log_at_least(self._moved(x, lower, upper, True), *own))

    def log_between(self, x: Any, end: Any, *parameters: Any, is_closed: bool = False) -> Any:
        *own, lower, upper = parameters
        start, end = self._moved(x, lower, upper, is_closed), self._moved(end, lower, upper)
        is_empty = pt.eq(start, np.inf) & (upper < np.inf) | (end < lower)
        return pt.switch(is_empty, -np.inf, self.whole.log_between(start, end, *own, is_closed=is_closed))
