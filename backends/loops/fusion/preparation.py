"""Rewrite a graph, and the steps of its scans, into the form that kernels hold best."""

from typing import Any

from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.random.type import RandomType

from ofg import compat
from ofg.backends.loops.ir.tuning import Tuning
from ofg.backends.loops.lowering.fusible import refusal
from ofg.backends.loops.rewriting.batched_scans import merge_batch
from ofg.backends.loops.rewriting.hoisting import hoist_sequence_work, take_back_outer_products
from ofg.backends.loops.rewriting.reductions import remove_intermediates
from ofg.backends.loops.rewriting.unrolling import unroll_short_axes
from ofg.graph.rebuilding import copy_if_changed, core_op, rebuild_node, replace_outputs, replay
from ofg.rewriting import compilation


def reason_to_leave(node: Apply) -> str | None:
    """Why a region does not take this node of a function's own graph."""
    if isinstance(node.op, compat.FinalizedOpFromGraph):
        return "it is a call that is kept, whose body is compiled once for all its uses"
    return refusal(node)


def prepare(fgraph: FunctionGraph, tuning: Tuning) -> set[Apply]:
    """Gives the nodes that regions can then hold."""
    left = _rewrite(fgraph, tuning)
    return {
        node
        for node in fgraph.apply_nodes
        if (core_op(node) not in left if isinstance(core_op(node), Scan) else not reason_to_leave(node))
    }


def _rewrite(fgraph: FunctionGraph, tuning: Tuning) -> list[Scan]:
    """Gives the scans that no kernel can hold. They are left as they were, for PyTensor to rewrite."""
    left = list[Scan]()

    def remake(node: Apply, inputs: list[Any]) -> list[Any]:
        outputs = copy_if_changed(node, inputs)
        if not isinstance(core_op(node), Scan):
            return outputs
        if (prepared := _prepared_scan(fgraph, outputs[0].owner, tuning)) is None:
            left.append(core_op(node))
        return [old.type.filter_variable(new) for old, new in zip(outputs, prepared or outputs, strict=True)]

    compat.open_fusible_stock_ops(fgraph)
    if any(isinstance(core_op(node), Scan) for node in fgraph.apply_nodes):
        replace_outputs(fgraph, replay(fgraph.toposort(), fgraph.outputs, {}, remake), reason="ofg_steps")
        compat.merge(fgraph)
    unroll_short_axes(fgraph, tuning)
    remove_intermediates(fgraph)
    return left


def _prepared_scan(fgraph: FunctionGraph, node: Apply, tuning: Tuning) -> list[Any] | None:
    if any(isinstance(variable.type, RandomType) for variable in node.inputs):
        return None
    node, restore = merge_batch(node)
    op = core_op(node)
    # PyTensor rewrites a step only after the graph around it, and a step needs stabilizing as much as the rest.
    step = op.fgraph.unfreeze()
    if state := compilation.current(fgraph):
        state.rewrite_before("ofg_loops", step, op.mode)
    if _rewrite(step, tuning) or any(map(refusal, step.apply_nodes)):
        return None
    if isinstance(node.op, Blockwise):
        outputs = rebuild_node(node, node.inputs, Blockwise(compat.with_inner_graph(op, step), node.op.signature))
    else:
        node, step = take_back_outer_products(node, step)
        outputs = rebuild_node(node, *hoist_sequence_work(node, step))
    return None if refusal(outputs[0].owner) else restore(outputs)
