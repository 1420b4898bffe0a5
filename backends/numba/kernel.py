"""Emit a plan as one LLVM function, which checks lengths, finds memory, and runs each phase tile by tile."""

import mmap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from ofg.backends.numba import layout, transfers
from ofg.backends.numba.combining import identity
from ofg.backends.numba.frame import Frame, numba_target
from ofg.backends.numba.integers import evaluate_numbers
from ofg.backends.numba.machine import CELL, Code, Int, Integer, Variable, as_value, define_function, dot
from ofg.backends.numba.plan import Buffer, Operand, Phase, Place, Plan, Problem, Sweep
from ofg.backends.numba.steps import Steps
from ofg.backends.numba.streams import Indexing, Run
from ofg.backends.numba.sweeps import SweepCells, SweepEmitter, emit_scalar_sweep, vector_lanes

_ALIGNMENT = 64
_HUGE_ARRAY = 2**22  # bytes


def emit_kernel(plan: Plan, name: str) -> ir.Module:
    """`name(frame, run)` returns a status. Unless `run`, it stops once it has written the shapes of its results."""
    module = ir.Module(name)
    define_function(module, name, 2, lambda code, frame, run: _Kernel(plan, code, frame).emit(run))
    return module


@dataclass(frozen=True)
class _Memory:
    address: Integer
    strides: Sequence[Integer]
    size: Integer = 0  # in elements, for memory of our own


