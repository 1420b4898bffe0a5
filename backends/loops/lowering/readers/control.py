"""Assertions, branches, calls, and ops that are mapped over batch axes."""

from collections.abc import Sequence
from typing import Any

from pytensor.conditional.op import IfElse, LazyIfElse
from pytensor.graph.basic import Apply, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.blas import BatchedDot
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Dot

from ofg import compat
from ofg.backends.loops.ir import views
from ofg.backends.loops.ir.dataflow import View
from ofg.backends.loops.ir.errors import Error
from ofg.backends.loops.lowering.outlets import Outlet, Rows, hoisted
from ofg.backends.loops.lowering.readers.broadcasting import broadcast
from ofg.backends.loops.lowering.scope import Scope
from ofg.backends.loops.lowering.translate import reads, translate
from ofg.graph.rebuilding import placeholder


def never_made(scope: Scope, output: Any) -> View:
    """Stands for the result of a body that raises whenever it runs."""
    return scope.literal(0, output.type.dtype, [length or 0 for length in getattr(output.type, "shape", ())])


@reads(CheckAndRaise)
def _assertion(scope: Scope, node: Apply, value: View, *conditions: View) -> View:
    # An integer may be an index or a length, whose own check must not come before the user's.
    for condition in conditions:
        scope.require(condition, Error.verbatim(node.op.exc_type, str(node.op.msg)), is_urgent="int" in value.dtype)
    return value


def _inlined(scope: Scope, op: Any, inputs: Sequence[View]) -> list[View]:
    graph = getattr(op, "body", op.fgraph)  # which has the source lines
    return translate(scope, graph.inputs, graph.outputs, inputs)


reads(compat.FinalizedOpFromGraph)(lambda scope, node, *inputs: _inlined(scope, node.op, inputs))


@reads(IfElse, LazyIfElse)
def _branch(scope: Scope, node: Apply, given: View, *inputs: View) -> list[View]:
    op, sizes, n = node.op, scope.sizes, len(node.outputs)

    def side(scope: Scope, is_true: bool) -> list[View]:
        if isinstance(op, IfElse):
            return list(inputs[:n] if is_true else inputs[n:])
        return _inlined(scope, op.true_branch if is_true else op.false_branch, inputs)

    condition = sizes.canonical(scope.number(scope.cast(given, "bool") if "float" in given.dtype else given))
    if isinstance(condition, int):
        return side(scope, bool(condition))
    branches, values = [], dict[Scope, list[View]]()
    shapes: list[list[Any]] = []
    for is_true in (True, False):
        branches.append(branch := Scope(scope.program, scope))
        shapes.append([never_made(scope, output).shape for output in node.outputs])
        with branch.running():
            values[branch] = side(branch, is_true)
            shapes[-1] = [hoisted(branch, scope, value.shape) for value in values[branch]]
    results = [
        Outlet(scope, output.type.dtype, output.type.ndim)
        if None in pair
        else scope.assembled(output.type.dtype, [sizes.select(condition, a, b) for a, b in zip(*pair, strict=True)])
        for output, *pair in zip(node.outputs, *shapes, strict=True)
    ]
    for branch in (branch for branch in values if not branch.is_dead):
        with branch.running():
            for result, value in zip(results, values[branch], strict=True):
                _hand_out(branch, result, value)
    scope.branch(condition, *branches)
    return [result.receive() if isinstance(result, Outlet) else result for result in results]


def _hand_out(branch: Scope, result: View | Outlet, value: View) -> None:
    if isinstance(result, Outlet):
        return result.send(branch, branch.fresh(value))
    for length, own in zip(result.shape, value.shape, strict=True):
        branch.sizes.require_equal(length, own)
    branch.write(result, value)


@reads(Blockwise)
def _blockwise(scope: Scope, node: Apply, *inputs: View) -> list[View]:
    core, rank = compat.core_node(node), node.op.batch_ndim(node)
    operands: list[Variable] = core.inputs

    def over(scope: Scope, batches: Sequence[View], rank: int) -> list[View]:
        if not rank:
            return translate(scope, operands, core.outputs, batches)
        n, results = batches[0].shape[0], list[Rows]()
        with scope.loop(n) as (body, i, _):
            values = over(body, [views.row(body.sizes, batch, i) for batch in batches], rank - 1)
            results = [Rows(scope, body, i, n, value) for value in values]
            for result, value in zip(results, values, strict=True):
                body.write(views.row(body.sizes, result.inside, i), value)
        if results:
            return [result.outside() for result in results]
        empty = [never_made(scope, output) for output in core.outputs]
        return [scope.literal(0, view.dtype, [*batches[0].shape[:rank], *view.shape]) for view in empty]

    return over(scope, broadcast(scope, node.inputs, inputs, rank), rank)


@reads(BatchedDot)
def _batched_dot(scope: Scope, node: Apply, *inputs: View) -> list[View]:
    operands = list(map(placeholder, node.inputs))
    return translate(scope, operands, Blockwise(Dot()).make_node(*operands).outputs, inputs)
