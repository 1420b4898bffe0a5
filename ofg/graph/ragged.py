"""Find the variables of a body whose lengths could differ between the rows of a batch, as those of `v[:n]` do."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pytensor.compile.ops import ViewOp
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.rewriting.shape import ShapeFeature
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedIncSubtensor, IncSubtensor, unflatten_index_variables

from ofg.graph.body import Body, HasBody

_KEEP_LENGTHS = Elemwise | DimShuffle | CAReduce | ViewOp

# For each variable that differs between rows, the axes whose lengths may differ too.
type _Varying = dict[Variable, frozenset[int]]


class Raggedness(NamedTuple):
    needs_loop: bool
    outputs: list[bool]


def raggedness(body: Body, varies: Sequence[bool]) -> Raggedness:
    """Given which inputs differ between rows: whether the body must run a row at a time, and its ragged outputs.

    A length that no `infer_shape` accounts for counts as ragged. A nested op runs its own loop.
    """
    varying = _Analysis().run(body, tuple(frozenset() if flag else None for flag in varies))
    needs_loop = any(varying.values()) or any(v in varying for node in body.nodes for v in _extent_of_work(node))
    return Raggedness(needs_loop, [bool(varying.get(output)) for output in body.outputs])


def _extent_of_work(node: Apply) -> Sequence[Variable]:
    """The operands that say how much of its work a node does, although its results keep their shapes."""
    if isinstance(node.op, IfElse):
        return node.inputs[:1]
    if not isinstance(node.op, IncSubtensor | AdvancedIncSubtensor):
        return []
    entries: Any = unflatten_index_variables(node.inputs[2:], node.op.idx_list)
    return [bound for entry in entries if isinstance(entry, slice) for bound in (entry.start, entry.stop, entry.step)]


class _Analysis:
    def __init__(self) -> None:
        self._shapes = ShapeFeature()
        self._done: dict[tuple[int, tuple[frozenset[int] | None, ...]], tuple[Body, _Varying]] = {}

    def run(self, body: Body, given: tuple[frozenset[int] | None, ...]) -> _Varying:
        if (key := (id(body), given)) not in self._done:
            varying = {variable: axes for variable, axes in zip(body.inputs, given, strict=True) if axes is not None}
            for node in body.nodes:
                if _reads(node, varying):
                    varying |= self._outputs(node, varying)
            self._done[key] = body, varying
        return self._done[key][1]

    def _outputs(self, node: Apply, varying: _Varying) -> _Varying:
        given = tuple(varying.get(variable) for variable in node.inputs)
        unknown = {output: _unknown_axes(output) for output in node.outputs}
        if not any(unknown.values()) or (isinstance(node.op, _KEEP_LENGTHS) and not any(given)):
            return dict.fromkeys(node.outputs, frozenset())
        if isinstance(node.op, HasBody):
            inner = self.run(node.op.body, given)
            pairs = zip(node.outputs, node.op.body.outputs, strict=True)
            return {output: inner[own] & unknown[output] for output, own in pairs if own in inner}
        return {
            output: frozenset(axis for axis in axes if self._length_varies(output, axis, varying))
            for output, axes in unknown.items()
        }

    def _length_varies(self, output: Variable, axis: int, varying: _Varying) -> bool:
        node, length = output.owner, self._shapes.get_non_recursive_shape(output, axis)
        found = {variable: varying[variable] for variable in node.inputs if variable in varying}
        found |= {result: _unknown_axes(result) for result in node.outputs}
        # An op's `infer_shape` may look past its inputs, at other variables of the body.
        for step in toposort([length], [*node.inputs, *node.outputs]):
            found |= {variable: varying[variable] for variable in step.inputs if variable in varying}
            if _reads(step, found):
                found |= {result: varying.get(result, _unknown_axes(result)) for result in step.outputs}
        return length in found or length in varying


def _unknown_axes(variable: Variable) -> frozenset[int]:
    return frozenset(axis for axis, length in enumerate(getattr(variable.type, "shape", ())) if length is None)


def _reads(node: Apply, varying: _Varying) -> bool:
    """Whether the node's results differ between rows. All rows of an array have the same shape."""
    if isinstance(node.op, Shape_i):
        return node.op.i in varying.get(node.inputs[0], ())
    if isinstance(node.op, Shape):
        return bool(varying.get(node.inputs[0]))
    return any(variable in varying for variable in node.inputs)
