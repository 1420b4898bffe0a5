"""Under `ofg.enable()`, have our drivers differentiate a model's log density, and so give it our rules.

PyMC and nutpie stabilize the log density just before they call `grad`. That is where it gets its mark.
"""

from collections.abc import Sequence
from typing import Any

from pytensor.compile.mode import optdb
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import GraphRewriter, dfs_rewriter, node_rewriter
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.type import DenseTensorType, float_dtypes

from ofg import compat
from ofg.autodiff.forward import propagate
from ofg.autodiff.links import disconnected, is_disconnected, is_live
from ofg.autodiff.reverse import backpropagate
from ofg.graph.rebuilding import dtype_of, replace_outputs, zero_term
from ofg.rewriting import compilation
from ofg.rewriting.enabling import is_enabled
from ofg.rewriting.positions import register_pass


class ByOurDrivers(Op):
    """An identity on a value, whose other inputs are the roots of its graph. Its derivative goes straight to those."""

    __props__ = ()
    view_map = {0: [0]}  # noqa: RUF012

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [inputs[0].type()])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = inputs[0]

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [shapes[0]]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        is_whole = _is_whole(node.inputs)
        return [[not is_whole], *([is_whole] for _ in node.inputs[1:])]

    def pullback(self, inputs: Sequence[Variable], outputs: Any, cotangents: Sequence[Variable]) -> list[Variable]:
        value, *roots = inputs
        if not _is_whole(inputs):
            return [cotangents[0], *(disconnected() for _ in roots)]
        parameters = [root for root in roots if not isinstance(root, SharedVariable)]  # which no sampler makes infinite
        terms = backpropagate([(value, cotangents[0])], roots, finite=parameters)
        return [
            disconnected(),
            *(zero_term(v) if is_disconnected(t) else _marked(t) for v, t in zip(roots, terms, strict=True)),
        ]

    def pushforward(self, inputs: Sequence[Variable], outputs: Any, tangents: Sequence[Variable]) -> list[Variable]:
        if not _is_whole(inputs):
            return [tangents[0]]
        return [_marked(*propagate(zip(inputs[1:], tangents[1:], strict=True), inputs[:1]))]


def _roots(value: Variable) -> list[Variable]:
    return [v for v in graph_inputs([value]) if dtype_of(v) in float_dtypes and not isinstance(v, Constant)]


def _is_whole(inputs: Sequence[Variable]) -> bool:
    """Whether the roots are still roots. Once one has been replaced by a formula, this is a plain identity."""
    roots = set(inputs[1:])
    are_roots = len(roots) == len(inputs) - 1 and not any(root.owner for root in roots)
    return are_roots and roots.issuperset(_roots(inputs[0]))


def _marked(value: Variable) -> Variable:
    """A gradient is marked in turn, for the Hessian."""
    is_tensor = is_live(value) and isinstance(value.type, DenseTensorType)
    return ByOurDrivers().make_node(value, *_roots(value)).out if is_tensor and value.owner else value


class _Mark(GraphRewriter):
    def apply(self, fgraph: FunctionGraph) -> None:
        if not is_enabled() or compilation.current(fgraph) or len(fgraph.outputs) != 1:
            return
        (cost,), is_inner = fgraph.outputs, not any(variable.name for variable in fgraph.inputs)
        is_real = dtype_of(cost) in float_dtypes and not cost.type.ndim
        if is_real and not is_inner and not isinstance(cost.owner_op, ByOurDrivers):
            replace_outputs(fgraph, [_marked(fgraph.outputs[0])], reason="ofg_mark_cost")


@node_rewriter([ByOurDrivers])
def _unmark(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    return [node.inputs[0]]


compat.vectorize_node.register(ByOurDrivers, lambda op, node, value, *_: [_marked(value)])
register_pass("ofg_unmark_cost", dfs_rewriter(_unmark), "minimum_compile")
optdb["stabilize"].register("ofg_mark_cost", _Mark(), final_rewriter=True)
