"""Check the index arrays of the lookups that stay with PyTensor, whose Numba code goes past an array's end."""

from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.shape import Shape_i

from ofg.backends.loops.lowering.fusible import LOOKUPS
from ofg.graph.rebuilding import core_op

_require: Any = CheckAndRaise(IndexError, "An index is out of bounds for its axis.")


def guard_lookups(fgraph: FunctionGraph) -> None:
    for node in [node for node in fgraph.toposort() if isinstance(core_op(node), LOOKUPS)]:
        op, n_batch_axes = core_op(node), node.op.batch_ndim(node) if isinstance(node.op, Blockwise) else 0
        first = len(node.inputs) - op.n_index_vars
        positions = {axis: first + entry for axis, entry in enumerate(op.idx_list) if not isinstance(entry, slice)}
        if any(node.inputs[position].type.dtype == "bool" for position in positions.values()):  # stock checks these
            continue
        for axis, position in positions.items():
            if (is_inside := _is_inside(node.inputs[position], node.inputs[0], n_batch_axes + axis)) is not None:
                fgraph.change_node_input(
                    node, position, _require(node.inputs[position], is_inside), reason="ofg_bounds"
                )


def _is_inside(index: Any, array: Any, axis: int) -> Any:
    """None if that is known already."""
    length: Any = Shape_i(axis)(array)
    if not isinstance(index, Constant):
        return pt.all((index >= -length) & (index < length))
    needed = max(int(index.data.max()) + 1, -int(index.data.min())) if index.data.size else 0
    return None if needed <= (array.type.shape[axis] or 0) else pt.ge(length, needed)
