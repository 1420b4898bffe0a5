"""The vector form of each PyTensor scalar op that has one."""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Constant
from pytensor.scalar.basic import ScalarOp
from pytensor.scalar.loop import ScalarLoop

from ofg.backends.numba import elementary, special
from ofg.backends.numba.vectors import BOOL, Slot, Vector, maximum, minimum, where
from ofg.graphs import is_stock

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
    ps.Sin: special.sin,
    ps.Cos: special.cos,
    ps.Erf: special.erf,
    ps.Erfc: special.erfc,
    ps.Erfcx: special.erfcx,
    ps.GammaLn: special.gammaln,
    ps.Psi: special.digamma,
}
# In these four tables, operands are first cast to the dtype of the result.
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
    ps.Maximum: _fold(maximum),
    ps.Minimum: _fold(minimum),
    ps.Clip: lambda x, low, high: where(x < low, low, where(x > high, high, x)),
}
_ON_BOOLS: dict[type, VectorForm] = {ps.Add: _fold(operator.or_), ps.Mul: _fold(operator.and_)}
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

_WITH_GRAPH = (ps.Composite, ScalarLoop)
# Worth a loop of ours by themselves, and cheaper to compute again than to keep.
COSTLY = {*ELEMENTARY, ScalarLoop}
CHEAP = {*_ON_NUMBERS, *_ON_ANYTHING, *_PREDICATES, ps.Switch, ps.Second}


def vector_form(op: ScalarOp, operand_dtypes: Sequence[str], result_dtype: str) -> VectorForm | None:
    """The op as a function of vectors of these dtypes, or None if it must be called lane by lane."""
    if type(op) in _WITH_GRAPH:
        return _graph_form(op)
    kind, dtype = type(op), np.dtype(result_dtype or bool)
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
        tables = {"f": [_ON_FLOATS, _ON_NUMBERS], "b": [_ON_BOOLS]}.get(dtype.kind, [_ON_NUMBERS])
        form = next((table[kind] for table in [*tables, _ON_ANYTHING] if kind in table), None)
    if form is None or ("f" in kinds and dtype.kind in "iu"):
        return None
    return lambda *operands: form(*(operand.astype(dtype) for operand in operands))


def _graph_form(op: Any) -> VectorForm | None:
    """An op with an inner graph has a vector form if all of that has. Several outputs come as a list."""
    nodes, dtypes = op.fgraph.toposort(), {variable.type.dtype for variable in op.fgraph.variables}
    if any(dtype == "float16" or "complex" in dtype for dtype in dtypes):
        return None
    forms: list[Any] = [
        vector_form(node.op, [v.type.dtype for v in node.inputs], node.outputs[0].type.dtype) for node in nodes
    ]
    if None in forms:
        return None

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
    """Step all lanes until the last one has finished. Those that finish earlier keep their values."""
    lanes, code, n_carried = n_steps.lanes, n_steps.lanes.code, len(op.outputs) - op.is_while
    initial = [
        operand.astype(output.type.dtype) for operand, output in zip(operands, op.outputs[:n_carried], strict=False)
    ]
    state = [Slot(value) for value in [*initial, *[lanes.constant(False, BOOL)] * op.is_while]]
    remaining, active = Slot(n_steps.astype("int64")), Slot(n_steps > 0)
    with code.while_(lambda: active.get().any()):
        results = update(*(slot.get() for slot in state[:n_carried]), *operands[n_carried:])
        for slot, result in zip(state, results, strict=True):
            slot.set(where(active.get(), result, slot.get()))
        remaining.set(remaining.get() - 1)
        going = active.get() & (remaining.get() > 0)
        active.set(going & ~results[-1] if op.is_while else going)
    return [slot.get() for slot in state]


def has_hidden_state(op: Any) -> bool:
    """Whether a scalar op may equal one that computes something else, since by default only their classes are compared.

    Stock compiles each node by itself, and so gets away with that. Our code for equal ops is shared.
    """
    if type(op) in _WITH_GRAPH:
        return any(has_hidden_state(node.op) for node in op.fgraph.apply_nodes)
    return type(op).__eq__ is ScalarOp.__eq__ and not is_stock(op) and bool(vars(op).keys() - {"name"})


def structure_of(op: Any) -> Hashable:
    """All that the generated code takes from an op. Names are no part of it."""
    kind = f"{type(op).__module__}.{type(op).__qualname__}"
    if type(op) not in _WITH_GRAPH:
        return kind
    labels: dict[Any, Hashable] = {v: (position, v.type.dtype) for position, v in enumerate(op.fgraph.inputs)}

    def label(v: Any) -> Hashable:
        return (np.asarray(v.data, v.type.dtype).tobytes(), v.type.dtype) if isinstance(v, Constant) else labels[v]

    steps = []
    for node in op.fgraph.toposort():
        steps.append((structure_of(node.op), *map(label, node.inputs)))
        labels |= {output: (len(labels) + i, output.type.dtype) for i, output in enumerate(node.outputs)}
    return (
        kind,
        getattr(op, "is_while", None),
        tuple(steps),
        tuple(labels.values()),
        tuple(map(label, op.fgraph.outputs)),
    )
