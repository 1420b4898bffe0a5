"""The table of scalar ops. Each entry takes tensors that are already of one dtype."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import pytensor.scalar as ps
import torch
from pytensor.scalar import math as pm
from torch import special

from ofg.backends.torch.special import gamma, log1mexp, polygamma, trigamma


def _round_half_away(x: Any) -> Any:
    whole = torch.trunc(x)
    return torch.where(abs(x - whole) >= 0.5, whole + torch.sign(x), whole)


def _unless_by_zero(divide: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy gives 0 where Torch raises, or, compiled, ends the process."""
    return lambda x, y: divide(x, y.masked_fill(y == 0, 1)).masked_fill(y == 0, 0)


def _same(x: Any) -> Any:
    return x


FUNCTIONS: dict[type, Callable[..., Any]] = {
    ps.Add: lambda *terms: reduce(torch.add, terms),
    ps.Mul: lambda *factors: reduce(torch.mul, factors),
    ps.Sub: torch.sub,
    ps.TrueDiv: torch.div,
    ps.IntDiv: torch.floor_divide,
    ps.Mod: torch.remainder,
    ps.Pow: torch.pow,
    ps.Neg: torch.neg,
    ps.Abs: torch.abs,
    ps.Sign: lambda x: torch.where(torch.isnan(x), x, torch.sgn(x)),
    ps.Reciprocal: torch.reciprocal,
    ps.Sqr: lambda x: torch.mul(x, x),
    ps.Sqrt: torch.sqrt,
    ps.Maximum: torch.maximum,
    ps.Minimum: torch.minimum,
    ps.Clip: lambda x, low, high: torch.where(x < low, low, torch.where(x > high, high, x)),
    ps.Identity: _same,
    ps.Ceil: torch.ceil,
    ps.Floor: torch.floor,
    ps.Trunc: torch.trunc,
    ps.RoundHalfToEven: torch.round,
    ps.RoundHalfAwayFromZero: _round_half_away,
    ps.LT: torch.lt,
    ps.LE: torch.le,
    ps.GT: torch.gt,
    ps.GE: torch.ge,
    ps.EQ: torch.eq,
    ps.NEQ: torch.ne,
    ps.IsNan: torch.isnan,
    ps.IsInf: torch.isinf,
    ps.AND: torch.bitwise_and,
    ps.OR: torch.bitwise_or,
    ps.XOR: torch.bitwise_xor,
    ps.Invert: torch.bitwise_not,
    ps.Exp: torch.exp,
    ps.Exp2: torch.exp2,
    ps.Expm1: torch.expm1,
    ps.Log: torch.log,
    ps.Log2: torch.log2,
    ps.Log10: torch.log10,
    ps.Log1p: torch.log1p,
    ps.Sin: torch.sin,
    ps.Cos: torch.cos,
    ps.Tan: torch.tan,
    ps.ArcSin: torch.asin,
    ps.ArcCos: torch.acos,
    ps.ArcTan: torch.atan,
    ps.ArcTan2: torch.atan2,
    ps.Sinh: torch.sinh,
    ps.Cosh: torch.cosh,
    ps.Tanh: torch.tanh,
    ps.ArcSinh: torch.asinh,
    ps.ArcCosh: torch.acosh,
    ps.ArcTanh: lambda x: (torch.log1p(x) - torch.log1p(-x)) / 2,  # compiled, Torch's own loses small values
    ps.Real: torch.real,
    ps.Imag: torch.imag,
    ps.Conj: lambda x: x.conj_physical(),
    pm.Sigmoid: torch.sigmoid,
    # Above the threshold the result is x, which by default comes too soon for float64.
    pm.Softplus: lambda x: torch.nn.functional.softplus(x, threshold=40),
    pm.Log1mexp: log1mexp,
    pm.Erfc: torch.erfc,
    pm.Erfcx: special.erfcx,
    pm.Erfinv: torch.erfinv,
    pm.Erfcinv: lambda x: special.ndtri(x / 2) / -math.sqrt(2),
    pm.Gamma: gamma,
    pm.GammaLn: torch.lgamma,
    pm.Psi: torch.digamma,
    pm.TriGamma: trigamma,
    pm.PolyGamma: polygamma,
    pm.I0: special.i0,
    pm.I1: special.i1,
}
_UNROUNDED = (ps.Ceil, ps.Floor, ps.Trunc, ps.RoundHalfToEven, ps.RoundHalfAwayFromZero)
# Where Torch differs from NumPy, by the kind of the dtype.
_ON_INTEGERS: dict[type, Callable[..., Any]] = {
    ps.IntDiv: _unless_by_zero(torch.floor_divide),
    ps.Mod: _unless_by_zero(torch.remainder),
    ps.Sign: torch.sign,
    **dict.fromkeys(_UNROUNDED, _same),
}
BY_KIND: dict[str, dict[type, Callable[..., Any]]] = {
    "b": dict.fromkeys((ps.Abs, ps.Sign, *_UNROUNDED), _same),
    "i": _ON_INTEGERS,
    "u": _ON_INTEGERS,
    "f": {ps.Imag: torch.zeros_like},
}
