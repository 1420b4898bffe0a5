"""Emit a nest that only multiplies a matrix by vectors, on one tile. Sums stay in registers, as in BLAS.

Two products with one matrix take turns on each tile, so the second finds it in cache. Meanwhile each fetches half of
the next tile, and memory is never idle.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from ofg.backends.loops.codegen.reductions import across_lanes
from ofg.backends.loops.codegen.registers import power_of_two
from ofg.backends.loops.codegen.tiling import OperandTable
from ofg.backends.loops.ir.plan import Product
from ofg.backends.loops.simd.builder import CACHE_LINE, Code, Int, Integer, MutableInt
from ofg.backends.loops.simd.vectors import Lanes, MutableVector, Vector, where

_MAX_SUMS = 8  # vectors at once: enough to hide the latency of a multiply-add, and few enough for 16 registers

_MAX_FETCHED = 2**15  # bytes in a tile. A larger one would only push its own lines out of the first cache.


class Length(NamedTuple):
    """Of a tile, along one dimension."""

    known: int | None
    is_tiled: bool


@dataclass(frozen=True)
class _Tile:
    """A matrix whose *lines* are contiguous, and two dense vectors: one `along` a line, and one `across` them."""

    lanes: Lanes
    dtype: np.dtype
    address: Int
    n_lines: Int
    length: Integer
    stride: Int
    along: Int
    across: Int
    ahead: MutableInt  # where to fetch from
    is_moving: Int  # 0 if there is nothing to fetch

    def load(self, line: Integer, position: Integer) -> Vector:
        return self.lanes.load(self.address + line * self.stride + position * self.dtype.itemsize, self.dtype)

    def fetch(self, n_vectors: int) -> None:
        """Half as much of the next tile as these vectors hold."""
        n_bytes, start = n_vectors * self.lanes.width * self.dtype.itemsize // 2, self.ahead.get()
        for offset in range(0, n_bytes, CACHE_LINE):
            self.lanes.code.prefetch(start + offset)
        self.ahead.set(start + n_bytes * self.is_moving)

    @property
    def whole(self) -> Integer:
        """How far the vectors before the last one reach. That one moves back to end with the line."""
        return (self.length - 1) & -self.lanes.width

    def is_new(self) -> Vector:
        """The lanes of the last vector that no other covers."""
        words, width = f"i{self.dtype.itemsize}", self.lanes.width
        return self.lanes.constant(range(width), words) >= self.lanes.of_int(self.whole + width - self.length, words)


def _in_blocks(code: Code, n: Int, size: int, emit: Callable[[Int, int], None]) -> None:
    whole = n // size * size
    ranges: list[tuple[int, Integer, Integer]] = [(size, 0, whole), (1, whole, n)]
    for count, start, stop in ranges[: 1 + (size > 1)]:
        with code.loop(stop, count, start) as first:
            emit(first, count)


def _totals(vectors: Sequence[Vector], step: int = 1) -> Sequence[Vector]:
    """The sums of each vector's lanes, side by side: a transpose, in which each round halves the vectors."""
    if step == (width := vectors[0].lanes.width):
        return vectors
    low, high = ([(i & ~step) + own + width * bool(i & step) for i in range(width)] for own in (0, step))
    pairs = zip(vectors[::2], vectors[1::2], strict=True)
    return _totals([a.shuffled(low, b) + a.shuffled(high, b) for a, b in pairs], 2 * step)


def _dots(tile: _Tile) -> None:
    """Add the inner product of each line with one vector to the other."""
    lanes, code, size, width = tile.lanes, tile.lanes.code, tile.dtype.itemsize, tile.lanes.width
    last = tile.length - width
    is_new, ending = tile.is_new(), lanes.load(tile.along + last * size, tile.dtype)

    def emit(first: Int, count: int) -> None:
        sums = [MutableVector(where(is_new, tile.load(first + i, last) * ending, 0)) for i in range(count)]
        tile.fetch(count)
        with code.loop(tile.whole, width) as position:
            factor = lanes.load(tile.along + position * size, tile.dtype)
            for i, total in enumerate(sums):
                total.set(tile.load(first + i, position).multiply_add(factor, total.get()))
            tile.fetch(count)
        vectors = [total.get() for total in sums]
        for i, totals in enumerate(_totals(vectors) if count > 1 else [across_lanes("add", vectors[0])]):
            target = tile.across + (first + i * width) * size
            (totals.lanes.load(target, tile.dtype) + totals).store(target)

    _in_blocks(code, tile.n_lines, _MAX_SUMS, emit)


