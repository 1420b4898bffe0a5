"""Fit a body that was built for some input types to arguments of others."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.type import Type
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.type import DenseTensorType, float_dtypes, integer_dtypes
from pytensor.tensor.variable import TensorConstant

from ofg.graph.body import Body
from ofg.graph.rebuilding import copy_node, dtype_of, placeholder, rebuild_node, shapes_conflict


def adapt_argument(argument: Any, declared: Type) -> Variable:
    """Convert an argument as stock does, but keep its own static shape and precision."""
    if not isinstance(declared, DenseTensorType):
        return declared.filter_variable(argument)
    if not isinstance(argument, Variable):
        with suppress(TypeError):
            return declared.filter_variable(argument)
    variable = pt.as_tensor_variable(argument)
    if variable.ndim != declared.ndim:
        raise TypeError("Only an elementwise body takes another rank; see @ofg.op and vectorize_graph.")
    if shapes_conflict(variable.type.shape, declared.shape):
        raise TypeError("The body may rely on its static shape; @ofg.op traces a function for any shape.")
    if not any({variable.dtype, declared.dtype} <= set(kind) for kind in (float_dtypes, integer_dtypes)):
        if not np.can_cast(variable.dtype, declared.dtype):
            raise TypeError("The body could truncate it; @ofg.op traces a function for any dtype.")
        variable = variable.astype(declared.dtype)
    return declared.clone(dtype=variable.dtype).filter_variable(variable)


def retype(body: Body, arguments: Sequence[Variable]) -> Body:
    """The body rebuilt on the types of `arguments`."""
    return _rebuilt(body, list(map(placeholder, arguments)), _moved_precisions(body.inputs, arguments))


def _rebuilt(body: Body, inputs: list[Variable], moved: dict[str, str]) -> Body:
    def follow(variable: Variable) -> Variable:
        if isinstance(variable, TensorConstant) and variable.dtype in moved and _fits(variable, moved[variable.dtype]):
            return pt.constant(variable.data.astype(moved[variable.dtype]))
        return variable

    def remake(node: Apply, inputs: list[Variable]) -> list[Variable]:
        op, inputs = _with_precisions(node.op, moved), [follow(variable) for variable in inputs]
        is_same = op is node.op and not shapes_follow_values(op)  # `zeros(x.shape)` may have a static shape now
        return copy_node(node, inputs) if is_same else rebuild_node(node, inputs, op)

    return Body(inputs, [follow(output) for output in body.bind(inputs, remake)])


def shapes_follow_values(op: Any) -> bool:
    return op._output_type_depends_on_input_value or getattr(op, "_shapes_follow_values", False)


def _fits(constant: TensorConstant, dtype: str) -> bool:
    """Whether the constant is within the dtype's range. A floor such as 1e-50 must not become 0."""
    if np.can_cast(constant.dtype, dtype):
        return True
    sizes, info = abs(constant.data[np.isfinite(constant.data) & (constant.data != 0)]), np.finfo(dtype)
    return bool(((sizes >= info.tiny) & (sizes <= info.max)).all())


def _moved_precisions(old: Sequence[Variable], new: Sequence[Variable]) -> dict[str, str]:
    """For each float dtype that the inputs have left, and each integer one that they have outgrown, its successor.

    The body's constants, casts and sums of such a dtype most likely took it from the inputs.
    """
    targets: dict[Any, set[Any]] = {}
    for before, after in zip(old, new, strict=True):
        targets.setdefault(dtype_of(before), set()).add(dtype_of(after))
    moved = {}
    for dtype, candidates in targets.items():
        # One input that gains precision is enough: a narrow sum would throw it away again.
        if dtype in float_dtypes:
            moved[dtype] = np.result_type(*candidates).name
        elif dtype in integer_dtypes and (widest := np.result_type(dtype, *candidates).name) in integer_dtypes:
            moved[dtype] = widest
    return {dtype: successor for dtype, successor in moved.items() if successor != dtype}


def _with_precisions(op: Any, moved: dict[str, str]) -> Any:
    if isinstance(op, Elemwise) and isinstance(op.scalar_op, ps.Cast) and op.scalar_op.o_type.dtype in moved:
        return Elemwise(ps.Cast(ps.get_scalar_type(moved[op.scalar_op.o_type.dtype])))
    if isinstance(op, Blockwise) and (core := _with_precisions(op.core_op, moved)) is not op.core_op:
        return Blockwise(core, op.signature)
    widened = {dtype: successor for dtype, successor in moved.items() if np.can_cast(dtype, successor)}
    if isinstance(op, Scan) and widened:
        # A scan would round its operands to the dtypes of its step.
        step: Any = op.fgraph.unfreeze()
        inputs = [(v.type.clone(dtype=widened[v.dtype]) if dtype_of(v) in widened else v.type)() for v in step.inputs]
        body = _rebuilt(Body(step.inputs, step.outputs), inputs, widened)
        return Scan(body.inputs, body.outputs, op.info, op.mode, truncate_gradient=op.truncate_gradient, name=op.name)
    for field, changes in (("dtype", moved), ("acc_dtype", widened)):
        if field in getattr(op, "__props__", ()) and getattr(op, field) in changes:
            op = copy(op)
            setattr(op, field, changes[getattr(op, field)])
    return op
