"""The compiler pass that opens ofg ops, and marks the function as one for ofg's later passes."""

from collections.abc import Sequence
from typing import Any

from pytensor.compile.mode import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import AbstractFunctionGraph, FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter

from ofg import compat, compilation
from ofg.expansion import Expander
from ofg.graphs import rebuild_node, replace_outputs
from ofg.op_from_graph import OpFromGraph


def _holds_ofg_op(fgraph: AbstractFunctionGraph) -> bool:
    return any(
        isinstance(node.op, OpFromGraph)
        or ((inner := compat.inner_graph(node.op)) is not None and _holds_ofg_op(inner))
        for node in fgraph.apply_nodes
    )


def _should_inline(op: Any) -> bool:
    return op.inline is not False and not op.is_opaque


class _Inliner(Expander):
    """Also opens the ops inside a scan, so that scan's own rewrites see what they would see inline."""

    def keep(self, node: Apply, inputs: list[Variable], in_body: bool = False) -> Sequence[Variable]:
        inner = None if isinstance(node.op, OpFromGraph) else compat.inner_graph(node.op)
        if inner is None or not _holds_ofg_op(inner):
            return super().keep(node, inputs, in_body)
        fgraph = inner.unfreeze()
        _open_ops(fgraph)
        return rebuild_node(node, inputs, compat.with_inner_graph(node.op, fgraph))


def _open_ops(fgraph: FunctionGraph) -> None:
    replace_outputs(fgraph, _Inliner(_should_inline).expand(fgraph.outputs, fgraph.inputs), reason="ofg_inline")


class InlineOps(GraphRewriter):
    def apply(self, fgraph: FunctionGraph) -> None:
        if _holds_ofg_op(fgraph):
            compilation.begin(fgraph)
            _open_ops(fgraph)


# Only compiling includes `minimum_compile`. PyMC rewrites graphs before it takes their gradient, and
# opening an op there would lose its rules. The position is ahead of every stabilizing rewrite.
optdb.register("ofg_inline", InlineOps(), "minimum_compile", position=-0.02)
