"""The integers of a region, as formulas of its arguments, and what must hold between them."""

from typing import Any

from ofg.backends.numba.plan import Check, Formula, Number, Problem


class Lengths:
    def __init__(self) -> None:
        self.formulas: list[Formula] = []
        self.checks: dict[Check, None] = {}
        self._known: dict[Formula, Number] = {}
        self._equal_to: dict[Number, Number] = {}
        self.zero, self.one = self.constant(0), self.constant(1)

    def number(self, *formula: Any) -> Number:
        if formula not in self._known:
            self._known[formula] = len(self.formulas)
            self.formulas.append(formula)
        return self._known[formula]

    def constant(self, value: int) -> Number:
        return self.number("constant", int(value))

    def advance(self, start: Number, count: Number, step: int = 1) -> Number:
        """`start + count * step`."""
        if count == self.zero:
            return start
        return count if (start, step) == (self.zero, 1) else self.number("advance", start, count, step)

    def slice(self, length: Number, start: Number | None, stop: Number | None, step: int) -> tuple[Number, Number]:
        """The first index and the length of a slice."""
        if stop is None and start in (None, self.zero) and step == 1:
            return self.zero, length
        first = self.zero if start is None and step > 0 else self.number("first", length, start, step)
        return first, length if (start, stop, step) == (None, None, -1) else self.number(
            "count", length, start, stop, step
        )

    def index(self, length: Number, index: Number) -> Number:
        wrapped = self.number("wrapped", length, index)
        self.require_at_most(self.zero, wrapped, Problem.INDEX)
        self.require_at_most(wrapped, self.advance(length, self.one, -1), Problem.INDEX)
        return wrapped

    def require_at_most(self, small: Number, large: Number, problem: Problem) -> None:
        self.checks[Check(small, "<=", large, problem)] = None

    def require_equal(self, a: Number, b: Number, problem: Problem = Problem.LENGTHS) -> None:
        if (first := self.leader(a)) != (second := self.leader(b)):
            self.checks[Check(a, "==", b, problem)] = None
            self._equal_to[max(first, second)] = min(first, second)

    def leader(self, number: Number) -> Number:
        """One number for all those that are checked to be equal."""
        while number in self._equal_to:
            number = self._equal_to[number]
        return number

    def are_equal(self, a: Number, b: Number) -> bool:
        """Whether the two are checked to be equal, or are the lengths of one slice of axes that are."""
        return not self._spellings(a).isdisjoint(self._spellings(b))

    def _spellings(self, number: Number) -> set[Any]:
        leader = self.leader(number)
        counts = (f for other, f in enumerate(self.formulas) if f[0] == "count" and self.leader(other) == leader)
        return {leader, *((self.leader(length), *bounds) for _, length, *bounds in counts)}
