"""Lower reads and writes by index, with NumPy's meaning.

An index is split in two. Its slices and host integers make a view, and its arrays then pick from that view.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    unflatten_index_variables,
)

from ofg.backends.loops.ir.views import index_place
from ofg.backends.torch.fx.builder import Builder, lowers
from ofg.backends.torch.fx.checks import checked_index, require, require_equal, require_fits
from ofg.backends.torch.runtime import indexing
from ofg.backends.torch.runtime.memory import writable
from ofg.gradients.rewriting.inc_views import IncViews
from ofg.graph.rebuilding import placeholder


def _is_within(lowest: int, highest: int, length: int) -> bool:
    return (-length <= lowest) & (highest < length)


def in_bounds(builder: Builder, index: Variable, length: Any, wraps: bool = False) -> Any:
    """An index as a tensor that is safe to use on an axis of this length.

    A caller that `wraps` negative indices itself hides the others from Torch's own check.
    """
    tensor, known = builder.tensor(index, "int64"), builder.constant(index)
    if known is not None:
        if known.size:
            ends = int(known.min()), int(known.max())
            message = "Indices from {} to {} are out of bounds for length {}."
            require(builder, builder.compute(_is_within, *ends, length), IndexError, message, *ends, length)
        return tensor
    if builder.eager and builder.device.type == "cpu" and not wraps:
        return tensor
    # In a compiled kernel or on a GPU, Torch's own check can end the process.
    if (key := (tensor.node, length)) not in builder.safe_indices:
        builder.safe_indices[key] = checked_index(builder, tensor, length)
    return builder.safe_indices[key]


@dataclass
class _Index:
    view: list[Any] = field(default_factory=list)  # a slice or a host integer for each axis
    arrays: list[Any] = field(default_factory=list)
    axes: list[int] = field(default_factory=list)  # of the view, one for each array
    ndim: int = 0  # of the arrays, once broadcast
    may_repeat: bool = False

    @property
    def is_whole(self) -> bool:
        return all(entry == slice(None) for entry in self.view)

    @property
    def is_native(self) -> bool:
        """Whether Torch's own indexing serves for the view."""
        steps = [entry.step for entry in self.view if isinstance(entry, slice)]
        if not all(isinstance(entry, int | slice) for entry in self.view):
            return False
        return all(step is None or (isinstance(step, int) and step > 0) for step in steps)

    @property
    def position(self) -> int:
        """Where the arrays' axes go in the result: in their place if they are adjacent, and otherwise first."""
        return index_place(self.axes)


def _parse(builder: Builder, x: Variable, op: Any, operands: Sequence[Variable]) -> _Index:
    entries: Any = unflatten_index_variables(operands, op.idx_list)
    index, repeats = _Index(), []
    index.ndim = max((1 if e.type.dtype == "bool" else e.type.ndim for e in operands), default=0)
    for entry in entries:
        axis = len(index.view)
        if isinstance(entry, slice):
            parts = (entry.start, entry.stop, entry.step)
            index.view.append(slice(*(part if part is None else builder.integer(part) for part in parts)))
            continue
        if not index.ndim and builder.is_on_host(entry):
            at, length = builder.integer(entry), builder.length(x, axis)
            message = "Index {} is out of bounds for length {}."
            require(builder, builder.compute(_is_within, at, at, length), IndexError, message, at, length)
            index.view.append(at)
            continue
        if entry.type.dtype == "bool":
            arrays = _true_positions(builder, x, axis, entry)
        else:
            # Torch would read an index with no axes as a Python integer.
            array = in_bounds(builder, entry, builder.length(x, axis))
            arrays = [array if entry.type.ndim else array.unsqueeze(0)]
        if entry.type.ndim:
            repeats.append(_may_repeat(builder, entry))
        for array in arrays:
            index.axes.append(sum(isinstance(part, slice) for part in index.view))
            index.view.append(slice(None))
            index.arrays.append(array)
    index.may_repeat = len(repeats) > 1 or any(repeats)
    return index


def _may_repeat(builder: Builder, entry: Variable) -> bool:
    known = builder.constant(entry)
    if entry.type.dtype == "bool":
        return False
    return known is None or bool((known < 0).any()) or np.unique(known).size < known.size


def _require_mask_fits(builder: Builder, x: Variable, axis: int, mask: Variable) -> None:
    for own, length in enumerate(builder.shape(mask)):
        message = "A boolean index of length {} does not match an axis of length {}."
        require_equal(builder, length, builder.length(x, axis + own), IndexError, message)


