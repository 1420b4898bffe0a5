"""The vector form of each PyTensor scalar op that has one."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.scalar.basic import ScalarOp

from ofg.backends.numba import elementary
from ofg.backends.numba.vectors import BOOL, Vector, where

type VectorForm = Callable[..., Any]


def _fold(combine: VectorForm) -> VectorForm:
    return lambda *operands: reduce(combine, operands)


def _intrinsic(name: str) -> VectorForm:
    return lambda x: x.intrinsic(name)


ELEMENTARY: dict[type, VectorForm] = {
    ps.Exp: elementary.exp,
    ps.Expm1: elementary.expm1,
    ps.Log: elementary.log,
    ps.Log1p: elementary.log1p,
    ps.Log1mexp: elementary.log1mexp,
    ps.Pow: elementary.power,
    ps.Sigmoid: elementary.sigmoid,
    ps.Softplus: elementary.softplus,
    ps.Tanh: elementary.tanh,
}
# In these three tables, operands are first cast to the dtype of the result.
_ON_FLOATS: dict[type, VectorForm] = {
    ps.TrueDiv: operator.truediv,
    ps.Reciprocal: lambda x: 1 / x,
    ps.Sqrt: _intrinsic("sqrt"),
    ps.Floor: _intrinsic("floor"),
    ps.Ceil: _intrinsic("ceil"),
    ps.Trunc: _intrinsic("trunc"),
    ps.RoundHalfToEven: _intrinsic("rint"),
    ps.Sign: lambda x: where(abs(x) > 0, x.like(1).intrinsic("copysign", x), abs(x)),
    **ELEMENTARY,
}
_ON_NUMBERS: dict[type, VectorForm] = {
    ps.Add: _fold(operator.add),
    ps.Mul: _fold(operator.mul),
    ps.Sub: operator.sub,
    ps.Neg: operator.neg,
    ps.Abs: abs,
    ps.Sqr: lambda x: x * x,
}
_ON_ANYTHING: dict[type, VectorForm] = {
    ps.Identity: lambda x: x,
    ps.Cast: lambda x: x,
    ps.AND: _fold(operator.and_),
    ps.OR: _fold(operator.or_),
    ps.XOR: _fold(operator.xor),
    ps.Invert: operator.invert,
    ps.Maximum: _fold(lambda x, y: where((x > y) | x.differs(x), x, y)),
    ps.Minimum: _fold(lambda x, y: where((x < y) | x.differs(x), x, y)),
    ps.Clip: lambda x, low, high: where(x < low, low, where(x > high, high, x)),
}
# Operands are first cast to their common dtype.
_PREDICATES: dict[type, VectorForm] = {
    ps.LT: operator.lt,
    ps.LE: operator.le,
    ps.GT: operator.gt,
    ps.GE: operator.ge,
    ps.EQ: Vector.equals,
    ps.NEQ: Vector.differs,
    ps.IsNan: lambda x: x.differs(x),
    ps.IsInf: lambda x: abs(x.astype(np.result_type(x.dtype, np.float32))).equals(math.inf),
}


def vector_form(op: ScalarOp, operand_dtypes: Sequence[str], result_dtype: str) -> VectorForm | None:
    """The op as a function of vectors of these dtypes, or None if it must be called lane by lane."""
    kind, dtype = type(op), np.dtype(result_dtype)
    kinds = {np.dtype(operand).kind for operand in operand_dtypes}
    if kind is ps.Switch:
        return lambda condition, x, y: where(condition.astype(BOOL), x.astype(dtype), y.astype(dtype))
    if kind is ps.Second:
        return lambda _, x: x
    if kind in _PREDICATES:
        form, dtype = _PREDICATES.get(kind), np.result_type(*operand_dtypes)
        if dtype.kind == "f" and "f" not in kinds:  # int64 beside uint64, which no dtype holds exactly
            return None
    else:
        tables = {"f": [_ON_FLOATS, _ON_NUMBERS], "b": []}.get(dtype.kind, [_ON_NUMBERS])
        form = next((table[kind] for table in [*tables, _ON_ANYTHING] if kind in table), None)
    if form is None or ("f" in kinds and dtype.kind in "iu"):
        return None
    return lambda *operands: form(*(operand.astype(dtype) for operand in operands))
