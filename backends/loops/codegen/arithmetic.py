"""Emit the arithmetic of a loop nest, for one vector of elements."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.scalar as ps
from llvmlite import ir

from ofg.backends.loops.codegen.abi import Frame
from ofg.backends.loops.codegen.streams import Segment
from ofg.backends.loops.ir.op_traits import ELEMENTARY
from ofg.backends.loops.ir.plan import Compute, Constant, Extract, Load, LoopNest, Signature, Step
from ofg.backends.loops.simd import elementary
from ofg.backends.loops.simd.builder import CACHE_LINE, CELL, WORD, Code, Int, Integer, Scratch, as_value
from ofg.backends.loops.simd.scalar_ops import vector_form
from ofg.backends.loops.simd.vectors import Lanes, MutableVector, Vector


def _is_constant(step: Step, value: float) -> bool:
    return isinstance(step.action, Constant) and np.frombuffer(step.action.data, step.dtype).item() == value


@dataclass(frozen=True)
class Arithmetic:
    """`stop_unless_zero` ends the kernel with a status."""

    nest: LoopNest
    lanes: Lanes
    frame: Frame
    frame_address: Int
    stop_unless_zero: Callable[[Integer], None]
    calls_functions: bool = False  # instead of writing out each use of an elementary one

    def dividers(self, segments: Sequence[Segment]) -> dict[int, Callable[[Vector, Vector], Vector]]:
        """For each division by a value that may be constant along the segment, a form that multiplies if it is."""
        steps, found = self.nest.steps, {}
        for position, step in enumerate(steps if self.lanes.target.has_fma else ()):
            if isinstance(step.action, Compute) and type(step.action.op) is ps.TrueDiv:
                divisor = steps[step.action.steps[1]].action
                if isinstance(divisor, Load) and self.nest.operands[divisor.operand].may_repeat:
                    found[position] = divisor.operand, step.dtype
        made = {key: self._divider(segments[key[0]], key[1]) for key in dict.fromkeys(found.values())}
        return {position: made[key] for position, key in found.items()}

    def _divider(self, segment: Segment, dtype: str) -> Callable[[Vector, Vector], Vector]:
        lanes, code = self.lanes, self.lanes.code
        *parts, is_safe = elementary.divider(lanes.on(code, 1).load(segment.address, segment.dtype).astype(dtype))
        (head, rest), applies = map(lanes.splat, parts), is_safe.any() & (segment.stride == 0)

        def divide(x: Vector, divisor: Vector) -> Vector:
            x = x.astype(dtype)
            quotient = MutableVector(x)
            with code.either(applies, likely=isinstance(segment.stride, int) or None) as (then, otherwise):
                with then:
                    quotient.set(x.multiply_add(head, x * rest))
                with otherwise:
                    quotient.set(x / divisor.astype(dtype))
            return quotient.get()

        return divide

    def emit(self, load: Callable[[int], Vector], n_valid: Integer, dividers: Mapping[int, Any]) -> list[Any]:
        """The value of each step."""
        steps, values = self.nest.steps, list[Any]()
        bases = {
            step.action.steps[0]
            for step in steps
            if isinstance(step.action, Compute) and type(step.action.op) is ps.Pow and step.dtype == "float64"
        }
        for position, step in enumerate(steps):
            match step.action:
                case Constant(data):
                    values.append(self.lanes.constant(np.frombuffer(data, step.dtype), step.dtype))
                case Load(operand):
                    values.append(load(operand))
                case Extract(source, output):
                    values.append(values[source][output])
                case Compute(op, (base,)) if type(op) is ps.Log and base in bases and step.dtype == "float64":
                    values.append(elementary.log_of_base(values[base].astype(step.dtype)))
                case Compute(op, (base, exponent)) if type(op) is ps.Pow and _is_constant(steps[exponent], -1.5):
                    values.append(elementary.inverse_root_cubed(values[base].astype(step.dtype)))
                case Compute(_, positions):
                    signature, operands = self.nest.signature(step), [values[i] for i in positions]
                    if signature in self.frame.lane_functions:
                        values.append(self._call_by_lane(signature, operands, n_valid))
                    elif self.calls_functions and type(signature[0]) in ELEMENTARY:
                        values.append(self._call_shared(signature, operands))
                    else:
                        values.append((dividers.get(position) or vector_form(*signature))(*operands))
        return values

    def _slots(self, signature: Signature, operands: Sequence[Vector]) -> tuple[Int, int]:
        """The address and the size of room for the result, which is followed by each operand."""
        slot = self.lanes.width * CELL
        slots = self.lanes.code.scratch.take(slot * (1 + len(operands)))
        for position, vector in enumerate(operands, start=1):
            vector.store(slots + position * slot)
        return slots, slot

    def _call_shared(self, signature: Signature, operands: Sequence[Vector]) -> Vector:
        (op, dtypes, result), width, (slots, slot) = signature, self.lanes.width, self._slots(signature, operands)

        def define(code: Code, slots: Int) -> None:
            lanes, code.scratch = self.lanes.on(code, width), Scratch(code.stack(16 * max(slot, CACHE_LINE)))
            given = (lanes.load(slots + i * slot, np.dtype(dtype)) for i, dtype in enumerate(dtypes, start=1))
            vector_form(*signature)(*given).store(slots)

        self.lanes.code.call_shared("_".join([type(op).__name__, *dtypes, result, str(width)]), define, slots)
        return self.lanes.load(slots, np.dtype(result))

    def _call_by_lane(self, signature: Signature, operands: Sequence[Vector], n_valid: Integer) -> Vector:
        """Hand one vector of each operand to a scalar function, and leave the rest of the loop in vectors."""
        code, (slots, slot) = self.lanes.code, self._slots(signature, operands)
        self.lanes.constant(0, signature[2]).store(slots)
        function = code.read(self.frame_address, self.frame.lane_functions[signature])
        # Numba's convention: where to return a value, where to describe an exception, then the arguments.
        arguments: list[Integer] = [
            code.scratch.take(CELL),
            code.read(self.frame_address, Frame.EXCEPTION),
            slots,
            slot,
            n_valid,
        ]
        pointer = code.pointer(function, ir.FunctionType(ir.IntType(32), [WORD] * len(arguments)))
        status = code.builder.call(pointer, [as_value(argument) for argument in arguments])
        self.stop_unless_zero(Int(code.builder, code.builder.sext(status, WORD)))
        return self.lanes.load(slots, np.dtype(signature[2]))
