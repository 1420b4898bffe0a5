"""Give an op leading batch dimensions, by vectorizing its body and its rules."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph as StockOpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import broadcast_shape_iter
from pytensor.tensor.type import DenseTensorType

from ofg import compat
from ofg.body import Body
from ofg.derivatives import Definition
from ofg.graphs import copy_if_changed, copy_node, placeholder, replay, term_placeholder
from ofg.links import is_live
from ofg.rules import Mode, Rule


def is_elementwise_op(op: Op) -> bool:
    """Whether the op means the same at every rank."""
    if isinstance(op, StockOpFromGraph):
        return all(map(is_elementwise_op, {node.op for node in op.fgraph.apply_nodes}))
    return isinstance(op, Elemwise | ViewOp | CheckAndRaise) or (
        isinstance(op, DimShuffle) and bool(op.is_left_expand_dims)
    )


def batch_definition(op: Any, arguments: Sequence[Variable]) -> Definition:
    """The definition of `op` for arguments that have extra leading dimensions."""
    core: Definition = op.definition
    inputs = [placeholder(argument) for argument in arguments]
    outputs = core.body.bind(inputs, _batch_node)
    if not core.rules:
        return replace(core, body=Body(inputs, outputs))
    # A rule sums over its seeds, which is right only if they all have the whole batch.
    batch = _batch_shape(inputs, core.body.inputs)
    outputs = [_spread(new, old, batch) for new, old in zip(outputs, core.body.outputs, strict=True)]
    rules = {mode: Rule(mode, _BatchedRule(op, mode)) for mode in core.rules}
    return Definition(Body(inputs, outputs), rules, core.declared)


def _batch_node(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    if not any(map(_batch_rank, inputs, node.inputs)):
        return copy_node(node, inputs)
    if isinstance(node.op, ViewOp):  # such as disconnected_grad, which stock would run in a loop
        return node.op.make_node(*inputs).outputs
    batched = compat.vectorize_node(node.op, node, *inputs)
    return batched.outputs if isinstance(batched, Apply) else batched


def _batch_rank(batched: Variable, core: Variable) -> int:
    return getattr(batched.type, "ndim", 0) - getattr(core.type, "ndim", 0)


def _batch_shape(batched: Sequence[Any], core: Sequence[Variable]) -> list[Any]:
    """The broadcast batch shape. Lengths that are known are Python ints, so that they stay static."""
    shapes: list[Any] = [
        [variable.type.shape[axis] or variable.shape[axis] for axis in range(_batch_rank(variable, old))]
        for variable, old in zip(batched, core, strict=True)
    ]
    return list(broadcast_shape_iter(shapes, arrays_are_shapes=True))


def _spread(batched: Any, core: Variable, batch: Sequence[Any]) -> Variable:
    if not isinstance(batched.type, DenseTensorType):
        return batched
    shape = pt.zeros(batch, "bool")
    return pt.second(pt.shape_padright(shape, core.type.ndim), batched)


@dataclass(frozen=True)
class _BatchedRule:
    op: Any
    mode: Mode

    def __call__(self, inputs: list[Variable], *rest: list[Variable]) -> list[Variable]:
        seeds = rest[-1]
        core_inputs = [placeholder(variable) for variable in self.op.body.inputs]
        core_outputs = self.op.make_node(*core_inputs).outputs
        seed_primals, target_primals = self.mode.sides(core_inputs, core_outputs)
        core_seeds = [term_placeholder(p) if is_live(s) else s for p, s in zip(seed_primals, seeds, strict=True)]
        batched = dict(zip([*core_inputs, *core_seeds], [*inputs, *seeds], strict=True))
        if self.mode is Mode.REVERSE:
            batched |= zip(core_outputs, rest[0], strict=True)

        def remake(node: Apply, arguments: list[Variable]) -> Sequence[Variable]:
            changed = any(map(_batch_rank, arguments, node.inputs))
            return _batch_node(node, arguments) if changed else copy_if_changed(node, arguments)

        core_terms = self.op.derivative(self.mode, core_inputs, core_outputs, core_seeds)
        terms: list[Any] = replay(toposort(core_terms, batched), core_terms, batched, remake)
        batch = _batch_shape(inputs, core_inputs)
        for target, primal in enumerate(target_primals):
            if is_live(terms[target]):
                terms[target] = _spread(terms[target], primal, batch)
                if self.mode is Mode.REVERSE:
                    shared = len(batch) - _batch_rank(inputs[target], primal)
                    terms[target] = terms[target].sum(axis=tuple(range(shared))) if shared else terms[target]
        return terms


def vectorize(op: Any, node: Apply, *arguments: Variable) -> Apply:
    if any(map(_batch_rank, arguments, node.inputs)):
        op = op.redefined(batch_definition(op, arguments))
    return op.make_node(*arguments)
