"""The integers of a region, as expressions of its arguments, and what must hold between them."""

from typing import Any

from ofg.backends.loops.ir.plan import Check, ErrorCode, Expression, SymInt
from ofg.graph.equivalence import UnionFind


class Sizes:
    def __init__(self) -> None:
        self.expressions: list[Expression] = []
        self.checks: dict[Check, None] = {}
        self._known: dict[Expression, SymInt] = {}
        self._equal = UnionFind[SymInt]()
        self.zero, self.one = self.constant(0), self.constant(1)

    def number(self, *expression: Any) -> SymInt:
        if expression not in self._known:
            self._known[expression] = len(self.expressions)
            self.expressions.append(expression)
        return self._known[expression]

    def constant(self, value: int) -> SymInt:
        return self.number("constant", int(value))

    def advance(self, start: SymInt, count: SymInt, step: int = 1) -> SymInt:
        """`start + count * step`."""
        if count == self.zero:
            return start
        return count if (start, step) == (self.zero, 1) else self.number("advance", start, count, step)

    def slice(self, length: SymInt, start: SymInt | None, stop: SymInt | None, step: int) -> tuple[SymInt, SymInt]:
        """The first index and the length of a slice."""
        if stop is None and start in (None, self.zero) and step == 1:
            return self.zero, length
        first = self.zero if start is None and step > 0 else self.number("first", length, start, step)
        return first, length if (start, stop, step) == (None, None, -1) else self.number(
            "count", length, start, stop, step
        )

    def index(self, length: SymInt, index: SymInt) -> SymInt:
        wrapped = self.number("wrapped", length, index)
        self.require_at_most(self.zero, wrapped, ErrorCode.INDEX)
        self.require_at_most(wrapped, self.advance(length, self.one, -1), ErrorCode.INDEX)
        return wrapped

    def require_at_most(self, small: SymInt, large: SymInt, error: ErrorCode) -> None:
        self.checks[Check(small, "<=", large, error)] = None

    def require_equal(self, a: SymInt, b: SymInt, error: ErrorCode = ErrorCode.LENGTHS) -> None:
        if (first := self.canonical(a)) != (second := self.canonical(b)):
            self.checks[Check(a, "==", b, error)] = None
            self._equal.merge(max(first, second), into=min(first, second))

    def canonical(self, number: SymInt) -> SymInt:
        """The representative of all the numbers that are checked to equal this one."""
        return self._equal.find(number)

    def are_equal(self, a: SymInt, b: SymInt) -> bool:
        """Whether the two are checked to be equal, or are the lengths of one slice of axes that are."""
        return not self._spellings(a).isdisjoint(self._spellings(b))

    def _spellings(self, number: SymInt) -> set[Any]:
        canonical = self.canonical(number)
        counts = (
            f for other, f in enumerate(self.expressions) if f[0] == "count" and self.canonical(other) == canonical
        )
        return {canonical, *((self.canonical(length), *bounds) for _, length, *bounds in counts)}
