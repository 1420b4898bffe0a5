"""Run one node on many points at once.

A *batch* is an array with an extra last axis, which has an entry for each point, or one for all. With that axis last,
NumPy's inner loops are long even for tiny arrays, and most ops keep the meaning of their axes and indices. A value that
is no array, such as a sparse matrix, is held in a vector of objects.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.type import Type
from pytensor.raise_op import Assert, CheckAndRaise
from pytensor.tensor.basic import Alloc, AllocEmpty, Join, Split
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg import Cholesky, CholeskySolve, Det, MatrixInverse, Solve, SolveTriangular
from pytensor.tensor.math import Dot, Max, Min
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor, IncSubtensor, Subtensor
from pytensor.tensor.type import DenseTensorType, complex_dtypes
from pytensor.tensor.utils import import_func_from_string

from ofg.graph.rebuilding import core_op, is_stock, placeholder

type Batch = np.ndarray


def as_batch(value: Any, type_: Type) -> Batch:
    if isinstance(type_, DenseTensorType | ps.ScalarType):
        return np.asarray(value)[..., None]
    holder = np.empty(1, object)
    holder[0] = value
    return holder


def entry(batch: Batch, point: int, type_: Type) -> Any:
    point *= batch.shape[-1] > 1
    return batch[..., point] if isinstance(type_, DenseTensorType) else batch[point]


def widened(batch: Batch, width: int) -> Batch:
    return batch if batch.shape[-1] == width else np.broadcast_to(batch, (*batch.shape[:-1], width))


def width_of(batches: Sequence[Batch]) -> int:
    return max([batch.shape[-1] for batch in batches], default=1)


def detached(node: Apply) -> Apply:
    """A copy of the node on inputs of its own."""
    inputs = [v if isinstance(v, Constant) else placeholder(v) for v in node.inputs]
    return Apply(node.op, inputs, list(map(placeholder, node.outputs)))


def performer(node: Apply) -> Callable[..., list[Any]]:
    """The op's own Python code, as a function of one point."""
    own = detached(node)
    storage = {variable: [None] for variable in [*own.inputs, *own.outputs]}
    thunk = node.op.make_thunk(own, storage, {variable: [True] for variable in storage}, [], impl="py")

    def perform(*operands: Any) -> list[Any]:
        for variable, value in zip([*own.inputs, *own.outputs], [*operands, *(None for _ in own.outputs)], strict=True):
            storage[variable][0] = value
        thunk()
        return [storage[variable][0] for variable in own.outputs]

    return perform


# Forms that serve for any number of points

_WITHOUT_UFUNC: dict[type, Any] = {
    ps.Add: lambda *terms: reduce(np.add, terms),
    ps.Mul: lambda *factors: reduce(np.multiply, factors),
    ps.Second: lambda like, x: np.full(np.broadcast(like, x).shape, x),
    ps.Cast: np.array,
    ps.Identity: np.array,
    ps.Softplus: lambda x: np.logaddexp(0, x),
    ps.Clip: lambda x, low, high: np.where(x < low, low, np.where(x > high, high, x)),
}


def _elementwise(node: Apply) -> Callable[..., Batch] | None:
    op: Any = node.op
    dtype, dtypes = node.outputs[0].type.dtype, {operand.type.dtype for operand in node.inputs}
    if len(node.outputs) > 1 or not is_stock(op.scalar_op) or not dtypes.isdisjoint(complex_dtypes):
        return None
    name, n_operands, _ = getattr(op, "nfunc_spec", None) or (None, None, None)
    function = import_func_from_string(name) if name and n_operands == len(node.inputs) else None
    if not (isinstance(function, np.ufunc) or function is np.where):
        function = _WITHOUT_UFUNC.get(type(op.scalar_op))
    if function is None or (dtypes == {"float64"} == {dtype}):
        return function
    if dtype.startswith("float") and function is not np.where:  # or NumPy would take the sine of int8 in float16
        return lambda *operands: np.asarray(function(*(np.asarray(x, dtype) for x in operands)), dtype)
    return lambda *operands: np.asarray(function(*operands), dtype)


def _shuffle(op: Any) -> Callable[[Batch], Batch]:
    order, index = (*op.shuffle, *op.drop, op.input_ndim), [None if i == "x" else slice(None) for i in op.new_order]
    expand, dropped = tuple(index), tuple(range(len(op.shuffle), op.input_ndim))
    return lambda x: x.transpose(order).squeeze(dropped)[expand]


