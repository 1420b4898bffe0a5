"""Slicing, transposing and indexing as changes to a view, with NumPy's meaning."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from ofg.backends.loops.ir.dataflow import Axis, View
from ofg.backends.loops.ir.plan import SymInt
from ofg.backends.loops.ir.sizes import Sizes


def narrowed(sizes: Sizes, view: View, position: int, first: SymInt, length: SymInt, step: int = 1) -> View:
    axis, starts = view.axes[position], list(view.starts)
    if (first, length, step) == (sizes.zero, axis.length, 1):
        return view
    if axis.source is not None:
        starts[axis.source] = sizes.advance(starts[axis.source], first, axis.step)
    axes = (*view.axes[:position], Axis(length, axis.source, axis.step * step), *view.axes[position + 1 :])
    return View(view.array, tuple(starts), axes)


def indexed(sizes: Sizes, view: View, entries: Sequence[slice | SymInt]) -> View:
    """Basic indexing. A slice holds numbers for its bounds, and a plain integer for its step."""
    for position, entry in enumerate(entries):
        length = view.axes[position].length
        if isinstance(entry, slice):
            step = entry.step or 1
            view = narrowed(sizes, view, position, *sizes.slice(length, entry.start, entry.stop, step), step)
        else:
            view = narrowed(sizes, view, position, sizes.index(length, entry), sizes.one)
    dropped = {position for position, entry in enumerate(entries) if not isinstance(entry, slice)}
    return replace(view, axes=tuple(axis for position, axis in enumerate(view.axes) if position not in dropped))


def shuffled(sizes: Sizes, view: View, order: Sequence[int | str]) -> View:
    """As DimShuffle: "x" is a new axis, and an axis that is left out must have length 1."""
    for position, axis in enumerate(view.axes):
        if position not in order:
            sizes.require_equal(axis.length, sizes.one)
    return replace(view, axes=tuple(view.axes[i] if isinstance(i, int) else Axis(sizes.one) for i in order))


def folded(sizes: Sizes, vector: View, shape: Sequence[int]) -> View:
    """A vector, reshaped in C order."""
    (axis,) = vector.axes
    axes = (Axis(sizes.constant(n), axis.source, axis.step * prod(shape[i + 1 :])) for i, n in enumerate(shape))
    return replace(vector, axes=tuple(axes))


def looked_up(view: View, positions: Sequence[int], index_shape: Sequence[SymInt]) -> tuple[View, int]:
    """The axes that index arrays at these positions leave, and where among them the indices' own begin."""
    first = positions[0] if positions[-1] - positions[0] < len(positions) else 0
    axes = [axis for position, axis in enumerate(view.axes) if position not in positions]
    axes[first:first] = map(Axis, index_shape)
    return replace(view, axes=tuple(axes)), first
