"""Let a stock spelling, such as `log(sum(exp(x)))`, be differentiated as an op with better rules.

The graph itself is never changed. Both modes walk it through `steps`, which links a recognised variable
to its other spelling in place of the node that computes it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from pytensor.compile.ops import view_op
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.elemwise import Elemwise

from ofg.graph.body import HasBody

type Producer = Callable[[Variable], Apply | None]
type Respelling = Callable[[Apply, Producer], Sequence[Variable] | None]

_RESPELLINGS: dict[type, list[Respelling]] = defaultdict(list)


def respells(*kinds: type) -> Callable[[Respelling], Respelling]:
    """Register `function(node, producer)`, which returns other spellings of the node's outputs, or None.

    `kinds` are the classes of the op, or of an Elemwise's scalar op. To look further up the graph, the
    function calls `producer(variable)`.
    """

    def register(function: Respelling) -> Respelling:
        for kind in kinds:
            _RESPELLINGS[kind].append(function)
        return function

    return register


@dataclass(frozen=True, eq=False)
class _Alias:
    """Stands in for a node whose output is its input."""

    inputs: list[Variable]
    outputs: list[Variable]
    op: Any = view_op


def steps(outputs: Iterable[Variable], wrt: Iterable[Variable], stop: Iterable[Variable] = ()) -> Iterator[Apply]:
    """The nodes that may carry a derivative from `wrt` to `outputs`, sorted. None lies above `stop`."""
    return _Walk(wrt, stop).steps(outputs)


class _Walk:
    def __init__(self, wrt: Iterable[Variable], stop: Iterable[Variable]) -> None:
        self.active, self.done = set(wrt), set(stop)
        # A pattern that looked through one of these would bypass it.
        self.barriers = self.active | self.done
        self.opened: dict[Apply, list[Variable]] = {}

    def steps(self, outputs: Iterable[Variable]) -> Iterator[Apply]:
        stack = list(outputs)
        while stack:
            node = stack[-1].owner
            if node is None or stack[-1] in self.done:
                stack.pop()
            elif waiting := [v for v in node.inputs if v.owner is not None and v not in self.done]:
                stack.extend(waiting)
            else:
                self.done.update(node.outputs)
                if not self.active.isdisjoint(node.inputs):
                    self.active.update(node.outputs)
                    yield from self._spellings(node)

    def _spellings(self, node: Apply) -> Iterator[Apply]:
        kind = type(node.op.scalar_op if isinstance(node.op, Elemwise) else node.op)
        for respell in _RESPELLINGS.get(kind, ()):
            if (others := respell(node, self._producer)) is not None:
                yield from self.steps(others)
                pairs = zip(others, node.outputs, strict=True)
                yield from (cast(Apply, _Alias([other], [output])) for other, output in pairs)
                return
        yield node

    def _producer(self, variable: Variable) -> Apply | None:
        """The node that computes the variable, seen through ops that have no rules of their own."""
        while variable not in self.barriers and (node := variable.owner) is not None:
            if not (isinstance(node.op, HasBody) and node.op.is_plain):
                return node
            if node not in self.opened:
                self.opened[node] = node.op.body_for(node.inputs).bind(node.inputs)
            variable = self.opened[node][node.outputs.index(variable)]
        return None
