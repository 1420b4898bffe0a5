"""Differentiate a solution through its equation, by the implicit function theorem.

Where `residual(z, p) == 0`, the tangents satisfy `J dz + (d residual / d p) dp == 0`, with J the Jacobian in z.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import nan, prod
from typing import Any

import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.tensor.type import float_dtypes

from ofg.autodiff.api import jvp
from ofg.autodiff.links import is_live, is_null
from ofg.autodiff.reverse import Activity
from ofg.composite.op_from_graph import OpFromGraph
from ofg.graph import trees
from ofg.graph.rebuilding import captured_variables, cast_term, is_elementwise_op, placeholder, zero_term


def implicit[T](residual: Callable[[T], object], solution: T) -> T:
    """Differentiate a solution through its equations, whatever computed it.

    Elementwise equations cost one division. Coupled ones take a dense Jacobian and a linear solve, whose time is cubic
    in the number of unknowns. Nothing checks that the solver converged.

    Parameters
    ----------
    residual : callable
        A function of the unknowns that gives as many values, which are zero at the solution. Derivatives reach every
        variable that it uses.
    solution : TensorVariable, or nested lists, tuples and dicts of them
        It needs no derivative of its own, so it may come from a scan, a bisection or a black box.

    Returns
    -------
    TensorVariable, or nested as `solution` is
        The same values, with the derivatives that the equations imply.

    Examples
    --------
    >>> import ofg
    >>> import pytensor
    >>> import pytensor.tensor as pt
    >>> x = pt.dscalar()
    >>> root = ofg.implicit(lambda z: z**2 - x, pt.round(pt.sqrt(x)))
    >>> pytensor.grad(root, x).eval({x: 4.0}).item()
    0.25
    """
    return solved(residual, solution, is_elementwise=False)


def solved(residual: Callable[[Any], Any], solution: Any, is_elementwise: bool) -> Any:
    """`implicit`, for a caller that may know the equations to be elementwise where their form does not show it."""
    if not callable(residual):
        raise TypeError(f"The residual must be a function of the solution, not {type(residual).__name__}.")
    leaves, tree = trees.flatten(solution)
    values = [pt.as_tensor_variable(leaf) for leaf in leaves]
    if not values or any(value.dtype not in float_dtypes for value in values):
        raise TypeError(f"The solution must be floating-point, not {[value.dtype for value in values]}.")
    unknowns = list(map(placeholder, values))
    equations = [pt.as_tensor_variable(leaf) for leaf in trees.flatten(residual(tree.build(unknowns)))[0]]
    _require_square(unknowns, equations)
    parameters = captured_variables(unknowns, equations)
    system = OpFromGraph([*unknowns, *parameters], equations, inline=True, name="residual")
    inputs = list(map(placeholder, [*unknowns, *parameters]))
    rule = _Theorem(system, is_elementwise or _is_elementwise(unknowns, equations))
    held = [disconnected_grad(value) for value in inputs[: len(values)]]  # so that no order sees the solver
    call = OpFromGraph(inputs, held, inline=True, pushforward=rule, name="implicit")
    return tree.build(call(*values, *parameters, return_list=True))


def _require_square(unknowns: Sequence[Any], equations: Sequence[Any]) -> None:
    if not Activity(equations, unknowns, (), None).sources.keys() & set(equations):
        raise ValueError("The residual does not depend on its argument, so it does not determine the solution.")
    sizes = [sum(map(_static_size, side)) for side in (unknowns, equations)]
    if sizes[0] < sizes[1] or sizes[0] > sizes[1]:  # and neither is NaN
        raise ValueError(f"The residual must give an equation for each unknown, not {sizes[1]} for {sizes[0]}.")


def _static_size(variable: Any) -> float:
    return prod(nan if length is None else length for length in variable.type.shape)


def _is_elementwise(unknowns: Sequence[Any], equations: Sequence[Any]) -> bool:
    if len(unknowns) != 1 or len(equations) != 1 or unknowns[0].type.broadcastable != equations[0].type.broadcastable:
        return False
    return all(is_elementwise_op(node.op) for node in Activity(equations, unknowns, (), None).path)


@dataclass(frozen=True)
class _Theorem:
    system: OpFromGraph
    is_elementwise: bool

    def __call__(self, inputs: list[Any], outputs: list[Any], tangents: list[Any]) -> list[Variable]:
        n = len(outputs)
        equations = self.system(*outputs, *inputs[n:], return_list=True)
        drifts = jvp(equations, inputs[n:], tangents[n:], return_disconnected="disconnected", null_gradients="return")
        if not any(map(is_live, drifts)) or any(map(is_null, drifts)):
            return [next(filter(is_null, drifts), drifts[0])] * n
        if self.is_elementwise:
            (slope,) = jvp(equations, outputs, [pt.ones_like(outputs[0])], null_gradients="return")
            return [-drifts[0] / slope if is_live(slope) else slope]

        drift = _joined([term if is_live(term) else zero_term(e) for term, e in zip(drifts, equations, strict=True)])
        direction, size = _joined(outputs).type(), _joined(outputs).shape[0]
        columns = jvp(equations, outputs, _pieces(direction, outputs), null_gradients="return")
        if any(map(is_null, columns)):
            return [next(filter(is_null, columns))] * n
        # As an op, which is vectorized whatever its lengths depend on.
        column = _joined(columns)
        given = captured_variables([direction], [column])
        column = OpFromGraph([direction, *given], [column], inline=True)(direction, *given)
        jacobian = vectorize_graph(column, {direction: pt.eye(size, dtype=direction.dtype)}).T
        return _pieces(-pt.linalg.solve(jacobian, drift, b_ndim=1), outputs)


def _joined(parts: Sequence[Any]) -> Any:
    return pt.concatenate([part.ravel() for part in parts])


def _pieces(vector: Any, like: Sequence[Any]) -> list[Any]:
    pieces, start = [], 0
    for model in like:
        piece = vector[start : (start := start + model.size)] if len(like) > 1 else vector
        pieces.append(model.type.filter_variable(cast_term(piece.reshape(model.shape, ndim=model.ndim), model)))
    return pieces
