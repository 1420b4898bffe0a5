"""Reverse mode over any graph, and the transposition that turns one mode into the other."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial, reduce
from operator import or_
from typing import Any

from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.type import Type
from pytensor.graph.utils import MethodNotDefined
from pytensor.scalar import Switch
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.type import DenseTensorType, complex_dtypes, discrete_dtypes, float_dtypes

from ofg import compat
from ofg.autodiff import exact_zeros
from ofg.autodiff.exact_zeros import Term
from ofg.autodiff.links import (
    Links,
    Table,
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
from ofg.autodiff.masks import ALWAYS, only_uniform
from ofg.autodiff.patterns import MENDS, steps
from ofg.autodiff.slopes import Sources, slope
from ofg.graph.rebuilding import (
    brief,
    cast_term,
    core_op,
    dtype_of,
    is_sparse,
    is_stock,
    is_zeros,
    source_line,
    substitute,
    term_placeholder,
    zero_term,
)
from ofg.graph.templates import from_node_template

type Shared = Sequence[int] | None
type LinearMap = Callable[[list[Variable]], Sequence[Variable]]


class RuleError(TypeError, ValueError):
    """A derivative rule has the wrong form, or returned the wrong thing. The message names the rule and its line.

    Examples
    --------
    >>> import ofg
    >>> import pytensor.tensor as pt
    >>> double = ofg.op(lambda x: 2 * x)
    >>> rule = double.pullback(lambda inputs, outputs, cotangents: [*cotangents, *cotangents])
    >>> x = pt.dscalar()
    >>> ofg.vjp(double(x), x, 1.0)
    Traceback (most recent call last):
    ofg.autodiff.reverse.RuleError: The pullback...
    """


def exact_table(node: Apply) -> Table | None:
    """The links of each output, if the op is one of ours and so knows them."""
    return getattr(node.op, "link_table", None)


def possible_links(node: Apply) -> list[int]:
    """For each output, a mask of the inputs that the op does not declare disconnected."""
    if (table := exact_table(node)) is not None:
        return [links.mask for links in table]
    if not hasattr(core_op(node) if type(node.op) is Elemwise else node.op, "connection_pattern"):
        return [(1 << len(node.inputs)) - 1] * len(node.outputs)
    rows = node.op.connection_pattern(node)
    return [mask_of(row[output] for row in rows) for output in range(len(node.outputs))]


class Activity:
    """The steps that carry a derivative from `wrt` to `outputs`, and which of `wrt` move each variable on the way.

    `shared` has a mask for each of `wrt`. Two with a bit in common may move together. By default none do.
    """

    def __init__(
        self,
        outputs: Iterable[Variable],
        wrt: Sequence[Variable],
        stop: Iterable[Variable],
        shared: Shared,
        finite: Iterable[Variable] = (),
    ) -> None:
        self.path, self.sources = list[Apply](), Sources(finite)
        for position, variable in enumerate(wrt):
            self.sources[variable] = self.sources.get(variable, 0) | (shared[position] if shared else 1 << position)
        for node in steps(outputs, wrt, stop, opens_calls=True):
            if not (reached := mask_of(variable in self.sources for variable in node.inputs)):
                continue
            links = [(output, mask & reached) for output, mask in zip(node.outputs, possible_links(node), strict=True)]
            for output, mask in (link for link in links if link[1]):
                moving = () if dtype_of(output) in discrete_dtypes else positions(mask)
                self.sources[output] = reduce(
                    or_, (self.sources[node.inputs[i]] for i in moving), self.sources.get(output, 0)
                )
            self.sources.note_finite(node)
            self.path += [node] * any(mask for _, mask in links)

    def of_inputs(self, node: Apply) -> list[int]:
        return [self.sources.get(variable, 0) for variable in node.inputs]


def backpropagate(
    seeds: Iterable[tuple[Variable, Variable]],
    wrt: Sequence[Variable],
    stop: Iterable[Variable] = (),
    shared: Shared = None,
    finite: Iterable[Variable] = (),
) -> list[Variable]:
    """The cotangents of `wrt`, given pairs of an output and its cotangent.

    Outputs may repeat or depend on one another. Nothing above `stop` is visited. Those of `wrt` that are known
    to be `finite` need no tests for infinity.
    """
    absent = Term(disconnected())
    totals: dict[Variable, Term] = {}
    for output, cotangent in seeds:
        if not is_disconnected(cotangent):
            totals[output] = exact_zeros.add(totals.get(output, absent), Term(cotangent), output)
    activity = Activity(totals, wrt, stop, shared, finite)
    for node in reversed(activity.path):
        terms = _pulled_back(node, [totals.get(output, absent) for output in node.outputs], activity)
        for variable, term in zip(node.inputs, terms, strict=True):
            if variable in activity.sources:
                totals[variable] = exact_zeros.add(totals.get(variable, absent), term, variable)
    return [totals.get(variable, absent).value(variable) for variable in wrt]


def has_slopes(node: Apply) -> bool:
    """Whether the node's derivative is a slope for each input, which `slopes` knows about."""
    is_known = isinstance(node.op, IfElse) or (type(node.op) is Elemwise and is_stock(node.op.scalar_op))
    output = node.outputs[0].type
    is_real = isinstance(output, DenseTensorType) and output.dtype in float_dtypes
    return (
        is_known and is_real and len(node.outputs) == 1 and not any(dtype_of(v) in complex_dtypes for v in node.inputs)
    )