def _true_positions(builder: Builder, x: Variable, axis: int, mask: Variable) -> list[Any]:
    _require_mask_fits(builder, x, axis, mask)
    if (known := builder.constant(mask)) is not None:
        return [builder.store(positions.copy()) for positions in known.nonzero()]
    builder.has_data_dependent_shapes = True
    positions = builder.tensor(mask).nonzero()
    return [positions[:, own] for own in range(mask.type.ndim)]


def _view(builder: Builder, tensor: Any, index: _Index) -> Any:
    if index.is_whole:
        return tensor
    return tensor[tuple(index.view)] if index.is_native else builder.call(indexing.view, tensor, tuple(index.view))


def _picks_rows(builder: Builder, index: _Index) -> bool:
    """Whether one vector indexes the first axis, where its values can be looked at without waiting for a device."""
    return builder.eager and builder.device.type == "cpu" and index.axes == [0] and index.ndim == 1


@lowers(Subtensor, AdvancedSubtensor)
def _read(builder: Builder, node: Apply, x: Variable, *operands: Variable) -> Any:
    index = _parse(builder, x, node.op, operands)
    view = _view(builder, builder.tensor(x), index)
    if not index.arrays:
        return view
    if _picks_rows(builder, index):
        return builder.call(indexing.pick_rows, view, *index.arrays)
    picked = builder.call(indexing.pick, view, index.axes, index.arrays)
    return picked if index.ndim else picked.squeeze(index.position)


@lowers(IncSubtensor, AdvancedIncSubtensor)
def _write(builder: Builder, node: Apply, x: Variable, y: Variable, *operands: Variable) -> Any:
    op, wanted = node.op, x.type.dtype
    adds = not op.set_instead_of_inc
    # NumPy adds in the wider dtype, and rounds the sum.
    dtype = np.result_type(wanted, y.type.dtype).name if adds else wanted
    dtype = "int64" if dtype in ("uint16", "uint32", "uint64") else dtype
    target, value = builder.tensor(x, dtype), builder.tensor(y, dtype)
    if (mask := _uniform_mask(builder, node)) is not None:
        _require_mask_fits(builder, x, 0, mask)
        chosen = builder.tensor(mask)[(..., *[None] * (x.type.ndim - mask.type.ndim))]
        value = value[0] if y.type.ndim > x.type.ndim - mask.type.ndim else value
        value = value.expand(builder.shape(x)[mask.type.ndim :])
        return builder.cast(torch.where(chosen, target + value if adds else value, target), dtype, wanted)

    index = _parse(builder, x, op, operands)
    if op.idx_list == (0,) and operands[0].type.ndim == 1 and operands[0].type.dtype != "bool":
        require_fits(builder, y, [builder.length(operands[0], 0), *builder.shape(x)[1:]])
    buffer = builder.call(writable, target, *(() if builder.eager else (value, *index.arrays)))
    buffer.node.meta["reusable"] = [target.node]
    last_only = index.may_repeat and (not adds or getattr(op, "ignore_duplicates", False))
    if not index.arrays:
        written = builder.call(indexing.write, buffer, tuple(index.view), value, adds)
    elif adds and not last_only and _picks_rows(builder, index) and index.is_whole:
        written = builder.call(indexing.add_to_rows, buffer, *index.arrays, value)
    else:
        place = tuple(index.view), index.axes, index.arrays, index.position, index.ndim
        written = builder.call(indexing.scatter, buffer, *place, value, adds, last_only)
    written.node.meta["lengths"] = tuple(builder.length_key(x, axis) for axis in range(x.type.ndim))
    return builder.cast(written, dtype, wanted)


@lowers(IncViews)
def _write_through_views(builder: Builder, node: Apply, *operands: Variable) -> Any:
    """Graphs that were rewritten for kernels come here when they are traced, or meet a batch."""
    inputs = list(map(placeholder, operands))
    return builder.inline(inputs, [node.op.spelled_out(inputs)], list(map(builder.value, operands)))


def _uniform_mask(builder: Builder, node: Apply) -> Variable | None:
    """The mask of `x[mask] = y`, if `y` is the same wherever that holds, so that no count of it is needed."""
    x, y, *operands = node.inputs
    if node.op.idx_list != (0,) or (mask := operands[0]).type.dtype != "bool":
        return None
    extra = y.type.ndim - (x.type.ndim - mask.type.ndim)
    return mask if extra <= 0 or (extra == 1 and y.type.shape[0] == 1) else None
