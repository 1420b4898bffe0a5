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
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.type import DenseTensorType, float_dtypes, integer_dtypes
from pytensor.tensor.variable import TensorConstant

from ofg.body import Body
from ofg.graphs import copy_node, dtype_of, placeholder, rebuild_node, shapes_conflict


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
    moved = _moved_precisions(body.inputs, arguments)

    def follow(variable: Variable) -> Variable:
        if isinstance(variable, TensorConstant) and variable.dtype in moved:
            return pt.constant(variable.data.astype(moved[variable.dtype]))
        return variable

    def remake(node: Apply, inputs: list[Variable]) -> list[Variable]:
        op, inputs = _with_precisions(node.op, moved), [follow(variable) for variable in inputs]
        return copy_node(node, inputs) if op is node.op else rebuild_node(node, inputs, op)

    inputs = [placeholder(argument) for argument in arguments]
    return Body(inputs, [follow(output) for output in body.bind(inputs, remake)])


def _moved_precisions(old: Sequence[Variable], new: Sequence[Variable]) -> dict[str, str]:
    """For each float dtype that the inputs have left, the widest one that took its place.

    The body's constants, casts and sums of such a dtype most likely took it from the inputs.
    """
    targets: dict[Any, set[Any]] = {}
    for before, after in zip(old, new, strict=True):
        targets.setdefault(dtype_of(before), set()).add(dtype_of(after))
    moved = {}
    for dtype, candidates in targets.items():
        if dtype in float_dtypes:
            # One input that gains precision is enough: a narrow sum would throw it away again.
            widest = np.result_type(*candidates).name
            if widest != dtype:
                moved[dtype] = widest
    return moved


def _with_precisions(op: Any, moved: dict[str, str]) -> Any:
    if isinstance(op, Elemwise) and isinstance(op.scalar_op, ps.Cast) and op.scalar_op.o_type.dtype in moved:
        return Elemwise(ps.Cast(ps.get_scalar_type(moved[op.scalar_op.o_type.dtype])))
    if "dtype" in getattr(op, "__props__", ()) and op.dtype in moved:
        op = copy(op)
        op.dtype = moved[op.dtype]
    return op