def _reduction(node: Apply) -> Callable[[Batch], Batch]:
    op: Any = node.op
    dtype, axes = node.outputs[0].type.dtype, tuple(range(node.inputs[0].type.ndim)) if op.axis is None else op.axis
    return lambda x: np.asarray(op.ufunc.reduce(x, axes, op.acc_dtype or dtype), dtype)


def direct_form(node: Apply) -> Callable[..., Batch] | None:
    """For the ops that make up most of any graph. PyTensor applies some of them in Python, an element at a time."""
    op: Any = node.op
    if type(op) is Elemwise:
        return _elementwise(node)
    if type(op) is DimShuffle:
        return _shuffle(op)
    has_plain_perform = is_stock(op) and getattr(type(op), "perform", None) is CAReduce.perform
    if has_plain_perform or (type(op) in (Max, Min) and not op.initial):
        return _reduction(node)
    if type(op) in (Shape, Shape_i) and isinstance(node.inputs[0].type, DenseTensorType):
        return lambda x: np.array(x.shape[:-1], "int64")[getattr(op, "i", ...), None]
    if type(op) is AllocEmpty:  # zeros, so that results repeat
        return lambda *lengths: np.zeros((*(int(n[0]) for n in lengths), 1), op.dtype)
    return None


# Forms that only stand in for a loop over many points


def _solve(a: Batch, b: Batch, b_ndim: int) -> Batch:
    return np.linalg.solve(a, b) if b_ndim == 2 else np.linalg.solve(a, b[..., None])[..., 0]


def _triangle(op: Any, a: Batch) -> Batch:
    part = np.tril(a) if op.lower else np.triu(a)
    return np.where(np.eye(a.shape[-1], dtype=bool), 1, part) if getattr(op, "unit_diagonal", False) else part


def _cholesky_solve(op: Any, factor: Batch, b: Batch) -> Batch:
    lower = _triangle(op, factor) if op.lower else _triangle(op, factor).mT
    return _solve(lower.mT, _solve(lower, b, op.b_ndim), op.b_ndim)


# Each takes the op and its operands, with the points first. None leaves them to the loop.
_MATRIX_FUNCTIONS: dict[type, Callable[..., Batch | None]] = {
    Dot: lambda op, a, b: a @ b,
    Det: lambda op, a: np.linalg.det(a),
    MatrixInverse: lambda op, a: np.linalg.inv(a),
    Cholesky: lambda op, a: np.linalg.cholesky(a, upper=not op.lower),
    Solve: lambda op, a, b: _solve(a, b, op.b_ndim) if op.assume_a == "gen" else None,
    SolveTriangular: lambda op, a, b: _solve(_triangle(op, a), b, op.b_ndim),
    CholeskySolve: _cholesky_solve,
}
# How many of the operands hold data. The rest, such as indices, must be the same at all points.
_KEEP_LAST_AXIS: dict[type, int | None] = {
    **dict.fromkeys([Subtensor, AdvancedSubtensor, Split, CumOp, CheckAndRaise, Assert, Alloc, Reshape], 1),
    **{SpecifyShape: 1, IncSubtensor: 2, AdvancedIncSubtensor: 2, Join: None},
}


def wide_form(node: Apply, operands: Sequence[Batch], perform: Callable[..., list[Any]]) -> list[Batch] | None:
    """The results at all the points, or None if it takes a loop."""
    op, width = core_op(node) if isinstance(node.op, Blockwise) else node.op, width_of(operands)
    if (function := _MATRIX_FUNCTIONS.get(type(op))) is not None:
        result = function(op, *(x.transpose(-1, *range(x.ndim - 1)) for x in operands))
        return (
            None if result is None else [result.transpose(*range(1, result.ndim), 0).astype(node.outputs[0].type.dtype)]
        )
    if type(node.op) not in _KEEP_LAST_AXIS or not isinstance(node.inputs[0].type, DenseTensorType):
        return None
    data = [widened(x, width) for x in operands[: _KEEP_LAST_AXIS[type(op)]]]
    if width_of(operands[len(data) :]) > 1:
        return None
    settings = [entry(x, 0, v.type) for x, v in zip(operands, node.inputs, strict=True)][len(data) :]
    reshaped: dict[type, Any] = {
        Alloc: partial(np.full, (*settings, width)),
        Reshape: lambda x: x.reshape(*settings[0], width),
        SpecifyShape: lambda x: x,
    }
    return [reshaped[type(op)](*data)] if type(op) in reshaped else perform(*data, *settings)
