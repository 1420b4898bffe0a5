"""The compiler pass that sums scattered values without scattering them, as for a total of pointwise terms."""

from typing import Any

from pytensor.compile.mode import optdb
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.tensor.math import Sum
from pytensor.tensor.subtensor import AdvancedIncSubtensor

from ofg.rewriting import compilation


@node_rewriter([Sum])
def sum_without_scatter(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    written: Any = node.inputs[0]
    op = written.owner_op
    if not (isinstance(op, AdvancedIncSubtensor) and op.idx_list == (0,) and compilation.current(fgraph)):
        return None
    base, values, index = written.owner.inputs
    if op.set_instead_of_inc or op.ignore_duplicates or len(fgraph.clients[written]) > 1 or node.outputs[0].type.ndim:
        return None
    if not isinstance(index, Constant) or index.type.dtype == "bool" or {base.dtype, values.dtype} != {"float64"}:
        return None
    # The scatter stays unless it is certain not to raise.
    if (base.ndim, index.type.ndim, values.ndim) != (1, 1, 1) or base.type.shape[0] is None:
        return None
    is_inside = (index.data >= -base.type.shape[0]) & (index.data < base.type.shape[0])
    if not is_inside.all() or values.type.shape[0] not in (1, len(index.data)):
        return None
    n_copies = len(index.data) if values.type.broadcastable[0] else 1
    return [node.op(base) + node.op(values) * n_copies] if len(index.data) and node.op.dtype == "float64" else None


optdb["specialize"].register("ofg_sum_without_scatter", sum_without_scatter, "fast_run")
