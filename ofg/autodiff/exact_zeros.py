"""Carry terms through a graph so that what does not move adds exactly zero, whatever slope it meets.

A zero and an infinite slope on one path multiply to NaN, in either order. So a term remembers where it is zero for a
reason that does not move, and which hazards it has passed. Only where a mask meets a hazard that can spoil it does it
become *pending*. It is applied as late as can be: before a sum, or an op that mixes elements.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, ExtractDiag, Join, MakeVector, Split
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor, IncSubtensor, Subtensor
from pytensor.tensor.type import DenseTensorType, float_dtypes

from ofg.autodiff import masks
from ofg.autodiff.links import add_terms, is_disconnected, is_live
from ofg.autodiff.masks import ALWAYS, Condition, Mask, both, either, without
from ofg.autodiff.patterns import kind_of
from ofg.autodiff.slopes import Hazard, Slope, hazards, is_steep
from ofg.graph.rebuilding import dtype_of, is_elementwise_op, zero_term
from ofg.graph.templates import applied, from_template

_MASKS = ("pending", "untaken", "zero", "infinite")
_UNSAFE = Hazard.SATURATES | Hazard.GROWS
_IDENTITIES = (ViewOp, SpecifyShape, CheckAndRaise)
# These only move and add elements, so their derivatives take the indicator of a mask to that of the next.
_REARRANGING = (DimShuffle, Reshape, Sum, Alloc, CumOp)
_SELECTING = (Subtensor, AdvancedSubtensor, ExtractDiag, Split)  # whose pullback leaves zeros
_ASSEMBLING = (IncSubtensor, AdvancedIncSubtensor, Join, MakeVector)  # whose pushforward does


@dataclass(frozen=True)
class Term:
    """Its value is `raw`, but zero where the mask is pending. It is known to be zero where the next two hold."""

    raw: Any
    pending: Mask = ()
    untaken: Mask = ()  # in a branch that is not taken, whose slopes may be anything
    zero: Mask = ()  # behind a factor of zero, or not selected
    infinite: Mask = ()  # where a tangent belongs to a value that stays infinite
    met: Hazard = Hazard.NONE

    def applied(self, primal: Variable, mask: Mask | None = None) -> Term:
        """With these pending conditions, or all, written into the graph."""
        if not (mask := self.pending if mask is None else mask):
            return self
        raw = masks.mended(self.raw, mask, primal)
        return replace(self, raw=raw, pending=without(self.pending, mask), untaken=either(self.untaken, mask))

    def value(self, primal: Variable) -> Variable:
        return self.applied(primal).raw

    def only(self, keeps: Callable[[Condition], bool]) -> Term:
        pending, untaken, zero, infinite = (tuple(filter(keeps, getattr(self, name))) for name in _MASKS)
        return Term(self.raw, pending, untaken, zero, infinite, self.met)

    def with_raw(self, raw: Any) -> Term:
        return replace(self, raw=raw) if isinstance(raw.type, DenseTensorType) else Term(raw)


def add(total: Term, term: Term, primal: Variable) -> Term:
    if not (is_live(total.raw) and is_live(term.raw)):
        raw = add_terms(total.raw, term.raw)
        return total if raw is total.raw else term
    for nothing, other in ((total, term), (term, total)):
        if ALWAYS in nothing.pending:
            return replace(other, raw=other.raw.astype(np.result_type(other.raw.dtype, nothing.raw.dtype).name))
    total, term = (a.applied(primal, without(a.pending, b.pending)) for a, b in ((total, term), (term, total)))
    untaken = both(total.untaken, term.untaken)
    zero = without(both(*(either(each.untaken, each.zero) for each in (total, term))), untaken)
    infinite = tuple(condition for condition in total.infinite if condition in term.infinite)
    raw = applied(operator.add, total.raw, term.raw, source=primal)
    return Term(raw, total.pending, untaken, zero, infinite, total.met | term.met)


def along(term: Term, raw: Any, slope: Slope, is_forward: bool) -> Term:
    """The term on the other side of a slope, where `raw` is its product with that."""
    if not isinstance(raw.type, DenseTensorType):
        return Term(raw)
    found, met = slope.hazards, term.met
    if found is Hazard.NONE and not (slope.untaken or slope.zero or slope.infinite or term.pending or term.infinite):
        return Term(raw, (), term.untaken, term.zero, (), met)  # as for most steps of a linear map
    pending, untaken, zero = either(term.pending, slope.untaken), term.untaken, either(term.zero, slope.zero)
    if Hazard.VARIES in found:
        pending, untaken = either(pending, untaken), ()
    # The result is finite past a pole only if something saturates, which reverse mode has met by then.
    is_singular = Hazard.ROOT in found or (Hazard.POLE in found and (is_forward or Hazard.SATURATES in met))
    met |= Hazard.ROOT if is_singular else Hazard.NONE
    pending = either(pending, term.zero if found & (Hazard.ROOT | Hazard.POLE) else ())
    # An infinite element that is not selected leaves the result finite. One that is multiplied by zero does not.
    pending = either(pending, tuple(c for c in term.zero if not c.operands and Hazard.SCALES in found))
    pending = either(pending, slope.zero if Hazard.ROOT in met else ())
    # An infinite limit makes NaN where a slope that grows comes before one that saturates.
    first, second = (Hazard.GROWS, Hazard.SATURATES) if is_forward else (Hazard.SATURATES, Hazard.GROWS)
    met |= found & second if first in met else Hazard.NONE
    met |= _UNSAFE if Hazard.CANCELS in found else found & first
    infinite = either(term.infinite, slope.infinite)
    if _UNSAFE in met and (not is_forward or Hazard.SATURATES in found):
        pending = either(pending, infinite)
    return Term(raw, pending, untaken, without(zero, pending), without(infinite, pending) if is_forward else (), met)


def summed_like(term: Term, primal: Any, whole: Any) -> Term:
    """A cotangent of the shape of `whole`, summed over the axes along which `primal` was broadcast."""
    pattern = primal.type.broadcastable
    axes = [axis for axis, pair in enumerate(zip(pattern, whole.type.broadcastable, strict=True)) if pair[0] > pair[1]]
    if not axes or not is_live(term.raw):
        return term
    term = term.applied(whole, tuple(c for c in term.pending if c.varies_along(pattern)))
    lost = tuple(condition for condition in either(term.untaken, term.zero) if condition.varies_along(pattern))
    term = term.only(lambda condition: not condition.varies_along(pattern))
    everywhere = masks.mapped(lost, lambda value: value.all(axes, keepdims=True), pattern)
    (raw,) = from_template(_summed, tuple(axes), [term.raw], whole)
    return replace(term, raw=raw, zero=either(term.zero, everywhere))


def _summed(axes: tuple[int, ...], term: Any) -> list[Variable]:
    return [term.sum(axes, keepdims=True)]


def through(
    node: Apply, seeds: Sequence[Term], linear: Callable[[list[Any]], Sequence[Any]], is_forward: bool
) -> list[Term]:
    """The terms on the other side of a node that is differentiated whole, by the map `linear`."""
    primals, targets = (node.inputs, node.outputs) if is_forward else (node.outputs, node.inputs)
    live = [position for position, seed in enumerate(seeds) if is_live(seed.raw)]
    if isinstance(node.op, _IDENTITIES) and live == [0] and not is_steep(node.op):
        return [seeds[0].with_raw(raw) for raw in linear([seed.raw for seed in seeds])]

    # Conditions without axes that all seeds share go past it as they are.
    passes = all(isinstance(target.type, DenseTensorType) for target in targets if dtype_of(target) in float_dtypes)
    candidates = seeds[live[0]].pending if live and passes else ()
    common = tuple(c for c in candidates if c.is_uniform and all(c in seeds[i].pending for i in live))
    seeds = [seed.applied(p, without(seed.pending, common)) for seed, p in zip(seeds, primals, strict=True)]
    raws, shared = linear([seed.raw for seed in seeds]), _shared([seeds[i] for i in live])
    indicators = partial(_indicators, linear, primals, seeds)
    is_elementwise = is_elementwise_op(node.op)
    moving = masks.moving(either(*(mask for seed in seeds for mask in (seed.untaken, seed.zero))))

    terms = []
    for position, (raw, target) in enumerate(zip(raws, targets, strict=True)):
        if not live or not isinstance(raw.type, DenseTensorType):
            terms.append(Term(raw))
            continue
        pattern = target.type.broadcastable
        fits = is_elementwise and all(len(pattern) == primals[i].type.ndim for i in live)
        term = shared.only(lambda c: c.is_uniform or (fits and not c.varies_along(pattern)))  # noqa: B023
        if issubclass(kind_of(node.op), (*_REARRANGING, *_SELECTING, *_ASSEMBLING)):
            terms.append(_rearranged(node, replace(term, raw=raw), shared, indicators, position, is_forward, moving))
            continue
        found = Hazard.NONE
        for index in live if is_forward else [position]:
            found |= hazards(node, index)
        terms.append(along(term, raw, Slope(found), is_forward))
    return terms


def _shared(seeds: Sequence[Term]) -> Term:
    """What holds for all of these."""
    if len(seeds) < 2:
        return replace(seeds[0], raw=None) if seeds else Term(None)
    common: dict[str, Any] = {
        name: tuple(c for c in getattr(seeds[0], name) if all(c in getattr(seed, name) for seed in seeds[1:]))
        for name in _MASKS
    }
    return Term(None, **common, met=reduce(operator.or_, (seed.met for seed in seeds)))


def _indicators(linear: Any, primals: Sequence[Any], seeds: Sequence[Term], kinds: Sequence[str]) -> Sequence[Any]:
    """The map, applied to ones wherever these masks of the seeds do not hold."""

    def indicator(seed: Term, primal: Any) -> Any:
        if not is_live(seed.raw):
            return seed.raw if is_disconnected(seed.raw) else zero_term(primal)
        ones, mask = pt.ones_like(primal, seed.raw.dtype), either(*(getattr(seed, kind) for kind in kinds))
        return masks.zeroed(ones, mask, primal)

    return linear(list(map(indicator, seeds, primals, strict=True)))


def _rearranged(
    node: Apply, term: Term, shared: Term, indicators: Any, position: int, is_forward: bool, moving: Mask
) -> Term:
    pattern = (node.outputs if is_forward else node.inputs)[position].type.broadcastable

    def image(*kinds: str, always: bool = False) -> Mask:
        if not always and all(c.is_uniform for kind in kinds for c in getattr(shared, kind)):
            return ()
        return (Condition(lambda: pt.eq(indicators(kinds)[position], 0), (), pattern, made_of=moving),)

    # Where elements are only copied, a mask costs little to follow, and so is worth applying at any slope.
    if isinstance(node.op, (DimShuffle, Reshape, Alloc if is_forward else Sum)):
        untaken, infinite = either(term.untaken, image("untaken")), either(term.infinite, image("infinite"))
        return replace(term, untaken=untaken, zero=either(term.zero, image("zero")), infinite=infinite)
    kinds = _ASSEMBLING if is_forward else (*_SELECTING, IncSubtensor, AdvancedIncSubtensor)
    leaves_zeros = issubclass(kind_of(node.op), kinds)
    return replace(term, zero=either(term.zero, image("untaken", "zero", always=leaves_zeros)))
