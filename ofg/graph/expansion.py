"""Write composite ops out as their bodies, computing nothing twice."""

from collections.abc import Callable, Hashable, Sequence

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort

from ofg.graph.body import HasBody
from ofg.graph.rebuilding import copy_if_changed, copy_node, op_key, replay

MANY_CALLS = 32  # of one op in a graph, from which writing them out costs more than it gains


class Expander:
    """Opens the ops that `should_open` picks, at any depth.

    A derivative's body repeats the forward pass that it needs. Remembering each application of an op
    turns those repeats into the very nodes of the forward pass, and opens a nested op only once.
    """

    def __init__(self, should_open: Callable[[HasBody], bool]) -> None:
        self._should_open = should_open
        self._applied: dict[Hashable, Sequence[Variable]] = {}
        # The graph's own nodes are lent to bodies, but whether they merge with each other is up to the mode.
        self._outer: dict[Hashable, Sequence[Variable]] = {}

    def expand(self, outputs: Sequence[Variable]) -> list[Variable]:
        return replay(toposort(outputs), outputs, {}, self._visit)

    def _opens(self, node: Apply) -> bool:
        return isinstance(node.op, HasBody) and self._should_open(node.op)

    def _visit(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if self._opens(node):
            return self._apply(node, inputs)
        key = (op_key(node.op), *inputs)
        if key in self._applied:
            return self._applied[key]
        results = self.keep(node, inputs)
        if not node.op.destroy_map:
            self._outer.setdefault(key, results)
        return results

    def _apply(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        key = (op_key(node.op), *inputs)
        if key in self._outer:
            return self._outer[key]
        if key not in self._applied:
            self._applied[key] = self._open(node, inputs) if self._opens(node) else self.keep(node, inputs, True)
        return self._applied[key]

    def _open(self, node: Apply, inputs: list[Variable]) -> list[Variable]:
        results = node.op.body_for(inputs).bind(inputs, self._apply)
        return [output.type.filter_variable(result) for output, result in zip(node.outputs, results, strict=True)]

    def keep(self, node: Apply, inputs: list[Variable], in_body: bool = False) -> Sequence[Variable]:
        """Carry over a node that stays closed. A body's own nodes must never leak out of it."""
        return copy_node(node, inputs) if in_body else copy_if_changed(node, inputs)


def open_plain_ops(outputs: Sequence[Variable]) -> list[Variable]:
    """Open every op that has no rules of its own, which leaves all derivatives as they were."""
    return Expander(lambda op: op.is_plain).expand(outputs)
