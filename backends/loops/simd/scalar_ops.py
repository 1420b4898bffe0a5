"""The vector form of each PyTensor scalar op that has one."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Constant
from pytensor.scalar.basic import ScalarOp
from pytensor.scalar.loop import ScalarLoop

from ofg.backends.loops.ir.op_traits import PREDICATES, WITH_GRAPH, Term, dtypes_of
from ofg.backends.loops.simd import elementary, special
from ofg.backends.loops.simd.vectors import BOOL, MutableVector, Vector, maximum, minimum, where

type VectorForm = Callable[..., Any]


def _fold(combine: VectorForm) -> VectorForm:
    return lambda *operands: reduce(combine, operands)


def _intrinsic(name: str) -> VectorForm:
    return lambda x: x.intrinsic(name)


# Operands are first cast to the dtype of the result or, for a predicate, to their common dtype.
FORMS: dict[type, VectorForm] = {
    ps.Exp: elementary.exp,
    ps.Expm1: elementary.expm1,
    ps.Log: elementary.log,
    ps.Log1p: elementary.log1p,
    ps.Log1mexp: elementary.log1mexp,
    ps.Pow: elementary.power,
    ps.Sigmoid: elementary.sigmoid,
    ps.Softplus: elementary.softplus,
    ps.Tanh: elementary.tanh,
    ps.Sin: special.sin,
    ps.Cos: special.cos,
    ps.Erf: special.erf,
    ps.Erfc: special.erfc,
    ps.Erfcx: special.erfcx,
    ps.GammaLn: special.gammaln,
    ps.Psi: special.digamma,
    ps.TriGamma: lambda x: special.polygamma(x.like(1), x),
    ps.PolyGamma: special.polygamma,
    ps.TrueDiv: operator.truediv,
    ps.Reciprocal: lambda x: 1 / x,
    ps.Sqrt: _intrinsic("sqrt"),
    ps.Floor: _intrinsic("floor"),
    ps.Ceil: _intrinsic("ceil"),
    ps.Trunc: _intrinsic("trunc"),
    ps.RoundHalfToEven: _intrinsic("rint"),
    ps.Sign: lambda x: where(abs(x) > 0, x.like(1).intrinsic("copysign", x), abs(x)),
    ps.Add: _fold(operator.add),
    ps.Mul: _fold(operator.mul),
    Term: operator.mul,
    ps.Sub: operator.sub,
    ps.Neg: operator.neg,
    ps.Abs: abs,
    ps.Sqr: lambda x: x * x,
    ps.Identity: lambda x: x,
    ps.Cast: lambda x: x,
    ps.AND: _fold(operator.and_),
    ps.OR: _fold(operator.or_),
    ps.XOR: _fold(operator.xor),
    ps.Invert: operator.invert,
    ps.Maximum: _fold(maximum),
    ps.Minimum: _fold(minimum),
    ps.Clip: lambda x, low, high: where(x < low, low, where(x > high, high, x)),
    ps.LT: operator.lt,
    ps.LE: operator.le,
    ps.GT: operator.gt,
    ps.GE: operator.ge,
    ps.EQ: Vector.equals,
    ps.NEQ: Vector.differs,
    ps.IsNan: lambda x: x.differs(x),
    ps.IsInf: lambda x: abs(x.astype(np.result_type(x.dtype, np.float32))).equals(math.inf),
}
_ON_BOOLS: dict[type, VectorForm] = {ps.Add: FORMS[ps.OR], ps.Mul: FORMS[ps.AND]}


def vector_form(op: ScalarOp, operand_dtypes: Sequence[str], result_dtype: str) -> VectorForm:
    """The op as a function of vectors of these dtypes, for which `has_vector_form` must hold."""
    if (kind := type(op)) in WITH_GRAPH:
        return _graph_form(op)
    dtype = np.result_type(*operand_dtypes) if kind in PREDICATES else np.dtype(result_dtype)
    if kind is ps.Switch:
        return lambda condition, x, y: where(condition.astype(BOOL), x.astype(dtype), y.astype(dtype))
    if kind is ps.Second:
        return lambda _, x: x
    form = _ON_BOOLS[kind] if dtype == BOOL and kind in _ON_BOOLS else FORMS[kind]
    return lambda *operands: form(*(operand.astype(dtype) for operand in operands))


def _graph_form(op: Any) -> VectorForm:
    """Several outputs come as a list."""
    nodes = op.fgraph.toposort()
    forms = [vector_form(node.op, *dtypes_of(node)) for node in nodes]

    def inner(*operands: Vector) -> list[Vector]:
        values = {v: operand.astype(v.type.dtype) for v, operand in zip(op.fgraph.inputs, operands, strict=True)}

        def value(v: Any) -> Vector:
            return operands[0].lanes.constant(v.data, v.type.dtype) if isinstance(v, Constant) else values[v]

        for node, form in zip(nodes, forms, strict=True):
            results = form(*map(value, node.inputs))
            values |= zip(node.outputs, results if isinstance(results, list) else [results], strict=True)
        return [value(output) for output in op.fgraph.outputs]

    def whole(*operands: Vector) -> Any:
        results = _iterate(op, inner, *operands) if isinstance(op, ScalarLoop) else inner(*operands)
        return results if len(results) > 1 else results[0]

    return whole


def _iterate(op: ScalarLoop, update: VectorForm, n_steps: Vector, *operands: Vector) -> list[Vector]:
    """Step all lanes until the last one has finished. Each lane's results are those of its own last step."""
    lanes, code, n_carried = n_steps.lanes, n_steps.lanes.code, len(op.outputs) - op.is_while
    initial = [
        operand.astype(output.type.dtype) for operand, output in zip(operands, op.outputs[:n_carried], strict=False)
    ]
    # The state runs on in finished lanes, so that no step waits for a selection, and unused results cost nothing.
    state = [MutableVector(value) for value in initial]
    kept = [MutableVector(value) for value in [*initial, *[lanes.constant(False, BOOL)] * op.is_while]]
    remaining, active = MutableVector(n_steps.astype("int64")), MutableVector(n_steps > 0)
    with code.while_(lambda: active.get().any()):
        results = update(*(slot.get() for slot in state), *operands[n_carried:])
        for slot, result in zip(state, results, strict=False):
            slot.set(result)
        for slot, result in zip(kept, results, strict=True):
            slot.set(where(active.get(), result, slot.get()))
        remaining.set(remaining.get() - 1)
        going = active.get() & (remaining.get() > 0)
        active.set(going & ~results[-1] if op.is_while else going)
    return [slot.get() for slot in kept]
