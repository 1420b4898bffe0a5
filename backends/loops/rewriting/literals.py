"""Simplify what folding or splitting the data has brought together, as stock would have, had it met that."""

from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.tensor.elemwise import DimShuffle

from ofg import compat
from ofg.backends.loops.lowering.fusible import is_literal


def _literal(variable: Any) -> Any:
    while isinstance(variable.owner_op, DimShuffle):
        variable = variable.owner.inputs[0]
    return variable.data.flat[0] if is_literal(variable) else None


def _if_alike(node: Apply, result: Variable) -> list[Variable] | None:
    """A length that is not static may have been checked by the node."""
    return [result] if result.type == node.outputs[0].type and None not in result.type.shape else None


@node_rewriter([pt.switch])
def _settled_switch(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    condition = _literal(node.inputs[0])
    return None if condition is None else _if_alike(node, node.inputs[1 if condition else 2])


@node_rewriter([pt.mul])
def _without_ones(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    factors = [factor for factor in node.inputs if _literal(factor) != 1]
    if not 0 < len(factors) < len(node.inputs):
        return None
    return _if_alike(node, pt.mul(*factors) if len(factors) > 1 else factors[0])


@node_rewriter([pt.log])
def _log_of_exp(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """As of a scale with a log link, which a selection of rows had stood between."""
    argument, shuffles = node.inputs[0], []
    while isinstance(argument.owner_op, DimShuffle):
        shuffles.append(argument.owner.op)
        argument = argument.owner.inputs[0]
    if argument.owner_op != pt.exp:
        return None
    result = argument.owner.inputs[0]
    for shuffle in reversed(shuffles):
        result = shuffle(result)
    return _if_alike(node, result)


def simplify(fgraph: FunctionGraph) -> None:
    in2out(_settled_switch, _without_ones, _log_of_exp).rewrite(fgraph)
    compat.merge(fgraph)
