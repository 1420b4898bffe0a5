"""`vjp` and `jvp`: derivative products of any graph."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor import TensorLike, TensorVariable

from ofg.autodiff.forward import propagate
from ofg.autodiff.links import Links, disconnected, is_disconnected, is_live, is_null, why_null
from ofg.autodiff.reverse import backpropagate, graph_table
from ofg.graph.body import HasBody
from ofg.graph.generators import with_next_generators
from ofg.graph.rebuilding import cast_term, dtype_of, shapes_conflict, term_dtype, zero_term

type Variables = Variable | Sequence[Variable]
type Seeds = TensorLike | Sequence[TensorLike | None] | None
type IfDisconnected = Literal["zero", "none", "disconnected"]
type IfNull = Literal["raise", "return"]


@overload
def vjp(
    outputs: Variables,
    wrt: Variable,
    cotangents: Seeds,
    *,
    return_disconnected: Literal["zero", "disconnected"] = "zero",
    null_gradients: IfNull = "raise",
) -> TensorVariable: ...
@overload
def vjp(
    outputs: Variables,
    wrt: Sequence[Variable],
    cotangents: Seeds,
    *,
    return_disconnected: Literal["zero", "disconnected"] = "zero",
    null_gradients: IfNull = "raise",
) -> Sequence[TensorVariable]: ...
@overload
def vjp(
    outputs: Variables,
    wrt: Variable,
    cotangents: Seeds,
    *,
    return_disconnected: IfDisconnected,
    null_gradients: IfNull = "raise",
) -> TensorVariable | None: ...
@overload
def vjp(
    outputs: Variables,
    wrt: Sequence[Variable],
    cotangents: Seeds,
    *,
    return_disconnected: IfDisconnected,
    null_gradients: IfNull = "raise",
) -> Sequence[TensorVariable | None]: ...
def vjp(
    outputs: Variables,
    wrt: Variables,
    cotangents: Seeds,
    *,
    return_disconnected: IfDisconnected = "zero",
    null_gradients: IfNull = "raise",
) -> Any:
    """Differentiate any graph in reverse mode: the vector-Jacobian product.

    Parameters
    ----------
    outputs, wrt : Variable, or list or tuple of them
        They may repeat, and depend on each other.
    cotangents : tensor_like or None, one for each output
        The gradient of some final cost in that output, or None if the cost does not use it.
    return_disconnected : {"zero", "none", "disconnected"}
        What stands for a result that no seed reaches.
    null_gradients : {"raise", "return"}
        What to do if a result is undefined or not implemented.

    Returns
    -------
    TensorVariable, or list or tuple of them
        The gradient of that cost in each of `wrt`, in its dtype.

    Examples
    --------
    >>> import ofg
    >>> import pytensor.tensor as pt
    >>> x = pt.dvector()
    >>> ofg.vjp(x**2, x, [1.0, 10.0]).eval({x: [3.0, 4.0]}).tolist()
    [6.0, 80.0]
    """
    seeds = _seeds(outputs, cotangents, "output", "cotangent")
    targets = _variables(wrt, "wrt")
    terms = list(map(cast_term, backpropagate(seeds, targets), targets, strict=True))
    terms = _enclosed(terms, [*(v for pair in seeds for v in pair), *targets])
    return _deliver(terms, wrt, return_disconnected, null_gradients)


@overload
def jvp(
    outputs: Variable,
    wrt: Variables,
    tangents: Seeds,
    *,
    return_disconnected: Literal["zero", "disconnected"] = "zero",
    null_gradients: IfNull = "raise",
) -> TensorVariable: ...
@overload
def jvp(
    outputs: Sequence[Variable],
    wrt: Variables,
    tangents: Seeds,
    *,
    return_disconnected: Literal["zero", "disconnected"] = "zero",
    null_gradients: IfNull = "raise",
) -> Sequence[TensorVariable]: ...
@overload
def jvp(
    outputs: Variable,
    wrt: Variables,
    tangents: Seeds,
    *,
    return_disconnected: IfDisconnected,
    null_gradients: IfNull = "raise",
) -> TensorVariable | None: ...
@overload
def jvp(
    outputs: Sequence[Variable],
    wrt: Variables,
    tangents: Seeds,
    *,
    return_disconnected: IfDisconnected,
    null_gradients: IfNull = "raise",
) -> Sequence[TensorVariable | None]: ...
def jvp(
    outputs: Variables,
    wrt: Variables,
    tangents: Seeds,
    *,
    return_disconnected: IfDisconnected = "zero",
    null_gradients: IfNull = "raise",
) -> Any:
    """Differentiate any graph in forward mode: the Jacobian-vector product.

    Parameters
    ----------
    outputs, wrt : Variable, or list or tuple of them
        They may repeat, and depend on each other.
    tangents : tensor_like or None, one for each of `wrt`
        How fast that variable moves, or None if it stays.
    return_disconnected : {"zero", "none", "disconnected"}
        What stands for a result that no seed reaches.
    null_gradients : {"raise", "return"}
        What to do if a result is undefined or not implemented.

    Returns
    -------
    TensorVariable, or list or tuple of them
        How fast each output moves, in its dtype.

    Examples
    --------
    >>> import ofg
    >>> import pytensor.tensor as pt
    >>> x = pt.dvector()
    >>> ofg.jvp(x.prod(), x, [1.0, 0.0]).eval({x: [3.0, 4.0]}).item()
    4.0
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
