"""Emit a plan as one LLVM function, which checks lengths, allocates memory, and runs each tile loop."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from llvmlite import ir

from ofg.backends.loops.codegen import packing, tiling
from ofg.backends.loops.codegen.abi import Frame
from ofg.backends.loops.codegen.arithmetic import Arithmetic
from ofg.backends.loops.codegen.integers import evaluate_numbers
from ofg.backends.loops.codegen.loop_nest import NestCells, NestEmitter, emit_scalar_nest, vector_lanes
from ofg.backends.loops.codegen.memory import Memory
from ofg.backends.loops.codegen.reductions import identity
from ofg.backends.loops.codegen.streams import segments_of
from ofg.backends.loops.ir.plan import Buffer, ErrorCode, Lookup, LoopNest, Operand, Plan, Storage, TileLoop
from ofg.backends.loops.simd.builder import CELL, Code, Int, Integer, MutableInt, Scratch, define_function, dot
from ofg.backends.loops.simd.target import Target


def emit_kernel(plan: Plan, name: str, target: Target) -> ir.Module:
    """`name(frame, execute)` returns a status. Unless `execute`, it only checks, and writes the results' shapes."""
    module = ir.Module(name)
    define_function(module, name, 2, lambda code, frame, execute: _Kernel(plan, target, code, frame).emit(execute))
    return module


