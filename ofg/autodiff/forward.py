"""Forward mode over any graph.

A stock op's tangents come from transposing its pullback. Several stock forward rules lose the whole
tangent when one operand has none, and many ops have no forward rule at all.
"""

from collections.abc import Iterable, Sequence
from functools import partial

from pytensor.graph.basic import Apply, Variable

from ofg.autodiff.links import Links, add_terms, disconnected, is_disconnected, is_live, is_null, keep_terms, mask_of
from ofg.autodiff.patterns import steps
from ofg.autodiff.reverse import exact_table, node_pullback, node_table, transpose
from ofg.graph.rebuilding import cast_term, dtype_of, is_stock, zero_term


def propagate(
    seeds: Iterable[tuple[Variable, Variable]], outputs: Sequence[Variable], prefer_own_rules: bool = False
) -> list[Variable]:
    """The tangents of `outputs`, given pairs of a variable and its tangent.

    A tangent that is identically zero, such as a comparison's, comes back disconnected. Tests set
    `prefer_own_rules`, to reach the forward rules of ops that are not PyTensor's or ours.
    """
    absent = disconnected()
    totals: dict[Variable, Variable] = {}
    for variable, tangent in seeds:
        totals[variable] = add_terms(totals.get(variable, absent), tangent)
    for node in steps(outputs, totals):
        tangents = [totals.get(variable, absent) for variable in node.inputs]
        if not all(map(is_disconnected, tangents)):
            for output, term in zip(node.outputs, _node_pushforward(node, tangents, prefer_own_rules), strict=True):
                totals[output] = add_terms(totals.get(output, absent), cast_term(term, output))
    return [totals.get(output, absent) for output in outputs]


def _node_pushforward(node: Apply, tangents: Sequence[Variable], prefer_own_rules: bool) -> list[Variable]:
    if exact_table(node) is not None:
        return node.op.pushforward(node.inputs, node.outputs, tangents)
    seeds = Links.of(tangents)
    decided = [links.outcome(seeds) for links in node_table(node)]
    wanted = mask_of(term is None for term in decided)
    tangents = keep_terms(tangents, seeds.live_mask)
    terms = transpose(partial(node_pullback, node), node.outputs, tangents, wanted, stop=node.inputs)
    if any(map(is_null, terms)) or (prefer_own_rules and not is_stock(node.op)):
        terms = _own_pushforward(node, tangents) or terms
    return [term if known is None else known for known, term in zip(decided, terms, strict=True)]


def _own_pushforward(node: Apply, tangents: Sequence[Variable]) -> list[Variable] | None:
    """The op's own forward rule, which serves when its pullback cannot itself be differentiated."""
    filled = [
        tangent if is_live(tangent) or dtype_of(variable) is None else zero_term(variable)
        for variable, tangent in zip(node.inputs, tangents, strict=True)
    ]
    try:
        return node.op.pushforward(list(node.inputs), node.outputs, filled)
    except NotImplementedError:
        return None
