"""Compute an elementwise value straight into the slice that it is written to, with no temporary."""

from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.utils import InconsistencyError
from pytensor.link.numba.dispatch.basic import register_funcify_and_cache_key
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.subtensor import IncSubtensor

from ofg import compat
from ofg.backends.loops.ir.op_traits import has_hidden_state
from ofg.backends.numba.lane_functions import lane_function
from ofg.backends.numba.source import compile_source
from ofg.backends.numba.view_writes import WriteSource
from ofg.gradients.rewriting.inc_views import Index
from ofg.graph.rebuilding import placeholder


class ComputedWrite(compat.FinalizedOpFromGraph):
    """An Elemwise and the in-place write of its result. Inputs: the buffer, the indices, the operands."""

    def __str__(self) -> str:
        return "ComputedWrite"


def fuse_writes(fgraph: FunctionGraph) -> None:
    for node in fgraph.toposort():
        if not (type(node.op) is IncSubtensor and node.op.inplace):
            continue
        buffer, value, *indices = node.inputs
        source = value.owner
        if source is None or type(source.op) is not Elemwise or len(source.outputs) > 1:
            continue
        if has_hidden_state(source.op.scalar_op):
            continue
        # A value that is broadcast into its slice would be computed again for each element.
        fills = value.type.ndim == buffer.type.ndim - sum(isinstance(entry, int) for entry in node.op.idx_list)
        if len(fgraph.clients[value]) > 1 or not value.type.ndim or not fills or any(value.type.broadcastable):
            continue
        outer = [buffer, *indices, *source.inputs]
        inner = [placeholder(variable) for variable in outer]
        computed = Elemwise(source.op.scalar_op)(*inner[1 + len(indices) :])
        written = node.op.make_node(inner[0], computed, *inner[1 : 1 + len(indices)]).outputs
        op = ComputedWrite(inner, written, destroy_map={0: [0]})  # type: ignore[dict-item]
        # Refused if an operand is a view of the buffer, which the loop would overwrite as it reads.
        with suppress(InconsistencyError):
            fgraph.replace_all_validate([(node.outputs[0], op(*outer))], reason="ofg_computed_writes")


@register_funcify_and_cache_key(ComputedWrite)
def _compile(op: ComputedWrite, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], str | None]:
    computing, writing = op.fgraph.toposort()
    names = {variable: f"a{position}" for position, variable in enumerate(op.fgraph.inputs)}
    source = WriteSource(0, writing.inputs[0].type.ndim)
    source.take(Index(writing.op.idx_list, writing.op.n_index_vars), [names[index] for index in writing.inputs[2:]])
    operands = {names[operand]: operand.type.broadcastable for operand in computing.inputs}
    # Numba computes in wider types, in which `True + True` is 2. Stock's temporary array would cast that.
    value = f"np.{np.dtype(computing.outputs[0].type.dtype).type.__name__}(compute({{}}))"
    lines = source.write(operands, "=" if writing.op.set_instead_of_inc else "+=", value)
    compute, compute_key = lane_function(computing.op.scalar_op, [operand.type.dtype for operand in computing.inputs])
    function, key = compile_source(
        "computed_write", len(names), ["buffer = a0", *lines, "return buffer"], compute=compute
    )
    return function, compute_key and sha256((key + compute_key).encode()).hexdigest()
