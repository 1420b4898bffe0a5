"""Gathers and scatter-adds in the body of a one-dimensional nest, where they overlap with its arithmetic.

The indices of a segment are wrapped and checked beforehand, in vectors, once for all the tables that they pick from.
Constant indices were checked when the kernel was planned. Those may also come in *runs*: consecutive vectors with the
same indices. A run's elements are gathered once, and its terms add up in registers, and are scattered when it ends.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from ofg.backends.loops.codegen.reductions import COMBINE
from ofg.backends.loops.codegen.streams import Indexing, Reader, Segment
from ofg.backends.loops.simd.builder import CELL, Code, Int, Integer, MutableInt
from ofg.backends.loops.simd.vectors import Lanes, MutableVector, Vector, where


class Positions(NamedTuple):
    address: Integer
    dtype: np.dtype

    def load(self, lanes: Lanes, position: Integer) -> Vector:
        return lanes.load(self.address + position * self.dtype.itemsize, self.dtype)


def checked_positions(indexing: Indexing, n: Integer, capacity: int) -> Positions:
    """The segment's indices, wrapped and checked."""
    segment, lanes = indexing.indices, indexing.indices.lanes
    source = Reader(segment, n, capacity, may_broadcast=False).address
    if indexing.is_inside:
        return Positions(source, segment.dtype)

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

    positions, name = lanes.code.scratch.take(capacity * CELL), f"positions_{segment.dtype.name}_{lanes.width}"
    indexing.fail_if(lanes.code.call_shared(name, define, positions, source, n, indexing.length) != 0)
    return Positions(positions, np.dtype("int64"))


class GatherScatter:
    """The elements of a table at checked positions, of which there is one list for each of the segment's lookups."""

    def __init__(self, segment: Segment, positions: Sequence[Positions]) -> None:
        self.segment, self._positions, self._single = segment, positions, segment.lanes.on(segment.lanes.code, 1)

    def _addresses(self, position: Integer) -> Iterator[Integer]:
        segment, pairs = self.segment, list(zip(self._positions, self.segment.lookups, strict=True))
        for lane in range(segment.lanes.width):
            offsets = (own.load(self._single, position + lane).as_int() * lookup.stride for own, lookup in pairs)
            yield sum(offsets, start=segment.address)

    def load(self, position: Integer) -> Vector:
        return self.segment.lanes.of([self._single.load(at, self.segment.dtype) for at in self._addresses(position)])

    def add(self, position: Integer, terms: Vector) -> None:
        """One lane after another, since two may hold the same position."""
        for lane, at in enumerate(self._addresses(position)):
            COMBINE["add"](self._single.load(at, terms.dtype), terms.shuffled([lane])).store(at)


class Held:
    """What a run keeps of one table: the elements that it has gathered, or the terms that it has yet to scatter."""

    def __init__(self, table: GatherScatter) -> None:
        self.table, self.nothing = table, table.segment.lanes.constant(-0.0, table.segment.dtype)
        self.vector = MutableVector(self.nothing)

    def load(self, position: Integer) -> Vector:
        return self.vector.get()

    def add(self, position: Integer, terms: Vector, factors: Vector | None = None) -> None:
        totals = self.vector.get()
        self.vector.set(totals + terms if factors is None else terms.multiply_add(factors, totals))


class Runs:
    """The gathers and scatters that share their indices, along one segment."""

    def __init__(self, lanes: Lanes, positions: Sequence[Positions]) -> None:
        self._lanes, self._positions, self._start = lanes, positions, MutableInt(lanes.code, 0)
        self._indices = [MutableVector(~own.load(lanes, 0)) for own in positions]  # so that a run starts at once
        self.gathers, self.scatters = list[Held](), list[Held]()

    def advance(self, position: Integer) -> None:
        """Before each vector's arithmetic."""
        pairs = [
            (held, own.load(self._lanes, position)) for held, own in zip(self._indices, self._positions, strict=True)
        ]
        with self._lanes.code.when(reduce(or_, (held.get().differs(new) for held, new in pairs)).any(), likely=False):
            self.finish()
            self._start.set(position)
            for held, new in [*pairs, *((gather.vector, gather.table.load(position)) for gather in self.gathers)]:
                held.set(new)

    def finish(self) -> None:
        for scatter in self.scatters:
            scatter.table.add(self._start.get(), scatter.vector.get())
            scatter.vector.set(scatter.nothing)
