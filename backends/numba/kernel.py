"""Emit a plan as one LLVM function, which checks lengths, finds memory, and runs each phase tile by tile."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from llvmlite import ir

from ofg.backends.numba import layout, transfers
from ofg.backends.numba.combining import identity
from ofg.backends.numba.frame import Frame
from ofg.backends.numba.integers import evaluate_numbers
from ofg.backends.numba.machine import CELL, Code, Int, Integer, Scratch, Variable, define_function, dot
from ofg.backends.numba.memory import Memory
from ofg.backends.numba.plan import Buffer, Lookup, Operand, Phase, Place, Plan, Problem, Sweep
from ofg.backends.numba.steps import Steps
from ofg.backends.numba.streams import runs_of
from ofg.backends.numba.sweeps import SweepCells, SweepEmitter, emit_scalar_sweep, vector_lanes
from ofg.backends.numba.target import Target


def emit_kernel(plan: Plan, name: str, target: Target) -> ir.Module:
    """`name(frame, run)` returns a status. Unless `run`, it stops once it has written the shapes of its results."""
    module = ir.Module(name)
    define_function(module, name, 2, lambda code, frame, run: _Kernel(plan, target, code, frame).emit(run))
    return module


class _Kernel:
    def __init__(self, plan: Plan, target: Target, code: Code, frame_address: Int) -> None:
        self.plan, self.code, self.frame, self.frame_address = plan, code, Frame(plan), frame_address
        self.wide = vector_lanes(code, target)
        self.single = self.wide.on(code, 1)
        self.status, self.exit = Variable(code, 0), code.builder.append_basic_block("exit")
        self.blocks = Memory(plan, self.single, self.frame, frame_address, self._refuse_if)
        self.memory = self.blocks.placed
        self.sweep_scratch_size = 0  # sweeps run one at a time, and share theirs

    def emit(self, run: Int) -> Integer:
        plan, code = self.plan, self.code
        self.numbers = evaluate_numbers(plan, self.single, self.frame, self.frame_address, self._refuse_if)
        self.extents = [self.numbers[number] for number in plan.extents]
        for result, cell in zip(plan.results, self.frame.results, strict=True):
            shape = [self.numbers[length] for length in result.shape]
            self.blocks.checked_size(shape)
            code.write(self.frame_address, cell + 1, *shape)
        with code.when(run == 0):
            code.give(0)

        # The allocation of the scratch runs first, but is written last, when its size is known.
        builder, own, self.sweep_scratch = code.builder, Variable(code, 0), Variable(code, 0)
        allocation, phases = builder.block, builder.append_basic_block("phases")
        builder.position_at_end(phases)
        code.scratch = Scratch(own.get())
        self._run_phases()
        builder.branch(self.exit)

        builder.position_at_end(allocation)
        own.set(self.blocks.scratch(code.scratch.size + self.sweep_scratch_size))
        self.sweep_scratch.set(own.get() + code.scratch.size)
        builder.branch(phases)

        builder.position_at_end(self.exit)
        self.blocks.release()
        return self.status.get()

    def _run_phases(self) -> None:
        self.blocks.place_wholes(self.numbers)
        touched: set[int] = set()
        for phase in self.plan.phases:
            new = [i for i in phase.buffers if i not in touched and self.plan.buffers[i].place is not Place.TILE]
            late = self._filled_late(phase, new)
            self._fill(position for position in new if position not in late)
            self._run_phase(phase, late)
            touched.update(new)

    def _stop_unless_zero(self, status: Integer) -> None:
        with self.code.when(status != 0, likely=False):
            self.status.set(status)
            self.code.builder.branch(self.exit)

    def _refuse_if(self, condition: Int | bool, problem: Problem) -> None:
        if condition is not False:
            self._stop_unless_zero(self.code.select(condition, problem.status, 0))

    def _fill(self, positions: Iterable[int]) -> None:
        for position in positions:
            buffer, memory = self.plan.buffers[position], self.memory[position]
            dtype = np.dtype(buffer.dtype)
            if buffer.starts_as != "set" and not buffer.shape:
                self.single.constant(identity(buffer.starts_as, dtype), dtype).store(memory.address)
            elif buffer.starts_as != "set":
                transfers.fill(self.wide, dtype, buffer.starts_as, memory.address, memory.size)

    def _filled_late(self, phase: Phase, new: Sequence[int]) -> list[int]:
        """Those of the phase's new arrays that it only adds to at known places, as a stencil does."""
        operands = [operand for sweep in phase.sweeps for operand in sweep.operands]
        excluded = {o.buffer for o in operands if o.lookups or None in o.along or not o.along}
        return [i for i in new if i not in excluded and self.plan.buffers[i].starts_as == "add"]

    def _fill_up_to(self, position: int, filled: Variable, end: Integer) -> None:
        """Zeroing just ahead of the additions saves a pass over memory."""
        dtype, start = np.dtype(self.plan.buffers[position].dtype), filled.get()
        filled.set(self.code.max(start, end))
        transfers.fill(self.wide, dtype, "add", start, (filled.get() - start) // dtype.itemsize)

    def _buffer(self, operand: Operand) -> Buffer:
        return self.plan.buffers[operand.buffer]

    def _stride(self, operand: Operand, axis: int | None, step: int) -> Integer:
        return 0 if axis is None else self.memory[operand.buffer].strides[axis] * step

    def _strides(self, operand: Operand) -> list[Integer]:
        return [self._stride(operand, *move) if move else 0 for move in operand.along]

    def _first(self, operand: Operand) -> Integer:
        memory = self.memory[operand.buffer]
        return memory.address + dot([self.numbers[start] for start in operand.starts], memory.strides)

    def _looked_up_axis(self, operand: Operand, lookup: Lookup) -> tuple[Integer, Integer]:
        return self._stride(operand, lookup.axis, lookup.step), self.numbers[lookup.length]

    def _run_scalars(self, sweep: Sweep) -> None:
        places = [(np.dtype(self._buffer(operand).dtype), self._first(operand), 0) for operand in sweep.operands]
        runs = runs_of(sweep.operands, self.single, places, self._looked_up_axis, self._stop_unless_zero)
        emit_scalar_sweep(Steps(sweep, self.single, self.frame, self.frame_address, self._stop_unless_zero), runs)

    def _lane_dim(self, phase: Phase) -> Integer:
        largest = max((sweep.dims for sweep in phase.sweeps), key=len)
        if len(largest) == 1:
            return largest[0]
        contiguous: dict[int, list[Any]] = {dim: [] for dim in largest}
        for operand in {o: None for sweep in phase.sweeps if sweep.dims == largest for o in sweep.operands}:
            if self._buffer(operand).place is not Place.TILE and None not in operand.along:
                for dim, stride in zip(largest, self._strides(operand), strict=True):
                    contiguous[dim].append(stride == np.dtype(self._buffer(operand).dtype).itemsize)
        return layout.lane_dim(self.code, {dim: self.extents[dim] for dim in largest}, contiguous)

    def _run_phase(self, phase: Phase, late: Sequence[int]) -> None:
        code, extents = self.code, self.extents
        if not phase.tiled:
            return self._run_scalars(*phase.sweeps)
        inner: Integer = 1
        for dims in dict.fromkeys(sweep.dims for sweep in phase.sweeps):
            inner = code.max(inner, layout.product([extents[dim] for dim in dims if dim not in phase.tiled]))
        lane_dim = self._lane_dim(phase)
        blocks = layout.tile_blocks(code, {dim: extents[dim] for dim in phase.tiled}, inner, lane_dim)
        tiles = [position for position in phase.buffers if self.plan.buffers[position].place is Place.TILE]
        self.blocks.place_tiles({i: self._tile_shape(self.plan.buffers[i], blocks) for i in tiles}, lane_dim)
        tables = [code.scratch.take(CELL * SweepCells(sweep).size) for sweep in phase.sweeps]
        for sweep, table in zip(phase.sweeps, tables, strict=True):
            self._forget_sums(sweep, table, in_tiles=False)

        filled = {position: Variable(code, self.memory[position].address) for position in late}
        with ExitStack() as nest:
            starts = {dim: nest.enter_context(code.loop(extents[dim], blocks[dim])) for dim in phase.tiled}
            lengths = {dim: code.min(blocks[dim], extents[dim] - start) for dim, start in starts.items()}
            self._fill(tiles)
            for sweep, table in zip(phase.sweeps, tables, strict=True):
                corner = [starts.get(dim, 0) for dim in sweep.dims]
                self._run_sweep(sweep, table, corner, [lengths.get(dim, extents[dim]) for dim in sweep.dims], filled)
        for position, mark in filled.items():
            self._fill_up_to(position, mark, self._end(position))

    def _tile_shape(self, buffer: Buffer, blocks: Mapping[Any, Integer]) -> list[Integer]:
        return [blocks.get(dim, self.numbers[length]) for dim, length in zip(buffer.dims, buffer.shape, strict=True)]

    def _end(self, position: int) -> Integer:
        memory = self.memory[position]
        return memory.address + memory.size * np.dtype(self.plan.buffers[position].dtype).itemsize

    def _forget_sums(self, sweep: Sweep, table: Int, in_tiles: bool) -> None:
        for store, cell in zip(sweep.stores, SweepCells(sweep).states, strict=True):
            if store.combine == "add" and (self._buffer(sweep.operands[store.operand]).place is Place.TILE) == in_tiles:
                self.code.write(table, cell, 0)

    def _run_sweep(
        self,
        sweep: Sweep,
        table: Int,
        corner: Sequence[Integer],
        box: Sequence[Integer],
        filled: Mapping[int, Variable],
    ) -> None:
        code, rows, cells = self.code, layout.Table(self.code, table, len(sweep.dims)), SweepCells(sweep)
        self._forget_sums(sweep, table, in_tiles=True)
        code.write(table, 0, *box)
        for position, operand in enumerate(sweep.operands):
            buffer, strides = self._buffer(operand), self._strides(operand)
            address = self._first(operand) + (0 if buffer.place is Place.TILE else dot(corner, strides))
            itemsize = np.dtype(buffer.dtype).itemsize
            code.write(rows.row(position), 0, address, itemsize, *strides)
            for lookup in operand.lookups:
                code.write(table, cells.lookups[position, lookup], *self._looked_up_axis(operand, lookup))
            if operand.buffer in filled:
                reach = address + itemsize + dot([n - 1 for n in box], [code.max(stride, 0) for stride in strides])
                self._fill_up_to(operand.buffer, filled[operand.buffer], code.min(reach, self._end(operand.buffer)))

        def define(code: Code, table: Int, frame_address: Int, scratch: Int) -> None:
            code.scratch = Scratch(scratch)
            lanes = vector_lanes(code, self.wide.target, sweep)
            SweepEmitter(self.plan, sweep, self.frame, lanes, table, frame_address).emit()
            self.sweep_scratch_size = max(self.sweep_scratch_size, code.scratch.size)

        name = f"sweep_{self.plan.sweeps.index(sweep)}"
        self._stop_unless_zero(code.call_shared(name, define, table, self.frame_address, self.sweep_scratch.get()))