def goes_by_types(op: Any) -> bool:
    """Whether the op's derivative depends only on the types of its operands, and so can be a template."""
    if type(op) is Elemwise:
        return is_stock(op.scalar_op)
    core = op.core_op if type(op) is Blockwise else op
    is_linalg = type(core).__module__.startswith("pytensor.tensor.linalg") and not hasattr(core, "input_types")
    return is_linalg or type(core) in (DimShuffle, Sum, Dot)


def unsummed_pullback(node: Apply, cotangent: Variable, wanted: int) -> list[Variable]:
    """For a node that `has_slopes`, in the `wanted` inputs. A switch's terms are left for their masks to zero."""
    cotangent, wanted = cast_term(cotangent, node.outputs[0]), wanted & possible_links(node)[0]
    if isinstance(node.op, IfElse):
        return node_pullback(node, [cotangent])
    return _guarded(node, lambda: from_node_template(_mended_pullback, node, [cotangent], wanted=wanted))


def _mended_pullback(node: Any, cotangents: list[Variable]) -> list[Variable]:
    op, inputs, (cotangent,) = node.op, node.inputs, cotangents
    terms = compat.unsummed_pullback(node, cotangent)
    if (mend := MENDS.get(type(op.scalar_op))) and any(map(is_live, terms)):
        terms = mend(op.scalar_op, inputs, cotangent, terms)
    if isinstance(op.scalar_op, Switch):
        terms[1:] = [cotangent.astype(term.dtype) for term in terms[1:]]  # type: ignore[attr-defined]
    return terms


def _pulled_back(node: Apply, seeds: Sequence[Term], activity: Activity) -> list[Term]:
    if not (has_slopes(node) and is_live(seeds[0].raw)):
        linear = partial(node_pullback, node, shared=activity.of_inputs(node))
        terms = exact_zeros.through(node, seeds, linear, is_forward=False)
    else:
        (seed,), (output,), terms = seeds, node.outputs, []
        if isinstance(node.op, IfElse):  # whose branches may differ in shape
            seed = seed.applied(output, only_uniform(seed.pending, False)).only(lambda c: c.is_uniform)
        active = mask_of(variable in activity.sources for variable in node.inputs)
        for position, raw in enumerate(unsummed_pullback(node, seed.raw, active)):
            if not active >> position & 1:
                terms.append(Term(raw))
                continue
            term = exact_zeros.along(seed, raw, slope(node, position, activity.sources), is_forward=False)
            is_summed = isinstance(node.op, Elemwise)
            terms.append(exact_zeros.summed_like(term, node.inputs[position], output) if is_summed else term)
            terms[-1] = replace(terms[-1], pending=(ALWAYS,)) if is_live(raw) and is_zeros(raw) else terms[-1]
        return terms
    # A comparison or a count gives zeros, which no slope further up may spoil.
    is_discrete = exact_table(node) is None and all(dtype_of(output) in discrete_dtypes for output in node.outputs)
    return [Term(t.raw, (ALWAYS,)) if is_discrete and is_live(t.raw) and is_zeros(t.raw) else t for t in terms]


