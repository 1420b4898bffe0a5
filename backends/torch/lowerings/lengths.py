"""Lowerings on the host: arithmetic on shapes, done with Python integers."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.basic import Alloc, Join, MakeVector
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.shape import Reshape, Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor, IncSubtensor, Subtensor, unflatten_index_variables

from ofg.backends.torch.fx.builder import HOST_LOWERINGS, Builder, as_integer, host_array, look_up, lowers
from ofg.graph.rebuilding import core_op

_MAX_SIZE = 32  # no shape is longer
on_host = partial(lowers, table=HOST_LOWERINGS)


def _choose(condition: Any, if_true: Any, if_false: Any) -> Any:
    return if_true if condition else if_false


def _floor_divide(x: int, y: int) -> int:
    return x // y if y != 0 else 0


def _remainder(x: int, y: int) -> int:
    return x % y if y != 0 else 0


def _sign(x: int) -> int:
    return 1 if x > 0 else -1 if x < 0 else 0


def _invert(x: int) -> int:
    return -1 - x


def _clip(x: int, lowest: int, highest: int) -> int:
    return lowest if x < lowest else min(x, highest)


def _wrap(x: int, lowest: int, highest: int) -> int:
    return (x - lowest) % (highest - lowest + 1) + lowest


def _same(x: Any) -> Any:
    return x


# Each takes integers. Those with two arguments are folded over any more.
_FUNCTIONS: dict[type, Callable[..., Any]] = {
    ps.Add: operator.add,
    ps.Sub: operator.sub,
    ps.Mul: operator.mul,
    ps.Neg: operator.neg,
    ps.Abs: abs,
    ps.Sign: _sign,
    ps.Sqr: operator.mul,
    ps.IntDiv: _floor_divide,
    ps.Mod: _remainder,
    ps.Maximum: max,
    ps.Minimum: min,
    ps.AND: operator.and_,
    ps.OR: operator.or_,
    ps.XOR: operator.xor,
    ps.Invert: _invert,
    ps.LT: operator.lt,
    ps.LE: operator.le,
    ps.GT: operator.gt,
    ps.GE: operator.ge,
    ps.EQ: operator.eq,
    ps.NEQ: operator.ne,
    ps.Switch: _choose,
    ps.Clip: _clip,
    ps.Cast: _same,
    ps.Identity: _same,
}
_ON_FLAGS: dict[type, Callable[..., Any]] = {ps.AND: operator.and_, ps.OR: operator.or_, ps.Invert: operator.not_}


def _is_small_integer(variable: Variable, value: np.ndarray | None = None) -> bool:
    dtype = np.dtype(variable.type.dtype)
    return dtype.kind in "biu" and dtype != "uint64" and (value is None or value.size <= _MAX_SIZE)


def _has_small_integers(node: Apply, *values: np.ndarray) -> bool:
    return all(map(_is_small_integer, node.inputs, values, strict=False)) and _is_small_integer(node.outputs[0])


def _apply(builder: Builder, op: Any, dtypes: list[str], dtype: str, items: list[Any]) -> Any:
    if {*dtypes, dtype} == {"bool"} and (logical := look_up(_ON_FLAGS, op)):
        return builder.compute(logical, *items)
    function = look_up(_FUNCTIONS, op)
    items = [builder.compute(as_integer, x) if own == "bool" else x for x, own in zip(items, dtypes, strict=True)]
    if isinstance(op, ps.Add | ps.Mul):
        result = reduce(partial(builder.compute, function), items)
    else:
        result = builder.compute(function, *(items * 2 if isinstance(op, ps.Sqr) else items))
    if dtype == "int64" or isinstance(op, ps.LogicalComparison):
        return result
    if dtype == "bool":
        return builder.compute(operator.ne, result, 0)
    return builder.compute(_wrap, result, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


@lowers(Shape)
def _shape(builder: Builder, node: Apply, x: Variable) -> np.ndarray:
    return host_array(builder.shape(x))


@lowers(Shape_i)
def _length(builder: Builder, node: Apply, x: Variable) -> np.ndarray:
    return host_array([builder.length(x, node.op.i)], ())


@on_host(Elemwise, ps.ScalarOp)
def _elementwise(builder: Builder, node: Apply, *values: np.ndarray) -> np.ndarray | None:
    op = core_op(node)
    if not look_up(_FUNCTIONS, op) or not _has_small_integers(node, *values):
        return None
    operands = np.broadcast_arrays(*(value.astype(object) for value in values))
    dtypes, dtype = [variable.type.dtype for variable in node.inputs], node.outputs[0].type.dtype
    columns = zip(*(operand.flat for operand in operands), strict=True)
    return host_array([_apply(builder, op, dtypes, dtype, list(items)) for items in columns], operands[0].shape)


@on_host(CAReduce)
def _reduce(builder: Builder, node: Apply, x: np.ndarray) -> np.ndarray | None:
    op, output = node.op.scalar_op, node.outputs[0]
    if output.type.ndim or not x.size or not look_up(_FUNCTIONS, op) or not _has_small_integers(node, x):
        return None
    dtype = output.type.dtype
    items = [_apply(builder, ps.identity, [node.inputs[0].type.dtype], dtype, [item]) for item in x.ravel().tolist()]
    return host_array([reduce(lambda *pair: _apply(builder, op, [dtype] * 2, dtype, list(pair)), items)], ())


@on_host(MakeVector, Join)
def _join(builder: Builder, node: Apply, *parts: np.ndarray) -> np.ndarray | None:
    dtypes = {variable.type.dtype == "bool" for variable in [*node.inputs, *node.outputs]}
    if node.outputs[0].type.ndim != 1 or len(dtypes) > 1 or not _has_small_integers(node, *parts):
        return None
    return host_array([item for part in parts for item in part.ravel().tolist()])


@on_host(DimShuffle)
def _shuffle(builder: Builder, node: Apply, x: np.ndarray) -> np.ndarray:
    op = node.op
    return np.expand_dims(x.transpose(*op.shuffle, *op.drop).reshape([x.shape[i] for i in op.shuffle]), op.augment)


def _constants(builder: Builder, variables: list[Variable]) -> list[Any] | None:
    found = [builder.constant(variable) for variable in variables]
    return None if any(value is None for value in found) else found


@on_host(Subtensor, AdvancedSubtensor)
def _index(builder: Builder, node: Apply, x: np.ndarray, *_: np.ndarray) -> np.ndarray | None:
    if (operands := _constants(builder, node.inputs[1:])) is None:
        return None
    try:
        return x[(*unflatten_index_variables(operands, node.op.idx_list), ...)]
    except IndexError:
        return None  # so that it is raised if and when this runs


@on_host(IncSubtensor)
def _set(builder: Builder, node: Apply, x: np.ndarray, y: np.ndarray, *_: np.ndarray) -> np.ndarray | None:
    operands, dtypes = _constants(builder, node.inputs[2:]), [variable.type.dtype for variable in node.inputs]
    if operands is None or dtypes[0] != "int64" or dtypes[1] == "bool" or not _has_small_integers(node, x, y):
        return None
    result = x.astype(object)
    try:
        # As Python integers, since indexing by an array would give a copy.
        target = result[(*unflatten_index_variables(list(map(int, operands)), node.op.idx_list), ...)]
        items = np.broadcast_to(y, target.shape).ravel().tolist()
    except IndexError, ValueError:
        return None
    if not node.op.set_instead_of_inc:
        items = list(map(partial(builder.compute, operator.add), target.flat, items, strict=True))
    target[...] = host_array(items, target.shape)
    return result


@on_host(Alloc, Reshape)
def _resize(builder: Builder, node: Apply, x: np.ndarray, *_: np.ndarray) -> np.ndarray | None:
    shape = node.outputs[0].type.shape
    if x.dtype != object or None in shape or np.prod(shape) > _MAX_SIZE or not _constants(builder, node.inputs[1:]):
        return None
    return np.broadcast_to(x, shape) if isinstance(node.op, Alloc) else x.reshape(shape)
