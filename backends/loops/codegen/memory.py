"""Allocate a kernel's buffers, and keep their addresses and strides.

Whole temporaries share one block, and a tile loop's tiles another. Allocators hand many separate arrays back to
the system after each call, and faulting them in again can take longer than computing what goes into them.
"""

import mmap
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ofg.backends.loops.codegen.abi import Frame
from ofg.backends.loops.codegen.tiling import product
from ofg.backends.loops.ir.plan import Buffer, ErrorCode, Plan, Storage
from ofg.backends.loops.simd.builder import CACHE_LINE, CELL, Int, Integer, MutableInt, as_value
from ofg.backends.loops.simd.vectors import Lanes

_HUGE_BLOCK = 2**22  # bytes, from which NumPy too asks for huge pages
_MADV_HUGEPAGE = 14  # Linux's, which `mmap` has only there
_LARGEST_ARRAY = 2**48  # elements, so that no sum of sizes in bytes can overflow


@dataclass(frozen=True)
class Placed:
    address: Integer
    strides: Sequence[Integer]
    size: Integer = 0  # in elements, for memory of our own


def _itemsize(buffer: Buffer) -> int:
    return np.dtype(buffer.dtype).itemsize


def _c_strides(buffer: Buffer, shape: Sequence[Integer]) -> list[Integer]:
    return [product([_itemsize(buffer), *shape[axis + 1 :]]) for axis in range(len(shape))]


def temporary_slots(plan: Plan) -> dict[int, int]:
    """For each temporary array, the one whose memory it uses: itself, or an earlier one of its size that is dead."""
    last_use = {buffer: number for number, tile_loop in enumerate(plan.tile_loops) for buffer in tile_loop.buffers}
    slots, free = dict[int, int](), defaultdict[Any, list[int]](list)
    for number, tile_loop in enumerate(plan.tile_loops):
        buffers = {i: b for i in tile_loop.buffers if (b := plan.buffers[i]).storage is Storage.TEMPORARY and b.shape}
        sizes = {i: (_itemsize(buffer), *sorted(buffer.shape)) for i, buffer in buffers.items()}
        slots |= {i: free[size].pop() if free[size] else i for i, size in sizes.items() if i not in slots}
        for i in (i for i in buffers if last_use[i] == number):
            free[sizes[i]].append(slots[i])
    return slots