def node_pullback(node: Apply, cotangents: Sequence[Variable], shared: Shared = None) -> list[Variable]:
    """One node's pullback, for any mix of terms. A failure becomes a null, as it may go unused."""
    if exact_table(node) is not None:
        return node.op.pullback(node.inputs, node.outputs, cotangents, shared)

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

    def pullback() -> list[Variable]:
        try:
            if goes_by_types(node.op):
                return from_node_template(_own_pullback, node, cotangents)
            return _own_pullback(node, cotangents)
        except NotImplementedError as missing:
            return _transposed_pushforward(node, cotangents, missing)

    return _guarded(node, pullback)


def _own_pullback(node: Apply, cotangents: list[Variable]) -> list[Variable]:
    return node.op.pullback(list(node.inputs), node.outputs, cotangents)


def _guarded(node: Apply, pullback: Callable[[], list[Variable]]) -> list[Variable]:
    try:
        terms = pullback()
    except RuleError:
        raise
    except MethodNotDefined:  # whose text is a tuple of classes
        terms = [null("It has no pullback.")] * len(node.inputs)
    except Exception as error:
        terms = [null(f"{type(error).__name__}: {error}")] * len(node.inputs)
    absent = disconnected() if None in terms else None
    return [absent if term is None else blame(node, why_null(term)) if is_null(term) else term for term in terms]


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
    for op in (node.op, core_op(node)):  # which stock's own reasons print
        reason = reason.replace(str(op), brief(op))
    return null(f"{brief(node.op)}{f' at {line}' if line else ''}: {reason.strip()}")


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
    results = backpropagate([(term, _stored_like(seed, term)) for term, seed in pairs], stand_ins, stop)
    # A sparse op's pullback keeps to the entries that its operand stores, and a zero stores none.
    places = {stand_ins[i]: primals[i] if is_sparse(primals[i]) else zero_term(primals[i]) for i in positions(wanted)}
    return substitute(results, places, stop)


def _stored_like(seed: Any, term: Variable) -> Variable:
    """Some pullbacks give a dense term for a sparse operand."""
    return seed.toarray() if is_sparse(seed) and not is_sparse(term) else seed


def probe(linear: LinearMap, primals: Sequence[Variable]) -> list[Links]:
    """For each argument of `linear`, the results that it reaches when it alone is live."""
    stand_ins = [term_placeholder(primal) for primal in primals]
    return [Links.of(linear(keep_terms(stand_ins, 1 << position))) for position in range(len(primals))]


def node_table(node: Apply) -> Table:
    """The links of each output. A stock op declares no nulls, so its pullback is tried out."""
    if (table := exact_table(node)) is not None:
        return table
    if goes_by_types(node.op) and (table := _table_by_types(node.op, *[variable.type for variable in node.inputs])):
        return table
    table = probe(partial(node_pullback, node), node.outputs)
    return _forward_table(node) or table if any(links.nulls for links in table) else table


@lru_cache(maxsize=4096)
def _table_by_types(op: Any, *types: Type) -> Table | None:
    """None if a link is null, as its reason names a line."""
    node = op.make_node(*(type_() for type_ in types))
    table = probe(partial(node_pullback, node), node.outputs)
    return None if any(links.nulls for links in table) else table


def _forward_table(node: Apply) -> Table | None:
    """For an op with only a forward rule. That may be a black box, which has no transpose."""
    if any(getattr(type(node.op), name) is not getattr(Op, name) for name in ("pullback", "L_op", "grad")):
        return None
    tangents = [term_placeholder(variable) if dtype_of(variable) else disconnected() for variable in node.inputs]
    try:
        terms = node.op.pushforward(list(node.inputs), node.outputs, tangents)
    except NotImplementedError:
        return None
    if any(map(is_null, terms)):
        return None
    return [Links(mask if is_live(term) else 0) for mask, term in zip(possible_links(node), terms, strict=True)]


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