def _axpys(tile: _Tile) -> None:
    """Add each line, times its element of one vector, to the other."""
    lanes, code, size, width = tile.lanes, tile.lanes.code, tile.dtype.itemsize, tile.lanes.width
    n_vectors, n_last = _MAX_SUMS // 2, 1
    if isinstance(tile.length, int):  # blocks of nearly one size
        needed = -(-tile.length // width)
        n_vectors = -(-needed // -(-needed // (_MAX_SUMS + 2)))
        n_last = (needed - 1) % n_vectors + 1

    def block(positions: Sequence[Integer], is_new: Vector | None = None) -> None:
        n_turns = max(_MAX_SUMS // len(positions), 1)
        sums = [[MutableVector(lanes.constant(0, tile.dtype)) for _ in positions] for _ in range(n_turns)]

        def emit(first: Int, count: int) -> None:
            for i in range(count):
                factor = lanes.splat(lanes.on(code, 1).load(tile.across + (first + i) * size, tile.dtype))
                for position, total in zip(positions, sums[i], strict=True):
                    total.set(tile.load(first + i, position).multiply_add(factor, total.get()))
            tile.fetch(count * len(positions))

        _in_blocks(code, tile.n_lines, n_turns, emit)
        totals = [reduce(add, (turn.get() for turn in turns)) for turns in zip(*sums, strict=True)]
        totals[-1] = totals[-1] if is_new is None else where(is_new, totals[-1], 0)
        for position, total in zip(positions, totals, strict=True):
            (lanes.load(target := tile.along + position * size, tile.dtype) + total).store(target)

    rest = tile.whole - (n_last - 1) * width
    blocks = rest // (n_vectors * width) * (n_vectors * width)
    for count, start, stop in [(n_vectors, 0, blocks), (1, blocks, rest)]:
        if (start < stop) is not False:
            with code.loop(stop, count * width, start) as first:
                block([first + i * width for i in range(count)])
    block([*(rest + i * width for i in range(n_last - 1)), tile.length - width], tile.is_new())


def _call(body: Callable[[_Tile], None], lanes: Lanes, dtype: np.dtype, known: int | None, *words: Integer) -> None:
    def define(code: Code, *parameters: Int) -> None:
        address, n_lines, length, stride, along, across, ahead, is_moving = parameters
        here, start = lanes.on(code, lanes.width), MutableInt(code, ahead)
        body(_Tile(here, dtype, address, n_lines, known or length, stride, along, across, start, is_moving))

    lanes.code.call_shared(f"{body.__name__[1:]}_{dtype.name}_{known}", define, *words)


def emit_products(lanes: Lanes, products: Sequence[Product], lengths: Sequence[Length], table: Int) -> None:
    code, rows, single = lanes.code, OperandTable(lanes.code, table, 2), lanes.on(lanes.code, 1)
    for product in products:
        dtype, kept, summed = np.dtype(product.dtype), product.kept, 1 - product.kept
        matrix, vector, result = (code.read(rows.row(i)) for i in (product.matrix, product.vector, product.result))
        extents, strides, is_done = rows.extents(), rows.strides(product.matrix), MutableInt(code, 0)
        vector_step, result_step = rows.strides(product.vector)[summed], rows.strides(product.result)[kept]
        is_dense = (vector_step == dtype.itemsize) & (result_step == dtype.itemsize)
        is_first = product is next(other for other in products if other.matrix == product.matrix)
        for body, axis, along, across in [(_dots, summed, vector, result), (_axpys, kept, result, vector)]:
            known, width = lengths[axis].known, min(lanes.target.register_bytes // dtype.itemsize, _MAX_SUMS)
            width = min(width, power_of_two((known or width) + 1) // 2)
            length, n_lines, stride = extents[axis], extents[1 - axis], strides[1 - axis]
            with code.when(is_dense & (strides[axis] == dtype.itemsize) & (length >= width) & (is_done.get() == 0)):
                # The product that sums over tiles comes second.
                ahead = matrix + n_lines * stride * (2 + lengths[summed].is_tiled) // 2
                is_near = (stride <= 2 * length * dtype.itemsize) & (n_lines * stride <= _MAX_FETCHED)
                is_moving = code.select(is_near, int(is_first), 0)
                words = matrix, n_lines, length, stride, along, across, ahead, is_moving
                _call(body, lanes.on(code, width), dtype, known, *words)
                is_done.set(1)
        with code.when(is_done.get() == 0), code.loop(extents[kept]) as i:
            total = MutableVector(single.load(target := result + i * result_step, dtype))
            with code.loop(extents[summed]) as j:
                element = single.load(matrix + i * strides[kept] + j * strides[summed], dtype)
                total.set(element.multiply_add(single.load(vector + j * vector_step, dtype), total.get()))
            total.get().store(target)
