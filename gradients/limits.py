"""Elementwise slopes whose stock formulas fail at a zero, at an infinity, or between crossed bounds.

Each is mended where it is formed. A zero from here says nothing about the rest of the path, so an infinity that moves,
as in `erfcx(1 / x)` at 0, still gives NaN.
"""

from functools import reduce
from operator import or_
from typing import Any

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.scalar.math import BetaInc, Erfcx, GammaInc, GammaIncC, Ive, Owens_t

from ofg.autodiff.links import is_live
from ofg.autodiff.patterns import mends


def _flat_at_infinity(terms: list[Any], operands: Any) -> list[Any]:
    is_far = reduce(or_, map(pt.isinf, operands))
    return [pt.switch(is_far, 0, term) if is_live(term) else term for term in terms]


def _with_factor(term: Any, cotangent: Any, slope: Any) -> Any:
    return (cotangent * slope).astype(term.dtype)


@mends(ps.ArcTan2, Erfcx)
def _levels_off(op: Any, inputs: list[Any], cotangent: Any, terms: list[Any]) -> list[Any]:
    return _flat_at_infinity(terms, inputs)


@mends(GammaInc, GammaIncC)
def _incomplete_gamma(op: Any, inputs: list[Any], cotangent: Any, terms: list[Any]) -> list[Any]:
    k, x = (operand.astype(cotangent.dtype) for operand in inputs)
    density = pt.exp(pt.special.xlogy(k - 1, x) - x - pt.gammaln(k))
    slope = density if isinstance(op, GammaInc) else -density
    return _flat_at_infinity([terms[0], _with_factor(terms[1], cotangent, slope)], inputs)


@mends(BetaInc)
def _incomplete_beta(op: Any, inputs: list[Any], cotangent: Any, terms: list[Any]) -> list[Any]:
    a, b, x = (operand.astype(cotangent.dtype) for operand in inputs)
    density = pt.exp(pt.special.xlogy(a - 1, x) + pt.special.xlog1py(b - 1, -x) - pt.special.betaln(a, b))
    in_shapes = [pt.switch(pt.eq(x, 0) | pt.eq(x, 1), 0, term) for term in terms[:2]]
    return _flat_at_infinity([*in_shapes, _with_factor(terms[2], cotangent, density)], inputs[:2])


@mends(Owens_t)
def _owens_t(op: Any, inputs: list[Any], cotangent: Any, terms: list[Any]) -> list[Any]:
    return [*_flat_at_infinity(terms[:1], inputs[:1]), *_flat_at_infinity(terms[1:], inputs)]


@mends(Ive)
def _scaled_bessel(op: Any, inputs: list[Any], cotangent: Any, terms: list[Any]) -> list[Any]:
    """`iv` is this times `exp(|x|)`, so at 0 both must take the same slope for their kinks to cancel."""
    v, x = inputs
    slope = (pt.ive(v - 1, x) + pt.ive(v + 1, x)) / 2 - pt.sign(x) * pt.ive(v, x)
    return [terms[0], _with_factor(terms[1], cotangent, slope)]


@mends(ps.Clip)
def _clip(op: Any, inputs: list[Any], cotangent: Any, terms: list[Any]) -> list[Any]:
    """The lower bound wins where they cross."""
    return [*terms[:2], pt.switch(inputs[0] < inputs[1], 0, terms[2])]