class Memory:
    """Made before anything can fail, so that `release` is safe on every way out."""

    def __init__(
        self, plan: Plan, single: Lanes, frame: Frame, frame_address: Int, fail_if: Callable[[Any, ErrorCode], None]
    ) -> None:
        self._plan, self._single, self._code = plan, single, single.code
        self._frame, self._frame_address, self._fail_if = frame, frame_address, fail_if
        self._temporaries, self._tiles, self._scratch = (MutableInt(single.code, 0) for _ in range(3))
        self.placed: dict[int, Placed] = {}

    def release(self) -> None:
        for block in (self._temporaries, self._tiles, self._scratch):
            self._code.call_external("free", block.get())

    def scratch(self, n_bytes: int) -> Int:
        """From the heap, since it grows with the operands and some threads have small stacks."""
        return self._replace(self._scratch, n_bytes)

    def checked_size(self, shape: Sequence[Integer]) -> Integer:
        builder, size, too_big = self._code.builder, self._code.int(1), self._code.int(False)
        for length in shape:
            pair = builder.smul_with_overflow(size.value, as_value(length))
            size = Int(builder, builder.extract_value(pair, 0))
            too_big |= Int(builder, builder.extract_value(pair, 1))
        self._fail_if(too_big | (size > _LARGEST_ARRAY) if shape else False, ErrorCode.TOO_BIG)
        return size if shape else 1

    def place_wholes(self, numbers: Sequence[Integer]) -> None:
        buffers, slots = self._plan.buffers, temporary_slots(self._plan)
        shapes = [[numbers[length] for length in buffer.shape] for buffer in buffers]
        rooms = self._allocate(self._temporaries, {slot: shapes[slot] for slot in slots.values()})
        for position, (buffer, shape) in enumerate(zip(buffers, shapes, strict=True)):
            if position in slots:
                self.placed[position] = Placed(rooms[slots[position]], _c_strides(buffer, shape), product(shape))
            elif buffer.storage is not Storage.TILE:
                self.placed[position] = self._outside_blocks(buffer, shape, numbers)

    def _outside_blocks(self, buffer: Buffer, shape: Sequence[Integer], numbers: Sequence[Integer]) -> Placed:
        code, frame = self._code, self._frame_address
        if buffer.storage is Storage.ARGUMENT:
            cell = self._frame.arguments[buffer.position]
            return Placed(
                code.read(frame, cell), [code.read(frame, cell + 1 + len(shape) + i) for i in range(len(shape))]
            )
        if buffer.storage is Storage.RESULT:
            address, size = code.read(frame, self._frame.results[buffer.position]), product(shape)
            self._prefer_huge_pages(address, size * _itemsize(buffer))
            return Placed(address, _c_strides(buffer, shape), size)
        address = code.scratch.take(CELL)
        if buffer.storage is Storage.NUMBER:
            code.write(address, 0, numbers[buffer.position])
        elif buffer.storage is Storage.LITERAL:
            self._single.constant(np.frombuffer(buffer.data, buffer.dtype), buffer.dtype).store(address)
        return Placed(address, [0] * len(shape), 1)

    def place_tiles(self, shapes: Mapping[int, Sequence[Integer]], lane_dim: Integer) -> None:
        """Each tile is contiguous along the lanes, if it has their dimension."""
        code, rooms = self._code, self._allocate(self._tiles, shapes)
        for position, shape in shapes.items():
            buffer = self._plan.buffers[position]
            axes = [(dim is not None and lane_dim == dim, n) for dim, n in zip(buffer.dims, shape, strict=True)]
            lane_length = product([code.select(has_lanes, length, 1) for has_lanes, length in axes])
            others = _c_strides(buffer, [code.select(has_lanes, 1, length) for has_lanes, length in axes])
            strides = [
                code.select(has_lanes, _itemsize(buffer), lane_length * s)
                for (has_lanes, _), s in zip(axes, others, strict=True)
            ]
            self.placed[position] = Placed(rooms[position], strides, product(shape))

    def _allocate(self, block: MutableInt, shapes: Mapping[int, Sequence[Integer]]) -> dict[int, Integer]:
        """Replace the block by one that holds these buffers, and give their addresses."""
        if not shapes:
            return {}
        offsets = dict[int, Integer]()
        end: Integer = 0
        for position, shape in shapes.items():
            offsets[position] = end
            # A cache line apart at least, so that buffers of a round size do not compete for the same cache sets.
            end = (end + self.checked_size(shape) * _itemsize(self._plan.buffers[position]) + CACHE_LINE) & -CACHE_LINE
        start = self._replace(block, end)
        return {position: start + offset for position, offset in offsets.items()}

    def _replace(self, block: MutableInt, n_bytes: Integer) -> Int:
        self._code.call_external("free", block.get())
        block.set(address := self._code.call_external("malloc", n_bytes + CACHE_LINE))
        self._fail_if(address == 0, ErrorCode.MEMORY)
        self._prefer_huge_pages(address, n_bytes)
        return (address + (CACHE_LINE - 1)) & -CACHE_LINE

    def _prefer_huge_pages(self, address: Int, n_bytes: Integer) -> None:
        if "linux" in self._single.target.triple and isinstance(n_bytes, Int):
            with self._code.when(n_bytes >= _HUGE_BLOCK, likely=False):
                self._code.call_external("madvise", address & -mmap.PAGESIZE, n_bytes, _MADV_HUGEPAGE)
