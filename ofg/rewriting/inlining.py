"""The compiler pass that opens ofg ops, and marks the function as one for ofg's later passes."""

from collections.abc import Sequence
from copy import copy
from typing import Any

from pytensor.compile.aliasing import alias_root
from pytensor.compile.ops import deep_copy_op
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import AbstractFunctionGraph, FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.graph.traversal import toposort

from ofg import compat
from ofg.composite.op_from_graph import Inlining, OpFromGraph
from ofg.graph.expansion import Expander
from ofg.graph.rebuilding import copy_if_changed, rebuild_node, replace_outputs, replay
from ofg.rewriting import compilation
from ofg.rewriting.enabling import is_enabled
from ofg.rewriting.inline_policy import repeated_ops, safe_to_keep
from ofg.rewriting.positions import register_pass


def holds_ofg_op(fgraph: AbstractFunctionGraph) -> bool:
    return any(
        isinstance(node.op, OpFromGraph) or ((inner := compat.inner_graph(node.op)) is not None and holds_ofg_op(inner))
        for node in fgraph.apply_nodes
    )


def _should_inline(op: Any) -> bool:
    return op.inlining in (Inlining.ALWAYS, Inlining.UNLESS_REPEATED)


class _Inliner(Expander):
    """Also opens the ops inside a scan, so that scan's own rewrites see what they would see inline."""

    def keep(self, node: Apply, inputs: list[Variable], in_body: bool = False) -> Sequence[Variable]:
        inner = None if isinstance(node.op, OpFromGraph) else compat.inner_graph(node.op)
        if inner is None or not holds_ofg_op(inner):
            return super().keep(node, inputs, in_body)
        fgraph = inner.unfreeze()
        _open_ops(fgraph)
        return rebuild_node(node, inputs, compat.with_inner_graph(node.op, fgraph))


def _copy_overwritten_results(fgraph: FunctionGraph) -> None:
    """A call's result is its own, and may be overwritten. Once the call is opened, it could be an argument."""
    for node in [node for node in fgraph.apply_nodes if node.op.destroy_map]:
        for position in {position for positions in node.op.destroy_map.values() for position in positions}:
            if isinstance(alias_root(node.inputs[position]).owner_op, OpFromGraph):
                copied = deep_copy_op.make_node(node.inputs[position]).out
                fgraph.change_node_input(node, position, copied, reason="ofg_inline")


def _open_ops(fgraph: FunctionGraph) -> None:
    _copy_overwritten_results(fgraph)
    outputs, repeated = fgraph.outputs, repeated_ops(fgraph.apply_nodes)
    if repeated:
        outputs = _Inliner(lambda op: _should_inline(op) and op not in repeated).expand(outputs)
        outputs = _keep_safe_calls(outputs, repeated)
    replace_outputs(fgraph, _Inliner(_should_inline).expand(outputs), reason="ofg_inline")


def _keep_safe_calls(outputs: list[Variable], repeated: set[OpFromGraph]) -> list[Variable]:
    nodes = list(toposort(outputs))
    safe, twins = safe_to_keep(nodes, repeated), {op: copy(op) for op in repeated}
    for twin in twins.values():
        twin.inline = False

    def remake(node: Apply, inputs: list[Variable]) -> list[Variable]:
        return rebuild_node(node, inputs, twins[node.op]) if node in safe else copy_if_changed(node, inputs)

    return replay(nodes, outputs, {}, remake)


def _note_ops(state: compilation.Compilation, fgraph: FunctionGraph) -> None:
    ops = dict.fromkeys(node.op for node in fgraph.toposort() if isinstance(node.op, OpFromGraph))
    for op in ops:
        state.note_opened(op.name or "", op.body)


class InlineOps(GraphRewriter):
    def apply(self, fgraph: FunctionGraph) -> None:
        if holds_ofg_op(fgraph):
            _note_ops(compilation.begin(fgraph), fgraph)
            _open_ops(fgraph)
        elif is_enabled():
            compilation.begin(fgraph)


# Only compiling includes `minimum_compile`. PyMC rewrites graphs before it takes their gradient, and
# opening an op there would lose its rules.
register_pass("ofg_inline", InlineOps(), "minimum_compile")
