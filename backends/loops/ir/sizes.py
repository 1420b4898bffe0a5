"""The integers of a region, as expressions of its arguments, and what must hold between them.

Whatever is constant is folded. A loop's body or a branch has integers and equalities of its own, as it may never run.
"""

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

from ofg.backends.loops.ir import errors
from ofg.backends.loops.ir.errors import Error
from ofg.backends.loops.ir.plan import Check, Define, Symbol, SymInt
from ofg.graph.equivalence import UnionFind

OPERATIONS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": lambda a, b: a // b if b else 0,  # as NumPy's
    "cycle": lambda a, b: a % b if b else 0,  # of a count that is not negative
    "min": min,
    "max": max,
    "less": operator.lt,
    "equal": operator.eq,
    "select": lambda condition, a, b: a if condition else b,
}
_COMMUTATIVE = {"add", "multiply", "min", "max", "equal"}
_RELATIONS = {"==": operator.eq, "<=": operator.le, "indexes": lambda index, length: -length <= index < length}


class Unreachable(Exception):
    """A check is certain to fail, so nothing after it will run."""


class Sizes:
    """`emit` takes each new statement, and `site` numbers an error of the op that is being translated."""

    def __init__(self, emit: Callable[[Any], None], site: Callable[[Error], int], outer: Sizes | None = None) -> None:
        self._emit, self._site = emit, site
        self.definitions: list[Define | None] = outer.definitions if outer else []  # of each symbol
        self.equalities: list[tuple[SymInt, SymInt]] = outer.equalities if outer else []  # in any scope
        self._known: dict[Any, Any] = dict(outer._known) if outer else {}
        self._equal: UnionFind[SymInt] = outer.snapshot() if outer else UnionFind()
        self._first = len(self.definitions)

    def snapshot(self) -> UnionFind[SymInt]:
        return self._equal.copy()

    def symbol(self) -> Symbol:
        """One that the caller defines."""
        self.definitions.append(None)
        return Symbol(len(self.definitions) - 1)

    def define(self, name: str, *operands: SymInt) -> SymInt:
        operands = tuple(map(self.canonical, operands))
        key = name, tuple(sorted(operands, key=repr)) if name in _COMMUTATIVE else operands
        if name in OPERATIONS and (folded := _folded(name, *operands)) is not None:
            return folded
        if key not in self._known:
            self._known[key] = symbol = self.symbol()
            self.definitions[-1] = Define(symbol, name, operands)
            self._emit(self.definitions[-1])
        return self.canonical(self._known[key])

    def canonical(self, number: SymInt) -> SymInt:
        """The representative of all the numbers that are checked to equal this one: a constant, or the oldest."""
        return self._equal.find(number)

    def hoisted(self, number: SymInt, outer: Sizes) -> SymInt | None:
        """The number in terms of the enclosing scope, unless it depends on a counter or on what is read here."""
        if isinstance(number := self.canonical(number), int) or number.number < self._first:
            return number
        if (definition := self.definitions[number.number]) is None:
            return None
        operands = [self.hoisted(operand, outer) for operand in definition.operands]
        return None if None in operands else outer.define(definition.name, *operands)  # type: ignore[arg-type]

    def fold(self, name: str, operands: Iterable[SymInt]) -> SymInt:
        return reduce(lambda a, b: self.define(name, a, b), operands)

    def add(self, *terms: SymInt) -> SymInt:
        return self.fold("add", [0, *terms])

    def subtract(self, a: SymInt, b: SymInt) -> SymInt:
        return self.define("subtract", a, b)

    def product(self, factors: Iterable[SymInt]) -> SymInt:
        return self.fold("multiply", [1, *factors])

    def min(self, a: SymInt, b: SymInt) -> SymInt:
        return self.define("min", a, b)

    def max(self, a: SymInt, b: SymInt) -> SymInt:
        return self.define("max", a, b)

    def less(self, a: SymInt, b: SymInt) -> SymInt:
        return self.define("less", a, b)

    def equal(self, a: SymInt, b: SymInt) -> SymInt:
        return self.define("equal", a, b)

    def select(self, condition: SymInt, if_true: SymInt, if_false: SymInt) -> SymInt:
        return self.define("select", condition, if_true, if_false)

    def count(self, start: SymInt, stop: SymInt, step: SymInt) -> SymInt:
        """The length of a `range`."""
        self.require_equal(self.equal(step, 0), 0, errors.ZERO_STEP)
        sign = self.select(self.less(step, 0), -1, 1)
        span, size = self.product([self.subtract(stop, start), sign]), self.product([step, sign])
        if size == 1:
            return self.max(span, 0)
        return self.max(self.add(self.define("divide", self.subtract(span, 1), size), 1), 0)

    def slice(self, length: SymInt, start: SymInt | None, stop: SymInt | None, step: SymInt) -> tuple[SymInt, SymInt]:
        """The first index and the length of a slice, with Python's meaning."""
        head, tail = start or 0, stop or 0
        if step == 1 and stop != 0 and isinstance(head, int) and isinstance(tail, int) and head >= 0 >= tail:
            # One spelling for the lengths of `x[1:]` and `x[:-1]`, so that their loops fuse.
            return head, self.max(self.subtract(length, head - tail), 0) if head or tail else length
        if (start, stop, step) == (None, None, -1):
            return self.subtract(length, 1), length
        backward = self.less(step, 0)
        low = self.subtract(0, backward)
        high = self.add(length, low)

        def edge(bound: SymInt | None, if_forward: SymInt, if_backward: SymInt) -> SymInt:
            if bound is None:
                return self.select(backward, if_backward, if_forward)
            return self.min(self.max(self._wrapped(length, bound), low), high)

        first = edge(start, low, high)
        return first, self.count(first, edge(stop, high, low), step)

    def _wrapped(self, length: SymInt, index: SymInt) -> SymInt:
        return self.add(index, self.select(self.less(index, 0), length, 0))

    def index(self, length: SymInt, index: SymInt) -> SymInt:
        self._check(index, "indexes", length, errors.INDEX)
        return self._wrapped(length, index)

    def require_at_most(self, small: SymInt, large: SymInt, error: Error | None) -> None:
        """Without an error, this is a guard."""
        self._check(small, "<=", large, error)

    def require_equal(self, a: SymInt, b: SymInt, error: Error | None = errors.LENGTHS) -> None:
        if (a := self.canonical(a)) != (b := self.canonical(b)):
            self._check(a, "==", b, error)
            older, newer = sorted((a, b), key=lambda number: getattr(number, "number", -1))
            self._equal.merge(newer, into=older)
            self.equalities.append((a, b))

    def require(self, condition: SymInt, error: Error) -> None:
        """Where the condition is that two numbers are equal, that is known from here on."""
        definition = self.definitions[condition.number] if isinstance(condition, Symbol) else None
        a, b = definition.operands if definition and definition.name == "equal" else (condition, 1)
        self.require_equal(a, b, error)

    def _check(self, left: SymInt, relation: Any, right: SymInt, error: Error | None) -> None:
        key = (left := self.canonical(left)), relation, (right := self.canonical(right))
        holds = _RELATIONS[relation](left, right) if isinstance(left, int) and isinstance(right, int) else None
        if not holds and key not in self._known and (left != right or relation == "indexes"):
            self._known[key] = None
            self._emit(Check(left, relation, right, error and self._site(error)))
        if holds is False:
            raise Unreachable


def _folded(name: str, *operands: Any) -> Any:
    """The result, if it takes no work as the kernel runs, and otherwise None."""
    if all(isinstance(operand, int) for operand in operands):
        return (OPERATIONS[name](*operands) + 2**63) % 2**64 - 2**63
    match name, *operands:
        case ("add", 0, a) | ("add" | "subtract", a, 0) | ("multiply", 1, a) | ("multiply" | "divide", a, 1):
            return a
        case ("multiply", 0, _) | ("multiply", _, 0) | ("cycle", _, 1):
            return 0
        case ("select", int(condition), a, b):
            return a if condition else b
        case (_, *_, a, b) if a == b:
            return {"subtract": 0, "less": 0, "equal": 1, "min": a, "max": a, "select": a}.get(name)
    return None
