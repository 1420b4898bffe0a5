"""Ops that mean the same at every rank, and so can be called on arguments of a higher one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import DimShuffle

from ofg.composite.batching import batched_node, core_for
from ofg.graph.body import Body
from ofg.graph.rebuilding import copy_node, placeholder, rebuild_node
from ofg.graph.vectorizing import batch_rank


def node_at_higher_rank(op: Any, arguments: Sequence[Variable]) -> Apply:
    """A call of an elementwise op whose arguments broadcast against each other, as they would inline."""
    inputs = op.body.inputs
    rank = max(getattr(variable.type, "ndim", 0) for variable in [*inputs, *op.body.outputs])
    extra = list(map(batch_rank, arguments, inputs, strict=True))
    if all(own.type.ndim == rank for own, count in zip(inputs, extra, strict=True) if count):
        return batched_node(op, arguments)
    # The new axes of an input of lower rank line up with the other inputs' own, so they are no batch.
    if op.definition.rules or op.definition.core or op.has_own_derivatives:
        raise TypeError(
            f"The rules of {op} are written for inputs of ranks {[own.type.ndim for own in inputs]}, and do not say "
            f"how to differentiate it at ranks {[given.type.ndim for given in arguments]}. Use @ofg.op, which "
            "traces them again, or vectorize_graph, for which the new axes are a batch."
        )
    arguments = [op.adapt(i, *pair) for i, pair in enumerate(zip(arguments, extra, strict=True))]
    inputs = list(map(placeholder, arguments))
    body = Body(inputs, core_for(op, arguments).body.bind(inputs, at_any_rank))
    return op.redefined(replace(op.definition, body=body)).make_node(*arguments)


def at_any_rank(node: Apply, inputs: list[Any]) -> Sequence[Variable]:
    """Remake an elementwise node on inputs of a higher rank."""
    if not any(map(batch_rank, inputs, node.inputs, strict=True)):
        return copy_node(node, inputs)
    if isinstance(node.op, DimShuffle):
        return [pt.atleast_Nd(inputs[0], n=node.outputs[0].type.ndim)]
    if isinstance(node.op, CheckAndRaise):
        conditions = [pt.all(condition) for condition in inputs[1:]]
        return rebuild_node(node, [inputs[0], *conditions])
    return rebuild_node(node, inputs)
