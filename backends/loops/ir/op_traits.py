"""What planning needs to know of scalar ops: which have a vector form, what they cost, and when two are the same."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.scalar.basic import ScalarOp
from pytensor.scalar.loop import ScalarLoop

from ofg.backends.loops.ir.tuning import Tuning
from ofg.graph.equivalence import structural_key
from ofg.graph.rebuilding import is_stock


class Term(ps.Mul):
    """A matrix's element times a vector's, in a product that tiles take. Like BLAS, their sum is not compensated."""


# These are exact classes, since a subclass may compute something else.
ELEMENTARY = {
    *(ps.Exp, ps.Expm1, ps.Log, ps.Log1p, ps.Log1mexp, ps.Pow, ps.Sigmoid, ps.Softplus, ps.Tanh),
    *(ps.Sin, ps.Cos, ps.Erf, ps.Erfc, ps.Erfcx, ps.GammaLn, ps.Psi, ps.TriGamma, ps.PolyGamma),
}
_ON_FLOATS = {ps.TrueDiv, ps.Reciprocal, ps.Sqrt, ps.Floor, ps.Ceil, ps.Trunc, ps.RoundHalfToEven, ps.Sign, *ELEMENTARY}
_ON_NUMBERS = {ps.Sub, ps.Neg, ps.Abs, ps.Sqr}
_ON_ANYTHING = {
    ps.Add,
    ps.Mul,
    Term,
    ps.Identity,
    ps.Cast,
    ps.AND,
    ps.OR,
    ps.XOR,
    ps.Invert,
    ps.Maximum,
    ps.Minimum,
    ps.Clip,
}
PREDICATES = {ps.LT, ps.LE, ps.GT, ps.GE, ps.EQ, ps.NEQ, ps.IsNan, ps.IsInf}
SELECTIONS = {ps.Switch, ps.Second}
WITH_GRAPH = {ps.Composite, ScalarLoop}
VECTORIZED = _ON_FLOATS | _ON_NUMBERS | _ON_ANYTHING | PREDICATES | SELECTIONS

CHEAP = {*_ON_NUMBERS, *_ON_ANYTHING, *PREDICATES, *SELECTIONS}  # cheaper to compute again than to keep


def has_vector_form(op: Any, operand_dtypes: Sequence[str], result_dtype: str) -> bool:
    """If it has none, the op is called lane by lane."""
    kind, kinds = type(op), {np.dtype(dtype).kind for dtype in operand_dtypes}
    if kind in WITH_GRAPH:
        if any(v.type.dtype == "float16" or "complex" in v.type.dtype for v in op.fgraph.variables):
            return False
        return all(has_vector_form(node.op, *dtypes_of(node)) for node in op.fgraph.apply_nodes)
    if kind in PREDICATES:  # no dtype holds both int64 and uint64 exactly
        return "f" in kinds or np.result_type(*operand_dtypes).kind != "f"
    result = np.dtype(result_dtype).kind
    if result in "iu" and "f" in kinds:  # LLVM leaves the conversion of NaN to an integer undefined
        return kind in SELECTIONS
    if kind in _ON_FLOATS:
        return result == "f"
    return result != "b" if kind in _ON_NUMBERS else kind in VECTORIZED


def weight_of(op: Any, tuning: Tuning) -> int:
    """How much code it takes, in plain operations."""
    if isinstance(op, ScalarLoop):
        return tuning.max_unrolled_ops
    return tuning.function_ops if type(op) in ELEMENTARY else 1


def dtypes_of(node: Any) -> tuple[list[str], str]:
    """Of a node's operands, and of its first result."""
    return [variable.type.dtype for variable in node.inputs], node.outputs[0].type.dtype


def has_hidden_state(op: Any) -> bool:
    """Whether a scalar op may equal one that computes something else, since by default only their classes are compared.

    That does stock no harm, as it compiles each node by itself. Our code for equal ops is shared.
    """
    if type(op) in WITH_GRAPH:
        return any(has_hidden_state(node.op) for node in op.fgraph.apply_nodes)
    return type(op).__eq__ is ScalarOp.__eq__ and not is_stock(op) and bool(vars(op).keys() - {"name"})


def structure_of(op: Any) -> Hashable:
    """All that the generated code takes from an op. Names are no part of it."""
    kind = f"{type(op).__module__}.{type(op).__qualname__}"
    if type(op) not in WITH_GRAPH:
        return kind

    def dtypes(variables: Sequence[Any]) -> tuple[str, ...]:
        return tuple(variable.type.dtype for variable in variables)

    def bits(constant: Any) -> Hashable:
        return np.asarray(constant.data, constant.type.dtype).tobytes(), constant.type.dtype

    graph = op.fgraph
    steps = (((structure_of(node.op), dtypes(node.outputs)), node.inputs, node.outputs) for node in graph.toposort())
    key = structural_key(graph.inputs, steps, graph.outputs, bits)
    return kind, getattr(op, "is_while", None), dtypes(graph.inputs), key
