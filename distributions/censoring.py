"""What the limits and statuses say of each row."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.type import float_dtypes

from ofg.distributions.columns import is_data
from ofg.gradients.likelihoods.family import Event, Status


class Split(NamedTuple):
    """An event, the rows that have it, and the value that it speaks of."""

    event: Event
    mask: Any
    point: Any
    end: Any = None  # of an interval


def is_at(value: Any, limit: Any) -> Any:
    """For arrays and for variables. A number that went through float32 is at the number that it was rounded from.

    PyMC widens data, so that has to be told from the digits. 0.10000000149 is what float32 makes of 0.1. But a
    multiple of 1/16 was recorded as it is: a failure on day 120 is not at a limit of 120.000001.
    """
    equal, floor = (pt.eq, pt.floor) if isinstance(value, Variable) else (np.equal, np.floor)
    rounded = limit.astype("float32")
    if value.dtype == "float32":
        return equal(value, rounded)
    # For a constant limit these two are constants, and what they rule out is not computed.
    is_inexact = floor(16 * rounded) < 16 * rounded
    was_rounded = is_inexact & equal(rounded, limit)
    is_rounding = (is_inexact & equal(value, rounded)) | (was_rounded & equal(value.astype("float32"), limit))
    return equal(value, limit) | is_rounding


@dataclass(frozen=True)
class Censoring:
    """Each field is None if it is not given. Without `codes`, the limits decide each row's status."""

    lower: Any = None
    upper: Any = None
    codes: Any = None
    end: Any = None
    of_counts: bool = False

    @property
    def columns(self) -> list[Any]:
        return [column for column in (self.lower, self.upper, self.codes, self.end) if column is not None]

    @property
    def describes_rows(self) -> bool:
        return self.codes is not None or self.end is not None

    def is_at(self, value: Any, limit: Any) -> Any:
        return pt.constant(np.False_) if limit is None else is_at(value, limit)

    def reading(self, value: Any) -> Any:
        """What must lie within the limits."""
        return value

    def split(self, value: Any) -> Iterator[Split]:
        """Each status that may occur."""
        if self.codes is not None:
            for status in (Status.NONE, Status.LEFT, Status.RIGHT):
                yield Split(status, pt.eq(self.codes, int(status)), value)
            if self.end is not None:
                yield Split(Status.INTERVAL, pt.eq(self.codes, int(Status.INTERVAL)), value, self.end)
            return
        at_lower, at_upper = self.is_at(value, self.lower), self.is_at(value, self.upper)
        yield Split(Status.NONE, ~(at_lower | at_upper), value)
        if self.lower is not None:
            yield Split(Status.LEFT, at_lower & ~at_upper, self.lower)
        if self.upper is not None:
            yield Split(Status.RIGHT, at_upper & ~at_lower, self.upper)

    def is_impossible(self, value: Any) -> Any:
        """The rows that a function, once compiled, has to give no probability, since it cannot refuse them."""
        impossible, reading = pt.constant(np.False_), self.reading(value)
        for limit, is_beyond in ((self.lower, pt.lt), (self.upper, pt.gt)):
            if limit is not None:
                impossible |= is_beyond(reading, limit) & ~self.is_at(reading, limit)
        masks = {split.event: split.mask for split in self.split(value)}
        if self.describes_rows:
            impossible |= ~reduce(or_, masks.values())
        if self.of_counts and value.dtype in float_dtypes:
            impossible |= masks[Status.NONE] & pt.neq(value, pt.floor(value))
        return impossible


@dataclass(frozen=True)
class Events(Censoring):
    """`codes` is 1 for a failure that was seen, and 0 for a right-censored row."""

    def split(self, value: Any) -> Iterator[Split]:
        yield Split(Status.NONE, pt.eq(self.codes, 1), value)
        yield Split(Status.RIGHT, pt.eq(self.codes, 0), value)


@dataclass(frozen=True)
class Bounds(Censoring):
    """The value and `end` are bounds. One that is missing or infinite is no bound."""

    def reading(self, value: Any) -> Any:
        return pt.switch(value > -np.inf, value, self.end)

    def split(self, value: Any) -> Iterator[Split]:
        has_start, has_end = value > -np.inf, self.end < np.inf
        has_both, is_exact = has_start & has_end, is_at(value, self.end)
        yield Split(Status.NONE, has_both & is_exact, value)
        yield Split(Status.LEFT, ~has_start & has_end, self.end)
        yield Split(Status.RIGHT, has_start & ~has_end, value)
        yield Split(Status.INTERVAL, has_both & ~is_exact, value, self.end)


@dataclass(frozen=True)
class Clipping(Censoring):
    """PyMC's reading: a row is censored only if it equals its limit, and at the lower one if it equals both."""

    def is_at(self, value: Any, limit: Any) -> Any:
        return pt.constant(np.False_) if limit is None else pt.eq(value, limit)

    def split(self, value: Any) -> Iterator[Split]:
        at_lower, at_upper = self.is_at(value, self.lower), self.is_at(value, self.upper)
        yield Split(Status.NONE, ~(at_lower | at_upper), value)
        sides = (Status.LEFT, at_lower, self.lower), (Status.RIGHT, at_upper & ~at_lower, self.upper)
        for status, mask, limit in sides:
            if limit is not None:
                # PyMC takes the tail at the value. The two differ in their gradients, unless both are data.
                yield Split(status, mask, limit if is_data(value, limit) else value)
