"""Small arrays in vector registers. Which lane holds which element is tracked while emitting, and so costs nothing."""

from collections.abc import Iterable, Sequence
from math import prod

import numpy as np

from ofg.backends.loops.codegen.reductions import identity
from ofg.backends.loops.ir.plan import Plan
from ofg.backends.loops.simd.vectors import Lanes, MutableVector, Vector

type Element = tuple[Vector, int]  # and its lane


def power_of_two(n: int) -> int:
    """The least that is not below `n`."""
    return 1 << max(n - 1, 0).bit_length()


def elements_of(vectors: Iterable[Vector]) -> list[Element]:
    return [(vector, lane) for vector in vectors for lane in range(vector.lanes.width)]


def gather(elements: Sequence[Element | None]) -> Vector:
    """One vector of these elements. Where there is None, any value will do."""
    width, sources = len(elements), dict[Vector, dict[int, int]]()
    for position, element in enumerate(elements):
        if element:
            sources.setdefault(element[0], {})[position] = element[1]
    result = None
    for source, lanes in sources.items():
        if source.lanes.width == width and all(position == lane for position, lane in lanes.items()):
            moved = source
        else:
            # A run of lanes, or one lane throughout, is the cheapest shuffle.
            (first, lane), spare = next(iter(lanes.items())), source.lanes.width - 1
            step = len(set(lanes.values())) > 1
            moved = source.shuffled([lanes.get(i, min(max(lane + (i - first) * step, 0), spare)) for i in range(width)])
        result = moved if result is None else result.blended(moved, lanes)
    assert result is not None
    return result


def packed(elements: Sequence[Element | None], width: int) -> list[Vector]:
    """As vectors of at most this width. The last is filled up to a power of two."""
    chunks = [elements[start : start + width] for start in range(0, len(elements), width)]
    return [gather([*chunk, *[None] * (power_of_two(len(chunk)) - len(chunk))]) for chunk in chunks]


class Registers:
    """By buffer, the elements that have been written, by their position in C order."""

    def __init__(self, plan: Plan, wide: Lanes) -> None:
        self._plan, self.wide = plan, wide
        self.contents: dict[int, dict[int, Element]] = {}
        self._slots: dict[int, list[MutableVector]] = {}

    def read(self, position: int, offsets: Iterable[int]) -> list[Element]:
        buffer, written = self._plan.buffers[position], self.contents[position]
        dtype = np.dtype(buffer.dtype)
        initial = self.wide.on(self.wide.code, 1).constant(identity(buffer.starts_as, dtype), dtype), 0
        return [written.get(offset, initial) for offset in offsets]

    def save(self, positions: Iterable[int]) -> None:
        """Before a jump that meets another path. LLVM turns these variables into phi nodes."""
        for position in positions:
            size: int = prod(self._plan.buffers[position].shape)  # type: ignore[arg-type]
            vectors = packed(self.read(position, range(size)), self.wide.width)
            if position not in self._slots:
                self._slots[position] = list(map(MutableVector, vectors))
            for slot, vector in zip(self._slots[position], vectors, strict=True):
                slot.set(vector)

    def restore(self, positions: Iterable[int]) -> None:
        for position in positions:
            self.contents[position] = dict(enumerate(elements_of(slot.get() for slot in self._slots[position])))
