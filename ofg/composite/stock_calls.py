"""Differentiate the inner graphs of stock's `OpFromGraph`, `Blockwise` and `ifelse` with our drivers."""

from functools import lru_cache
from typing import Any

from pytensor.compile.builders import OpFromGraph as StockOpFromGraph
from pytensor.conditional.op import IfElse, ifelse
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.blockwise import Blockwise

from ofg import compat
from ofg.autodiff.patterns import Producer, is_respelled, respells
from ofg.composite.batching import batched_node
from ofg.composite.op_from_graph import OpFromGraph


@lru_cache(maxsize=128)
def _as_ours(op: Any, *rules: Any) -> OpFromGraph:
    """Stock's ops are equal whatever their names and `inline`, which do not change a derivative."""
    inner, (pullback, pushforward, pattern) = op.fgraph.unfreeze(), compat.rules_of(op)
    return OpFromGraph(
        inner.inputs,
        inner.outputs,
        inline=None if op.is_inline else False,
        pullback=pullback,
        pushforward=pushforward,
        connection_pattern=pattern,
        name=op.name,
    )


@respells(StockOpFromGraph)
def _from_stock_call(node: Apply, producer: Producer) -> list[Variable] | None:
    if node.op.destroy_map:
        return None
    return _as_ours(node.op, *map(id, compat.rules_of(node.op))).make_node(*node.inputs).outputs


@respells(Blockwise)
def _from_batch(node: Apply, producer: Producer) -> list[Variable] | None:
    op: Any = node.op
    if not is_respelled(op.core_op):
        return None
    core = compat.core_node(node)
    return batched_node(OpFromGraph(core.inputs, core.outputs, inline=True), node.inputs, keeps_core=True).outputs


@respells(IfElse)
def _one_output_each(node: Apply, producer: Producer) -> list[Variable] | None:
    condition, *branches = node.inputs
    if (n := len(node.outputs)) == 1:
        return None
    return [ifelse(condition, *pair) for pair in zip(branches[:n], branches[n:], strict=True)]  # type: ignore[misc]
