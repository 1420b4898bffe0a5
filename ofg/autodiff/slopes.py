"""What the form of a node says about its slope in each input: where it is flat, and whether it can be infinite.

Ops are told apart by their exact class, as `isinstance` on PyTensor's abstract classes would take a third of the time.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Flag, auto
from functools import reduce
from operator import or_
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.conditional.op import IfElse
from pytensor.gradient import GradScale
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar.math import BetaInc, GammaInc, GammaIncC
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Max, Min, Prod, Sum
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.special import LogAddExp, LogSoftmax, LogSumExp, Softmax
from pytensor.tensor.subtensor import Subtensor
from pytensor.tensor.type import float_dtypes

from ofg import compat
from ofg.autodiff import masks
from ofg.autodiff.links import positions
from ofg.autodiff.masks import Mask, is_false, is_true
from ofg.graph.rebuilding import core_op, dtype_of, fill_value


class Sources(dict[Variable, int]):
    """For each variable, a bit for each input that moves it. Two variables with no bit in common are independent."""

    def __init__(self, finite: Iterable[Variable] = ()) -> None:
        self.finite = set(finite)  # but for overflow

    def note_finite(self, node: Apply) -> None:
        operands = node.inputs[:1] if type(core_op(node)) is ps.Clip else node.inputs
        if not self.finite or not all(map(self.is_finite, operands)):
            return
        found = reduce(or_, (hazards(node, i) for i in range(min(len(node.inputs), _WIDTH))))
        if not found & (Hazard.POLE | Hazard.SCALES) and Hazard.ROOT | Hazard.CANCELS not in found:  # as a power of 0
            self.finite.update(node.outputs)

    def is_finite(self, variable: Variable) -> bool:
        if variable in self.finite or _is_integer(variable):
            return True
        return (data := fill_value(variable)) is not None and not np.isinf(data).any()


class Hazard(Flag):
    NONE = 0
    VARIES = auto()  # the slope is not a constant, so it is NaN wherever an operand is
    GROWS = auto()  # it can be infinite at an infinite operand
    SATURATES = auto()  # an infinite operand can give a finite result
    POLE = auto()  # the result and the slope are infinite at a finite operand
    ROOT = auto()  # the slope alone is
    SCALES = auto()  # they are infinite where a divisor is zero, or a constant factor is infinite
    CANCELS = auto()  # at an infinite operand the result can be finite and the slope's formula NaN


@dataclass(frozen=True)
class Slope:
    """The masks say where the result does not move with the input."""

    hazards: Hazard = Hazard.NONE
    untaken: Mask = ()
    zero: Mask = ()
    infinite: Mask = ()


_LINEAR = (ps.Add, ps.Sub, ps.Neg, ps.Identity, ps.Cast, ps.Second, ps.Switch)
_CHOICES = (ps.Maximum, ps.Minimum, ps.Clip)
_BOUNDED = (*_CHOICES, ps.Abs, ps.Tanh, ps.ArcTan, ps.Erf, ps.Erfc, ps.Sigmoid, ps.Softplus, ps.Sqrt, ps.Log, ps.Log1p)
_INCOMPLETE = (GammaInc, GammaIncC, BetaInc)
_KINDS: dict[Hazard, tuple[type, ...]] = {
    Hazard.SATURATES: (
        *(ps.Exp, ps.Exp2, ps.Expm1, ps.Tanh, ps.ArcTan, ps.Erf, ps.Erfc, ps.Erfcx, ps.Sigmoid, ps.Softplus),
        *(ps.Log1mexp, ps.Reciprocal, *_CHOICES, *_INCOMPLETE),
    ),
    Hazard.CANCELS: (ps.Erfcx, *_INCOMPLETE),
    Hazard.POLE: (
        *(ps.Log, ps.Log2, ps.Log10, ps.Log1p, ps.Log1mexp, ps.Reciprocal, ps.ArcTanh, ps.Erfinv, ps.Erfcinv),
        *(ps.GammaLn, ps.Gamma, ps.Psi),
    ),
    Hazard.ROOT: (ps.Sqrt, ps.ArcSin, ps.ArcCos, ps.ArcCosh, ps.ArcTan2, *_INCOMPLETE),
}
_SINGULAR_AT_ZERO = (ps.Log, ps.Log2, ps.Log10, ps.Log1p, ps.Reciprocal, ps.Sqrt, ps.GammaLn, ps.Gamma, ps.Psi)
_SATURATING_OPS = (Softmax, LogSoftmax, LogSumExp, LogAddExp, Max, Min)
_DEPTH, _WIDTH = 4, 8  # how far to look for the reason that a value is positive, zero or infinite


def slope(node: Apply, position: int, sources: Sources) -> Slope:
    """Of an elementwise node or an `ifelse`."""
    kind, inputs = type(core_op(node)), node.inputs
    if kind in (ps.Switch, IfElse):
        test = (is_false, is_true)[position - 1]
        untaken = masks.where(test, inputs[0], is_branch=True, is_lazy=kind is IfElse)
        return Slope(untaken=untaken if position else ())
    if len(inputs) > _WIDTH:
        return Slope(hazards(node, position))
    others, moving = [v for i, v in enumerate(inputs) if i != position], sources.get(inputs[position], 0)

    def witness(test: Any) -> Mask:
        return masks.either(*(_witness(test, other, moving, sources, _DEPTH) for other in others))

    zero: Mask = ()
    if kind in (ps.Mul, ps.Pow) or (kind is ps.TrueDiv and position):
        zero = witness(is_false)
    elif kind in (ps.Maximum, ps.Minimum):
        zero = masks.where(pt.lt if kind is ps.Maximum else pt.gt, inputs[position], *others)
    elif kind is ps.Clip and not position:
        zero = masks.where(pt.lt, *inputs[:2]) + masks.where(pt.gt, *inputs[::2])
    infinite = witness(pt.isinf) if kind in (ps.Add, ps.Sub, ps.Mul, ps.TrueDiv, ps.Pow, *_INCOMPLETE) else ()
    return Slope(hazards(node, position), zero=zero, infinite=infinite)


def _witness(test: Any, variable: Any, moving: int, sources: Sources, depth: int) -> Mask:
    """Where the variable is zero, or infinite, because something independent of `moving` is."""
    if not sources.get(variable, 0) & moving and not (depth and test is pt.isinf and _is_sum_of_less(variable)):
        is_never = _is_positive(variable) if test is is_false else sources.is_finite(variable)
        return () if is_never else masks.where(test, variable)
    if (node := variable.owner) is None or not depth or len(node.inputs) > _WIDTH:
        return ()
    kind, through = type(op := core_op(node)), []
    if kind in (ps.Mul, ps.Neg, ps.Abs, ps.Sqr, ps.Sqrt, DimShuffle):
        through = node.inputs
    elif kind is ps.TrueDiv or (kind is ps.Pow and _is_positive(node.inputs[1])):
        through = node.inputs[:1]
    elif kind in (ps.Add, ps.Sub) and test is not is_false:
        through = node.inputs
    mask = masks.either(*(_witness(test, operand, moving, sources, depth - 1) for operand in through))
    if kind is DimShuffle and masks.pattern_of(mask):
        return masks.mapped(mask, lambda value: value.dimshuffle(op.new_order), variable.type.broadcastable)
    return mask


def _is_integer(variable: Variable) -> bool:
    while (node := variable.owner) is not None and type(core_op(node)) in (ps.Cast, DimShuffle, Subtensor):
        if dtype_of(variable) not in float_dtypes:
            break
        variable = node.inputs[0]
    return dtype_of(variable) not in float_dtypes


def _is_sum_of_less(variable: Any) -> bool:
    """Whether it adds constant data and what is broadcast, so that testing the operands costs less."""
    if (node := variable.owner) is None or type(core_op(node)) not in (ps.Add, ps.Sub):
        return False
    return all(fill_value(v) is not None or v.type.broadcastable != variable.type.broadcastable for v in node.inputs)


def _is_positive(variable: Any, or_zero: bool = False, depth: int = 2 * _DEPTH) -> bool:
    """By its form, and but for underflow."""
    if (data := fill_value(variable)) is not None:
        return bool((data >= 0 if or_zero else data > 0).all())
    if (node := variable.owner) is None or not depth:
        return False
    kind = type(core_op(node))

    def operands(or_zero: bool) -> Iterator[bool]:
        return (_is_positive(operand, or_zero, depth - 1) for operand in node.inputs)

    if kind in (Shape, Shape_i):  # where a length is zero, there is no element to get wrong
        return True
    if kind in (ps.Cast, Subtensor, Prod):
        is_rounded = kind is ps.Cast and variable.dtype not in float_dtypes
        return not is_rounded and _is_positive(node.inputs[0], or_zero, depth)
    if kind is ps.Mul and or_zero and len(node.inputs) == 2 and len(set(node.inputs)) == 1:
        return True
    if kind is ps.Add:
        return all(operands(True)) and any(operands(or_zero))
    if kind in (ps.Mul, ps.TrueDiv, ps.Sqrt, ps.Reciprocal, DimShuffle) or (or_zero and kind is Sum):
        return all(operands(or_zero))
    if kind is ps.Pow:
        exponent = fill_value(node.inputs[1])
        return next(operands(or_zero)) or (or_zero and exponent is not None and not (exponent % 2).any())
    return kind in (ps.Exp, ps.Sigmoid, ps.Softplus, ps.Cosh) or (or_zero and kind in (ps.Sqr, ps.Abs))


def is_steep(op: Any) -> bool:
    """Whether it is an identity with an infinite or unknown slope, as `masks.mended` makes."""
    return type(op) is GradScale and not np.isfinite(op.multiplier).all()


def hazards(node: Apply, position: int) -> Hazard:
    kind, operand = type(op := core_op(node)), node.inputs[position]
    if is_steep(op):
        return Hazard.VARIES | Hazard.ROOT
    if kind in _SATURATING_OPS:
        return Hazard.VARIES | Hazard.SATURATES
    if compat.has_inner_graph(op):
        return Hazard.VARIES | inner_hazards(op, position)
    if not isinstance(node.op, Elemwise):
        return Hazard.VARIES
    if kind in _LINEAR:
        return Hazard.NONE
    found = Hazard.VARIES | Hazard.GROWS
    if kind is ps.Mul or (kind is ps.TrueDiv and not position):
        factors = [fill_value(other) for i, other in enumerate(node.inputs) if i != position]
        if all(data is not None and np.isfinite(data).all() and data.all() for data in factors):
            return Hazard.NONE
        if kind is ps.Mul:
            is_infinite = any(data is not None and np.isinf(data).any() for data in factors)
            return found | Hazard.SCALES if is_infinite else found
        return Hazard.VARIES if _is_positive(node.inputs[1]) else Hazard.VARIES | Hazard.SCALES
    if kind is ps.TrueDiv:
        return found | Hazard.SATURATES | (Hazard.NONE if _is_positive(operand) else Hazard.POLE)
    if kind is ps.Pow:
        exponent = fill_value(node.inputs[1])
        if exponent is not None and (exponent >= 1).all():
            return found
        found |= Hazard.SATURATES | Hazard.CANCELS
        return found if _is_positive(node.inputs[0]) else found | Hazard.ROOT
    found = reduce(
        or_, (h for h, kinds in _KINDS.items() if kind in kinds), Hazard.VARIES if kind in _BOUNDED else found
    )
    is_safe = kind in _SINGULAR_AT_ZERO and _is_positive(operand, or_zero=kind is ps.Log1p)
    return found & ~(Hazard.POLE | Hazard.ROOT) if is_safe else found


_INNER: WeakKeyDictionary[Any, list[Hazard]] = WeakKeyDictionary()


def inner_hazards(op: Any, position: int | None = None) -> Hazard:
    """Those that an input meets in an op's inner graph, or that any does."""
    graph = getattr(op, "body", None) or op.fgraph
    if graph not in _INNER:
        reached: dict[Variable, int] = defaultdict(int, {variable: 1 << i for i, variable in enumerate(graph.inputs)})
        by_hazard: dict[Hazard, int] = defaultdict(int)
        for node in toposort(graph.outputs):
            for i, variable in enumerate(node.inputs):
                if reached[variable]:
                    by_hazard[hazards(node, i)] |= reached[variable]
                    for output in (output for output in node.outputs if dtype_of(output) in float_dtypes):
                        reached[output] |= reached[variable]
        found = [Hazard.NONE] * len(graph.inputs)
        for hazard, mask in by_hazard.items():
            for i in positions(mask):
                found[i] |= hazard
        _INNER[graph] = found
    # A scan's inputs are not its step's.
    if position is None or not hasattr(op, "input_types"):
        return reduce(or_, _INNER[graph], Hazard.NONE)
    return _INNER[graph][position]
