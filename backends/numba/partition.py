"""Choose the regions of a graph that become loops.

A loop runs over a *space*, the broadcast pattern of its nodes. Nodes that are joined by a variable of
that whole pattern must have equal shapes, so they form a *family* that can share a loop. *Uniform* nodes,
which hold a single element, ride along before or after a loop. Regions are consecutive runs of one
schedule of the graph, so merging each into a node can never make a cycle.
"""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence

from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.type import DenseTensorType, discrete_dtypes, float_dtypes

type Space = tuple[bool, ...]

# A loop, its prologue and its epilogue each stop growing at this many operands. LLVM's time grows faster
# than a loop's length, each array takes a buffer on the stack, and Numba allows 1,000 arguments.
MAX_OPERANDS = 300
_MAX_NODE_INPUTS = 32
_DTYPES = {*discrete_dtypes, "float32", "float64"}


def space_of(node: Apply) -> Space | None:
    """The pattern that the node loops over, or None if it cannot be part of a region."""
    variables = [*node.inputs, *node.outputs]
    if not all(isinstance(v.type, DenseTensorType) and v.type.dtype in _DTYPES for v in variables):
        return None
    op = node.op
    if len(node.inputs) > _MAX_NODE_INPUTS:
        return None
    if type(op) is Elemwise and len(node.outputs) == 1 and not op.destroy_map:
        return node.outputs[0].type.broadcastable
    if type(op) is Sum and op.acc_dtype in _DTYPES - {"bool"}:
        truncates = op.acc_dtype in float_dtypes and op.dtype not in float_dtypes
        return None if truncates else node.inputs[0].type.broadcastable
    if type(op) is DimShuffle and is_uniform(node.inputs[0]):
        return node.outputs[0].type.broadcastable
    return None


def is_uniform(variable: Variable) -> bool:
    return all(variable.type.broadcastable)


def partition(nodes: Sequence[Apply]) -> list[list[Apply]]:
    """Order the nodes into runs, each of which is a possible loop or a single other node."""
    return list(_Scheduler(nodes).runs())


def _families(spaces: dict[Apply, Space]) -> dict[Apply, Apply]:
    """For each looping node, the first node of its family."""
    touching: dict[Variable, list[Apply]] = defaultdict(list)
    joints = {}
    for node, space in spaces.items():
        variables = node.inputs if isinstance(node.op, Sum) else [*node.inputs, *node.outputs]
        joints[node] = [variable for variable in variables if variable.type.broadcastable == space]
        for variable in joints[node]:
            touching[variable].append(node)
    family: dict[Apply, Apply] = {}
    for first in spaces:
        stack = [first]
        while stack:
            if (node := stack.pop()) not in family:
                family[node] = first
                stack.extend(other for variable in joints[node] for other in touching.pop(variable, ()))
    return family


class _Scheduler:
    """List scheduling that puts each loop off as long as it can, so that it takes in as much as it can."""

    def __init__(self, nodes: Sequence[Apply]) -> None:
        self.order = {node: position for position, node in enumerate(nodes)}
        self.nodes = nodes
        spaces = {node: space for node in nodes if (space := space_of(node)) is not None}
        self.uniform = {node for node, space in spaces.items() if all(space)}
        self.spaces = {node: space for node, space in spaces.items() if node not in self.uniform}
        self.family = _families(self.spaces)

        self.users: dict[Apply, list[Apply]] = defaultdict(list)
        self.waiting: Counter[Apply] = Counter()
        self.family_waiting: Counter[Apply] = Counter()
        for node in nodes:
            for source in dict.fromkeys(variable.owner for variable in node.inputs):
                if source in self.order:
                    self.users[source].append(node)
                    self.waiting[node] += 1
                    if node in self.family and not self._streams(source, node):
                        self.family_waiting[self.family[node]] += 1

        self.ready_other: deque[Apply] = deque()
        self.ready_uniform: deque[Apply] = deque()
        self.ready_looping: dict[Apply, list[int]] = defaultdict(list)
        self.candidates: list[tuple[bool, int, int]] = []
        for node in nodes:
            if not self.waiting[node]:
                self._make_ready(node)

    def runs(self) -> Iterator[list[Apply]]:
        while True:
            prologue: list[Apply] = []
            while self.ready_other or self.ready_uniform:
                yield from ([node] for node in prologue)
                prologue = []
                if self.ready_other:
                    yield [self._finish(self.ready_other.popleft())]
                else:
                    prologue = self._next_uniform()
            if not (loop := self._next_loop()):
                yield from ([node] for node in prologue)
                return
            yield prologue + loop + self._next_uniform()

    def _next_uniform(self) -> list[Apply]:
        nodes, size = [], 0
        while self.ready_uniform and size < MAX_OPERANDS:
            nodes.append(self._finish(self.ready_uniform.popleft()))
            size += len(nodes[-1].inputs)
        return nodes

    def _streams(self, source: Apply, user: Apply) -> bool:
        """Whether `user` can take each element of `source` within the same loop."""
        return self.family.get(source) is self.family[user] and not isinstance(source.op, Sum)

    def _next_loop(self) -> list[Apply]:
        ready: list[int] = []
        while self.candidates and not ready:
            ready = self.ready_looping[self.nodes[heapq.heappop(self.candidates)[-1]]]
        loop, size = [], 0
        while ready and size < MAX_OPERANDS:
            loop.append(self.nodes[heapq.heappop(ready)])
            size += len(loop[-1].inputs)
            if not isinstance(loop[-1].op, Sum):
                self._finish(loop[-1])
        for node in loop:
            if isinstance(node.op, Sum):  # complete only once the loop has ended
                self._finish(node)
        if ready:
            self._offer(self.family[loop[0]])
        return loop

    def _finish(self, node: Apply) -> Apply:
        for user in self.users[node]:
            self.waiting[user] -= 1
            if user in self.family and not self._streams(node, user):
                self.family_waiting[self.family[user]] -= 1
                self._offer(self.family[user])
            if not self.waiting[user]:
                self._make_ready(user)
        return node

    def _make_ready(self, node: Apply) -> None:
        if node in self.family:
            heapq.heappush(self.ready_looping[self.family[node]], self.order[node])
            self._offer(self.family[node])
        else:
            (self.ready_uniform if node in self.uniform else self.ready_other).append(node)

    def _offer(self, family: Apply) -> None:
        # A family that can run whole goes first. If one must be split, a small space is the cheapest.
        rank = self.spaces[family].count(False)
        heapq.heappush(self.candidates, (self.family_waiting[family] > 0, rank, self.order[family]))
