"""Run a graph on arguments that have leading batch axes: node by node, or in one loop over the rows."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph as StockOpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.conditional.op import IfElse, ifelse
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import ScalarType
from pytensor.tensor.basic import Join, MakeVector, ScalarFromTensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.extra_ops import broadcast_shape_iter
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.type import DenseTensorType
from pytensor.tensor.type_other import NoneTypeT
from pytensor.tensor.utils import broadcast_static_dim_lengths, safe_signature

from ofg import compat
from ofg.graph.body import Body
from ofg.graph.rebuilding import copy_node, placeholder

_require_rectangular = CheckAndRaise(
    ValueError, "An output of a vectorized op has different lengths in different rows, so it is not an array"
)


def batch_rank(batched: Variable, core: Variable) -> int:
    return getattr(batched.type, "ndim", 0) - getattr(core.type, "ndim", 0)


class BatchShape:
    """What the batch axes of some variables broadcast to."""

    def __init__(self, batched: Sequence[Any], cores: Sequence[Variable]) -> None:
        self._ranks = {variable: batch_rank(variable, core) for variable, core in zip(batched, cores, strict=True)}
        self.ndim = max(self._ranks.values(), default=0)
        shapes = [(1,) * (self.ndim - rank) + v.type.shape[:rank] for v, rank in self._ranks.items() if rank]
        try:
            self.static = tuple(map(broadcast_static_dim_lengths, zip(*shapes, strict=True)))
        except ValueError:
            raise ValueError(f"The batch shapes {shapes} of a vectorized op do not broadcast.") from None
        # Counted from the right, as broadcasting aligns them: the axes that are not statically of length 1.
        self.full_axes = frozenset(axis - self.ndim for axis, length in enumerate(self.static) if length != 1)

    def covers(self, other: BatchShape) -> bool:
        return self.ndim >= other.ndim and self.full_axes >= other.full_axes

    def spread(self, batched: Any, core: Variable) -> Any:
        """The variable, broadcast to have these batch axes."""
        if not isinstance(batched.type, DenseTensorType) or BatchShape([batched], [core]).covers(self):
            return batched
        # Lengths that are known are Python ints, so that they stay static.
        shapes: Any = [[v.type.shape[i] or v.shape[i] for i in range(rank)] for v, rank in self._ranks.items()]
        template = pt.zeros(broadcast_shape_iter(shapes, arrays_are_shapes=True), "bool")
        template = with_static_lengths(template, self.static)
        return pt.second(pt.shape_padright(template, core.type.ndim), batched)


def with_static_lengths(variable: Any, lengths: Sequence[int | None]) -> Any:
    """The variable, with whichever of these lengths of its last axes its type lacks."""
    if not isinstance(variable.type, DenseTensorType):
        return variable
    found = variable.type.shape[variable.ndim - len(lengths) :]
    missing = [length if known is None else None for known, length in zip(found, lengths, strict=True)]
    return variable if set(missing) <= {None} else pt.specify_shape(variable, (..., *missing))


def vectorize_body(body: Body, inputs: Sequence[Variable]) -> list[Variable]:
    """The outputs of a body that is not ragged, each with the batch axes that it would have inline."""
    # Stock repeats a shape for each row, which hides that the rows agree and so turns `zeros` or `reshape` into
    # a loop. Here a shape has no batch axes, and this holds the arrays whose axes a variable lacks for that reason.
    lacks: dict[Variable, dict[Variable, Variable]] = {}

    def restored(variable: Variable, core: Variable) -> Variable:
        arrays = lacks.get(variable, {})
        return BatchShape(list(arrays), list(arrays.values())).spread(variable, core)

    def remake(node: Apply, arguments: list[Variable]) -> Sequence[Variable]:
        if any(isinstance(argument.type, RandomType) for argument in arguments):  # each row must draw anew
            arguments = list(map(restored, arguments, node.inputs, strict=True))
        arrays = {array: core for argument in arguments for array, core in lacks.get(argument, {}).items()}
        if isinstance(node.op, Shape | Shape_i):
            arrays[arguments[0]] = node.inputs[0]
        results = _vectorize_node(node, arguments)
        lacks.update(dict.fromkeys(results, arrays) if arrays else {})
        return results

    return list(map(restored, body.bind(inputs, remake), body.outputs, strict=True))


def _vectorize_node(node: Apply, inputs: list[Any]) -> Sequence[Variable]:
    op = node.op
    if not any(map(batch_rank, inputs, node.inputs, strict=True)):
        return copy_node(node, inputs)
    if isinstance(op, ViewOp):  # such as disconnected_grad, which stock would run in a loop
        return op.make_node(*inputs).outputs
    if isinstance(op, ScalarFromTensor):
        return inputs
    if isinstance(op, Shape | Shape_i):
        (x,), first = inputs, batch_rank(inputs[0], node.inputs[0])
        lengths = [x.shape[i] if n is None else pt.constant(n, dtype="int64") for i, n in enumerate(x.type.shape)]
        return [lengths[first + op.i]] if isinstance(op, Shape_i) else MakeVector().make_node(*lengths[first:]).outputs
    batch = BatchShape(inputs, node.inputs)
    if isinstance(op, IfElse) and all(inputs[0].type.broadcastable):  # stock's loop cannot run a lazy op
        branches, n = list(map(batch.spread, inputs[1:], node.inputs[1:], strict=True)), len(node.outputs)
        return [ifelse(inputs[0].squeeze(), *pair) for pair in zip(branches[:n], branches[n:], strict=True)]  # type: ignore[misc]
    if isinstance(op, Join):
        inputs = list(map(batch.spread, inputs, node.inputs, strict=True))
    if isinstance(op, CheckAndRaise):  # stock takes only one condition
        inputs = [inputs[0], reduce(pt.and_, map(pt.as_tensor_variable, inputs[1:]))]
    batched = compat.vectorize_node(op, node, *inputs)
    # Stock's `reshape`, for one, forgets static lengths, and an axis of length 1 would then no longer broadcast.
    return [
        with_static_lengths(new, (*batch.static, *old.type.shape)) if batch_rank(new, old) == batch.ndim else new
        for new, old in zip(batched.outputs if isinstance(batched, Apply) else batched, node.outputs, strict=True)
    ]


def loop_over_rows(op: Any, inputs: Sequence[Variable], ragged: Sequence[bool]) -> list[Variable]:
    """The op's outputs, computed a row at a time. One that is `ragged` raises unless its rows turn out alike."""
    if op.destroy_map:
        raise NotImplementedError(f"{op} works in place and must be run a row at a time, so it cannot be vectorized.")
    rows, arguments = zip(*(_row(op, core) for core in op.body.inputs), strict=True)
    passed = {row: given for row, given in zip(rows, inputs, strict=True) if row is not None}
    outputs = op.make_node(*arguments).outputs

    def loop(results: list[Variable]) -> list[Any]:
        step: Op = StockOpFromGraph(list(passed), list(map(pt.as_tensor_variable, results)))
        signature = safe_signature(*([v.type.ndim for v in side] for side in (passed, results)))
        return Blockwise(step, signature).make_node(*passed.values()).outputs

    regular = [output for output, flag in zip(outputs, ragged, strict=True) if not flag]
    results = dict(zip(regular, loop(regular), strict=True)) if regular else {}
    # A ragged output has a loop to itself, so that it raises only if it is used.
    for output in (output for output in outputs if output not in results):
        result, shapes = loop([output, output.shape])
        # Stock's loop would stretch a row of length 1 to the length of the first.
        rows_agree = pt.eq(shapes, shapes.max(tuple(range(shapes.ndim - 1)))).all()
        results[output] = _require_rectangular(result, rows_agree)
    return [results[output] for output in outputs]


def _row(op: Op, core: Variable) -> tuple[Variable | None, Variable]:
    """The loop's input, if it needs one, and the argument that it makes for the op."""
    if isinstance(core.type, DenseTensorType):
        return (row := placeholder(core)), row
    if isinstance(core.type, ScalarType):
        return (row := pt.scalar(dtype=core.type.dtype)), pt.scalar_from_tensor(row)
    if isinstance(core.type, NoneTypeT):
        return None, pt.NoneConst
    raise NotImplementedError(f"To be vectorized, {op} must be run a row at a time, which rules out a {core.type}.")
