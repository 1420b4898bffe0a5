"""Emit a plan's lengths and positions, with the meaning that `sizes.py` gives them."""

import operator
from collections.abc import Callable

from ofg.backends.loops.simd.builder import Code, Int, Integer, MutableInt


def _divide(code: Code, a: Int, b: Int) -> Integer:
    # The processor rounds toward zero, and traps on 0 and on the least integer over -1.
    is_special = (b == 0) | (b == -1)
    quotient = a // code.select(is_special, 1, b)
    rest = a - quotient * b
    rounded = quotient - code.select(code.select(b < 0, 0 - rest, rest) < 0, 1, 0)
    return code.select(is_special, a * b, rounded)


def _cycle(code: Code, count: Int, length: Int) -> Integer:
    """Most traces are long enough, or have one row, and neither takes a division."""
    position = MutableInt(code, code.select(count < length, count, 0))
    with code.when((count >= length) & (length > 1), likely=False):
        position.set(count - count // length * length)
    return position.get()


OPERATIONS: dict[str, Callable[..., Integer]] = {
    "add": lambda code, a, b: a + b,
    "subtract": lambda code, a, b: a - b,
    "multiply": lambda code, a, b: a * b,
    "divide": _divide,
    "cycle": _cycle,
    "min": Code.min,
    "max": Code.max,
    "less": lambda code, a, b: code.select(a < b, 1, 0),
    "equal": lambda code, a, b: code.select(a == b, 1, 0),
    "select": lambda code, condition, a, b: code.select(condition != 0, a, b),
}
VIOLATIONS: dict[str, Callable[[Int, Int], Int]] = {
    "==": operator.ne,
    "<=": operator.gt,
    "indexes": lambda index, length: (index < 0 - length) | (index >= length),
}
