"""Forward mode over any graph.

A stock op's tangents come from transposing its pullback. Several stock forward rules lose the whole
tangent when one operand has none, and many ops have no forward rule at all.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pytensor.tensor as pt
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Variable

from ofg.autodiff import exact_zeros
from ofg.autodiff.exact_zeros import Term
from ofg.autodiff.links import Links, disconnected, is_disconnected, is_live, is_null, keep_terms, mask_of
from ofg.autodiff.reverse import (
    Activity,
    Shared,
    exact_table,
    goes_by_types,
    has_slopes,
    node_pullback,
    node_table,
    transpose,
    unsummed_pullback,
)
from ofg.autodiff.slopes import slope
from ofg.graph.rebuilding import cast_term, dtype_of, is_stock, is_zeros, zero_term
from ofg.graph.templates import from_node_template


def propagate(
    seeds: Iterable[tuple[Variable, Variable]],
    outputs: Sequence[Variable],
    stop: Iterable[Variable] = (),
    shared: Shared = None,
    prefer_own_rules: bool = False,
) -> list[Variable]:
    """The tangents of `outputs`, given pairs of a variable and its tangent.

    A tangent that is identically zero, such as a comparison's, comes back disconnected. Tests set
    `prefer_own_rules`, to reach the forward rules of ops that are not PyTensor's or ours.
    """
    absent, seeds = Term(disconnected()), list(seeds)
    totals: dict[Variable, Term] = {}
    for variable, tangent in seeds:
        totals[variable] = exact_zeros.add(totals.get(variable, absent), Term(tangent), variable)
    activity = Activity(outputs, [variable for variable, _ in seeds], stop, shared)
    for node in activity.path:
        tangents = [totals.get(variable, absent) for variable in node.inputs]
        if all(is_disconnected(tangent.raw) for tangent in tangents):
            continue
        terms = _by_slopes(node, tangents, activity) if has_slopes(node) else None
        if terms is None:
            linear = partial(_node_pushforward, node, activity.of_inputs(node), prefer_own_rules)
            terms = exact_zeros.through(node, tangents, linear, is_forward=True)
        for output, term in zip(node.outputs, terms, strict=True):
            term = replace(term, raw=cast_term(term.raw, output))
            totals[output] = exact_zeros.add(totals.get(output, absent), term, output)
    return [totals.get(output, absent).value(output) for output in outputs]


def _by_slopes(node: Apply, tangents: Sequence[Term], activity: Activity) -> list[Term] | None:
    """An elementwise op's Jacobian is diagonal, so each term of its pullback is its own transpose."""
    if isinstance(node.op, IfElse) or any(is_null(tangent.raw) for tangent in tangents):
        return None
    output: Any = node.outputs[0]
    total = Term(disconnected())
    for position, tangent in enumerate(tangents):
        if is_disconnected(tangent.raw):
            continue
        product = unsummed_pullback(node, tangent.raw, 1 << position)[position]
        if is_null(product):
            return None
        if is_disconnected(product) or (is_zeros(product) and not is_zeros(tangent.raw)):
            continue
        term = exact_zeros.along(tangent, product, slope(node, position, activity.sources), is_forward=True)
        total = exact_zeros.add(total, term, output)
    if is_live(total.raw) and total.raw.type.broadcastable != output.type.broadcastable:
        total = replace(total, raw=pt.second(output, total.raw))
    return [total]


def _node_pushforward(
    node: Apply, shared: Shared, prefer_own_rules: bool, tangents: Sequence[Variable]
) -> list[Variable]:
    if exact_table(node) is not None:
        return node.op.pushforward(node.inputs, node.outputs, tangents, shared)
    seeds = Links.of(tangents)
    decided = [links.outcome(seeds) for links in node_table(node)]
    wanted = mask_of(term is None for term in decided)
    tangents = keep_terms(tangents, seeds.live_mask)
    terms = from_node_template(_transposed, node, tangents, wanted) if goes_by_types(node.op) else None
    if terms is None or any(map(is_null, terms)):  # whose reason names a line
        terms = _transposed(node, tangents, wanted)
    if any(map(is_null, terms)) or (prefer_own_rules and not is_stock(node.op)):
        terms = _own_pushforward(node, tangents) or terms
    return [term if known is None else known for known, term in zip(decided, terms, strict=True)]


def _transposed(node: Apply, tangents: Sequence[Variable], wanted: int) -> list[Variable]:
    return transpose(partial(node_pullback, node), node.outputs, tangents, wanted, stop=node.inputs)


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
