"""`vjp` and `jvp`: derivative products of any graph."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors, toposort

from ofg.autodiff.forward import propagate
from ofg.autodiff.links import Links, disconnected, is_disconnected, is_live, is_null, why_null
from ofg.autodiff.reverse import backpropagate, graph_table
from ofg.graph.body import HasBody
from ofg.graph.generators import with_next_generators
from ofg.graph.rebuilding import cast_term, dtype_of, shapes_conflict, term_dtype, zero_term

type Variables = Variable | Sequence[Variable]
type IfDisconnected = Literal["zero", "none", "disconnected"]
type IfNull = Literal["raise", "return"]


def vjp(
    outputs: Variables,
    wrt: Variables,
    cotangents: Any,
    *,
    return_disconnected: IfDisconnected = "zero",
    null_gradients: IfNull = "raise",
) -> Any:
    """The cotangents of `wrt`, given one for each output: the vector-Jacobian product.

    Outputs may repeat and depend on each other. The result has the form of `wrt`: a variable, a list or a
    tuple. A cotangent may be None, for none. The two options are those of `pytensor.grad`.
    """
    seeds = _seeds(outputs, cotangents, "output", "cotangent")
    targets = _variables(wrt, "wrt")
    terms = list(map(cast_term, backpropagate(seeds, targets), targets, strict=True))
    terms = _enclosed(terms, [*(v for pair in seeds for v in pair), *targets])
    return _deliver(terms, wrt, return_disconnected, null_gradients)


def jvp(
    outputs: Variables,
    wrt: Variables,
    tangents: Any,
    *,
    return_disconnected: IfDisconnected = "zero",
    null_gradients: IfNull = "raise",
) -> Any:
    """The tangents of `outputs`, given one for each of `wrt`: the Jacobian-vector product.

    The result has the form of `outputs`. Otherwise this is as `vjp`.
    """
    seeds = _seeds(wrt, tangents, "wrt", "tangent")
    targets = _variables(outputs, "outputs")
    terms = propagate(seeds, targets)
    # Forward mode drops a tangent that is identically zero, yet its link is connected, and may be null.
    state = Links.of([tangent for _, tangent in seeds])
    for position, links in enumerate(graph_table([variable for variable, _ in seeds], targets)):
        if (decided := links.outcome(state)) is not None:
            terms[position] = decided
        elif is_disconnected(terms[position]):
            terms[position] = zero_term(targets[position])
    terms = _enclosed(terms, [*(v for pair in seeds for v in pair), *targets])
    return _deliver(terms, outputs, return_disconnected, null_gradients)


def _enclosed(terms: list[Variable], given: Sequence[Variable]) -> list[Variable]:
    """The drivers open small ops. As one op, the terms keep those bodies from stock's `grad`, and get our passes."""
    nodes = list(toposort(given))
    opened: Any = next((node.op for node in nodes if isinstance(node.op, HasBody) and node.op.is_transparent), None)
    old = {*given, *(variable for node in nodes for variable in [*node.inputs, *node.outputs])}
    new = list(dict.fromkeys(term for term in terms if term.owner and term not in old))
    if opened is None or not new:
        return terms
    inputs = [v for v in ancestors(new, old) if (v in old or not v.owner) and not isinstance(v, Constant)]
    op = opened.plain(inputs, with_next_generators(new, inputs))
    results = dict(zip(new, op.make_node(*inputs).outputs, strict=False))
    return [results.get(term, term) for term in terms]


def _variables(given: Any, name: str) -> list[Variable]:
    variables = list(given) if isinstance(given, list | tuple) else [given]
    for variable in variables:
        if not isinstance(variable, Variable):
            raise TypeError(f"{name} must be a PyTensor variable or a list of them, not {type(variable).__name__}.")
    return variables


def _seeds(primals: Variables, terms: Any, side: str, noun: str) -> list[tuple[Variable, Variable]]:
    variables = _variables(primals, side)
    if isinstance(primals, list | tuple):
        terms = terms if isinstance(terms, list | tuple) else [terms]
    elif not (isinstance(terms, list | tuple) and len(terms) == 1 and isinstance(terms[0], Variable)):
        terms = [terms]
    if len(terms) != len(variables):
        raise ValueError(f"Expected {len(variables)} {noun}(s), one for each {side}, but got {len(terms)}.")
    return [
        (primal, _seed(term, primal, f"{noun.capitalize()} {position}"))
        for position, (primal, term) in enumerate(zip(variables, terms, strict=True))
    ]


def _seed(term: Any, primal: Any, title: str) -> Variable:
    if term is None:
        return disconnected()
    if not isinstance(term, Variable):
        term = pt.constant(np.array(term, dtype=term_dtype(primal)))
    if not is_live(term):
        return term
    if dtype_of(primal) is None:
        raise TypeError(f"{title} belongs to a {primal.type}, which has no derivative.")
    shapes = [getattr(variable.type, "shape", ()) for variable in (primal, term)]
    if shapes_conflict(*shapes):
        raise ValueError(f"{title} has the wrong shape: expected {shapes[0]}, got {shapes[1]}.")
    return cast_term(term, primal)


def _deliver(terms: Sequence[Variable], primals: Variables, if_disconnected: str, if_null: str) -> Any:
    if if_disconnected not in ("zero", "none", "disconnected"):
        raise ValueError(f"return_disconnected must be 'zero', 'none' or 'disconnected', not {if_disconnected!r}.")
    if if_null not in ("raise", "return"):
        raise ValueError(f"null_gradients must be 'raise' or 'return', not {if_null!r}.")
    results: list[Variable | None] = []
    for term, primal in zip(terms, _variables(primals, ""), strict=True):
        if is_null(term) and if_null == "raise":
            raise NullTypeGradError(f"The derivative for {primal} is null. {why_null(term)}")
        if is_disconnected(term) and if_disconnected == "none":
            results.append(None)
        else:
            fill = is_disconnected(term) and if_disconnected == "zero" and dtype_of(primal)
            results.append(zero_term(primal) if fill else term)
    return type(primals)(results) if isinstance(primals, list | tuple) else results[0]
