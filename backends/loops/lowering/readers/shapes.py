"""Ops that give shapes, change them, or make an array of a given shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.compile.ops import DeepCopyOp, ViewOp
from pytensor.graph.basic import Apply
from pytensor.tensor.basic import (
    Alloc,
    AllocDiag,
    AllocEmpty,
    ARange,
    ExtractDiag,
    Eye,
    Join,
    MakeVector,
    ScalarFromTensor,
    Split,
    TensorFromScalar,
)
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from ofg.autodiff.checkpoints import After
from ofg.backends.loops.ir import errors, views
from ofg.backends.loops.ir.dataflow import View
from ofg.backends.loops.ir.plan import SymInt
from ofg.backends.loops.lowering.fusible import MAX_NUMBERS
from ofg.backends.loops.lowering.readers.broadcasting import spread
from ofg.backends.loops.lowering.scope import Scope
from ofg.backends.loops.lowering.translate import reads

reads(ScalarFromTensor, TensorFromScalar, ViewOp, DeepCopyOp, After)(lambda scope, node, x, *_: x)
reads(Shape)(lambda scope, node, x: scope.integers(x.shape))
reads(Shape_i)(lambda scope, node, x: scope.integers(x.shape[node.op.i]))
reads(DimShuffle)(lambda scope, node, x: views.shuffled(scope.sizes, x, node.op.new_order))
reads(ExtractDiag)(lambda scope, node, x: views.diagonal(scope.sizes, x, node.op.offset, node.op.axis1, node.op.axis2))


def _lengths(scope: Scope, given: Sequence[View]) -> list[SymInt]:
    shape = list(map(scope.number, given))
    for length in shape:
        scope.sizes.require_at_most(0, length, errors.NEGATIVE)
    return shape


def _elements(scope: Scope, vector: View, n: int, error: errors.Error) -> list[View]:
    scope.sizes.require_equal(vector.shape[0], n, error)
    return [views.row(scope.sizes, vector, position) for position in range(n)]


@reads(Alloc)
def _alloc(scope: Scope, node: Apply, value: View, *shape: View) -> View:
    return spread(scope, node.inputs[0], value, _lengths(scope, shape))


@reads(AllocEmpty)
def _alloc_empty(scope: Scope, node: Apply, *shape: View) -> View:
    return scope.assembled(node.op.dtype, _lengths(scope, shape))


@reads(SpecifyShape)
def _specify_shape(scope: Scope, node: Apply, x: View, *shape: View | None) -> View:
    for length, wanted in zip(x.shape, shape, strict=True):
        if wanted is not None:
            scope.sizes.require_equal(length, scope.number(wanted), errors.SHAPE)
    return x


@reads(Reshape)
def _reshape(scope: Scope, node: Apply, x: View, given: View) -> View:
    sizes, wanted = scope.sizes, list(map(scope.number, _elements(scope, given, node.op.ndim, errors.RANK)))
    size, are_open = sizes.product(x.shape), [sizes.less(length, 0) for length in wanted]
    sizes.require_at_most(sizes.add(*are_open), 1, errors.UNKNOWN_LENGTHS)
    rest = sizes.product(sizes.select(is_open, 1, n) for is_open, n in zip(are_open, wanted, strict=True))
    shape = [
        sizes.select(is_open, sizes.define("divide", size, rest), n)
        for is_open, n in zip(are_open, wanted, strict=True)
    ]
    # Dividing back catches a product that has overflowed.
    remaining = size
    for length in shape:
        remaining = sizes.select(length, sizes.define("divide", remaining, length), 1)
    sizes.require_equal(size, sizes.product(shape), errors.RESHAPE)
    sizes.require_at_most(sizes.min(size, 1), remaining, errors.TOO_BIG)
    return views.folded(sizes, scope.flat(x), shape)


def _joined(scope: Scope, pieces: Sequence[View], along: int, dtype: str) -> View:
    sizes, edges = scope.sizes, list[SymInt]([0])
    for piece in pieces:
        edges.append(sizes.add(edges[-1], piece.shape[along]))
        for axis in set(range(len(piece.axes))) - {along}:
            sizes.require_equal(piece.shape[axis], pieces[0].shape[axis])
    shape = [edges[-1] if axis == along else length for axis, length in enumerate(pieces[0].shape)]
    if scope.are_numbers(pieces, dtype) and scope.size(shape) <= MAX_NUMBERS:
        return scope.integers(np.concatenate(list(map(scope.numbers, pieces)), along), dtype)
    joined = scope.assembled(dtype, shape)
    for piece, first in zip(pieces, edges, strict=False):
        scope.make_room()
        scope.write(views.narrowed(sizes, joined, along, first, piece.shape[along]), piece)
    return joined


@reads(Join)
def _join(scope: Scope, node: Apply, *pieces: View) -> View:
    return _joined(scope, pieces, node.op.axis, node.outputs[0].type.dtype)


@reads(MakeVector)
def _make_vector(scope: Scope, node: Apply, *elements: View) -> View:
    pieces = [views.repeated(element, [1]) for element in elements]
    return _joined(scope, pieces, 0, node.op.dtype) if pieces else scope.assembled(node.op.dtype, [0])


@reads(Split)
def _split(scope: Scope, node: Apply, x: View, given: View) -> list[View]:
    sizes, axis, pieces = scope.sizes, node.op.axis, []
    first: SymInt = 0
    for size in _lengths(scope, _elements(scope, given, len(node.outputs), errors.SPLIT)):
        sizes.require_at_most(size, x.shape[axis], errors.SPLIT)
        pieces.append(views.narrowed(sizes, x, axis, first, size))
        first = sizes.add(first, size)
    sizes.require_equal(first, x.shape[axis], errors.SPLIT)
    return pieces


def identity_matrix(scope: Scope, shape: Sequence[SymInt], dtype: str, offset: SymInt = 0) -> View:
    matrix = scope.assembled(dtype, shape, "add")
    diagonal = views.diagonal(scope.sizes, matrix, offset)
    scope.write(diagonal, scope.literal(1, dtype, diagonal.shape))
    return matrix


@reads(AllocDiag)
def _alloc_diagonal(scope: Scope, node: Apply, x: View) -> View:
    op, (*shape, n) = node.op, x.shape
    for axis in sorted([op.axis1, op.axis2]):
        shape.insert(axis, scope.sizes.add(n, abs(op.offset)))
    matrix = scope.assembled(x.dtype, shape, "add")
    scope.write(views.diagonal(scope.sizes, matrix, op.offset, op.axis1, op.axis2), x)
    return matrix


@reads(Eye)
def _eye(scope: Scope, node: Apply, n_rows: View, n_columns: View, offset: View) -> View:
    return identity_matrix(scope, _lengths(scope, [n_rows, n_columns]), node.op.dtype, scope.number(offset))


def iota(scope: Scope, n: SymInt) -> View:
    """0, 1, ..., n - 1."""
    if scope.is_small([n]):
        return scope.integers(list(range(int(scope.size([n])))))
    scope.call("iota", [positions := scope.assembled("int64", [n])])
    return positions


@reads(ARange)
def _arange(scope: Scope, node: Apply, *bounds: View) -> View:
    dtype = node.op.dtype
    if all(np.can_cast(bound.dtype, "int64") for bound in bounds):
        start, _, step = numbers = list(map(scope.number, bounds))
        positions = iota(scope, scope.sizes.count(*numbers))
        if (start, step) == (0, 1):
            return scope.cast(positions, dtype)
        first, delta = scope.integers(start), scope.integers(step)
    else:
        positions, first, delta = _inexact_range(scope, dtype, *(scope.cast(bound, "float64") for bound in bounds))
    first, delta = (views.repeated(view, positions.shape) for view in (first, delta))
    values = scope.compute(ps.add, first.dtype, first, scope.compute(ps.mul, first.dtype, positions, delta))
    return scope.cast(values, dtype)


def _inexact_range(scope: Scope, dtype: str, start: View, stop: View, step: View) -> tuple[View, View, View]:
    """As in NumPy, the step that counts is the difference of the first two values, once they are rounded."""

    def real(op: Any, *operands: View) -> View:
        return scope.compute(op, "float64", *operands)

    n = real(ps.ceil, real(ps.true_div, real(ps.sub, stop, start), step))
    scope.require(scope.cast(step, "bool"), errors.ZERO_STEP, is_urgent=False)
    scope.require(scope.compute(ps.lt, "bool", n, scope.literal(2**48, "float64")), errors.TOO_BIG, is_urgent=False)
    length = scope.number(scope.cast(real(ps.maximum, n, scope.literal(0, "float64")), "int64"))
    first, second = scope.cast(start, dtype), scope.cast(real(ps.add, start, step), dtype)
    return iota(scope, length), first, scope.compute(ps.sub, dtype, second, first)
