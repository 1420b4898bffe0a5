"""Decide, as the code runs, which axis the lanes of a vector go along, and how large a tile is.

Lanes follow the axis along which most operands are contiguous. If that is short, as for the four classes of
a softmax, they go across rows instead. So one loop body serves every shape and every layout.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul

from ofg.backends.numba.machine import CELL, Code, Int, Integer, Variable

# Elements in a tile. A few such arrays should fit the first or second cache.
TILE_SIZE = 2048
# From this length on, starting a run costs less than copying strided operands.
_LONG_AXIS = 32
# A tile is at least this wide along its lanes, however long the axes that it cannot cut. If those make it
# outgrow the cache anyway, it is wide enough for memory to stream.
_MIN_BLOCK, _MIN_BLOCK_IF_TALL, _TALL = 64, 512, 128


def _merit(code: Code, extent: Integer, n_contiguous: Integer) -> Integer:
    return code.select(extent < _LONG_AXIS, extent, _LONG_AXIS + n_contiguous)


def _best(code: Code, merits: Mapping[int, Integer]) -> Integer:
    """The last of the keys with the highest merit."""
    (best, highest), *others = list[tuple[Integer, Integer]](merits.items())
    for key, merit in others:
        best, highest = code.select(merit >= highest, key, best), code.max(merit, highest)
    return best


def lane_dim(code: Code, extents: Mapping[int, Integer], contiguous: Mapping[int, Sequence[Int | bool]]) -> Integer:
    counts = {dim: sum((code.select(flag, 1, 0) for flag in contiguous.get(dim, ())), start=0) for dim in extents}
    return _best(code, {dim: _merit(code, extent, counts[dim]) for dim, extent in extents.items()})


def tile_blocks(code: Code, tiled: Mapping[int, Integer], inner: Integer, lanes: Integer) -> dict[int, Integer]:
    """A tile's length along each tiled dimension, given how many elements it holds along the others."""
    blocks, room = {}, TILE_SIZE // code.int(code.max(inner, 1))
    narrowest = code.select(inner > _TALL, _MIN_BLOCK_IF_TALL, _MIN_BLOCK)
    for dim, extent in reversed(list(tiled.items())):
        wanted = code.select(lanes <= dim, code.max(room & -_LONG_AXIS, narrowest), code.max(room, 1))
        blocks[dim] = code.max(code.min(wanted, extent), 1)
        room = room // blocks[dim]
    return blocks


@dataclass(frozen=True)
class Table:
    """What a sweep is told, in words: its extents, then each operand's address, item size and strides."""

    code: Code
    address: Integer
    rank: int

    def row(self, operand: Integer) -> Integer:
        return self.address + (self.rank + operand * (self.rank + 2)) * CELL

    def extents(self) -> list[Int]:
        return [self.code.read(self.address, axis) for axis in range(self.rank)]

    def strides(self, operand: Integer) -> list[Int]:
        return [self.code.read(self.row(operand), 2 + axis) for axis in range(self.rank)]

    def arrange(self, n_operands: int) -> None:
        """Merge axes that are one run for every operand, and make the best axis for the lanes the last."""
        rank = self.rank
        self.code.call_shared(
            f"arrange_{rank}", lambda code, address, n: Table(code, address, rank)._arrange(n), self.address, n_operands
        )

    def _arrange(self, n_operands: Int) -> None:
        code, extents = self.code, list[Integer](self.extents())
        # An axis is merged into the next that is left. Until then, `inner` is that next one.
        inner: Integer = self.rank - 1
        for axis in reversed(range(self.rank - 1)):
            length, n_breaks = code.read(self.address, inner), Variable(code, 0)
            with code.loop(n_operands) as operand:
                stride, wanted = (code.read(self.row(operand), 2 + which) for which in (axis, inner))
                n_breaks.set(n_breaks.get() + code.select(stride == wanted * length, 0, 1))
            merges = (n_breaks.get() == 0) | (extents[axis] == 1)
            with code.when(merges):
                code.write(self.address, inner, length * extents[axis])
                code.write(self.address, axis, 1)
            inner = code.select(merges, inner, axis)

        counts = [Variable(code, 0) for _ in extents]
        with code.loop(n_operands) as operand:
            for count, stride in zip(counts, self.strides(operand), strict=True):
                count.set(count.get() + code.select(stride == code.read(self.row(operand), 1), 1, 0))
        merits = (_merit(code, extent, count.get()) for extent, count in zip(self.extents(), counts, strict=True))
        lanes = _best(code, dict(enumerate(merits)))
        self._swap(self.address, lanes)
        with code.loop(n_operands) as operand:
            self._swap(self.row(operand) + 2 * CELL, lanes)

    def _swap(self, cells: Integer, axis: Integer) -> None:
        chosen, last = self.code.read(cells, axis), self.code.read(cells, self.rank - 1)
        self.code.write(cells, axis, last)
        self.code.write(cells, self.rank - 1, chosen)


def product(numbers: Sequence[Integer]) -> Integer:
    return reduce(mul, numbers, 1)
