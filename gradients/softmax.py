"""The softmax family. An entry of -inf has weight zero, and so gets a zero derivative at every order.

Values keep PyTensor's spelling where it has a good one, so that its rewrites and lowerings still apply.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, cast

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor import TensorLike, TensorVariable, special
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor
from pytensor.tensor.type import float_dtypes
from pytensor.tensor.utils import normalize_reduce_axis

from ofg.autodiff.patterns import Producer, respells
from ofg.composite.decorator import op
from ofg.graph.rebuilding import copy_node, core_op, dtype_of

type Axis = int | Sequence[int] | None
type Axes = tuple[int, ...]


def softmax(c: TensorLike, axis: Axis = None) -> TensorVariable:
    """`exp(c)`, scaled to sum to one. An entry of -inf has no weight, and a zero derivative.

    Parameters
    ----------
    c : tensor_like
    axis : int or sequence of int, optional
        By default, all axes.

    Returns
    -------
    TensorVariable
        Of the shape of `c`.

    Examples
    --------
    >>> import ofg
    >>> ofg.softmax([0.0, 0.0, float("-inf")]).eval().tolist()
    [0.5, 0.5, 0.0]
    """
    c = pt.as_tensor_variable(c)
    return _softmax(c, axis=_axes(axis, c))


def log_softmax(c: TensorLike, axis: Axis = None) -> TensorVariable:
    """`log(softmax(c))`, without underflow.

    Parameters
    ----------
    c : tensor_like
    axis : int or sequence of int, optional
        By default, all axes.

    Returns
    -------
    TensorVariable
        Of the shape of `c`.

    Examples
    --------
    >>> import ofg
    >>> ofg.log_softmax([0.0, -1000.0]).eval().tolist()
    [0.0, -1000.0]
    """
    c = pt.as_tensor_variable(c)
    return _log_softmax(c, axis=_axes(axis, c))


def logsumexp(x: TensorLike, axis: Axis = None, keepdims: bool = False) -> TensorVariable:
    """`log(sum(exp(x)))`, without overflow. A row that is all -inf has a zero derivative.

    Parameters
    ----------
    x : tensor_like
    axis : int or sequence of int, optional
        By default, all axes.
    keepdims : bool
        Whether the summed axes stay, with length 1.

    Returns
    -------
    TensorVariable

    Examples
    --------
    >>> import ofg
    >>> ofg.logsumexp([[1000.0, 1000.0], [0.0, -50.0]], axis=1).eval().round(3).tolist()
    [1000.693, 0.0]
    """
    x = pt.as_tensor_variable(x)
    axes = _axes(axis, x)
    result = _logsumexp(x, axis=axes)
    return pt.expand_dims(result, axes) if keepdims else result


def logaddexp(*xs: TensorLike) -> TensorVariable:
    """`log(exp(x1) + exp(x2) + ...)`, elementwise and without overflow.

    Parameters
    ----------
    *xs : tensor_like
        One or more, which broadcast.

    Returns
    -------
    TensorVariable

    Examples
    --------
    >>> import ofg
    >>> ofg.logaddexp([0.0, 1000.0], 0.0).eval().round(3).tolist()
    [0.693, 1000.0]
    """
    if not xs:
        raise TypeError("logaddexp needs at least one argument.")
    like = special.logaddexp(*xs)
    # Converted as stock converts them, so that a Python number does not widen float32.
    terms = [pt.atleast_Nd(x.astype(like.dtype), n=like.ndim) for x in like.owner.inputs]
    return reduce(_logaddexp, terms)


def _axes(axis: Axis, x: Variable) -> Axes:
    axes = normalize_reduce_axis(axis, x.type.ndim, normalize_none=True)
    return tuple(sorted(axes or ())) if x.type.ndim else ()


def _unless_impossible(x: Any, value: Any) -> Any:
    return pt.switch(pt.eq(x, -np.inf), 0, value)


@op(inline=True)
def _softmax(x: Any, *, axis: Axes) -> Any:
    return special.softmax(x, axis)


class Weights(special.FusibleSymbolicOp):
    """Softmax, but zero along a row of -inf, and shared evenly by entries of +inf.

    As one node, it keeps PyTensor from moving its division into each product that reads it.
    """

    __props__ = ("axis",)

    def __init__(self, *, axis: Axes, **kwargs: Any) -> None:
        self.axis = axis
        super().__init__(**kwargs)

    def build_inner_graph(self, x: Any) -> list[Any]:
        peak = _peak(x, self.axis)
        ratios = pt.switch(pt.eq(x, peak), 1, pt.exp(x - peak))
        return [ratios * _unless_impossible(peak, 1 / ratios.sum(self.axis, keepdims=True))]


def _peak(x: Any, axis: Axes) -> Any:
    return x.max(axis, keepdims=True, initial=-np.inf)


@op(inline=True)
def _weights(x: Any, *, axis: Axes) -> Any:
    """The gradient of logsumexp."""
    return Weights(axis=axis)(x)


def _summing_to_zero(terms: Any, weights: Any, axis: Axes) -> Any:
    """The term of a weight that is nearly 1 cancels, and so is taken from the others.

    Subtracting a correction would cost less, but PyTensor regroups such sums.
    """
    is_most = weights > 0.75
    return pt.switch(is_most, -pt.switch(is_most, 0, terms).sum(axis, keepdims=True), terms)


@_softmax.pullback
@_weights.pullback
def _softmax_pullback(inputs: list[Any], outputs: list[Any], cotangents: list[Any], *, axis: Axes) -> Any:
    # The product comes first, so that it cancels the division in the gradient of log(softmax(x)).
    weighted = cotangents[0] * outputs[0]
    terms = _summing_to_zero(weighted - outputs[0] * weighted.sum(axis, keepdims=True), outputs[0], axis)
    return pt.switch(pt.eq(_peak(inputs[0], axis), np.inf), 0, terms)


@op(inline=True)
def _log_softmax(x: Any, *, axis: Axes) -> Any:
    return special.log_softmax(x, axis)


@_log_softmax.pullback
def _log_softmax_pullback(inputs: list[Any], outputs: list[Any], cotangents: list[Any], *, axis: Axes) -> Any:
    cotangent = _unless_impossible(inputs[0], cotangents[0])
    weights = _weights(inputs[0], axis=axis)
    return _summing_to_zero(cotangent - weights * cotangent.sum(axis, keepdims=True), weights, axis)


@op(inline=True)
def _logsumexp(x: Any, *, axis: Axes) -> Any:
    return special.logsumexp(x, axis)


@_logsumexp.pullback
def _logsumexp_pullback(inputs: list[Any], outputs: list[Any], cotangents: list[Any], *, axis: Axes) -> Any:
    return pt.expand_dims(cotangents[0], axis) * _weights(inputs[0], axis=axis)


def _gap(x: Any, y: Any) -> Any:
    """x - y, but zero for equal infinities."""
    return pt.switch(pt.eq(x, y), 0, x - y)


@op(inline=True)
def _logaddexp(x: Any, y: Any) -> Any:
    # One exp, which the weights share, and accurate where the smaller term is below the larger's last digit.
    return pt.maximum(x, y) + pt.softplus(-abs(_gap(x, y)))


@_logaddexp.pushforward
def _logaddexp_pushforward(inputs: list[Any], tangents: list[Any]) -> Any:
    x_weight, y_weight = _pair_weights(*inputs)
    return x_weight * tangents[0] + y_weight * tangents[1]


@op(inline=True)
def _pair_weights(x: Any, y: Any) -> tuple[Any, Any]:
    gap = _gap(x, y)
    ratio = pt.exp(-abs(gap))
    larger = 1 / (1 + ratio)
    smaller = ratio * larger
    return (
        _unless_impossible(x, pt.switch(gap > 0, larger, smaller)),
        _unless_impossible(y, pt.switch(gap > 0, smaller, larger)),
    )


@_pair_weights.pushforward
def _pair_weights_pushforward(inputs: list[Any], tangents: list[Any]) -> tuple[Any, Any]:
    x_weight, y_weight = _pair_weights(*inputs)
    shift = x_weight * y_weight * (tangents[0] - tangents[1])
    return shift, -shift


# Stock's spellings


@respells(special.Softmax, special.LogSoftmax, special.LogSumExp)
def _from_stock_op(node: Apply, producer: Producer) -> list[Variable]:
    ours: Any = {special.Softmax: softmax, special.LogSoftmax: log_softmax, special.LogSumExp: logsumexp}
    return [ours[type(node.op)](node.inputs[0], node.op.axis)]


@respells(special.LogAddExp)
def _from_stock_logaddexp(node: Apply, producer: Producer) -> list[Variable]:
    return [logaddexp(*node.inputs)]


@respells(special.XLogY, special.XLog1PY)
def _from_stock_product(node: Apply, producer: Producer) -> list[Variable]:
    """As a product, its zero and infinite factors are plain to the drivers."""
    x, y = (v.astype(node.outputs[0].type.dtype) for v in map(pt.as_tensor_variable, node.inputs))
    return [x * (pt.log(y) if isinstance(node.op, special.XLogY) else pt.log1p(y))]


def _operand(kind: type, variable: Variable, producer: Producer) -> Variable | None:
    node = producer(variable)
    return node.inputs[0] if node is not None and isinstance(core_op(node), kind) else None


def _sum_of_exp(variable: Variable, producer: Producer) -> tuple[Variable, Axes] | None:
    """`(x, axes)` if the variable is `exp(x).sum(axes)`."""
    node = producer(variable)
    if node is None or not isinstance(node.op, Sum) or (x := _operand(ps.Exp, node.inputs[0], producer)) is None:
        return None
    return (x, _axes(node.op.axis, x)) if dtype_of(variable) in float_dtypes else None


def softmax_of(variable: Variable, producer: Producer) -> tuple[Any, Axes] | None:
    """`(x, axes)` if the variable is a softmax in any spelling."""
    if (node := producer(variable)) is None:
        return None
    if isinstance(node.op, special.Softmax):
        return node.inputs[0], _axes(node.op.axis, node.inputs[0])
    if _softmax.made(node.op):
        return softmax_of(node.op.body_for(node.inputs).bind(node.inputs)[0], producer)
    return _exp_over_its_sum(node, producer) if isinstance(core_op(node), ps.TrueDiv) else None


def _exp_over_its_sum(node: Apply, producer: Producer) -> tuple[Variable, Axes] | None:
    restored = producer(node.inputs[1])
    if restored is None or not isinstance(restored.op, DimShuffle) or not restored.op.is_expand_dims:
        return None
    x, found = _operand(ps.Exp, node.inputs[0], producer), _sum_of_exp(restored.inputs[0], producer)
    return found if found == (x, tuple(restored.op.augment)) else None


@respells(ps.TrueDiv)
def _from_quotient(node: Apply, producer: Producer) -> list[Variable] | None:
    found = _exp_over_its_sum(node, producer)
    return None if found is None else [softmax(*found)]


@respells(ps.Log)
def _from_log(node: Apply, producer: Producer) -> list[Variable] | None:
    argument, selections = node.inputs[0], []
    while (source := producer(argument)) and isinstance(source.op, DimShuffle | Subtensor | AdvancedSubtensor):
        selections.append(source)
        argument = source.inputs[0]
    result: Variable
    if found := softmax_of(argument, producer):
        result = log_softmax(*found)
    elif found := _sum_of_exp(argument, producer):
        result = logsumexp(*found)
    elif source is not None and isinstance(core_op(source), ps.Add):
        exponents = [_operand(ps.Exp, term, producer) for term in source.inputs]
        if None in exponents:
            return None
        result = logaddexp(*cast(list[Variable], exponents))
    else:
        return None
    for selection in reversed(selections):
        (result,) = copy_node(selection, [result, *selection.inputs[1:]])
    return [result]
