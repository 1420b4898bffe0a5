"""Lower reductions, cumulative ops, sorting and the softmax family."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.scalar as ps
import torch
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.extra_ops import CumOp, SearchsortedOp
from pytensor.tensor.math import Argmax, MulWithoutZeros
from pytensor.tensor.sort import ArgSortOp, SortOp
from pytensor.tensor.special import LogSoftmax, Softmax
from torch import Tensor

from ofg.backends.torch.fx.builder import Builder, look_up, lowers, unsupported, with_lengths
from ofg.backends.torch.fx.checks import require
from ofg.backends.torch.lowerings.control import inline_call
from ofg.backends.torch.lowerings.elementwise import working_dtype
from ofg.backends.torch.lowerings.indexing import in_bounds
from ofg.backends.torch.runtime.memory import may_alias, unpack
from ofg.graph.rebuilding import brief

type Axes = tuple[int, ...]


def _axes(axis: Any, x: Variable) -> Axes:
    return tuple(range(x.type.ndim)) if axis is None else tuple(sorted(int(i) % x.type.ndim for i in axis))


def _product(x: Any, axes: Axes) -> Any:
    for axis in reversed(axes):
        x = x.prod(axis)
    return x


def _product_without_zeros(x: Any, axes: Axes) -> Any:
    return _product(x.masked_fill(x == 0, 1), axes).masked_fill((x == 0).all(axes), 0)


_REDUCTIONS: dict[type, Callable[[Any, Axes], Any]] = {
    ps.Add: lambda x, axes: x.sum(axes),
    ps.Mul: _product,
    MulWithoutZeros: _product_without_zeros,
    ps.Maximum: lambda x, axes: x.amax(axes),
    ps.Minimum: lambda x, axes: x.amin(axes),
    ps.AND: lambda x, axes: x.all(axes),
    ps.OR: lambda x, axes: x.any(axes),
}


@may_alias
def _filled_if_empty(x: Tensor, axes: Axes, initial: float) -> Tensor:
    if x.numel() != 0:
        return x
    return x.new_full([1 if axis in axes else length for axis, length in enumerate(x.shape)], initial)


def _is_positive(*lengths: int) -> bool:
    return math.prod(lengths) > 0


def _require_elements(builder: Builder, x: Variable, axes: Axes) -> None:
    holds = builder.compute(_is_positive, *(builder.length(x, axis) for axis in axes))
    require(builder, holds, ValueError, "An empty axis has no maximum or minimum.")


@lowers(CAReduce)
def _reduce(builder: Builder, node: Apply, x: Variable) -> Any:
    op, wanted, axes = node.op, node.outputs[0].type.dtype, _axes(node.op.axis, x)
    reduction = look_up(_REDUCTIONS, op.scalar_op)
    if reduction is None or (isinstance(op.scalar_op, ps.AND | ps.OR) and wanted != "bool"):
        raise unsupported(f"the op {brief(op)}")
    if not axes:
        return builder.tensor(x, wanted)
    dtype = working_dtype(op.scalar_op, op.acc_dtype or wanted)
    tensor = builder.tensor(x, dtype)
    if isinstance(op.scalar_op, ps.Maximum | ps.Minimum):
        if getattr(op, "initial", False):
            tensor = builder.call(_filled_if_empty, tensor, axes, np.asarray(op.initial_value(wanted)).item())
        else:
            _require_elements(builder, x, axes)
    elif isinstance(op.scalar_op, ps.Add | ps.Mul | MulWithoutZeros) and np.dtype(dtype).kind in "biu":
        dtype = "int64"  # as Torch widens it
    kept = [builder.length_key(x, axis) for axis in range(x.type.ndim) if axis not in axes]
    result = tensor.sum() if not kept and isinstance(op.scalar_op, ps.Add) else reduction(tensor, axes)
    return with_lengths(builder.cast(result, dtype, wanted), kept)


def _ordered(builder: Builder, node: Apply, x: Variable, dtype: str | None = None) -> Any:
    """The tensor, in a dtype that Torch can compare."""
    dtype = dtype or x.type.dtype
    return builder.tensor(x, "uint8" if dtype == "bool" else working_dtype(node.op, dtype))


@lowers(Argmax)
def _argmax(builder: Builder, node: Apply, x: Variable) -> Any:
    axes = _axes(node.op.axis, x)
    _require_elements(builder, x, axes)
    kept = [axis for axis in range(x.type.ndim) if axis not in axes]
    return _ordered(builder, node, x).permute((*kept, *axes)).unsqueeze(-1).flatten(len(kept)).argmax(-1)


@lowers(CumOp)
def _accumulate(builder: Builder, node: Apply, x: Variable) -> Any:
    wanted = node.outputs[0].type.dtype
    dtype = "int64" if np.dtype(wanted).kind in "biu" else wanted
    result = (torch.cumsum if node.op.mode == "add" else torch.cumprod)(builder.tensor(x, dtype), node.op.axis)
    return with_lengths(
        builder.cast(result, dtype, wanted), [builder.length_key(x, axis) for axis in range(x.type.ndim)]
    )


@lowers(SortOp)
def _sort(builder: Builder, node: Apply, x: Variable) -> Any:
    dtype = working_dtype(node.op, x.type.dtype)
    return builder.cast(unpack(torch.sort(builder.tensor(x, dtype), node.op.axis), 1)[0], dtype, x.type.dtype)


@lowers(ArgSortOp)
def _argsort(builder: Builder, node: Apply, x: Variable) -> Any:
    return torch.argsort(_ordered(builder, node, x), dim=node.op.axis, stable=True)


@lowers(SearchsortedOp)
def _search(builder: Builder, node: Apply, x: Variable, values: Variable, sorter: Variable | None = None) -> Any:
    dtype = np.result_type(x.type.dtype, values.type.dtype).name
    table, wanted = (_ordered(builder, node, operand, dtype) for operand in (x, values))
    if sorter is not None:
        table = table[in_bounds(builder, sorter, builder.length(x, 0))]
    return torch.searchsorted(table.contiguous(), wanted.contiguous(), side=node.op.side)


@lowers(Softmax, LogSoftmax)
def _softmax(builder: Builder, node: Apply, x: Variable) -> Any:
    axes = _axes(node.op.axis, x)
    if len(axes) != 1:
        return inline_call(builder, node, x)
    function = torch.softmax if isinstance(node.op, Softmax) else torch.log_softmax
    result = function(builder.tensor(x, node.outputs[0].type.dtype), axes[0])
    return with_lengths(result, [builder.length_key(x, axis) for axis in range(x.type.ndim)])
