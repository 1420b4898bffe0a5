"""Sums over a whole loop. The order of additions is fixed, so results repeat exactly."""

from dataclasses import replace

from llvmlite import ir
from numba.core import cgutils

from ofg.backends.numba.vectors import Lanes, Vector, where


class _Slot:
    """A vector that changes as the loop runs."""

    def __init__(self, initial: Vector) -> None:
        self._model = initial
        self._address: ir.Value = cgutils.alloca_once_value(initial.builder, initial.value)

    def get(self) -> Vector:
        return replace(self._model, value=self._model.builder.load(self._address))

    def set(self, vector: Vector) -> None:
        self._model.builder.store(vector.value, self._address)


class RunningSum:
    """Keeps a partial sum in each lane.

    Each tile is summed apart and then added with compensation, so the error does not grow with length.
    """

    def __init__(self, lanes: Lanes, dtype: str) -> None:
        self._zero = lanes.constant(0, dtype)
        self._offered, self._in_tile, self._total, self._lost = (_Slot(self._zero) for _ in range(4))

    def offer(self, terms: Vector) -> None:
        self._offered.set(terms.astype(self._zero.dtype))

    def discard(self, padding: Vector) -> None:
        """Take back the offered terms in the lanes that lie past the end of the tile."""
        self._offered.set(where(padding, self._zero, self._offered.get()))

    def add_offered(self) -> None:
        self._in_tile.set(self._in_tile.get() + self._offered.get())

    def end_tile(self) -> None:
        before, added = self._total.get(), self._in_tile.get()
        after = before + added
        if after.is_float:  # Knuth's two-sum
            landed = after - before
            self._lost.set(self._lost.get() + ((before - (after - landed)) + (added - landed)))
        self._total.set(after)
        self._in_tile.set(self._zero)

    def result(self, single: Lanes) -> Vector:
        lost = self._lost.get()
        total = self._total.get() + where(lost.equals(lost), lost, 0)  # an infinite total has a NaN error
        parts = [single.splat(total.lane(lane), total.dtype) for lane in range(total.lanes.width)]
        while len(parts) > 1:
            half = len(parts) // 2
            parts = [a + b for a, b in zip(parts[:half], parts[half:], strict=True)]
        return parts[0]
