"""Move work that does not depend on a scan's state out of its step, where it runs on all steps at once.

PyTensor does so for elementwise ops of the sequences. This adds products, reductions, slices and lookups, and so the
elementwise work that follows them.
"""

from typing import Any, NamedTuple

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.basic import ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from ofg import compat
from ofg.backends.loops.ir.op_traits import ELEMENTARY
from ofg.backends.loops.lowering.fusible import REDUCTIONS, rank_of
from ofg.graph.rebuilding import copy_node, core_op, placeholder


class Hoisted(NamedTuple):
    """From a scan's sequences and non-sequences, to arrays whose rows are the values of variables of its step."""

    given: list[Variable]
    stacked: list[Variable]
    variables: list[Variable]


def _goes_row_by_row(node: Apply, varies: list[bool]) -> bool:
    is_slice = isinstance(node.op, Subtensor) and not any(varies[1:])
    is_plain = is_slice or isinstance(node.op, Elemwise | DimShuffle) or type(node.op) in REDUCTIONS
    return is_plain and rank_of(node.outputs[0]) <= 1  # a matrix for each step would cost more than it saves


def _on_all_steps(node: Apply, inputs: list[Any], varies: list[bool]) -> list[Any] | None:
    """The node's outputs with a leading axis of steps, which the inputs that vary have already."""
    op = node.op
    if isinstance(op, Dot) and not all(varies):
        left, right = inputs
        if varies[0] and node.inputs[0].type.broadcastable[0]:
            return [pt.expand_dims(Dot()(left.squeeze(1), right), 1)]
        if varies[1] and node.inputs[1].type.broadcastable[1]:
            return [pt.expand_dims(Dot()(right.squeeze(2), left.T), 2)]
    elif isinstance(op, ScalarFromTensor):
        return inputs
    elif isinstance(op, AdvancedSubtensor | Subtensor) and op.idx_list == (0,) and varies == [False, True]:
        return [inputs[0][inputs[1]]]
    elif _goes_row_by_row(node, varies):
        batched = compat.vectorize_node(op, node, *inputs)
        return list(batched.outputs if isinstance(batched, Apply) else batched)
    return None


def hoist_sequence_work(op: Any, takes_products: bool) -> Hoisted:
    graph = op.fgraph
    sequences, constants = op.inner_seqs(graph.inputs), op.inner_non_seqs(graph.inputs)
    stacked: dict[Any, Any] = {
        inner: pt.tensor(dtype=inner.type.dtype, shape=(None, *inner.type.shape)) for inner in sequences
    }
    fixed: dict[Any, Any] = {inner: placeholder(inner) for inner in constants}
    given, nodes = [*stacked.values(), *fixed.values()], graph.toposort()
    # After `until`, the steps that were never to run would cost time, and might raise.
    for node in () if op.info.as_while else nodes:
        if all(v in fixed or v in stacked or isinstance(v, Constant) for v in node.inputs):
            inputs, varies = [stacked.get(v, fixed.get(v, v)) for v in node.inputs], [v in stacked for v in node.inputs]
            if not any(varies):
                fixed |= zip(node.outputs, copy_node(node, inputs), strict=True)
            elif (takes_products or not isinstance(node.op, Dot)) and (outputs := _on_all_steps(node, inputs, varies)):
                stacked |= zip(node.outputs, outputs, strict=True)

    # A step gets plain arithmetic done while it waits for its state.
    costly = set[Variable]()
    for node in (node for node in nodes if node.outputs[0] in stacked):
        if isinstance(node.op, Dot) or type(core_op(node)) in ELEMENTARY or not costly.isdisjoint(node.inputs):
            costly.update(node.outputs)
    needed = [*graph.outputs, *(v for node in nodes if node.outputs[0] not in stacked for v in node.inputs)]
    moved = [variable for variable in dict.fromkeys(needed) if variable in costly]
    return Hoisted(given, [stacked[variable] for variable in [*sequences, *moved]], [*sequences, *moved])
