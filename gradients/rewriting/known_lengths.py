"""Which lengths of a graph are certainly equal.

A gradient says so plainly at first: the zeros for `x[1:]` are `zeros_like(x[1:])`. Stock's rewrites then turn that
length into arithmetic, from which nothing can be proved. So lengths get their names early, and a variable hands
its names on to whatever replaces it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.features import Feature
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.tensor.basic import Alloc, ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import AdvancedIncSubtensor, IncSubtensor, Subtensor, unflatten_index_variables

from ofg.gradients.rewriting.inc_views import IncViews
from ofg.rewriting import compilation
from ofg.rewriting.positions import register_pass

type Name = Any  # of an integer. Equal names stand for equal numbers.

_WRITES = (IncSubtensor, AdvancedIncSubtensor, IncViews)


class _Shortened(NamedTuple):
    """`max(length - by, 0)`, which names both `len(x[1:])` and `len(x[:-1])`."""

    length: Name
    by: int


class KnownLengths(Feature):
    def __init__(self) -> None:
        self._shapes: dict[Variable, Sequence[Name]] = {}
        self._values: dict[Variable, Name] = {}  # of the scalars that are positions or lengths

    def on_attach(self, fgraph: Any) -> None:
        fgraph.known_lengths = self

    def on_detach(self, fgraph: Any) -> None:
        del fgraph.known_lengths

    def on_change_input(self, fgraph: Any, node: Any, i: Any, old: Any, new: Any, reason: Any = None) -> None:
        if old in self._shapes:
            self._shapes.setdefault(new, self._shapes[old])
        if old in self._values:
            self._values.setdefault(new, self._values[old])

    def name_all(self, fgraph: FunctionGraph) -> None:
        nodes = fgraph.toposort()
        # Where a rewrite has rebuilt a chain of writes, only the last has been handed its names.
        for node in reversed(nodes):
            if isinstance(node.op, _WRITES) and node.outputs[0] in self._shapes:
                self._shapes.setdefault(node.inputs[0], self._shapes[node.outputs[0]])
        for node in nodes:
            if isinstance(node.op, IncSubtensor):
                self._selected(node, node.inputs[0])  # which names the positions
            if node.outputs[0] not in self._shapes and (shape := self._inferred(node)) is not None:
                self._shapes[node.outputs[0]] = _with_static(shape, node.outputs[0])

    def fills(self, write: Apply) -> bool:
        """Whether the value of an `IncSubtensor` has the shape of the part that it goes into."""
        value = list(self._shape(write.inputs[1]))
        return any(value == self._selected(write, array) for array in (write.inputs[0], write.outputs[0]))

    def have_one_shape(self, variables: Sequence[Variable]) -> bool:
        return all(self._shape(variable) == self._shape(variables[0]) for variable in variables)

    def _shape(self, variable: Variable) -> Sequence[Name]:
        unknown = [("axis", variable, axis) for axis in range(variable.type.ndim)]
        return _with_static(self._shapes.setdefault(variable, unknown), variable)

    def _value(self, variable: Any) -> Name:
        if variable is None or isinstance(variable, Constant):
            return None if variable is None else int(variable.data)
        if variable not in self._values:
            op = variable.owner_op
            name: Name = "value", variable
            if isinstance(op, ScalarFromTensor):
                name = self._value(variable.owner.inputs[0])
            elif isinstance(op, Shape_i):
                name = self._shape(variable.owner.inputs[0])[op.i]
            self._values[variable] = name
        return self._values[variable]

    def _selected(self, node: Apply, array: Variable) -> list[Name]:
        """The shape of what the node's basic index selects from an array."""
        entries = unflatten_index_variables(node.inputs[len(node.inputs) - node.op.n_index_vars :], node.op.idx_list)
        shape = self._shape(array)
        sliced = [self._sliced(n, entry) for n, entry in zip(shape, entries, strict=False) if isinstance(entry, slice)]
        return [*sliced, *shape[len(entries) :]]

    def _sliced(self, length: Name, entry: slice) -> Name:
        start, stop, step = map(self._value, (entry.start, entry.stop, entry.step))
        if (start, stop) == (None, None) and step in (None, 1, -1):
            return length
        if isinstance(length, int) and all(isinstance(part, int | None) for part in (start, stop, step)) and step != 0:
            return len(range(length)[start:stop:step])
        head, tail = start or 0, stop or 0
        if step in (None, 1) and stop != 0 and isinstance(head, int) and isinstance(tail, int) and head >= 0 >= tail:
            whole, missing = length if isinstance(length, _Shortened) else (length, 0)
            return _Shortened(whole, missing + head - tail) if head or tail else length
        return "slice", length, start, stop, step

    def _inferred(self, node: Apply) -> Sequence[Name] | None:
        op, inputs = node.op, node.inputs
        if isinstance(op, Elemwise):
            by_axis = zip(*map(self._shape, inputs), strict=True)
            return [next((length for length in lengths if length != 1), 1) for lengths in by_axis]
        if isinstance(op, (*_WRITES, SpecifyShape)):
            return self._shape(inputs[0])
        if isinstance(op, Subtensor):
            return self._selected(node, inputs[0])
        if isinstance(op, DimShuffle):
            return [1 if axis == "x" else self._shape(inputs[0])[axis] for axis in op.new_order]
        if isinstance(op, Alloc):
            return list(map(self._value, inputs[1:]))
        if isinstance(op, Reshape) and isinstance(inputs[1].owner_op, Shape):
            return self._shape(inputs[1].owner.inputs[0])
        return None


def _with_static(names: Sequence[Name], variable: Variable) -> list[Name]:
    return [name if static is None else static for name, static in zip(names, variable.type.shape, strict=True)]


def known_lengths(fgraph: FunctionGraph) -> KnownLengths:
    """What is known of the graph as it is now."""
    lengths = getattr(fgraph, "known_lengths", None) or KnownLengths()
    lengths.name_all(fgraph)
    return lengths


@graph_rewriter
def track_lengths(fgraph: FunctionGraph) -> None:
    if compilation.current(fgraph) and any(isinstance(node.op, IncSubtensor) for node in fgraph.apply_nodes):
        fgraph.attach_feature(known_lengths(fgraph))


@graph_rewriter
def forget_lengths(fgraph: Any) -> None:
    if hasattr(fgraph, "known_lengths"):
        fgraph.remove_feature(fgraph.known_lengths)


register_pass("ofg_track_lengths", track_lengths, "fast_run")
register_pass("ofg_forget_lengths", forget_lengths, "minimum_compile")