class _Kernel:
    def __init__(self, plan: Plan, code: Code, frame_address: Int) -> None:
        self.plan, self.code, self.frame, self.frame_address = plan, code, Frame(plan), frame_address
        self.wide = vector_lanes(code)
        self.single = self.wide.on(code, 1)
        self.memory: dict[int, _Memory] = {}
        self.status, self.exit = Variable(code, 0), code.builder.append_basic_block("exit")
        own = [i for i, b in enumerate(plan.buffers) if b.place in (Place.TEMPORARY, Place.TILE) and b.shape]
        # What malloc gave for each, so that any exit can free it. They are in memory to keep the code short.
        self.cells, self.allocations = {buffer: cell for cell, buffer in enumerate(own)}, code.stack(CELL * len(own))
        with code.loop(len(own)) as cell:
            code.write(self.allocations, cell, 0)

    def emit(self, run: Int) -> Integer:
        plan, code = self.plan, self.code
        self.numbers = evaluate_numbers(plan, self.single, self.frame, self.frame_address, self._refuse_if)
        self.extents = [self.numbers[number] for number in plan.extents]
        for result, cell in zip(plan.results, self.frame.results, strict=True):
            shape = [self.numbers[length] for length in result.shape]
            self._size(shape)
            code.write(self.frame_address, cell + 1, *shape)
        with code.when(run == 0):
            code.give(0)

        last_uses = {buffer: phase for phase in plan.phases for buffer in phase.buffers}
        for phase in plan.phases:
            for position in phase.buffers:
                if position not in self.memory and plan.buffers[position].place is not Place.TILE:
                    self.memory[position] = self._whole(position)
                    if position not in self._filled_late(phase):
                        self._fill([position])
            self._run_phase(phase)
            for position in (i for i in phase.buffers if last_uses[i] is phase and i in self.cells):
                if plan.buffers[position].place is Place.TEMPORARY:
                    code.call_external("free", code.read(self.allocations, self.cells[position]))
                    code.write(self.allocations, self.cells[position], 0)

        code.builder.branch(self.exit)
        code.builder.position_at_end(self.exit)
        with code.loop(len(self.cells)) as each:
            code.call_external("free", code.read(self.allocations, each))
        return self.status.get()

    def _stop_unless_zero(self, status: Integer) -> None:
        with self.code.when(status != 0, likely=False):
            self.status.set(status)
            self.code.builder.branch(self.exit)

    def _refuse_if(self, condition: Int | bool, problem: Problem) -> None:
        if condition is not False:
            self._stop_unless_zero(self.code.select(condition, problem.status, 0))

    def _size(self, shape: Sequence[Integer]) -> Integer:
        """The number of elements, which is refused unless its bytes can be counted."""
        builder, size, overflows = self.code.builder, self.code.int(CELL), self.code.int(False)
        for length in shape:
            pair = builder.smul_with_overflow(size.value, as_value(length))
            size, overflows = (
                Int(builder, builder.extract_value(pair, 0)),
                overflows | Int(builder, builder.extract_value(pair, 1)),
            )
        self._refuse_if(overflows if shape else False, Problem.TOO_BIG)
        return layout.product(shape)

    def _whole(self, position: int) -> _Memory:
        code, buffer = self.code, self.plan.buffers[position]
        shape, dtype = [self.numbers[length] for length in buffer.shape], np.dtype(buffer.dtype)
        if buffer.place is Place.ARGUMENT:
            cell = self.frame.arguments[buffer.position]
            strides = [code.read(self.frame_address, cell + 1 + len(shape) + axis) for axis in range(len(shape))]
            return _Memory(code.read(self.frame_address, cell), strides)
        strides_in_c_order = [layout.product([dtype.itemsize, *shape[axis + 1 :]]) for axis in range(len(shape))]
        if buffer.place is Place.RESULT:
            address = code.read(self.frame_address, self.frame.results[buffer.position])
            self._prefer_huge_pages(address, layout.product([dtype.itemsize, *shape]))
            return _Memory(address, strides_in_c_order, layout.product(shape))
        if position in self.cells:
            return self._allocate(position, shape, strides_in_c_order)
        address = code.stack(CELL, CELL)
        if buffer.place is Place.NUMBER:
            code.write(address, 0, self.numbers[buffer.position])
        elif buffer.place is Place.LITERAL:
            self.single.constant(np.frombuffer(buffer.data, dtype), dtype).store(address)
        return _Memory(address, [0] * len(shape), 1)

    def _allocate(self, position: int, shape: Sequence[Integer], strides: Sequence[Integer]) -> _Memory:
        size, itemsize = self._size(shape), np.dtype(self.plan.buffers[position].dtype).itemsize
        address = self.code.call_external("malloc", size * itemsize + _ALIGNMENT)
        self._refuse_if(address == 0, Problem.MEMORY)
        self.code.write(self.allocations, self.cells[position], address)
        self._prefer_huge_pages(address, size * itemsize)
        return _Memory((address + (_ALIGNMENT - 1)) & -_ALIGNMENT, strides, size)

    def _prefer_huge_pages(self, address: Int, n_bytes: Integer) -> None:
        """As NumPy does. Faulting in small pages can take longer than computing what goes into them."""
        if "linux" in numba_target().triple and isinstance(n_bytes, Int):
            with self.code.when(n_bytes >= _HUGE_ARRAY, likely=False):
                self.code.call_external("madvise", address & -mmap.PAGESIZE, n_bytes, mmap.MADV_HUGEPAGE)

    def _tile(self, position: int, blocks: Mapping[int, Integer], lane_dim: Integer) -> _Memory:
        """Room for one tile, contiguous along the lanes if it has their dimension."""
        code, buffer = self.code, self.plan.buffers[position]
        shape = [
            blocks[dim] if dim in blocks else self.numbers[n] for dim, n in zip(buffer.dims, buffer.shape, strict=True)
        ]
        itemsize, has_lanes = (
            np.dtype(buffer.dtype).itemsize,
            [dim is not None and lane_dim == dim for dim in buffer.dims],
        )
        others = [code.select(flag, 1, length) for flag, length in zip(has_lanes, shape, strict=True)]
        run = layout.product([code.select(flag, length, 1) for flag, length in zip(has_lanes, shape, strict=True)])
        strides = [
            code.select(flag, itemsize, layout.product([itemsize, run, *others[axis + 1 :]]))
            for axis, flag in enumerate(has_lanes)
        ]
        return self._allocate(position, shape, strides)

    def _fill(self, positions: Iterable[int]) -> None:
        for position in positions:
            buffer, memory = self.plan.buffers[position], self.memory[position]
            dtype = np.dtype(buffer.dtype)
            if buffer.starts_as != "set" and not buffer.shape:
                self.single.constant(identity(buffer.starts_as, dtype), dtype).store(memory.address)
            elif buffer.starts_as != "set":
                transfers.fill(self.wide, dtype, buffer.starts_as, memory.address, memory.size)

    def _filled_late(self, phase: Phase) -> list[int]:
        """The arrays that this phase is the first to touch, and only adds to at known places, as a stencil does."""
        earlier = {i for other in self.plan.phases[: self.plan.phases.index(phase)] for i in other.buffers}
        operands = [operand for sweep in phase.sweeps for operand in sweep.operands]
        excluded = earlier | {o.buffer for o in operands if o.lookups or None in o.along or not o.along}
        stored = [sweep.operands[store.operand].buffer for sweep in phase.sweeps for store in sweep.stores]
        large = [i for i in dict.fromkeys(stored) if self.plan.buffers[i].place is not Place.TILE and i not in excluded]
        return [i for i in large if self.plan.buffers[i].starts_as == "add"]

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

    def _run_scalars(self, sweep: Sweep) -> None:
        runs: list[Run] = []
        for operand in sweep.operands:
            picks = [
                Indexing(
                    runs[lookup.index], self._stride(operand, lookup.axis, lookup.step), self.numbers[lookup.length]
                )
                for lookup in operand.lookups
            ]
            dtype = np.dtype(self._buffer(operand).dtype)
            runs.append(Run(self.single, dtype, self._first(operand), 0, picks, self._stop_unless_zero))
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

    def _run_phase(self, phase: Phase) -> None:
        code, extents = self.code, self.extents
        if not phase.tiled:
            return self._run_scalars(*phase.sweeps)
        inner: Integer = 1
        for dims in dict.fromkeys(sweep.dims for sweep in phase.sweeps):
            inner = code.max(inner, layout.product([extents[dim] for dim in dims if dim not in phase.tiled]))
        lane_dim = self._lane_dim(phase)
        blocks = layout.tile_blocks(code, {dim: extents[dim] for dim in phase.tiled}, inner, lane_dim)
        tiles = [position for position in phase.buffers if self.plan.buffers[position].place is Place.TILE]
        self.memory |= {position: self._tile(position, blocks, lane_dim) for position in tiles}
        tables = [code.stack(CELL * SweepCells(sweep).size, CELL) for sweep in phase.sweeps]
        for sweep, table in zip(phase.sweeps, tables, strict=True):
            self._forget_sums(sweep, table, in_tiles=False)

        filled = {position: Variable(code, self.memory[position].address) for position in self._filled_late(phase)}
        with ExitStack() as nest:
            starts = {dim: nest.enter_context(code.loop(extents[dim], blocks[dim])) for dim in phase.tiled}
            lengths = {dim: code.min(blocks[dim], extents[dim] - start) for dim, start in starts.items()}
            self._fill(tiles)
            for sweep, table in zip(phase.sweeps, tables, strict=True):
                corner = [starts.get(dim, 0) for dim in sweep.dims]
                self._run_sweep(sweep, table, corner, [lengths.get(dim, extents[dim]) for dim in sweep.dims], filled)
        for position, mark in filled.items():
            self._fill_up_to(position, mark, self._end(position))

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
                stride = self._stride(operand, lookup.axis, lookup.step)
                code.write(table, cells.lookups[position, lookup], stride, self.numbers[lookup.length])
            if operand.buffer in filled:
                reach = address + itemsize + dot([n - 1 for n in box], [code.max(stride, 0) for stride in strides])
                self._fill_up_to(operand.buffer, filled[operand.buffer], code.min(reach, self._end(operand.buffer)))

        def define(*given: Any) -> None:
            SweepEmitter(self.plan, sweep, self.frame, *given).emit()

        self._stop_unless_zero(
            code.call_shared(f"sweep_{self.plan.sweeps.index(sweep)}", define, table, self.frame_address)
        )
