"""What the emitters of a kernel's statements share: its integers, its memory, and the way out when it fails."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from ofg.backends.loops.codegen import packing
from ofg.backends.loops.codegen.abi import Frame
from ofg.backends.loops.codegen.loop_nest import vector_lanes
from ofg.backends.loops.codegen.memory import Memory
from ofg.backends.loops.codegen.reductions import identity
from ofg.backends.loops.codegen.registers import Registers
from ofg.backends.loops.codegen.routines import Strided
from ofg.backends.loops.ir.errors import FIRST_SITE, MISMATCH
from ofg.backends.loops.ir.op_traits import ELEMENTARY
from ofg.backends.loops.ir.plan import (
    Compute,
    Moves,
    Operand,
    Plan,
    Symbol,
    SymInt,
    Window,
)
from ofg.backends.loops.simd.builder import Code, Int, Integer, MutableInt, Scratch, dot
from ofg.backends.loops.simd.target import Target
from ofg.backends.loops.simd.vectors import Lanes


class KernelContext:
    constants: Int  # the table, in the kernel itself

    def __init__(
        self, plan: Plan, target: Target, code: Code, frame_address: Int, outer: KernelContext | None = None
    ) -> None:
        """`outer` is the kernel that this function is a part of."""
        self.plan, self.code, self.frame, self.frame_address = plan, code, Frame(plan), frame_address
        self.wide = vector_lanes(code, target)
        self.single = self.wide.on(code, 1)
        self.status, self.exit = MutableInt(code, 0), code.builder.append_basic_block("exit")
        self.blocks = Memory(plan, self.single, frame_address, self.number, self.fail_if)
        self.memory = self.blocks.placed
        self.registers = Registers(plan, Lanes(code, max(target.register_bytes // 8, 4), target, is_awaited=True))
        self.nest_scratch, self.nest_scratch_size = MutableInt(code, 0), 0  # nests run one at a time, and share theirs
        self.nest_names: dict[Any, str] = outer.nest_names if outer else {}
        self.nest_scratch_sizes: dict[str, int] = outer.nest_scratch_sizes if outer else {}
        self.unfilled: set[int] = set()  # the buffers that must start as an identity, until they are first touched
        self.numbers: dict[Symbol, Integer] = {}

    @cached_property
    def calls_functions(self) -> bool:
        steps = (step.action for nest in self.plan.nests for step in nest.steps)
        n_functions = sum(isinstance(action, Compute) and type(action.op) in ELEMENTARY for action in steps)
        return n_functions > self.wide.target.tuning.written_out_functions

    @contextmanager
    def function(self) -> Iterator[None]:
        """Around the body. The allocation of the scratch runs first, but is written last, when its size is known."""
        code, builder, own = self.code, self.code.builder, MutableInt(self.code, 0)
        allocation, body = builder.block, builder.append_basic_block("body")
        builder.position_at_end(body)
        code.scratch = Scratch(own.get())
        yield
        builder.branch(self.exit)

        builder.position_at_end(allocation)
        if n_bytes := code.scratch.size + self.nest_scratch_size:
            # From the heap, since it grows with the operands and some threads have small stacks.
            own.set(self.blocks.reserve("scratch", n_bytes))
            self.nest_scratch.set(own.get() + code.scratch.size)
        builder.branch(body)

        builder.position_at_end(self.exit)
        self.blocks.release()

    def number(self, number: SymInt) -> Integer:
        return number if isinstance(number, int) else self.numbers[number]

    def stop_unless_zero(self, status: Integer) -> None:
        with self.code.when(status != 0, likely=False):
            self.status.set(status)
            self.code.builder.branch(self.exit)

    def fail_if(self, condition: Int | bool, site: int | None, *numbers: Integer) -> None:
        if condition is not False:
            with self.code.when(condition, likely=False):
                self.code.write(self.frame_address, Frame.COMPARED, *numbers)
                self.status.set(MISMATCH if site is None else FIRST_SITE - site)
                self.code.builder.branch(self.exit)

    def stride(self, strides: Sequence[Integer], moves: Moves) -> Integer:
        return dot([strides[axis] for axis, _ in moves], [self.number(step) for _, step in moves])

    def strides(self, operand: Operand) -> list[Integer]:
        return [self.stride(self.memory[operand.buffer].strides, moves) for moves in operand.along]

    def first(self, operand: Operand) -> Integer:
        memory = self.memory[operand.buffer]
        return memory.address + dot(list(map(self.number, operand.starts)), memory.strides)

    def fill(self, positions: Iterable[int]) -> None:
        for position in (position for position in positions if self.plan.buffers[position].starts_as != "set"):
            buffer, memory = self.plan.buffers[position], self.memory[position]
            dtype = np.dtype(buffer.dtype)
            if isinstance(memory.size, int) and memory.size == 1:
                self.single.constant(identity(buffer.starts_as, dtype), dtype).store(memory.address)
            else:
                packing.fill(self.wide, dtype, buffer.starts_as, memory.address, memory.size)

    def first_touch(self, positions: Iterable[int]) -> list[int]:
        new = [position for position in positions if position in self.unfilled]
        self.unfilled.difference_update(new)
        return new

    def strided(self, window: Window) -> Strided:
        operand = window.operand
        self.fill(self.first_touch([operand.buffer]))
        self.blocks.spell_out([operand.buffer])
        dtype = np.dtype(self.plan.buffers[operand.buffer].dtype)
        return Strided(dtype, self.first(operand), list(map(self.number, window.shape)), self.strides(operand))
