"""Gathers and scatter-adds in the body of a one-dimensional sweep, where they overlap with its arithmetic.

The indices of a run are wrapped and checked beforehand, in vectors, once for all the tables that they pick from.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ofg.backends.numba.combining import COMBINE
from ofg.backends.numba.machine import CELL, Code, Int, Integer
from ofg.backends.numba.plan import Problem
from ofg.backends.numba.streams import Indexing, Reader, Run
from ofg.backends.numba.vectors import Slot, Vector, where


def checked_positions(indexing: Indexing, n: Integer, capacity: int) -> Int:
    """The address of the run's indices as words that lie within the axis."""
    run, lanes = indexing.indices, indexing.indices.lanes

    def define(code: Code, positions: Int, source: Int, n: Int, length: Int) -> Integer:
        here = lanes.on(code, lanes.width)
        lengths, last = here.of_int(length, "int64"), code.max(n - lanes.width, 0)
        signs = Slot(here.constant(0, "int64"))  # negative once any index is outside
        with code.loop(n, lanes.width) as due:
            i = code.min(due, last)
            index = here.load(source + i * run.dtype.itemsize, run.dtype).astype("int64")
            if run.dtype.kind == "i":
                index = index + where(index < 0, lengths, 0)
            signs.set(signs.get() | index | (lengths - 1 - index))
            index.store(positions + i * CELL)
        return code.select((signs.get() < 0).any(), Problem.INDEX.status, 0)

    positions, source = lanes.code.scratch.take(capacity * CELL), Reader(run, n, capacity, may_broadcast=False).address
    name = f"positions_{run.dtype.name}_{lanes.width}"
    run.stop_unless_zero(lanes.code.call_shared(name, define, positions, source, n, indexing.length))
    return positions


class Picked:
    """The elements of a table at checked positions, of which there is one list for each of the run's lookups."""

    def __init__(self, run: Run, positions: Sequence[Int]) -> None:
        self._run, self._positions, self._single = run, positions, run.lanes.on(run.lanes.code, 1)

    def _addresses(self, position: Integer) -> Iterator[Integer]:
        run, pairs = self._run, list(zip(self._positions, self._run.lookups, strict=True))
        for lane in range(run.lanes.width):
            offsets = (run.lanes.code.read(words, position + lane) * lookup.stride for words, lookup in pairs)
            yield sum(offsets, start=run.address)

    def load(self, position: Integer) -> Vector:
        return self._run.lanes.of([self._single.load(at, self._run.dtype) for at in self._addresses(position)])

    def add(self, position: Integer, terms: Vector) -> None:
        """One lane after another, since two may hold the same position."""
        dtype: np.dtype = self._run.dtype
        for lane, at in enumerate(self._addresses(position)):
            COMBINE["add"](self._single.load(at, dtype), terms.shuffled([lane])).store(at)
