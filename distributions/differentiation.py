"""Under `ofg.enable()`, have our drivers differentiate a model's log density, and so give it our rules.

PyMC and nutpie stabilize the log density just before they call `grad`. That is where it gets its mark.
Variational inference rewrites nothing, so each variable's term has a mark too, until a rewrite would meet it.
"""

from collections.abc import Sequence
from typing import Any

from pymc.logprob.rewriting import logprob_rewrites_db
from pytensor.compile.mode import optdb
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter, dfs_rewriter, node_rewriter
from pytensor.graph.traversal import ancestors
from pytensor.tensor.type import DenseTensorType, float_dtypes

from ofg import compat
from ofg.autodiff.forward import propagate
from ofg.autodiff.links import disconnected, is_disconnected, is_live
from ofg.autodiff.overlap import roots_of
from ofg.autodiff.reverse import backpropagate
from ofg.graph.marks import Mark
from ofg.graph.rebuilding import dtype_of, replace_outputs, zero_term
from ofg.rewriting import compilation
from ofg.rewriting.enabling import is_enabled
from ofg.rewriting.positions import register_pass


class ByOurDrivers(Mark):
    """An identity on a value, whose other inputs are the roots of its graph. Its derivative goes straight to those."""

    __props__ = ()

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        is_whole = _is_whole(node.inputs)
        return [[not is_whole], *([is_whole] for _ in node.inputs[1:])]

    def pullback(self, inputs: Sequence[Variable], outputs: Any, cotangents: Sequence[Variable]) -> list[Variable]:
        value, *roots = inputs
        if not _is_whole(inputs):
            return [cotangents[0], *(disconnected() for _ in roots)]
        parameters = [root for root in roots if not isinstance(root, SharedVariable)]  # which no sampler makes infinite
        terms = backpropagate([(value, cotangents[0])], roots, roots, roots_of(roots), parameters)
        return [
            disconnected(),
            *(zero_term(v) if is_disconnected(t) else _marked(t) for v, t in zip(roots, terms, strict=True)),
        ]

    def pushforward(self, inputs: Sequence[Variable], outputs: Any, tangents: Sequence[Variable]) -> list[Variable]:
        if not _is_whole(inputs):
            return [tangents[0]]
        value, *roots = inputs
        return [_marked(*propagate(zip(roots, tangents[1:], strict=True), [value], roots, roots_of(roots)))]


def _roots(value: Variable, known: Sequence[Variable] = ()) -> list[Variable]:
    found = ancestors([value], known)
    return [v for v in found if not v.owner and dtype_of(v) in float_dtypes and not isinstance(v, Constant)]


def _is_whole(inputs: Sequence[Variable]) -> bool:
    """Whether every path to the value starts at one of the others. If not, this is a plain identity."""
    value, *roots = inputs
    return len(set(roots)) == len(roots) and set(roots).issuperset(_roots(value, roots))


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


class _MarkTerms(GraphRewriter):
    def apply(self, fgraph: FunctionGraph) -> None:
        is_of_model = all((term.name or "").endswith("_logprob") for term in fgraph.outputs)
        # Named dimensions have no derivatives until they are rewritten.
        if is_enabled() and is_of_model and not any(hasattr(v.type, "dims") for v in fgraph.variables):
            terms = [_marked(term) for term in fgraph.outputs]
            for term, old in zip(terms, fgraph.outputs, strict=True):
                term.name = old.name
            replace_outputs(fgraph, terms, reason="ofg_mark_terms")


@node_rewriter([ByOurDrivers])
def _unmark(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    return [node.inputs[0]]


compat.vectorize_node.register(ByOurDrivers, lambda op, node, value, *_: [_marked(value)])
register_pass("ofg_unmark_cost", dfs_rewriter(_unmark), "minimum_compile", "jax")
optdb["canonicalize"].register("ofg_unmark_terms", _unmark, "fast_run")
logprob_rewrites_db.register("ofg_mark_terms", _MarkTerms(), "cleanup", position="last")
optdb["stabilize"].register("ofg_mark_cost", _Mark(), final_rewriter=True)
