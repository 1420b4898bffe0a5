"""Emit a plan's lengths and positions, and its checks on them. Slices have Python's meaning."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from ofg.backends.loops.codegen.abi import Frame
from ofg.backends.loops.ir.plan import Check, ErrorCode, Plan, SymInt
from ofg.backends.loops.simd.builder import Int, Integer
from ofg.backends.loops.simd.vectors import Lanes


def evaluate_numbers(
    plan: Plan, single: Lanes, frame: Frame, frame_address: Int, fail_if: Callable[[Any, ErrorCode], None]
) -> list[Integer]:
    code, numbers = single.code, list[Integer]()

    def argument(position: int, cell: int) -> Int:
        return code.read(frame_address, frame.arguments[position] + cell)

    def item(position: int, dtype: str, index: int | None) -> Integer:
        address = argument(position, 0) + (index * argument(position, 2) if index else 0)
        return single.load(address, np.dtype(dtype)).as_int()

    def wrapped(length: SymInt, index: SymInt) -> Integer:
        return code.select(numbers[index] < 0, numbers[index] + numbers[length], numbers[index])

    def edge(length: SymInt, bound: SymInt | None, step: int, is_stop: bool = False) -> Integer:
        low, high = (0, numbers[length]) if step > 0 else (-1, numbers[length] - 1)
        if bound is None:
            return high if is_stop == (step > 0) else low
        return code.min(code.max(wrapped(length, bound), low), high)

    def count(length: SymInt, start: SymInt | None, stop: SymInt | None, step: int) -> Integer:
        span = (edge(length, stop, step, is_stop=True) - edge(length, start, step)) * (1 if step > 0 else -1)
        return (code.max(span, 0) + (abs(step) - 1)) // abs(step)

    expressions: dict[str, Callable[..., Integer]] = {
        "constant": lambda value: value,
        "length": lambda position, axis: argument(position, 1 + axis),
        "item": item,
        "advance": lambda start, n, step: numbers[start] + numbers[n] * step,
        "wrapped": wrapped,
        "first": edge,
        "count": count,
    }
    # Each check comes as early as it can, so that no item is read from a vector that is too short.
    due: dict[SymInt, list[Check]] = defaultdict(list)
    for check in plan.checks:
        due[max(check.left, check.right)].append(check)
    for position, (name, *operands) in enumerate(plan.numbers):
        numbers.append(expressions[name](*operands))
        for check in due[position]:
            left, right = numbers[check.left], numbers[check.right]
            fail_if(left != right if check.relation == "==" else left > right, check.error)
    return numbers
