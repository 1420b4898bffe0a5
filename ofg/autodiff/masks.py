"""Where a term is zero for a reason that does not move with the input. A mask builds its graph only if it is used."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from itertools import chain
from operator import add, and_, or_
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.conditional.op import ifelse
from pytensor.gradient import grad_scale
from pytensor.tensor.type import float_dtypes

from ofg.graph.rebuilding import fill_value
from ofg.graph.templates import applied

type Pattern = tuple[bool, ...]  # for each axis, whether it is broadcast
type Mask = tuple["Condition", ...]  # which holds where any of them does

_MAX_DEPTH = 8  # or a long sum would nest conditions as deep as it has terms


@dataclass(frozen=True)
class Condition:
    """`test(*operands)`. One that is the same throughout has no axes, and so fits a term of any rank."""

    test: Callable[..., Any]
    operands: tuple[Any, ...]
    pattern: Pattern
    is_branch: bool = False  # of a `switch` or an `ifelse`
    is_lazy: bool = False  # whether what it rules out is best not computed, as a branch of `ifelse`
    depth: int = 0  # how deeply it nests other conditions
    is_factor: bool = False  # whether it tests for a zero that a later derivative may be taken in
    made_of: Mask = field(default=(), compare=False)  # such conditions, and those that were made of them

    @property
    def may_move(self) -> bool:
        return self.is_factor or bool(self.made_of)

    @cached_property
    def zeros(self) -> Any:
        """A scalar 0 that moves if any of those factors does where it is zero."""
        if self.is_factor:
            return pt.switch(self.value, self.operands[0], 0).sum()
        return reduce(add, (condition.zeros for condition in self.made_of))

    @property
    def is_uniform(self) -> bool:
        return all(self.pattern)

    def varies_along(self, pattern: Pattern) -> bool:
        """Whether a variable with this pattern has summed over elements that differ in it."""
        return not self.is_uniform and any(new and not own for own, new in zip(self.pattern, pattern, strict=True))

    @cached_property
    def value(self) -> Any:
        is_plain = self.test in _ELEMENTWISE
        value = applied(self.test, *self.operands) if is_plain else self.test(*self.operands)
        return value.squeeze() if self.is_uniform else value


def is_true(x: Any) -> Any:
    return x.astype("bool")


def is_false(x: Any) -> Any:
    return pt.eq(x, 0)  # not `~x`, which is -2 in a fused loop on the Python linker


_ELEMENTWISE = {is_true, is_false, pt.isinf, pt.lt, pt.gt}
ALWAYS = Condition(pt.constant, (np.True_,), ())
_ON_ARRAYS: dict[Any, Any] = {is_true: np.any, is_false: lambda x: not x.all(), pt.isinf: lambda x: np.isinf(x).any()}


def where(test: Callable[..., Any], *operands: Any, is_branch: bool = False, is_lazy: bool = False) -> Mask:
    """An elementwise test, unless constant data show that it holds nowhere."""
    data = fill_value(operands[0]) if test in _ON_ARRAYS else None
    if data is not None and not _ON_ARRAYS[test](data):
        return ()
    pattern = tuple(map(all, zip(*(operand.type.broadcastable for operand in operands), strict=True)))
    is_factor = test is is_false and not is_branch and operands[0].dtype in float_dtypes
    return (Condition(test, operands, pattern, is_branch, is_lazy, is_factor=is_factor and data is None),)


def moving(mask: Mask) -> Mask:
    return tuple(condition for condition in mask if condition.may_move)


def value_of(mask: Mask) -> Any:
    return reduce(partial(applied, or_), (condition.value for condition in mask))


def pattern_of(mask: Mask) -> Pattern:
    return tuple(map(all, zip(*(c.pattern for c in mask if not c.is_uniform), strict=True)))


def either(*masks: Mask) -> Mask:
    if len(masks := tuple(filter(None, masks))) < 2:
        return masks[0] if masks else ()
    return tuple(dict.fromkeys(chain(*masks)))


def without(mask: Mask, other: Mask) -> Mask:
    return tuple(condition for condition in mask if condition not in other) if mask and other else mask


def both(first: Mask, second: Mask) -> Mask:
    """A mask that holds only where both do. It may miss rare pairs, which leaves a NaN and never a wrong number."""
    if not first or not second:
        return ()
    rests = without(first, second), without(second, first)
    found = without(first, rests[0])
    if not all(condition.is_branch for condition in either(*rests)):
        # A test of a scalar parameter costs nothing only while it stays apart from tests of each element.
        return either(found, *(_pair(*(only_uniform(rest, kind) for rest in rests)) for kind in (True, False)))
    return either(found, _pair(*rests))


def only_uniform(mask: Mask, is_uniform: bool = True) -> Mask:
    return tuple(condition for condition in mask if condition.is_uniform == is_uniform)


def _pair(first: Mask, second: Mask) -> Mask:
    depth = 1 + max((condition.depth for condition in (*first, *second)), default=0)
    if not first or not second or _are_opposite(first, second) or depth > _MAX_DEPTH:
        return ()
    is_branch = all(condition.is_branch for condition in (*first, *second))
    parts = either(first, second)
    return (Condition(_and, (first, second), pattern_of(parts), is_branch, depth=depth, made_of=moving(parts)),)


def _and(first: Mask, second: Mask) -> Any:
    return applied(and_, value_of(first), value_of(second))


def _are_opposite(first: Mask, second: Mask) -> bool:
    tests = {condition.test for condition in (*first, *second)}
    return len(first) == len(second) == 1 and tests == {is_true, is_false} and first[0].operands == second[0].operands


def mapped(mask: Mask, function: Callable[[Any], Any], pattern: Pattern) -> Mask:
    """`function` of the mask's value, which gives a variable of this pattern."""
    return (Condition(lambda: function(value_of(mask)), (), pattern, made_of=moving(mask)),) if mask else ()


