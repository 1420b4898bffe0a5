"""The PyTensor internals that ofg relies on and that move between minor releases."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from pytensor.compile.builders import FinalizedOpFromGraph
from pytensor.compile.mode import Mode
from pytensor.compile.rewriting import rewrite_ofg_inner_graph
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FrozenFunctionGraph, FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.replace import _vectorize_node as vectorize_node
from pytensor.graph.rewriting.basic import (
    GraphRewriter,
    MergeOptimizer,
    SequentialGraphRewriter,
    dfs_rewriter,
    get_active_mode,
)
from pytensor.tensor.blockwise import OpWithCoreShape
from pytensor.tensor.rewriting.ofg import inline_symbolic_for_fusion
from pytensor.tensor.rewriting.subtensor import _advanced_indices_jointly_unique as indices_are_unique

__all__ = ["FinalizedOpFromGraph", "OpWithCoreShape", "get_active_mode", "indices_are_unique", "vectorize_node"]


def freeze(inputs: Sequence[Variable], outputs: Sequence[Variable], nodes: Sequence[Apply]) -> Any:
    """Make the interned inner graph that PyTensor's linkers read, keeping the order of `nodes`."""
    return FrozenFunctionGraph.from_toposort(inputs, outputs, nodes)


def has_inner_graph(op: Any) -> bool:
    return hasattr(op, "clone_with_inner_graph")


def inner_graph(op: Any) -> FrozenFunctionGraph | None:
    """The replaceable inner graph of a scan, a stock OpFromGraph or the like."""
    return op.fgraph if has_inner_graph(op) else None


def with_inner_graph(op: Any, fgraph: FunctionGraph) -> Op:
    return op.clone_with_inner_graph(fgraph)


def rules_of(op: Any) -> tuple[Any, Any, Any]:
    """The pullback, the pushforward and the connection pattern that a stock OpFromGraph was given."""
    return op.pullback_overrides, op.pushforward_overrides, op._connection_pattern


def core_node(node: Apply) -> Apply:
    """What a Blockwise applies to each row, on new variables."""
    op: Any = node.op
    return op._create_dummy_core_node(node.inputs)


def unsummed_pullback(node: Apply, cotangent: Variable) -> list[Variable]:
    """An Elemwise's terms, before they are summed over the axes along which their inputs were broadcast."""
    op: Any = node.op
    return op._bgrad(list(node.inputs), node.outputs, [cotangent])


def serial_number(variable: Variable) -> int:
    """It is larger for a variable that was made later."""
    return int(variable.auto_name.removeprefix("auto_"))


def set_active_mode(fgraph: Any, mode: Mode) -> None:
    """Set the mode that later rewrites of this graph, and of its inner graphs, will see."""
    fgraph._compile_mode = mode


def split_rewriter(mode: Any, position: float) -> tuple[GraphRewriter, GraphRewriter]:
    """The mode's rewrites before a position in the database, and the rest. Both can reason about shapes."""
    rewriters, positions = mode.optdb.query(mode._optimizer), mode.optdb.__position__
    early = [r for r in rewriters if positions.get(r.name, math.inf) < position]
    late = [r for r in rewriters if positions.get(r.name, math.inf) >= position or r.name == "ShapeOpt"]
    callback = rewriters.failure_callback
    return tuple(SequentialGraphRewriter(part, failure_callback=callback) for part in (early, late))  # type: ignore[return-value]


def finish_inner_graph(inner: FunctionGraph, mode: Mode, rewriter: GraphRewriter) -> None:
    """Rewrite a call's body for the mode's linker, so that it neither writes to nor aliases its inputs."""
    set_active_mode(inner, mode)
    rewrite_ofg_inner_graph(mode.linker, None, None, inner, mode=SimpleNamespace(optimizer=rewriter))


def open_fusible_stock_ops(fgraph: FunctionGraph) -> None:
    """Write out softmax and the like, as stock does just before its own fusion."""
    dfs_rewriter(inline_symbolic_for_fusion).rewrite(fgraph)
    merge(fgraph)


def merge(fgraph: FunctionGraph) -> None:
    MergeOptimizer().rewrite(fgraph)
