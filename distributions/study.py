"""How the rows came to be recorded: all the arguments of a censored variable besides its distribution."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytensor.tensor as pt

from ofg.distributions.censoring import Bounds, Censoring, Events
from ofg.distributions.rows import as_limit
from ofg.distributions.truncation import Truncation

LOW, HIGH = "truncation[0]", "truncation[1]"
NO_LIMITS = {"lower": -np.inf, "upper": np.inf, LOW: -np.inf, HIGH: np.inf}


@dataclass(frozen=True)
class Study:
    censoring: Censoring = field(default_factory=Censoring)
    truncation: Truncation = field(default_factory=Truncation)
    counts: Any = None

    @classmethod
    def of(cls, columns: Mapping[str, Any], of_counts: bool) -> Study:
        """From columns by the names of their arguments."""
        lower, upper, low, high = (as_limit(columns.get(name), none) for name, none in NO_LIMITS.items())
        codes, end = columns.get("event", columns.get("censoring")), columns.get("interval_end")
        kind = Events if "event" in columns else Bounds if codes is None and end is not None else Censoring
        return cls(kind(lower, upper, codes, end, of_counts), Truncation(low, high), columns.get("counts"))

    @property
    def columns(self) -> list[Any]:
        return [*self.censoring.columns, *self.truncation.columns, *([] if self.counts is None else [self.counts])]

    @property
    def describes_rows(self) -> bool:
        return self.censoring.describes_rows or self.counts is not None

    def is_impossible(self, value: Any) -> Any:
        """The rows that a function, once compiled, has to give no probability, since it cannot refuse them."""
        impossible = self.censoring.is_impossible(value)
        for split in self.censoring.split(value) if self.truncation.columns else ():
            impossible |= self.truncation.excludes(split)
        for bound in self.truncation.columns:
            impossible |= pt.isnan(bound)
        return impossible if self.counts is None else impossible | ~((self.counts >= 0) & (self.counts < np.inf))
