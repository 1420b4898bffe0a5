"""Take the numbers that come from large constants out of a plan's text, so that other data reuse its machine code.

PyTensor folds totals of the data into single numbers, and rearranging rows gives lengths that depend on them.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ofg.backends.loops.ir.plan import (
    Buffer,
    Call,
    Constant,
    Load,
    Loop,
    LoopNest,
    Operand,
    Plan,
    Read,
    Statement,
    Step,
    Storage,
    Symbol,
    SymInt,
    TileLoop,
)
from ofg.backends.loops.ir.tuning import Tuning


def _is_round(value: float) -> bool:
    """Such a number is likely part of the formula, and LLVM may make use of it, as of an exponent."""
    return not np.isfinite(value) or (abs(value) <= 128 and (16 * value).is_integer())


def generalized(plan: Plan, tuning: Tuning, new_symbol: Callable[[], Symbol]) -> Plan:
    found = (length for data in plan.constants for length in data.shape if length >= tuning.min_fixed)
    if not (symbols := dict[SymInt, Symbol]((length, new_symbol()) for length in dict.fromkeys(found))):
        return plan
    # After the plan's own buffers come one for the lengths, and one for each float.
    floats, lengths = dict[Step, int](), len(plan.buffers)

    def shape(numbers: tuple[SymInt, ...]) -> tuple[SymInt, ...]:
        return tuple(symbols.get(number, number) for number in numbers)

    def loading(nest: LoopNest) -> LoopNest:
        steps, operands = list(nest.steps), list(nest.operands)
        for position, step in enumerate(steps):
            if isinstance(step.action, Constant) and "float" in step.dtype and not _is_round(_value(step).item()):
                steps[position] = Step(Load(len(operands)), step.dtype)
                operands.append(Operand(floats.setdefault(step, lengths + 1 + len(floats)), (), ((),) * len(nest.dims)))
        return replace(nest, steps=tuple(steps), operands=tuple(operands))

    def general(statement: Statement) -> Statement:
        match statement:
            case LoopNest():
                return loading(statement)
            case TileLoop(_, nests):
                return replace(statement, nests=tuple(map(loading, nests)))
            case Loop(_, count):
                return replace(statement, count=symbols.get(count, count))
            case Call(_, windows):
                return replace(statement, windows=tuple(replace(w, shape=shape(w.shape)) for w in windows))
        return statement

    reads = (Read(symbol, Operand(lengths, (i,), ())) for i, symbol in enumerate(symbols.values()))
    body, constants = (*reads, *map(general, plan.body)), [np.array(list(symbols), "int64"), *map(_value, floats)]
    own = (replace(buffer, shape=shape(buffer.shape)) for buffer in plan.buffers)
    added = (Buffer(Storage.CONSTANT, a.dtype.name, a.shape, i) for i, a in enumerate(constants, len(plan.constants)))
    return replace(
        plan, extents=shape(plan.extents), buffers=(*own, *added), body=body, constants=(*plan.constants, *constants)
    )


def _value(step: Step) -> np.ndarray:
    assert isinstance(step.action, Constant)
    return np.frombuffer(step.action.data, step.dtype).reshape(())
