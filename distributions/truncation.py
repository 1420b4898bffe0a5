"""Rows that were recorded only if `low < X <= high`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt

from ofg.distributions.censoring import Split, is_at
from ofg.distributions.components import Group
from ofg.gradients.likelihoods.family import Status, Window
from ofg.gradients.likelihoods.restricted import Truncated


@dataclass(frozen=True)
class Truncation:
    """None is no bound."""

    low: Any = None
    high: Any = None

    @property
    def columns(self) -> list[Any]:
        return [column for column in (self.low, self.high) if column is not None]

    def window(self, mask: Any) -> Split:
        """The event that a row is recorded."""
        if self.high is None:
            return Split(Window.ABOVE, mask, self.low)
        return Split(Status.LEFT, mask, self.high) if self.low is None else Split(Status.INTERVAL, mask, *self.columns)

    def restrict(self, split: Split, has_atoms: bool) -> Iterator[Split]:
        """The event that a row has its status and is recorded."""
        (status, mask, point, end), low, high = split, self.low, self.high
        if status is Status.LEFT and low is not None:
            yield Split(Status.INTERVAL, mask, low, point)
        elif status is Status.INTERVAL:
            start = point if low is None else pt.maximum(point, low)
            yield Split(status, mask, start, end if high is None else pt.minimum(end, high))
        elif status is Status.RIGHT:
            if low is not None and has_atoms:  # "at least low" would take in the mass at low
                yield self.window(mask & (point <= low))
                mask &= point > low
            yield Split(status, mask, point) if high is None else Split(Window.CLOSED, mask, point, high)
        else:
            yield split

    def excludes(self, split: Split) -> Any:
        """The rows that lie outside. An interval need only reach inside, and a row may be censored as it enters."""
        (status, mask, point, end), is_outside = split, pt.constant(np.False_)
        if self.low is not None:
            last = end if status is Status.INTERVAL else point
            is_below, is_at_low = last < self.low, is_at(last, self.low)
            is_outside |= is_below & ~is_at_low if status is Status.RIGHT else is_below | is_at_low
        if self.high is not None:
            is_above, is_at_high = point > self.high, is_at(point, self.high)
            is_outside |= is_above | is_at_high if status is Status.INTERVAL else is_above & ~is_at_high
        return mask & is_outside

    def condition(self, whole: Group) -> Group:
        """The distribution of a row that is recorded."""
        first = pt.floor(self.low) + 1 if self.low is not None and whole.family.is_discrete else self.low
        return whole.between(Truncated, first, self.high) if self.columns else whole
