"""Reverse mode over any graph, and the transposition that turns one mode into the other."""

from collections.abc import Callable, Iterable, Sequence

from pytensor.graph.basic import Apply, Variable

from ofg.autodiff.links import (
    Links,
    Table,
    add_terms,
    disconnected,
    is_disconnected,
    is_live,
    is_null,
    keep_terms,
    mask_of,
    null,
    positions,
    why_null,
)
from ofg.autodiff.patterns import steps
from ofg.graph.rebuilding import cast_term, dtype_of, source_line, substitute, term_placeholder, zero_term

type LinearMap = Callable[[list[Variable]], Sequence[Variable]]


class RuleError(TypeError, ValueError):
    """A custom derivative rule has the wrong form, or returned the wrong thing."""


def exact_table(node: Apply) -> Table | None:
    """The links of each output, if the op is one of ours and so knows them."""
    return getattr(node.op, "link_table", None)


def possible_links(node: Apply) -> list[int]:
    """For each output, a mask of the inputs that the op does not declare disconnected."""
    if (table := exact_table(node)) is not None:
        return [links.mask for links in table]
    if not hasattr(node.op, "connection_pattern"):
        return [(1 << len(node.inputs)) - 1] * len(node.outputs)
    rows = node.op.connection_pattern(node)
    return [mask_of(row[output] for row in rows) for output in range(len(node.outputs))]


def backpropagate(
    seeds: Iterable[tuple[Variable, Variable]], wrt: Sequence[Variable], stop: Iterable[Variable] = ()
) -> list[Variable]:
    """The cotangents of `wrt`, given pairs of an output and its cotangent.

    Outputs may repeat or depend on one another. Nothing above `stop` is visited.
    """
    absent = disconnected()
    totals: dict[Variable, Variable] = {}
    for output, cotangent in seeds:
        if not is_disconnected(cotangent):
            totals[output] = add_terms(totals.get(output, absent), cotangent)

    active, path = set(wrt), []
    for node in steps(totals, wrt, stop):
        if reached := mask_of(variable in active for variable in node.inputs):
            masks = possible_links(node)
            if linked := [output for output, mask in zip(node.outputs, masks, strict=True) if mask & reached]:
                active.update(linked)
                path.append(node)

    for node in reversed(path):
        terms = node_pullback(node, [totals.get(output, absent) for output in node.outputs])
        for variable, term in zip(node.inputs, terms, strict=True):
            if variable in active:
                totals[variable] = add_terms(totals.get(variable, absent), term)
    return [totals.get(variable, absent) for variable in wrt]


def node_pullback(node: Apply, cotangents: Sequence[Variable]) -> list[Variable]:
    """One node's pullback, for any mix of terms. A failure becomes a null, as it may go unused."""
    if exact_table(node) is not None:
        return node.op.pullback(node.inputs, node.outputs, cotangents)

    masks = possible_links(node)
    live, linked = mask_of(map(is_live, cotangents)), 0
    for output in positions(live):
        linked |= masks[output]
    terms = [disconnected()] * len(node.inputs)
    if linked:
        terms = keep_terms(_stock_pullback(node, keep_terms(cotangents, live)), linked)
    for mask, cotangent in zip(masks, cotangents, strict=True):
        if is_null(cotangent):
            for position in positions(mask):
                terms[position] = cotangent
    return terms


def _stock_pullback(node: Apply, cotangents: Sequence[Variable]) -> list[Variable]:
    cotangents = [cast_term(term, output) for term, output in zip(cotangents, node.outputs, strict=True)]
    try:
        try:
            terms = node.op.pullback(list(node.inputs), node.outputs, cotangents)
        except NotImplementedError as missing:
            terms = _transposed_pushforward(node, cotangents, missing)
    except RuleError:
        raise
    except Exception as error:
        terms = [null(f"{type(error).__name__}: {error}")] * len(node.inputs)
    return [blame(node, why_null(term)) if is_null(term) else term for term in terms]


def _transposed_pushforward(node: Apply, cotangents: Sequence[Variable], missing: Exception) -> list[Variable]:
    def pushforward(tangents: list[Variable]) -> list[Variable]:
        return node.op.pushforward(list(node.inputs), node.outputs, tangents)

    try:
        return transpose(pushforward, node.inputs, cotangents, stop=node.outputs)
    except NotImplementedError:
        raise missing from None


def blame(node: Apply, reason: str) -> Variable:
    """A null that names the op, and the line of the user's code, that it comes from."""
    line = source_line(node.outputs[0])
    return null(f"{node.op}{f' at {line}' if line else ''}: {reason.strip()}")


def transpose(
    linear: LinearMap,
    primals: Sequence[Variable],
    seeds: Sequence[Variable],
    wanted: int = -1,
    stop: Iterable[Variable] = (),
) -> list[Variable]:
    """Apply the transpose of `linear`, whose arguments are terms of `primals`, to `seeds`.

    The transpose of a linear map is its pullback, taken anywhere; we take it at zero. Only the results
    in the mask `wanted` are built.
    """
    wanted &= mask_of(map(dtype_of, primals))
    stand_ins = keep_terms([term_placeholder(primal) for primal in primals], wanted)
    pairs = [pair for pair in zip(linear(stand_ins), seeds, strict=True) if not any(map(is_disconnected, pair))]
    if failed := [term for term, _ in pairs if is_null(term)]:
        return keep_terms([failed[0]] * len(primals), wanted)
    stop = [*primals, *seeds, *stop]
    results = backpropagate(pairs, stand_ins, stop)
    return substitute(results, {stand_ins[i]: zero_term(primals[i]) for i in positions(wanted)}, stop)


def probe(linear: LinearMap, primals: Sequence[Variable]) -> list[Links]:
    """For each argument of `linear`, the results that it reaches when it alone is live."""
    stand_ins = [term_placeholder(primal) for primal in primals]
    return [Links.of(linear(keep_terms(stand_ins, 1 << position))) for position in range(len(primals))]


def node_table(node: Apply) -> Table:
    """The links of each output. A stock op declares no nulls, so its pullback is tried out."""
    table = exact_table(node)
    return probe(lambda cotangents: node_pullback(node, cotangents), node.outputs) if table is None else table


def graph_table(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Table:
    """The links from each of `outputs` to `inputs`."""
    unlinked = Links()
    found: dict[Variable, Links] = {}
    for position, variable in enumerate(inputs):
        found[variable] = found.get(variable, unlinked) | Links(1 << position)
    for node in steps(outputs, inputs):
        upstream = [found.get(variable, unlinked) for variable in node.inputs]
        if any(links.mask for links in upstream):
            for output, links in zip(node.outputs, node_table(node), strict=True):
                found[output] = found.get(output, unlinked) | links.compose(upstream)
    return [found.get(output, unlinked) for output in outputs]
