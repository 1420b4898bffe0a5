"""Let a stock spelling, such as `log(sum(exp(x)))`, be differentiated as an op with better rules.

The graph itself is never changed. Both modes walk it through `steps`, which links a recognised variable
to its other spelling in place of the node that computes it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from pytensor.compile.ops import view_op
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import Elemwise

from ofg.graph.body import HasBody
from ofg.graph.expansion import MANY_CALLS

type Producer = Callable[[Variable], Apply | None]
type Respelling = Callable[[Apply, Producer], Sequence[Variable] | None]
type Mend = Callable[[Any, list[Any], Any, list[Any]], list[Any]]

_RESPELLINGS: dict[type, list[Respelling]] = defaultdict(list)
# For a kind of stock op, what makes the object that differentiates one in its place, as an op of ours would.
STAND_INS: dict[type, Callable[[Any], Any]] = {}
# For a kind of scalar op, what takes the op, its inputs, a cotangent and stock's terms, and gives the right terms.
MENDS: dict[type, Mend] = {}
# For a function of ours, the kind of stock op that moves elements as it does.
ACTS_AS: dict[Any, type] = {}
_MAX_OPENED = 200  # nodes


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


def mends(*kinds: type) -> Callable[[Mend], Mend]:
    def register(mend: Mend) -> Mend:
        MENDS.update(dict.fromkeys(kinds, mend))
        return mend

    return register


def kind_of(op: Any) -> type:
    return next((kind for function, kind in ACTS_AS.items() if function.made(op)), type(op))


def is_respelled(op: Any) -> bool:
    """Whether an op of this kind may be differentiated otherwise than by its own rules."""
    return isinstance(op, HasBody) or type(op) in _RESPELLINGS or type(op) in STAND_INS


@dataclass(frozen=True, eq=False)
class _Step:
    """Stands in for a node, by default one whose output is its input."""

    inputs: list[Variable]
    outputs: list[Variable]
    op: Any = view_op


def steps(
    outputs: Iterable[Variable], wrt: Iterable[Variable], stop: Iterable[Variable] = (), opens_calls: bool = False
) -> Iterator[Apply]:
    """The nodes that may carry a derivative from `wrt` to `outputs`, sorted. None lies above `stop`."""
    walk = _Walk(list(outputs), wrt, list(stop), opens_calls)
    return walk.steps(walk.outputs)


class _Walk:
    def __init__(self, outputs: list[Variable], wrt: Iterable[Variable], stop: list[Variable], opens_calls: bool):
        self.outputs, self.stop, self.opens_calls = outputs, stop, opens_calls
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
                yield from self._aliases(node, others)
                return
        if self._opens(node.op):
            yield from self._aliases(node, self._body(node))
            return
        yield cast(Apply, _Step(node.inputs, node.outputs, STAND_INS[kind](node.op))) if kind in STAND_INS else node

    def _aliases(self, node: Apply, others: Sequence[Variable]) -> Iterator[Apply]:
        yield from self.steps(others)
        yield from (cast(Apply, _Step([other], [output])) for other, output in zip(others, node.outputs, strict=True))

    def _opens(self, op: Any) -> bool:
        """A zero on one side of a call may meet an infinite slope on the other."""
        is_small = self.opens_calls and isinstance(op, HasBody) and op.is_transparent and op.body.size <= _MAX_OPENED
        return is_small and self._calls[op.body] < MANY_CALLS

    @cached_property
    def _calls(self) -> Counter[Any]:
        return Counter(node.op.body for node in toposort(self.outputs, self.stop) if isinstance(node.op, HasBody))

    def _body(self, node: Apply) -> list[Variable]:
        if node not in self.opened:
            self.opened[node] = node.op.body_for(node.inputs).bind(node.inputs)
        return self.opened[node]

    def _producer(self, variable: Variable) -> Apply | None:
        """The node that computes the variable, seen through ops that have no rules of their own."""
        while variable not in self.barriers and (node := variable.owner) is not None:
            if not (isinstance(node.op, HasBody) and node.op.is_plain):
                return node
            variable = self._body(node)[node.outputs.index(variable)]
        return None
