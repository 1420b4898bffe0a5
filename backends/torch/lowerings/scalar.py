"""The table of scalar ops. Each entry takes tensors that are already of one dtype."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import pytensor.scalar as ps
import torch
from torch import special

from ofg.backends.torch.runtime.special import expm1, gamma, log1mexp, polygamma, trigamma


def _round_half_away(x: Any) -> Any:
    whole = torch.trunc(x)
    return torch.where(abs(x - whole) >= 0.5, whole + torch.sign(x), whole)


def _unless_by_zero(divide: Callable[..., Any]) -> Callable[..., Any]:
    """For a divisor of 0, NumPy gives 0. Torch raises or, when compiled, ends the process."""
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
    ps.Expm1: expm1,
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
    ps.Sigmoid: torch.sigmoid,
    # Torch returns x itself above a threshold, whose default is too low for float64.
    ps.Softplus: lambda x: torch.nn.functional.softplus(x, threshold=40),
    ps.Log1mexp: log1mexp,
    ps.Erfc: torch.erfc,
    ps.Erfcx: special.erfcx,
    ps.Erfinv: torch.erfinv,
    ps.Erfcinv: lambda x: special.ndtri(x / 2) / -math.sqrt(2),
    ps.Gamma: gamma,
    ps.GammaLn: torch.lgamma,
    ps.Psi: torch.digamma,
    ps.TriGamma: trigamma,
    ps.PolyGamma: polygamma,
    ps.I0: special.i0,
    ps.I1: special.i1,
}
# Other libraries' ops, such as PyMC's, by the SciPy function that they say they are.
BY_SCIPY_NAME = {"scipy.special.i0e": special.i0e, "scipy.special.i1e": special.i1e}
_WHOLE_ALREADY: dict[type, Callable[..., Any]] = dict.fromkeys(
    (ps.Ceil, ps.Floor, ps.Trunc, ps.RoundHalfToEven, ps.RoundHalfAwayFromZero), _same
)
# Where Torch differs from NumPy, by the kind of the dtype.
_ON_INTEGERS: dict[type, Callable[..., Any]] = {
    ps.IntDiv: _unless_by_zero(torch.floor_divide),
    ps.Mod: _unless_by_zero(torch.remainder),
    ps.Sign: torch.sign,
    **_WHOLE_ALREADY,
}
BY_KIND: dict[str, dict[type, Callable[..., Any]]] = {
    "b": {ps.Abs: _same, ps.Sign: _same, **_WHOLE_ALREADY},
    "i": _ON_INTEGERS,
    "u": _ON_INTEGERS,
    "f": {ps.Imag: torch.zeros_like},
}
