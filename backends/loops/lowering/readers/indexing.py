"""Reading and writing through indices. A write goes into its base where nothing else still needs that."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pytensor.scalar as ps
from pytensor.graph.basic import Apply
from pytensor.tensor.basic import Nonzero
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    unflatten_index_variables,
)

from ofg.backends.loops.ir import errors, views
from ofg.backends.loops.ir.dataflow import Access, Axis, Computed, View
from ofg.backends.loops.ir.plan import SymInt
from ofg.backends.loops.lowering.fusible import WRITES
from ofg.backends.loops.lowering.readers.broadcasting import stretched
from ofg.backends.loops.lowering.scope import Scope
from ofg.backends.loops.lowering.translate import reads
from ofg.gradients.rewriting import inc_views
from ofg.gradients.rewriting.inc_views import IncViews, operands_by_write
from ofg.graph.rebuilding import is_zeros


def _numbers(scope: Scope, entries: Sequence[Any]) -> list[slice | SymInt]:
    def bounds(entry: slice) -> slice:
        return slice(*(part and scope.number(part) for part in (entry.start, entry.stop, entry.step)))

    return [bounds(entry) if isinstance(entry, slice) else scope.number(entry) for entry in entries]


def _sliced(scope: Scope, view: View, idx_list: Any, operands: Sequence[View]) -> View:
    return views.indexed(scope.sizes, view, _numbers(scope, unflatten_index_variables(operands, idx_list)))


def _common_length(scope: Scope, lengths: Sequence[SymInt]) -> SymInt:
    """What these broadcast to."""
    sizes, (common, *others) = scope.sizes, [n for n in map(scope.sizes.canonical, lengths) if n != 1] or [1]
    for length in others:
        if scope.program.is_usual and length != common:
            sizes.require_equal(sizes.equal(common, 1), sizes.equal(length, 1), None)
        else:
            common = sizes.select(sizes.equal(common, 1), length, common)
    return common


def _lookup(scope: Scope, view: View, entries: Sequence[Any]) -> Access:
    """Indexing with arrays, and slices beside them."""
    indices = {position: entry for position, entry in enumerate(entries) if not isinstance(entry, slice)}
    slices = [slice(None) if position in indices else entry for position, entry in enumerate(entries)]
    view, rank = views.indexed(scope.sizes, view, _numbers(scope, slices)), max(len(i.axes) for i in indices.values())
    padded = ([1] * (rank - len(index.axes)) + index.shape for index in indices.values())
    shape = [_common_length(scope, lengths) for lengths in zip(*padded, strict=True)]
    rest, first = views.looked_up(view, list(indices), shape)
    own = [stretched(scope, index, shape) for index in indices.values()]
    dims, site = scope.dims(rest.shape), scope.program.site(errors.INDICES)
    accesses = (scope.access(index, dims[first : first + rank]) for index in own)
    return scope.access(rest, dims, [(view.axes[i], index, site) for i, index in zip(indices, accesses, strict=True)])


@reads(Subtensor)
def _subtensor(scope: Scope, node: Apply, x: View, *operands: View) -> View:
    return _sliced(scope, x, node.op.idx_list, operands)


@reads(AdvancedSubtensor)
def _gather(scope: Scope, node: Apply, x: View, *operands: View) -> View:
    return scope.compute(ps.identity, x.dtype, _lookup(scope, x, unflatten_index_variables(operands, node.op.idx_list)))


@reads(Nonzero)
def _nonzero(scope: Scope, node: Apply, x: View) -> View:
    mask = scope.cast(x, "bool")
    positions = scope.assembled("int64", [scope.number(scope.reduce(mask, [0], "add", "int64"))])
    scope.call("nonzero", [positions], [mask])
    return positions


def _summand(scope: Scope, base: View, contiguous: bool = False) -> View:
    """The array that increments go into. A value that is still to be computed is one more, so all share a loop."""
    if not isinstance(base.array, Computed):
        return scope.writable(base, contiguous)
    scope.write(total := scope.assembled(base.dtype, base.shape, "add"), base, "add")
    return total


def _put(scope: Scope, target: View | Access, value: View, sets: bool) -> None:
    view = target.view if isinstance(target, Access) else target
    value = stretched(scope, scope.cast(value, view.dtype), view.shape)
    scope.write(target, value, "set" if sets else "add", overwrites=sets)


@reads(IncSubtensor)
def _increment(scope: Scope, node: Apply, base: View, value: View, *operands: View) -> View:
    entries, sets = _numbers(scope, unflatten_index_variables(operands, node.op.idx_list)), node.op.set_instead_of_inc
    if is_zeros(node.inputs[0]) and any(n and isinstance(n.op, WRITES) for n in scope.clients[node.outputs[0]]):
        sets = False  # the same thing, but one that need not come before the others
    total = scope.writable(base) if sets else _summand(scope, base)
    _put(scope, views.indexed(scope.sizes, total, entries), value, sets)
    return total


@reads(AdvancedIncSubtensor)
def _scatter(scope: Scope, node: Apply, base: View, value: View, *operands: View) -> View:
    op, entries = node.op, unflatten_index_variables(operands, node.op.idx_list)
    if op.ignore_duplicates and not op.set_instead_of_inc:
        old = scope.compute(ps.identity, base.dtype, _lookup(scope, base, entries))
        value = scope.compute(ps.add, base.dtype, old, stretched(scope, value, old.shape))
    sets = op.set_instead_of_inc or op.ignore_duplicates
    total = scope.writable(base) if sets else _summand(scope, base)
    _put(scope, _lookup(scope, total, entries), value, sets)
    return total


@reads(IncViews)
def _increments(scope: Scope, node: Apply, base: View, *inputs: View) -> View:
    reshapes = any(isinstance(step, inc_views.Reshape) for path in node.op.paths for step in path)
    total = _summand(scope, base, contiguous=reshapes)
    for value, path in operands_by_write(node.op.paths, inputs):
        scope.make_room()
        target: Any = total
        for step, operands in path:
            match step:
                case inc_views.Index(idx_list):
                    target = _sliced(scope, target, idx_list, operands)
                case inc_views.Unshuffle(order, ndim):
                    restored = [order.index(axis) if axis in order else "x" for axis in range(ndim)]
                    target = views.shuffled(scope.sizes, target, restored)
                case inc_views.Reshape():
                    target = _reshaped(scope, target, list(map(scope.number, operands)))
                case inc_views.Scatter():
                    target = _lookup(scope, target, operands)
        _put(scope, target, value, sets=False)
    return total


def _reshaped(scope: Scope, view: View, shape: Sequence[SymInt]) -> View:
    """Of a view that is known to be contiguous."""
    size, last = scope.sizes.product(view.shape), len(view.array.shape) - 1
    for length in shape:
        scope.sizes.require_at_most(0, length, errors.NEGATIVE)
    scope.sizes.require_equal(size, scope.sizes.product(shape), errors.RESHAPE)
    return views.folded(scope.sizes, replace(view, axes=(Axis(size, ((last, 1),) * (last >= 0)),)), shape)
