"""Read from a graph how a weight or a probability was made, so that its logarithm can be taken without underflow."""

from collections.abc import Callable
from functools import reduce
from operator import mul
from typing import Any

import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.abstract import ValuedRV
from pymc.logprob.transform_value import TransformedValue
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Constant
from pytensor.tensor.basic import Alloc, Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from ofg.gradients.softmax import log_softmax, softmax_of
from ofg.graph.rebuilding import core_op

_SELECTIONS = (DimShuffle, Subtensor, AdvancedSubtensor, Alloc, SpecifyShape)


def unwrapped(variable: Any) -> Any:
    """Past names, and past the marks that PyMC puts on values while it derives a log density."""
    while (node := variable.owner) and (
        type(node.op) in (ValuedRV, TransformedValue, ViewOp) or isinstance(core_op(node), ps.Identity)
    ):
        variable = node.inputs[1 if isinstance(node.op, ValuedRV) else 0]
    return variable


def _selected(node: Any, part: Any) -> Any:
    return node.op(part, *node.inputs[1:])


def _logit(probability: Any) -> Any | None:
    """The argument of the sigmoid that the probability is, or is one minus."""
    if (node := unwrapped(probability).owner) is None:
        return None
    op = core_op(node)
    if isinstance(op, ps.Sigmoid):
        return node.inputs[0].astype("float64")
    if isinstance(op, _SELECTIONS):
        return None if (inner := _logit(node.inputs[0])) is None else _selected(node, inner)
    if isinstance(op, ps.Sub):
        one = node.inputs[0]
        while isinstance(one.owner_op, DimShuffle):
            one = one.owner.inputs[0]
        is_one = isinstance(one, Constant) and all(one.type.broadcastable) and (one.data == 1).all()
        return -inner if is_one and (inner := _logit(node.inputs[1])) is not None else None
    return None


def logit_of(probability: Any) -> Any:
    found, probability = _logit(probability), probability.astype("float64")
    return pt.log(probability) - pt.log1p(-probability) if found is None else found


def is_softmax(weights: Any) -> bool:
    """Whether the weights are a softmax over their last axis, and so need no check."""
    weights = unwrapped(weights)
    found = softmax_of(weights, lambda variable: variable.owner)
    return found is not None and found[1] == (weights.ndim - 1,)


def split_weights(weights: Any) -> tuple[Any | None, Any | None]:
    """`exponent, factor` with `weights = factor * exp(exponent)`. None stands for zeros or ones, in that order."""
    weights = unwrapped(weights)
    if found := softmax_of(weights, lambda variable: variable.owner):
        return log_softmax(found[0].astype("float64"), found[1]), None
    if (logit := _logit(weights)) is not None:
        return -pt.softplus(-logit), None
    node, op = weights.owner, weights.owner and core_op(weights.owner)
    if isinstance(op, ps.Exp):
        return node.inputs[0].astype("float64"), None
    # A batched stack counts its axis differently, and stays a plain factor.
    combines = isinstance(op, ps.Mul) or isinstance(weights.owner_op, Join | MakeVector)
    n_parts = len(node.inputs) if combines else int(isinstance(op, _SELECTIONS))
    parts = [split_weights(part) for part in node.inputs[:n_parts]] if n_parts else []
    if all(exponent is None for exponent, _ in parts):
        return None, weights.astype("float64")

    def each(which: int, neutral: float, combine: Callable[..., Any]) -> Any | None:
        if all(part[which] is None for part in parts):
            return None
        filled = [
            pt.second(given, pt.constant(neutral, dtype="float64") if part[which] is None else part[which])
            for part, given in zip(parts, node.inputs, strict=False)
        ]
        return combine(*filled)

    if isinstance(op, ps.Mul):
        return each(0, 0, pt.add), each(1, 1, lambda *factors: reduce(mul, factors))
    if isinstance(op, _SELECTIONS):
        return each(0, 0, lambda part: _selected(node, part)), each(1, 1, lambda part: _selected(node, part))
    rebuilt = MakeVector("float64") if isinstance(op, MakeVector) else op
    return each(0, 0, rebuilt), each(1, 1, rebuilt)
