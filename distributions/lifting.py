"""Select rows of a parameter by selecting them from the constant data that it is computed from.

`(X @ slopes)[rows]` then becomes `X[rows] @ slopes`, with no gather in the value and no scatter in the gradient.
PyTensor's `subtensor_lift` rewrites do not serve: they skip a value with several readers, and each status is one.
Nor do they move an array of indices through a join, a softmax or a slice.
"""

from functools import cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.special import Softmax
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from ofg.graph.rebuilding import core_op


class _NotFromData(Exception):
    pass


def _operands_with_rows(node: Any) -> list[int]:
    """The inputs whose first axis is the output's, if the node treats each row apart."""
    op, inputs = node.op, node.inputs
    if isinstance(op, Elemwise) and len(node.outputs) == 1:
        return [position for position, operand in enumerate(inputs) if not operand.type.broadcastable[0]]
    if isinstance(op, Join) and op.axis:
        return list(range(len(inputs)))
    if isinstance(op, AdvancedSubtensor) and op.idx_list == (0,) and inputs[1].dtype != "bool" and inputs[1].ndim:
        return [1]
    if (
        (isinstance(core_op(node), Dot) and inputs[0].ndim == 2)
        or (isinstance(op, DimShuffle) and op.new_order[0] == 0)
        or (isinstance(op, Subtensor) and op.idx_list[:1] == (slice(None),))
        or (isinstance(op, Softmax) and op.axis is not None and all(axis % inputs[0].ndim for axis in op.axis))
    ):
        return [0]
    raise _NotFromData


def from_selected_data(parameter: Any, positions: np.ndarray, n_rows: int) -> Any | None:
    """`parameter[positions]`, or None unless its rows all come from constants."""

    @cache
    def selected(variable: Any) -> Any:
        if isinstance(variable, Constant) and len(variable.data) == n_rows:
            return pt.constant(variable.data[positions])
        if (node := variable.owner) is None:
            raise _NotFromData
        by_row = _operands_with_rows(node)
        return node.op(*(selected(given) if i in by_row else given for i, given in enumerate(node.inputs)))

    try:
        return selected(parameter)
    except _NotFromData:
        return None
