"""Gathers and scatter-adds in the body of a one-dimensional nest, where they overlap with its arithmetic.

The indices of a segment are wrapped and checked beforehand, in vectors, once for all the tables that they pick from.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ofg.backends.loops.codegen.reductions import COMBINE
from ofg.backends.loops.codegen.streams import Indexing, Reader, Segment
from ofg.backends.loops.simd.builder import CELL, Code, Int, Integer
from ofg.backends.loops.simd.vectors import MutableVector, Vector, where


def checked_positions(indexing: Indexing, n: Integer, capacity: int) -> Int:
    """The address of the segment's indices, as 64-bit integers that are wrapped and checked."""
    segment, lanes = indexing.indices, indexing.indices.lanes

    def define(code: Code, positions: Int, source: Int, n: Int, length: Int) -> Integer:
        here = lanes.on(code, lanes.width)
        lengths, last = here.of_int(length, "int64"), code.max(n - lanes.width, 0)
        signs = MutableVector(here.constant(0, "int64"))  # negative once any index is outside
        with code.loop(n, lanes.width) as due:
            i = code.min(due, last)
            index = here.load(source + i * segment.dtype.itemsize, segment.dtype).astype("int64")
            if segment.dtype.kind == "i":
                index = index + where(index < 0, lengths, 0)
            signs.set(signs.get() | index | (lengths - 1 - index))
            index.store(positions + i * CELL)
        return code.select((signs.get() < 0).any(), 1, 0)

    positions, source = (
        lanes.code.scratch.take(capacity * CELL),
        Reader(segment, n, capacity, may_broadcast=False).address,
    )
    name = f"positions_{segment.dtype.name}_{lanes.width}"
    indexing.fail_if(lanes.code.call_shared(name, define, positions, source, n, indexing.length) != 0)
    return positions


class GatherScatter:
    """The elements of a table at checked positions, of which there is one list for each of the segment's lookups."""

    def __init__(self, segment: Segment, positions: Sequence[Int]) -> None:
        self._segment, self._positions, self._single = segment, positions, segment.lanes.on(segment.lanes.code, 1)

    def _addresses(self, position: Integer) -> Iterator[Integer]:
        segment, pairs = self._segment, list(zip(self._positions, self._segment.lookups, strict=True))
        for lane in range(segment.lanes.width):
            offsets = (segment.lanes.code.read(words, position + lane) * lookup.stride for words, lookup in pairs)
            yield sum(offsets, start=segment.address)

    def load(self, position: Integer) -> Vector:
        return self._segment.lanes.of([self._single.load(at, self._segment.dtype) for at in self._addresses(position)])

    def add(self, position: Integer, terms: Vector) -> None:
        """One lane after another, since two may hold the same position."""
        dtype: np.dtype = self._segment.dtype
        for lane, at in enumerate(self._addresses(position)):
            COMBINE["add"](self._single.load(at, dtype), terms.shuffled([lane])).store(at)
