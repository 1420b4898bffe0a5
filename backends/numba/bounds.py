"""Check the index arrays of the lookups that stay with PyTensor, whose Numba code goes past an array's end."""

from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.shape import Shape_i

from ofg.backends.numba.fusible import LOOKUPS, index_entries
from ofg.backends.numba.plan import Problem

_require: Any = CheckAndRaise(*Problem.INDEX.value)


def guard_lookups(fgraph: FunctionGraph) -> None:
    for node in [node for node in fgraph.toposort() if isinstance(node.op, LOOKUPS)]:
        indices = {axis: entry for axis, entry in enumerate(index_entries(node)) if not isinstance(entry, slice)}
        if any(index.dtype == "bool" for index in indices.values()):  # stock checks these
            continue
        array = node.inputs[0]
        for axis, index in indices.items():
            length: Any = array.type.shape[axis]
            if isinstance(index, Constant):
                needed = max(int(index.data.max()) + 1, -int(index.data.min())) if index.data.size else 0
                if length is not None and needed <= length:
                    continue
                is_inside = pt.ge(Shape_i(axis)(array), needed)
            else:
                length = Shape_i(axis)(array)
                is_inside = pt.all((index >= -length) & (index < length))
            fgraph.change_node_input(node, node.inputs.index(index), _require(index, is_inside), reason="ofg_bounds")
