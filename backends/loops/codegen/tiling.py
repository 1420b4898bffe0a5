"""Decide, as the code runs, which axis the lanes of a vector go along, and how large a tile is.

Lanes follow the axis along which most operands are contiguous. If that is short, as for the four classes of
a softmax, they go across rows instead. So one loop body serves every shape and every layout.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul

from ofg.backends.loops.ir.tuning import Tuning
from ofg.backends.loops.simd.builder import CELL, Code, Int, Integer, MutableInt


def _score(code: Code, extent: Integer, n_contiguous: Integer, tuning: Tuning) -> Integer:
    """How well an axis suits the lanes. Any long axis beats a short one, and then contiguous operands count."""
    return code.select(extent < tuning.long_axis, extent, tuning.long_axis + n_contiguous)


def _best(code: Code, scores: Mapping[int, Integer]) -> Integer:
    """The last of the keys with the highest score."""
    (best, highest), *others = list[tuple[Integer, Integer]](scores.items())
    for key, score in others:
        best, highest = code.select(score >= highest, key, best), code.max(score, highest)
    return best


def lane_dim(
    code: Code, extents: Mapping[int, Integer], contiguous: Mapping[int, Sequence[Int | bool]], tuning: Tuning
) -> Integer:
    counts = {dim: sum((code.select(flag, 1, 0) for flag in contiguous.get(dim, ())), start=0) for dim in extents}
    return _best(code, {dim: _score(code, extent, counts[dim], tuning) for dim, extent in extents.items()})


def tile_blocks(
    code: Code, tiled: Mapping[int, Integer], inner: Integer, lanes: Integer, tuning: Tuning
) -> dict[int, Integer]:
    """A tile's length along each tiled dimension, given how many elements it holds along the others."""
    blocks, room = {}, tuning.tile_size // code.max(inner, 1)
    narrowest = code.select(inner > tuning.tall_tile, tuning.min_tall_block, tuning.min_block)
    for dim, extent in reversed(list(tiled.items())):
        wanted = code.select(lanes <= dim, code.max(room & -tuning.long_axis, narrowest), code.max(room, 1))
        blocks[dim] = code.max(code.min(wanted, extent), 1)
        room = room // blocks[dim]
    return blocks


@dataclass(frozen=True)
class OperandTable:
    """A nest's arguments, as cells: its extents, then each operand's address, item size and strides."""

    code: Code
    address: Integer
    rank: int

    def row(self, operand: Integer) -> Integer:
        return self.address + (self.rank + operand * (self.rank + 2)) * CELL

    def extents(self) -> list[Int]:
        return [self.code.read(self.address, axis) for axis in range(self.rank)]

    def strides(self, operand: Integer) -> list[Int]:
        return [self.code.read(self.row(operand), 2 + axis) for axis in range(self.rank)]

    def arrange(self, n_operands: int, tuning: Tuning) -> None:
        """Merge axes that are contiguous in every operand, and make the best axis for the lanes the last."""
        rank = self.rank
        self.code.call_shared(
            f"arrange_{rank}",
            lambda code, address, n: OperandTable(code, address, rank)._arrange(n, tuning),
            self.address,
            n_operands,
        )

    def _arrange(self, n_operands: Int, tuning: Tuning) -> None:
        code, extents = self.code, list[Integer](self.extents())
        # `inner` is the nearest later axis that has not itself been merged away.
        inner: Integer = self.rank - 1
        for axis in reversed(range(self.rank - 1)):
            length, n_breaks = code.read(self.address, inner), MutableInt(code, 0)
            with code.loop(n_operands) as operand:
                stride, wanted = (code.read(self.row(operand), 2 + which) for which in (axis, inner))
                n_breaks.set(n_breaks.get() + code.select(stride == wanted * length, 0, 1))
            merges = (n_breaks.get() == 0) | (extents[axis] == 1)
            with code.when(merges):
                code.write(self.address, inner, length * extents[axis])
                code.write(self.address, axis, 1)
            inner = code.select(merges, inner, axis)

        counts = [MutableInt(code, 0) for _ in extents]
        with code.loop(n_operands) as operand:
            # An operand that is broadcast, as a row's total is, suits either axis, and only breaks ties.
            strides = self.strides(operand)
            weight: Integer = n_operands
            for stride, extent in zip(strides, self.extents(), strict=True):
                weight = code.select((stride == 0) & (extent > 1), 1, weight)
            for count, stride in zip(counts, strides, strict=True):
                count.set(count.get() + code.select(stride == code.read(self.row(operand), 1), weight, 0))
        scores = (
            _score(code, extent, count.get(), tuning) for extent, count in zip(self.extents(), counts, strict=True)
        )
        lanes = _best(code, dict(enumerate(scores)))
        self._swap(self.address, lanes)
        with code.loop(n_operands) as operand:
            self._swap(self.row(operand) + 2 * CELL, lanes)

    def _swap(self, cells: Integer, axis: Integer) -> None:
        chosen, last = self.code.read(cells, axis), self.code.read(cells, self.rank - 1)
        self.code.write(cells, axis, last)
        self.code.write(cells, self.rank - 1, chosen)


def product(numbers: Sequence[Integer]) -> Integer:
    return reduce(mul, numbers, 1)
