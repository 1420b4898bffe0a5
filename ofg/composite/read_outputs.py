"""Give an output that a rule reads its whole derivative.

A rule's result is an ordinary function of the op's inputs, also where it gets at them through an output. Yet that
output's links may be cut, as those of a factor that is returned only so that the rule need not compute it again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.type import float_dtypes

from ofg.autodiff.derivatives import Derivatives
from ofg.autodiff.links import disconnected, is_null, mask_of, positions
from ofg.autodiff.reverse import backpropagate
from ofg.graph.body import Body
from ofg.graph.rebuilding import copy_if_changed, dtype_of, placeholder, replay


def relink_outputs(
    parent: Any, derivatives: Derivatives, results: Sequence[Variable], op_class: type
) -> list[Variable]:
    """The terms of a derivative of `parent`, where each output that they read has the body's links for its cut ones."""
    real = mask_of(dtype_of(variable) in float_dtypes for variable in derivatives.inputs)
    cuts = [
        real & ~links.mask if dtype_of(output) in float_dtypes else 0
        for links, output in zip(derivatives.table, derivatives.outputs, strict=True)
    ]
    if not parent.definition.rules or not any(cuts):
        return list(results)
    nodes = list(toposort(results, derivatives.inputs))
    read = {variable for node in nodes for variable in node.inputs}

    def relinked(op: Any, inputs: Sequence[Variable], position: int, output: Variable) -> Variable:
        roots = [*map(placeholder, inputs), placeholder(output)]
        rule = _ThroughBody(op.body, position, cuts[position], bool(derivatives.table[position].mask))
        return op_class(roots, roots[-1:], inline=True, pullback=rule, name=f"{parent}_output")(*inputs, output)

    def remake(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        outputs = copy_if_changed(node, inputs)
        if not _is_same_function(node.op, parent):  # a rule may get an output by calling its op
            return outputs
        pairs = enumerate(zip(node.outputs, outputs, strict=True))
        return [relinked(node.op, inputs, j, new) if cuts[j] and old in read else new for j, (old, new) in pairs]

    given = {
        output: relinked(parent, derivatives.inputs, position, output)
        for position, output in enumerate(derivatives.outputs)
        if cuts[position] and output in read
    }
    return replay(nodes, results, given, remake)


def _is_same_function(op: Any, parent: Any) -> bool:
    if type(op) is not type(parent) or len(op.input_types) != len(parent.input_types):
        return False
    sources = [[rule.source for rule in each.definition.rules.values()] for each in (op, parent)]
    return len(op.output_types) == len(parent.output_types) and op.name == parent.name and sources[0] == sources[1]


@dataclass(frozen=True)
class _ThroughBody:
    """The pullback of an identity on one output, which also passes the cotangent to the inputs in the mask `cut`."""

    body: Body
    output: int
    cut: int
    is_ruled: bool  # whether the output has any link, which shows that the rule has not just ignored it

    def __call__(self, arguments: list[Variable], _: list[Variable], cotangents: list[Variable]) -> list[Variable]:
        inputs, terms = arguments[:-1], [disconnected()] * (len(arguments) - 1)
        seed = self.body.bind(inputs)[self.output], cotangents[0]
        found = backpropagate([seed], [inputs[i] for i in positions(self.cut)])
        for position, term in zip(positions(self.cut), found, strict=True):
            # Where the body has no derivative, a rule that says that there is no dependence is believed.
            if not (self.is_ruled and is_null(term)):
                terms[position] = term
        return [*terms, cotangents[0]]
