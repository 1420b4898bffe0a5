"""Read PyTensor nodes as the arrays, views and writes of a region."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.basic import Alloc, Join, Split
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.shape import Reshape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    unflatten_index_variables,
)
from pytensor.tensor.type import TensorType

from ofg.backends.loops.ir import views
from ofg.backends.loops.ir.dataflow import (
    Access,
    Argument,
    Array,
    Assembled,
    Axis,
    Computed,
    Count,
    Dim,
    Dims,
    Literal,
    View,
    Work,
    Write,
)
from ofg.backends.loops.ir.plan import Combine, ErrorCode, SymInt
from ofg.backends.loops.ir.sizes import Sizes
from ofg.backends.loops.lowering.fusible import REDUCTIONS, accumulator_of, index_entries, is_literal, is_view
from ofg.gradients.rewriting.inc_views import IncViews, Index, Unshuffle, operands_by_write
from ofg.graph.equivalence import UnionFind
from ofg.graph.rebuilding import is_zeros


class Translation:
    """A variable that none of the sorted nodes computes is an argument. Any that `inputs` lacks come after those."""

    def __init__(self, inputs: Sequence[Variable], nodes: Sequence[Apply], outputs: Sequence[Variable]) -> None:
        self.sizes, self._dim_classes = Sizes(), UnionFind[Dim]()
        self.work: list[Work] = []
        # For each write, the lengths of its value and its target, which PyTensor lets broadcast at run time.
        self.assumed: list[tuple[Apply, SymInt, SymInt]] = []
        self._positions = {variable: position for position, variable in enumerate(inputs)}
        self._views: dict[Variable, View] = {}
        self._uses = Counter([*outputs, *(variable for node in nodes for variable in node.inputs)])
        self._open: set[Variable] = set()  # increments of zeros, which later ones may add to
        for node in nodes:
            self._node = node
            made = _READERS[type(node.op)](self, node)
            self._views |= zip(node.outputs, made if isinstance(made, list) else [made], strict=True)

    def view(self, variable: Any) -> View:
        if variable not in self._views:
            dtype, rank = variable.type.dtype, getattr(variable.type, "ndim", 0)
            if is_literal(variable):
                data = np.asarray(variable.data, dtype)
                literal = Literal(dtype, [], [], data.flat[0].tobytes())
                self._views[variable] = View(literal, (), tuple(Axis(self.sizes.constant(n)) for n in data.shape))
            else:
                position = self._positions.setdefault(variable, len(self._positions))
                shape = [self.sizes.number("length", position, axis) for axis in range(rank)]
                self._views[variable] = self.whole(Argument(dtype, shape, [None] * rank, position))
        return self._views[variable]

    def trust_static_shapes(self) -> None:
        for variable in self._views:
            self._static(variable)

    def _static(self, variable: Variable) -> View:
        """The view, with a check of its static lengths, which later proofs can then use."""
        view = self.view(variable)
        for length, static in zip(view.shape, getattr(variable.type, "shape", ()), strict=True):
            self.sizes.require_equal(length, length if static is None else self.sizes.constant(static))
        return view

    def whole(self, array: Array) -> View:
        return View.of(array, self.sizes.zero)

    def _number(self, variable: Any, index: int | None = None) -> SymInt:
        if isinstance(variable, Constant):
            return self.sizes.constant(np.take(variable.data, index or 0, mode="clip"))
        array = self.view(variable).array
        if isinstance(array, Count):
            return array.number
        assert isinstance(array, Argument), "lengths and positions are computed before the region"
        dtype = array.dtype if isinstance(variable.type, TensorType) else "int64"
        return self.sizes.number("item", array.position, dtype, index)

    def _entries(self, entries: Sequence[Any]) -> list[slice | SymInt]:
        def bound(variable: Variable | None) -> SymInt | None:
            return None if variable is None else self._number(variable)

        return [
            slice(bound(entry.start), bound(entry.stop), None if entry.step is None else int(entry.step.data))
            if isinstance(entry, slice)
            else self._number(entry)
            for entry in entries
        ]

    def _dims(self, shape: Sequence[SymInt]) -> list[Dim | None]:
        loop, one = object(), self.sizes.one
        return [
            None if self.sizes.canonical(length) == one else Dim(length, loop, self._dim_classes) for length in shape
        ]

    def _shape(self, variable: Any) -> list[SymInt]:
        """The lengths, with the constant 1 wherever the variable's type lets it broadcast."""
        shape = self.view(variable).shape
        for axis in np.flatnonzero(variable.type.broadcastable):
            self.sizes.require_equal(shape[axis], self.sizes.one)
            shape[axis] = self.sizes.one
        return shape

    def _broadcast_shape(self, variables: Sequence[Any]) -> list[SymInt]:
        shape = [self.sizes.one] * max(variable.type.ndim for variable in variables)
        for variable in variables:
            for axis, length in enumerate(self._shape(variable), start=-variable.type.ndim):
                shape[axis] = shape[axis] if variable.type.broadcastable[axis] else length
        return shape

    def _spread(self, variable: Any, shape: Sequence[SymInt], is_written: bool = False) -> View:
        """The variable, broadcast to a shape as far as its type allows."""
        view, added = self.view(variable), len(shape) - variable.type.ndim
        axes = [Axis(length) for length in shape]
        for own, length in enumerate(self._shape(variable)):
            if not variable.type.broadcastable[own]:
                axes[added + own] = view.axes[own]
                if is_written:
                    self.assumed.append((self._node, length, shape[added + own]))
                else:
                    self.sizes.require_equal(length, shape[added + own])
        return replace(view, axes=tuple(axes))

    def _compute(self, op: Any, dtype: str, shape: Sequence[SymInt], dims: Dims, operands: Sequence[Access]) -> View:
        self.work.append(array := Computed(dtype, shape, dims, op, operands))
        return self.whole(array)

    def _write(self, target: Access, value: View, combine: Combine) -> None:
        assert isinstance(target.array, Assembled)
        self.work.append(write := Write(target.dims, target, Access(value, target.dims), combine))
        target.array.writes.append(write)

    def _assembled(self, dtype: str, shape: Sequence[SymInt], starts_as: Combine) -> View:
        return self.whole(Assembled(dtype, shape, self._dims(shape), starts_as))

    def _access(self, view: View) -> Access:
        return Access(view, self._dims(view.shape))

    def _elementwise(self, node: Apply) -> list[View]:
        shape = self._broadcast_shape(node.inputs)
        spread = [self._spread(variable, shape) for variable in node.inputs]
        dims, dtypes = self._dims(shape), [output.type.dtype for output in node.outputs]
        operands = [Access(view, dims) for view in spread]
        if len(dtypes) == 1:
            return [self._compute(node.op.scalar_op, dtypes[0], shape, dims, operands)]
        together = Access(self._compute(node.op.scalar_op, "", shape, dims, operands), dims)
        return [self._compute(output, dtype, shape, dims, [together]) for output, dtype in enumerate(dtypes)]

    def _cast(self, view: View, dtype: str) -> View:
        access = self._access(view)
        return self._compute(ps.Cast(ps.get_scalar_type(dtype)), dtype, view.shape, access.dims, [access])

    def _reduction(self, node: Apply) -> View:
        op, shape, dtype = node.op, self._shape(node.inputs[0]), node.outputs[0].type.dtype
        terms, reduced = self.view(node.inputs[0]), range(len(shape)) if op.axis is None else op.axis
        kept = [axis for axis in range(len(shape)) if axis not in reduced]
        if all(shape[axis] == self.sizes.one for axis in reduced):
            return self._cast(views.shuffled(self.sizes, terms, kept), dtype)
        for axis in reduced if getattr(op, "initial", True) is False else ():
            self.sizes.require_at_most(self.sizes.one, shape[axis], ErrorCode.EMPTY)
        combine = REDUCTIONS[type(op)]
        total = self._assembled(accumulator_of(node), [shape[axis] for axis in kept], combine)
        axes = [total.axes[kept.index(axis)] if axis in kept else Axis(length) for axis, length in enumerate(shape)]
        self._write(self._access(replace(total, axes=tuple(axes))), terms, combine)
        return total if total.array.dtype == dtype else self._cast(total, dtype)

    def _join(self, node: Apply) -> View:
        sizes, along, shapes = self.sizes, node.op.axis, [self._shape(piece) for piece in node.inputs]
        edges = [sizes.zero]
        for shape in shapes:
            edges.append(sizes.advance(edges[-1], shape[along]))
            for axis in set(range(len(shape))) - {along}:
                sizes.require_equal(shape[axis], shapes[0][axis])
        shape = [edges[-1] if axis == along else length for axis, length in enumerate(shapes[0])]
        joined = self._assembled(node.outputs[0].type.dtype, shape, "set")
        for piece, own, first in zip(node.inputs, shapes, edges, strict=False):
            self._write(self._access(views.narrowed(sizes, joined, along, first, own[along])), self.view(piece), "set")
        return joined

    def _split(self, node: Apply) -> list[View]:
        sizes, view, given = self.sizes, self.view(node.inputs[0]), node.inputs[1]
        sizes.require_equal(self._shape(given)[0], sizes.constant(len(node.outputs)), ErrorCode.SPLIT)
        first, pieces = sizes.zero, []
        for position in range(len(node.outputs)):
            size = self._number(given, position)
            sizes.require_at_most(sizes.zero, size, ErrorCode.NEGATIVE)
            sizes.require_at_most(size, view.shape[node.op.axis], ErrorCode.SPLIT)
            pieces.append(views.narrowed(sizes, view, node.op.axis, first, size))
            first = sizes.advance(first, size)
        sizes.require_equal(first, view.shape[node.op.axis], ErrorCode.SPLIT)
        return pieces

    def _alloc(self, node: Apply) -> View:
        shape = [self._number(length) for length in node.inputs[1:]]
        for length in shape:
            self.sizes.require_at_most(self.sizes.zero, length, ErrorCode.NEGATIVE)
        return self._spread(node.inputs[0], shape)

    def _specify_shape(self, node: Apply) -> View:
        view = self.view(node.inputs[0])
        for length, wanted in zip(view.shape, node.inputs[1:], strict=True):
            if hasattr(wanted.type, "dtype"):
                self.sizes.require_equal(length, self._number(wanted), ErrorCode.SHAPE)
        return view

    def _reshape(self, node: Apply) -> View:
        source, shape = self._static(node.inputs[0]), node.outputs[0].type.shape
        if is_view(node):
            return views.folded(self.sizes, source, shape)
        flat = self._assembled(source.array.dtype, [self.sizes.constant(shape[0])], "set")
        self._write(self._access(views.folded(self.sizes, flat, node.inputs[0].type.shape)), source, "set")
        return flat

    def _lookup(self, view: View, entries: Sequence[Any]) -> Access:
        """Indexing with arrays, and slices beside them."""
        indices = {position: entry for position, entry in enumerate(entries) if not isinstance(entry, slice)}
        slices = [slice(None) if position in indices else entry for position, entry in enumerate(entries)]
        view = views.indexed(self.sizes, view, self._entries(slices))
        index_shape = self._broadcast_shape(list(indices.values()))
        spread = [self._spread(index, index_shape, is_written=True) for index in indices.values()]
        rest, first = views.looked_up(view, list(indices), index_shape)
        dims = self._dims(rest.shape)
        own = [Access(index, dims[first : first + len(index_shape)]) for index in spread]
        return Access(rest, dims, [(view.axes[position], index) for position, index in zip(indices, own, strict=True)])

    def _gather(self, node: Apply) -> View:
        # Lookups share the check of an index where their tables are known to be as long.
        access = self._lookup(self._static(node.inputs[0]), index_entries(node))
        return self._compute(ps.identity, access.array.dtype, access.view.shape, access.dims, [access])

    def _base(self, node: Apply) -> View:
        """The array that the node's increments go into, holding its first input so far."""
        base, view = node.inputs[0], self.view(node.inputs[0])
        self._open.add(node.outputs[0])
        if base in self._open and self._uses[base] == 1:
            assert isinstance(view.array, Assembled)
            for write in view.array.writes:
                write.combine = "add"
            return view
        total = self._assembled(view.array.dtype, self._shape(base), "add")
        if not is_zeros(base):
            self._write(self._access(total), view, "add")
        return total

    def _increment(self, node: Apply) -> View:
        total, entries = self._base(node), index_entries(node)
        if isinstance(node.op, AdvancedIncSubtensor):
            target = self._lookup(total, entries)
        else:
            target = self._access(views.indexed(self.sizes, total, self._entries(entries)))
        value = self._spread(node.inputs[1], target.view.shape, is_written=True)
        self._write(target, value, "set" if node.op.set_instead_of_inc else "add")
        return total

    def _increments(self, node: Apply) -> View:
        total = self._base(node)
        for value, path in operands_by_write(node.op.paths, node.inputs[1:]):
            view, scattered = total, None
            for step, operands in path:
                if isinstance(step, Index):
                    entries = unflatten_index_variables(operands, step.idx_list)
                    view = views.indexed(self.sizes, view, self._entries(entries))
                elif isinstance(step, Unshuffle):
                    order = [step.order.index(axis) if axis in step.order else "x" for axis in range(step.ndim)]
                    view = views.shuffled(self.sizes, view, order)
                else:
                    scattered = self._lookup(view, operands)
            target = scattered or self._access(view)
            self._write(target, self._spread(value, target.view.shape, is_written=True), "add")
        return total


_READERS: dict[type, Callable[[Translation, Apply], View | list[View]]] = {
    Elemwise: Translation._elementwise,
    **dict.fromkeys(REDUCTIONS, Translation._reduction),
    Join: Translation._join,
    AdvancedSubtensor: Translation._gather,
    IncSubtensor: Translation._increment,
    AdvancedIncSubtensor: Translation._increment,
    IncViews: Translation._increments,
    Reshape: Translation._reshape,
    Split: Translation._split,
    Alloc: Translation._alloc,
    SpecifyShape: Translation._specify_shape,
    DimShuffle: lambda self, node: views.shuffled(self.sizes, self.view(node.inputs[0]), node.op.new_order),
    Subtensor: lambda self, node: views.indexed(
        self.sizes, self.view(node.inputs[0]), self._entries(index_entries(node))
    ),
    Shape_i: lambda self, node: self.whole(Count("int64", [], [], self.view(node.inputs[0]).shape[node.op.i])),
}
