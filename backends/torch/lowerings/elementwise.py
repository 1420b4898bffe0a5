"""Lower `Elemwise` and scalar ops, with PyTensor's dtypes and its rules for broadcasting."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pytensor.scalar as ps
import torch
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.elemwise import Elemwise
from torch import fx

from ofg.backends.torch.fx.builder import Builder, Table, look_up, lowers, unsupported, with_lengths
from ofg.backends.torch.fx.checks import common_lengths, require
from ofg.backends.torch.lowerings.black_box import black_box
from ofg.backends.torch.lowerings.scalar import BY_KIND, BY_SCIPY_NAME, FUNCTIONS
from ofg.graph.rebuilding import brief, core_op

# The scalar ops that take more than a function of operands of one dtype.
_SCALAR_LOWERINGS: Table = {}
lowers_scalar = partial(lowers, table=_SCALAR_LOWERINGS)

# These give the same bits for a uint64 as for an int64.
_MODULAR = (ps.Add, ps.Sub, ps.Mul, ps.Sqr, ps.Neg, ps.EQ, ps.NEQ, ps.AND, ps.OR, ps.XOR, ps.Invert, ps.Identity)
# These keep their operands' dtype, and can write their result over one of them.
_IN_PLACE = {
    *(torch.add, torch.sub, torch.mul, torch.div, torch.neg, torch.reciprocal, torch.sqrt, torch.pow, torch.where),
    *(torch.exp, torch.expm1, torch.log, torch.log1p, torch.sin, torch.cos, torch.tanh, torch.sigmoid),
    *(torch.maximum, torch.minimum, torch.erf, torch.erfc, torch.lgamma, torch.digamma),
}


def working_dtype(op: Any, dtype: Any) -> str:
    """Torch stores the wide unsigned integers, but has no arithmetic for them."""
    if dtype == "uint64" and not isinstance(op, _MODULAR):
        raise unsupported(f"the op {brief(op)} on uint64")
    return "int64" if dtype in ("uint16", "uint32", "uint64") else str(dtype)


@lowers(ps.ScalarOp)
def _scalar(builder: Builder, node: Apply, *operands: Variable) -> Any:
    return (look_up(_SCALAR_LOWERINGS, core_op(node)) or _from_table)(builder, node, *operands)


def _from_table(builder: Builder, node: Apply, *operands: Variable) -> Any:
    op, wanted = core_op(node), node.outputs[0].type.dtype
    scipy_name, *_ = getattr(op, "nfunc_spec", None) or [""]
    if (function := look_up(FUNCTIONS, op) or BY_SCIPY_NAME.get(scipy_name)) is None:
        return black_box(builder, node, *operands)
    dtype = working_dtype(op, np.result_type(wanted, *(x.type.dtype for x in operands)))
    function = look_up(BY_KIND.get(np.dtype(dtype).kind, {}), op) or function
    result = function(*(builder.tensor(x, dtype) for x in operands))
    # These have left the working dtype already. Casting would hand back the same tensor, as if it were a new one.
    is_done = wanted == "bool" or (np.dtype(dtype).kind == "c" and isinstance(op, ps.Real | ps.Imag | ps.Abs))
    return result if is_done else builder.cast(result, dtype, wanted)


@lowers_scalar(ps.Add, ps.Mul)
def _smallest_first(builder: Builder, node: Apply, *operands: Variable) -> Any:
    def n_full_axes(x: Variable) -> int:
        return sum(length != 1 for length in getattr(x.type, "shape", ()))

    return _from_table(builder, node, *sorted(operands, key=n_full_axes))


@lowers_scalar(ps.Cast)
def _cast(builder: Builder, node: Apply, x: Variable) -> Any:
    return builder.tensor(x, node.outputs[0].type.dtype)


@lowers_scalar(ps.Second)
def _second(builder: Builder, node: Apply, _: Variable, x: Variable) -> Any:
    return builder.tensor(x, node.outputs[0].type.dtype)


@lowers_scalar(ps.Switch)
def _switch(builder: Builder, node: Apply, condition: Variable, *choices: Variable) -> Any:
    wanted = node.outputs[0].type.dtype
    dtype = working_dtype(ps.identity, wanted)
    chosen = torch.where(builder.tensor(condition, "bool"), *(builder.tensor(x, dtype) for x in choices))
    return builder.cast(chosen, dtype, wanted)


@lowers_scalar(ps.Pow)
def _power(builder: Builder, node: Apply, x: Variable, y: Variable) -> Any:
    dtype, exponent = node.outputs[0].type.dtype, builder.constant(y)
    if np.dtype(dtype).kind == "f" and exponent is not None and exponent.size == 1:
        return torch.pow(builder.tensor(x, dtype), float(exponent.item()))
    if np.dtype(dtype).kind == "i" and np.dtype(y.type.dtype).kind == "i":
        require(builder, (builder.tensor(y) >= 0).all(), ValueError, "An integer cannot have a negative power.")
    return _from_table(builder, node, x, y)


@lowers_scalar(ps.Erf)
def _erf(builder: Builder, node: Apply, x: Variable) -> Any:
    # Compiled in float32, Torch's has no correct digits near zero.
    dtype = node.outputs[0].type.dtype
    working = dtype if builder.eager else "float64"
    return builder.cast(torch.erf(builder.tensor(x, working)), working, dtype)


@lowers_scalar(ps.Complex)
def _complex(builder: Builder, node: Apply, *parts: Variable) -> Any:
    dtype = np.finfo(node.outputs[0].type.dtype).dtype.name
    return torch.complex(*(builder.tensor(part, dtype) for part in parts))


@lowers_scalar(ps.Composite)
def _composite(builder: Builder, node: Apply, *operands: Variable) -> list[Any]:
    inner = core_op(node).fgraph
    tensors = [builder.tensor(x, own.type.dtype) for x, own in zip(operands, inner.inputs, strict=True)]
    results = builder.inline(inner.inputs, inner.outputs, tensors)
    pairs = zip(results, inner.outputs, node.outputs, strict=True)
    return [builder.as_tensor(result, own.type.dtype, output.type.dtype) for result, own, output in pairs]


@lowers(Elemwise)
def _elemwise(builder: Builder, node: Apply, *operands: Variable) -> list[Any]:
    lengths = common_lengths(builder, operands, node.outputs[0].type.ndim)
    before = next(iter(reversed(builder.graph.nodes)), None)
    results = _scalar(builder, node, *operands)
    results = results if isinstance(results, list) else [results]
    if isinstance(node.op.scalar_op, ps.Second | ps.Composite):
        # Their results need not depend on every operand.
        sources = [min(operands, key=lambda x: x.type.shape[axis] == 1) for axis in range(len(lengths))]
        shape = [builder.length(source, axis) for axis, source in enumerate(sources)]
        results = [result.expand(shape) for result in results]
    elif builder.eager and before is not None:
        _note_reusable(builder, before.next, operands, node.outputs[0].type.dtype)
    return [with_lengths(result, lengths) for result in results]


def _note_reusable(builder: Builder, step: fx.Node, operands: Sequence[Variable], dtype: str) -> None:
    """Give each step from this one on the operands that have the shape and the dtype of its result."""
    if np.dtype(dtype).kind != "f" or np.result_type(dtype, *(x.type.dtype for x in operands)) != dtype:
        return
    axes: dict[fx.Node, set[int]] = {}  # those that a tensor is not broadcast along
    usable = set[fx.Node]()
    for operand in operands:
        for own, tensor in builder.tensors_of(operand).items():
            full = {axis for axis, length in enumerate(operand.type.shape) if length != 1}
            axes[tensor.node] = axes.get(tensor.node, full) & full
            if own == dtype:
                usable.add(tensor.node)
    while step.op != "root":
        sources = step.all_input_nodes
        if step.target in _IN_PLACE and all(source in axes for source in sources):
            axes[step] = set().union(*(axes[source] for source in sources))
            step.meta["reusable"] = [source for source in sources if source in usable and axes[source] == axes[step]]
            usable.add(step)
            _broadcast_implicitly(step, keep=max(sources, key=lambda source: len(axes[source])))
        step = step.next


def _broadcast_implicitly(step: fx.Node, keep: fx.Node) -> None:
    """Torch adds leading axes by itself, as long as one operand has them all."""
    for source in step.all_input_nodes:
        base: Any = source
        while source is not keep and base.target == "unsqueeze" and base.args[1] == 0:
            base = base.args[0]
        step.replace_input_with(source, base)
