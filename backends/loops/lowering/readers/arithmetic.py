"""Elementwise ops and reductions. On lengths and positions they are integer expressions, and take no loop."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Argmax

from ofg.backends.loops.ir import errors, views
from ofg.backends.loops.ir.dataflow import View
from ofg.backends.loops.ir.plan import SymInt
from ofg.backends.loops.ir.sizes import Sizes
from ofg.backends.loops.lowering.fusible import FOLDS, REDUCTIONS, accumulator_of
from ofg.backends.loops.lowering.readers.broadcasting import broadcast
from ofg.backends.loops.lowering.readers.shapes import iota
from ofg.backends.loops.lowering.scope import Scope
from ofg.backends.loops.lowering.translate import reads
from ofg.graph.rebuilding import core_op

type OnNumbers = Callable[..., SymInt]

_MAX_FOLDED = 16  # operands of one sum or product


def _fold(name: str) -> OnNumbers:
    return lambda sizes, *operands: sizes.fold(name, operands)


def _modulo(sizes: Sizes, a: SymInt, b: SymInt) -> SymInt:
    return sizes.select(b, sizes.subtract(a, sizes.product([sizes.define("divide", a, b), b])), 0)


# These give one of their operands, or a truth value, and so cannot overflow a narrow dtype.
_SELECTING: dict[type, OnNumbers] = {
    ps.Maximum: _fold("max"),
    ps.Minimum: _fold("min"),
    ps.Switch: Sizes.select,
    ps.Identity: lambda sizes, a: a,
    ps.Second: lambda sizes, _, a: a,
    ps.Sign: lambda sizes, a: sizes.max(sizes.min(a, 1), -1),
    ps.LT: Sizes.less,
    ps.GT: lambda sizes, a, b: sizes.less(b, a),
    ps.LE: lambda sizes, a, b: sizes.subtract(1, sizes.less(b, a)),
    ps.GE: lambda sizes, a, b: sizes.subtract(1, sizes.less(a, b)),
    ps.EQ: Sizes.equal,
    ps.NEQ: lambda sizes, a, b: sizes.subtract(1, sizes.equal(a, b)),
}
_BY_DTYPE: dict[str, dict[type, Any]] = {
    "int64": {
        ps.Add: _fold("add"),
        ps.Mul: _fold("multiply"),
        ps.Sub: Sizes.subtract,
        ps.Neg: lambda sizes, a: sizes.subtract(0, a),
        ps.Abs: lambda sizes, a: sizes.max(a, sizes.subtract(0, a)),
        ps.Sqr: lambda sizes, a: sizes.product([a, a]),
        ps.IntDiv: _fold("divide"),
        ps.Mod: _modulo,
        ps.Cast: lambda sizes, a: a,
    },
    "bool": {
        ps.AND: _fold("min"),
        ps.OR: _fold("max"),
        ps.Invert: lambda sizes, a: sizes.subtract(1, a),
        ps.Cast: lambda sizes, a: sizes.subtract(1, sizes.equal(a, 0)),
    },
}


@reads(Elemwise, ps.ScalarOp)
def _elementwise(scope: Scope, node: Apply, *inputs: View) -> list[View]:
    op, dtypes, operands = core_op(node), [v.type.dtype for v in node.outputs], broadcast(scope, node.inputs, inputs)
    form = _SELECTING.get(type(op)) or _BY_DTYPE.get(dtypes[0], {}).get(type(op))
    if form and scope.are_numbers(operands, dtypes[0]):
        on_each = np.frompyfunc(lambda *numbers: form(scope.sizes, *numbers), len(operands), 1)
        return [scope.integers(on_each(*map(scope.numbers, operands)), dtypes[0])]
    while type(op) in FOLDS and len(operands) > _MAX_FOLDED:
        first = [scope.cast(operands[0], dtypes[0]), *operands[1:_MAX_FOLDED]]
        operands[:_MAX_FOLDED] = [scope.compute(op, dtypes[0], *first)]
        scope.make_room()
    if len(dtypes) == 1:
        return [scope.compute(op, dtypes[0], *operands)]
    together = scope.compute(op, "", *operands)
    return [scope.compute(output, dtype, together) for output, dtype in enumerate(dtypes)]


@reads(*REDUCTIONS)
def _reduction(scope: Scope, node: Apply, terms: View) -> View:
    op, combine, dtype = node.op, REDUCTIONS[type(node.op)], node.outputs[0].type.dtype
    axes = range(len(terms.axes)) if op.axis is None else op.axis
    for axis in axes if getattr(op, "initial", True) is False else ():
        scope.sizes.require_at_most(1, terms.shape[axis], errors.EMPTY)
    is_exact = not node.outputs[0].type.ndim and dtype in ("int64", terms.dtype if combine in ("max", "min") else "")
    if is_exact and scope.size(terms.shape) and scope.are_numbers([terms], dtype):
        return scope.integers(scope.sizes.fold(combine, scope.numbers(terms).flat), dtype)
    return scope.cast(scope.reduce(terms, axes, combine, accumulator_of(node)), dtype)


@reads(Argmax)
def _argmax(scope: Scope, node: Apply, x: View) -> View:
    """The least position that holds the maximum or, as that is then NaN, a NaN."""
    sizes, axes = scope.sizes, range(len(x.axes)) if node.op.axis is None else node.op.axis
    lengths, kept = [x.shape[axis] for axis in axes], [axis for axis in range(len(x.axes)) if axis not in axes]
    sizes.require_at_most(1, n := sizes.product(lengths), errors.EMPTY)
    hits = scope.compute(ps.eq, "bool", x, views.repeated(scope.reduce(x, axes, "max", x.dtype), x.shape, kept))
    if "float" in x.dtype:
        hits = scope.compute(ps.or_, "bool", hits, scope.compute(ps.isnan, "bool", x))
    positions = views.repeated(views.folded(sizes, iota(scope, n), lengths), x.shape, axes)
    candidates = scope.compute(ps.switch, "int64", hits, positions, scope.literal(2**62, "int64", x.shape))
    return scope.reduce(candidates, axes, "min", "int64")


@reads(CumOp)
def _cumulative(scope: Scope, node: Apply, x: View) -> View:
    result, axis = scope.assembled(x.dtype, x.shape), node.op.axis
    op = ps.add if node.op.mode == "add" else ps.mul

    def accumulate(scope: Scope, terms: View, totals: View, axis: int) -> None:
        shape = [*terms.shape[:axis], *terms.shape[axis + 1 :]]
        # Along memory, a row at a time. Going across rows in vectors would pack each column.
        if axis and not scope.is_small(shape):
            with scope.loop(terms.shape[0]) as (body, i, _):
                accumulate(body, views.row(body.sizes, terms, i), views.row(body.sizes, totals, i), axis - 1)
            return
        running = scope.fresh(scope.literal(-0.0 if op == ps.add else 1, x.dtype, shape))
        with scope.loop(terms.shape[axis]) as (body, i, _):
            total = body.compute(op, x.dtype, running, views.row(body.sizes, terms, i, axis))
            body.write(views.row(body.sizes, totals, i, axis), total, overwrites=True)
            body.write(running, total, overwrites=True)

    accumulate(scope, x, result, axis)
    return result
