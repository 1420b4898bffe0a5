"""Rewrites that reuse a costly result. Torch's autograd gets these for free, by saving what it computed."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.tensor.math import Max
from pytensor.tensor.special import LogSoftmax, Softmax
from pytensor.tensor.type import float_dtypes

from ofg.gradients.softmax import Weights


@node_rewriter([Softmax])
def share_softmax(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    for sibling, _ in fgraph.clients[node.inputs[0]]:
        if isinstance(sibling.op, LogSoftmax) and sibling.op.axis == node.op.axis:
            return [pt.exp(sibling.outputs[0])]
    return inline_ofg_node(node) if _is_shifted(fgraph, node.inputs[0]) else None


def _is_shifted(fgraph: FunctionGraph, x: Variable) -> bool:
    """By its maximum, as in a logsumexp, which is written out by now."""
    readers = [reader.op for reader, _ in fgraph.clients[x]]
    return pt.sub in readers and any(isinstance(reader, Max) for reader in readers)


@node_rewriter([Weights])
def share_weights(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    x: Any = node.inputs[0]
    if _is_shifted(fgraph, x) or x.dtype not in float_dtypes:
        return inline_ofg_node(node)
    # With nothing to share, Torch's own softmax takes fewer passes.
    weights = Softmax(axis=node.op.axis)(pt.minimum(x, np.finfo(x.dtype).max))
    return [pt.switch(pt.eq(x, -np.inf), 0, weights)]


@node_rewriter([pt.true_div])
def share_quotient(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """`(a * b) / c` as `(a / c) * b`, where another quotient by `c` also has the factor `a`."""
    (numerator, denominator), (result,) = node.inputs, node.outputs
    siblings = [other for other, position in fgraph.clients[denominator] if position == 1 and other.op == pt.true_div]
    elsewhere = {factor for other in siblings if other is not node for factor in _factors(other.inputs[0])}
    factors = _factors(numerator)
    for factor in factors if len(factors) > 1 else ():
        if factor in elsewhere and factor.type.in_same_class(result.type):
            factors.remove(factor)
            return [pt.mul(factor / denominator, *factors)]
    return None


def _factors(variable: Variable) -> list[Any]:
    return list(variable.owner.inputs) if variable.owner_op == pt.mul else [variable]