class _Kernel:
    def __init__(self, plan: Plan, target: Target, code: Code, frame_address: Int) -> None:
        self.plan, self.code, self.frame, self.frame_address = plan, code, Frame(plan), frame_address
        self.wide, self.tuning = vector_lanes(code, target), target.tuning
        self.single = self.wide.on(code, 1)
        self.status, self.exit = MutableInt(code, 0), code.builder.append_basic_block("exit")
        self.blocks = Memory(plan, self.single, self.frame, frame_address, self._fail_if)
        self.memory = self.blocks.placed
        self.nest_scratch_size = 0  # nests run one at a time, and share theirs

    def emit(self, execute: Int) -> Integer:
        plan, code = self.plan, self.code
        self.numbers = evaluate_numbers(plan, self.single, self.frame, self.frame_address, self._fail_if)
        self.extents = [self.numbers[number] for number in plan.extents]
        for result, cell in zip(plan.results, self.frame.results, strict=True):
            shape = [self.numbers[length] for length in result.shape]
            self.blocks.checked_size(shape)
            code.write(self.frame_address, cell + 1, *shape)
        with code.when(execute == 0):
            code.ret(0)

        # The allocation of the scratch runs first, but is written last, when its size is known.
        builder, own, self.nest_scratch = code.builder, MutableInt(code, 0), MutableInt(code, 0)
        allocation, tile_loops = builder.block, builder.append_basic_block("tile_loops")
        builder.position_at_end(tile_loops)
        code.scratch = Scratch(own.get())
        self._emit_tile_loops()
        builder.branch(self.exit)

        builder.position_at_end(allocation)
        own.set(self.blocks.scratch(code.scratch.size + self.nest_scratch_size))
        self.nest_scratch.set(own.get() + code.scratch.size)
        builder.branch(tile_loops)

        builder.position_at_end(self.exit)
        self.blocks.release()
        return self.status.get()

    def _emit_tile_loops(self) -> None:
        self.blocks.place_wholes(self.numbers)
        touched: set[int] = set()
        for tile_loop in self.plan.tile_loops:
            new = [
                i for i in tile_loop.buffers if i not in touched and self.plan.buffers[i].storage is not Storage.TILE
            ]
            late = self._filled_late(tile_loop, new)
            self._fill(position for position in new if position not in late)
            self._emit_tile_loop(tile_loop, late)
            touched.update(new)

    def _stop_unless_zero(self, status: Integer) -> None:
        with self.code.when(status != 0, likely=False):
            self.status.set(status)
            self.code.builder.branch(self.exit)

    def _fail_if(self, condition: Int | bool, error: ErrorCode) -> None:
        if condition is not False:
            self._stop_unless_zero(self.code.select(condition, error.status, 0))

    def _fill(self, positions: Iterable[int]) -> None:
        for position in positions:
            buffer, memory = self.plan.buffers[position], self.memory[position]
            dtype = np.dtype(buffer.dtype)
            if buffer.starts_as != "set" and not buffer.shape:
                self.single.constant(identity(buffer.starts_as, dtype), dtype).store(memory.address)
            elif buffer.starts_as != "set":
                packing.fill(self.wide, dtype, buffer.starts_as, memory.address, memory.size)

    def _filled_late(self, tile_loop: TileLoop, new: Sequence[int]) -> list[int]:
        """The new arrays that are only added to at known positions, as by a stencil, and so can be zeroed lazily."""
        operands = [operand for nest in tile_loop.nests for operand in nest.operands]
        excluded = {o.buffer for o in operands if o.lookups or None in o.along or not o.along}
        return [i for i in new if i not in excluded and self.plan.buffers[i].starts_as == "add"]

    def _fill_up_to(self, position: int, filled: MutableInt, end: Integer) -> None:
        """Zeroing just ahead of the additions saves a pass over memory."""
        dtype, start = np.dtype(self.plan.buffers[position].dtype), filled.get()
        filled.set(self.code.max(start, end))
        packing.fill(self.wide, dtype, "add", start, (filled.get() - start) // dtype.itemsize)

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

    def _emit_scalar_nest(self, nest: LoopNest) -> None:
        places = [(np.dtype(self._buffer(operand).dtype), self._first(operand), 0) for operand in nest.operands]
        segments = segments_of(nest.operands, self.single, places, self._looked_up_axis, self._stop_unless_zero)
        emit_scalar_nest(
            Arithmetic(nest, self.single, self.frame, self.frame_address, self._stop_unless_zero), segments
        )

    def _lane_dim(self, tile_loop: TileLoop) -> Integer:
        largest = max((nest.dims for nest in tile_loop.nests), key=len)
        if len(largest) == 1:
            return largest[0]
        contiguous: dict[int, list[Any]] = {dim: [] for dim in largest}
        for operand in {o: None for nest in tile_loop.nests if nest.dims == largest for o in nest.operands}:
            if self._buffer(operand).storage is not Storage.TILE and None not in operand.along:
                for dim, stride in zip(largest, self._strides(operand), strict=True):
                    contiguous[dim].append(stride == np.dtype(self._buffer(operand).dtype).itemsize)
        return tiling.lane_dim(self.code, {dim: self.extents[dim] for dim in largest}, contiguous, self.tuning)

    def _emit_tile_loop(self, tile_loop: TileLoop, late: Sequence[int]) -> None:
        code, extents = self.code, self.extents
        if not tile_loop.tiled:
            return self._emit_scalar_nest(*tile_loop.nests)
        inner: Integer = 1
        for dims in dict.fromkeys(nest.dims for nest in tile_loop.nests):
            inner = code.max(inner, tiling.product([extents[dim] for dim in dims if dim not in tile_loop.tiled]))
        lane_dim = self._lane_dim(tile_loop)
        blocks = tiling.tile_blocks(code, {dim: extents[dim] for dim in tile_loop.tiled}, inner, lane_dim, self.tuning)
        tiles = [position for position in tile_loop.buffers if self.plan.buffers[position].storage is Storage.TILE]
        self.blocks.place_tiles({i: self._tile_shape(self.plan.buffers[i], blocks) for i in tiles}, lane_dim)
        tables = [code.scratch.take(CELL * NestCells(nest).size) for nest in tile_loop.nests]
        for nest, table in zip(tile_loop.nests, tables, strict=True):
            self._reset_compensation(nest, table, in_tiles=False)

        filled = {position: MutableInt(code, self.memory[position].address) for position in late}
        with ExitStack() as loops:
            starts = {dim: loops.enter_context(code.loop(extents[dim], blocks[dim])) for dim in tile_loop.tiled}
            lengths = {dim: code.min(blocks[dim], extents[dim] - start) for dim, start in starts.items()}
            self._fill(tiles)
            for nest, table in zip(tile_loop.nests, tables, strict=True):
                corner = [starts.get(dim, 0) for dim in nest.dims]
                self._call_nest(nest, table, corner, [lengths.get(dim, extents[dim]) for dim in nest.dims], filled)
        for position, mark in filled.items():
            self._fill_up_to(position, mark, self._end(position))

    def _tile_shape(self, buffer: Buffer, blocks: Mapping[Any, Integer]) -> list[Integer]:
        return [blocks.get(dim, self.numbers[length]) for dim, length in zip(buffer.dims, buffer.shape, strict=True)]

    def _end(self, position: int) -> Integer:
        memory = self.memory[position]
        return memory.address + memory.size * np.dtype(self.plan.buffers[position].dtype).itemsize

    def _reset_compensation(self, nest: LoopNest, table: Int, in_tiles: bool) -> None:
        """Drop the rounding errors that the nest's sums carry, for its stores into tiles or else for the others."""
        for store, cell in zip(nest.stores, NestCells(nest).states, strict=True):
            if (
                store.combine == "add"
                and (self._buffer(nest.operands[store.operand]).storage is Storage.TILE) == in_tiles
            ):
                self.code.write(table, cell, 0)

    def _call_nest(
        self,
        nest: LoopNest,
        table: Int,
        corner: Sequence[Integer],
        box: Sequence[Integer],
        filled: Mapping[int, MutableInt],
    ) -> None:
        code, rows, cells = self.code, tiling.OperandTable(self.code, table, len(nest.dims)), NestCells(nest)
        self._reset_compensation(nest, table, in_tiles=True)
        code.write(table, 0, *box)
        for position, operand in enumerate(nest.operands):
            buffer, strides = self._buffer(operand), self._strides(operand)
            address = self._first(operand) + (0 if buffer.storage is Storage.TILE else dot(corner, strides))
            itemsize = np.dtype(buffer.dtype).itemsize
            code.write(rows.row(position), 0, address, itemsize, *strides)
            for lookup in operand.lookups:
                code.write(table, cells.lookups[position, lookup], *self._looked_up_axis(operand, lookup))
            if operand.buffer in filled:
                reach = address + itemsize + dot([n - 1 for n in box], [code.max(stride, 0) for stride in strides])
                self._fill_up_to(operand.buffer, filled[operand.buffer], code.min(reach, self._end(operand.buffer)))

        def define(code: Code, table: Int, frame_address: Int, scratch: Int) -> None:
            code.scratch = Scratch(scratch)
            lanes = vector_lanes(code, self.wide.target, nest)
            NestEmitter(self.plan, nest, self.frame, lanes, table, frame_address).emit()
            self.nest_scratch_size = max(self.nest_scratch_size, code.scratch.size)

        name = f"nest_{self.plan.nests.index(nest)}"
        self._stop_unless_zero(code.call_shared(name, define, table, self.frame_address, self.nest_scratch.get()))