def mended(term: Any, mask: Mask, primal: Any) -> Any:
    """The term, with zeros where the mask holds, and with its own derivatives there if those zeros may move."""
    for condition in (loose := moving(mask)):
        # Behind a factor of zero, a term is already zero or else NaN. Its slope in that factor is not zero.
        if condition.is_factor:
            term = applied(_unspoilt, term, condition.value, condition.operands[0])
        else:
            term = applied(_unspoilt_from_afar, term, condition.value, condition.zeros)
    return zeroed(term, without(mask, loose), primal)


def _unspoilt(term: Any, holds: Any, factor: Any, slope: float = np.inf) -> Any:
    is_spoilt, zero, factor = holds & pt.isnan(term), np.zeros((), term.dtype), factor.astype(term.dtype)
    factor = factor if holds.ndim else factor.squeeze()
    # The NaN came of an infinite slope, which the factor meets once it moves.
    return pt.switch(is_spoilt, grad_scale(pt.switch(is_spoilt, factor, zero), slope), term)


def _unspoilt_from_afar(term: Any, holds: Any, zeros: Any) -> Any:
    """Past an indexing or a sum, it is not known which of the zeros meets the slope."""
    return _unspoilt(term, holds, zeros, np.nan)


def _zero_where(term: Any, holds: Any) -> Any:
    return pt.switch(holds, np.zeros((), term.dtype), term)


def _zero_unless(term: Any, holds: Any) -> Any:
    return pt.switch(holds, term, np.zeros((), term.dtype))


def zeroed(term: Any, mask: Mask, primal: Any) -> Any:
    if ALWAYS in mask:
        return primal.zeros_like(dtype=term.dtype)
    if eager := tuple(condition for condition in mask if not condition.is_lazy):
        # Spelled as a switch's own pullback is, so that PyTensor's rewrites merge the two.
        branches = tuple(c for c in eager if c.test is is_false and c.operands[0].dtype == "bool")
        if others := without(eager, branches):
            term = applied(_zero_where, term, value_of(others))
        for condition in branches:
            term = applied(_zero_unless, term, replace(condition, test=is_true).value)
    for condition in without(mask, eager):
        zeros = primal.zeros_like(dtype=term.dtype)
        term = ifelse(condition.operands[0], *((zeros, term) if condition.test is is_true else (term, zeros)))
    return term
