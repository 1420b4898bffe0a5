"""An elementwise choice whose untaken branch adds exactly zero to every derivative.

`switch` gives the untaken branch a zero cotangent, which that branch's own NaN or infinite slope then
spoils. Here a branch also has a second mask on what it reads, after those slopes and before any sum.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorLike, TensorVariable
from pytensor.tensor.type import float_dtypes

from ofg.autodiff.reverse import possible_links
from ofg.composite.elementwise import at_any_rank
from ofg.composite.op_from_graph import OpFromGraph
from ofg.graph.python_values import guard, has_python_value
from ofg.graph.rebuilding import brief, captured_variables, copy_node, dtype_of, is_elementwise_op, placeholder, replay


def piecewise(
    condition: TensorLike, if_true: Callable[..., TensorLike], if_false: Callable[..., TensorLike], *args: TensorLike
) -> TensorVariable:
    """Choose between two elementwise functions. The one that is not taken adds exactly zero to every derivative.

    Parameters
    ----------
    condition : tensor_like
    if_true, if_false : callable
        Elementwise functions of `args`. Both are computed, and each may return a constant.
    *args : tensor_like
        Whatever the branches are differentiated in. A part of a branch that uses none is not protected.

    Returns
    -------
    TensorVariable
        `if_true(*args)` where the condition holds, and `if_false(*args)` elsewhere.

    Examples
    --------
    >>> import ofg
    >>> import pytensor
    >>> import pytensor.tensor as pt
    >>> x = pt.dvector()
    >>> root = ofg.piecewise(x > 0, pt.sqrt, lambda x: 0, x)
    >>> pytensor.grad(root.sum(), x).eval({x: [-1.0, 0.0, 4.0]}).tolist()
    [0.0, 0.0, 0.25]
    """
    for name, branch in (("if_true", if_true), ("if_false", if_false)):
        if not callable(branch):
            raise TypeError(f"{name} must be a function of the arguments, not {type(branch).__name__}.")
    given = [arg if type(arg) in (int, float) else pt.as_tensor_variable(arg) for arg in args]
    stand_ins = list(map(_stand_in, args, given, strict=True))
    inputs = [arg for arg in stand_ins if isinstance(arg, Variable)]
    results = [branch(*stand_ins) for branch in (if_true, if_false)]

    condition = pt.as_tensor_variable(condition)
    choice = placeholder(condition)
    stopped = disconnected_grad(choice)
    captured = captured_variables(inputs, [result for result in results if isinstance(result, Variable)])
    read = [variable for variable in [*inputs, *captured] if dtype_of(variable) in float_dtypes]
    masked = [_reading_only(result, read, stopped, taken) for result, taken in zip(results, (True, False), strict=True)]

    op = OpFromGraph([choice, *inputs, *captured], [pt.switch(stopped, *masked)], inline=True, name="piecewise")
    op = op.redefined(replace(op.definition, keeps_dtypes=True))
    return op(condition, *(arg for arg in given if isinstance(arg, Variable)), *captured)


def _stand_in(argument: Any, converted: Any) -> Any:
    if not isinstance(converted, Variable):
        return converted
    refusal = "Only a Python int or float reaches a branch of piecewise as it is. Compare anything else with pt.eq."
    return guard(converted, refusal) if has_python_value(argument, converted) else placeholder(converted)


def _reading_only(result: Any, read: Sequence[Variable], choice: Variable, taken: bool) -> Any:
    """The branch, with the same value, but connected to what it reads only where it is taken."""
    if not isinstance(result, Variable):
        return result
    _require_elementwise(result, read)
    pairs = {variable: [variable, disconnected_grad(variable)] for variable in read}
    gates = {variable: pt.switch(choice, *(pair if taken else pair[::-1])) for variable, pair in pairs.items()}
    return replay(toposort([result], read), [result], gates, _through_gates)[0]


def _through_gates(node: Apply, inputs: list[Any]) -> Sequence[Variable]:
    """A mask broadcasts a variable to the condition's shape, which a step such as `shape` or a count must not see."""
    if inputs == list(node.inputs):
        return node.outputs
    if is_elementwise_op(node.op):
        return at_any_rank(node, inputs)
    pairs = zip(node.inputs, inputs, strict=True)
    return copy_node(node, [old if new is old else disconnected_grad(old) for old, new in pairs])


def _require_elementwise(result: Variable, read: Sequence[Variable]) -> None:
    moving = set(read)
    for node in toposort([result], read):
        for output, links in zip(node.outputs, possible_links(node), strict=True):
            sources = (variable for position, variable in enumerate(node.inputs) if links >> position & 1)
            if dtype_of(output) in float_dtypes and not moving.isdisjoint(sources):
                if not is_elementwise_op(node.op):
                    raise ValueError(f"A branch of piecewise must be elementwise, but applies {brief(node.op)}.")
                moving.add(output)
