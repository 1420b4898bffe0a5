"""Choose the regions of a graph.

The nodes that a region cannot hold cut the graph into levels. Each level gives one group of nodes. No path
leaves a group and comes back to it, so merging a group into one node never makes a cycle.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.basic import Alloc, Split
from pytensor.tensor.shape import Reshape

from ofg.backends.loops.lowering.fusible import inner_graphs, is_uniform, is_view

MAX_PASSED = 400
_SLOW_TO_COMPILE = (Alloc, Split, Reshape)  # Numba takes longer over each of these views than over a region


class Partition:
    def __init__(self, fgraph: FunctionGraph, fusible: set[Apply]) -> None:
        nodes, outputs = fgraph.toposort(), fgraph.outputs
        self._nodes, self.fusible = nodes, fusible
        self._views = self._free_views(fgraph)
        # The variables that a node reads, looking through the views that its region would copy.
        self.sources: dict[Apply, list[Variable]] = {}
        for node in nodes:
            self.sources[node] = list(dict.fromkeys(v for given in node.inputs for v in self.through_views(given)))
        # The nodes other than views that read each variable, with None for the graph's caller.
        self.readers: dict[Variable, list[Apply | None]] = defaultdict(list)
        for node in (node for node in nodes if not self.is_view(node)):
            for source in self.sources[node]:
                self.readers[source].append(node)
        for source in (source for output in outputs for source in self.through_views(output)):
            self.readers[source].append(None)

    def through_views(self, variable: Variable) -> list[Variable]:
        return self.sources[variable.owner] if self.is_view(variable.owner) else [variable]

    def is_view(self, node: Apply | None) -> bool:
        return node in self._views

    def _free_views(self, fgraph: FunctionGraph) -> set[Apply]:
        """The views that are made wherever they are needed. The others are work, whose results a region gives."""
        views, of_work = {node for node in self.fusible if is_view(node)}, set[Apply]()
        for node in (node for node in self._nodes if node in self.fusible):
            if (
                node not in views
                or isinstance(node.op, _SLOW_TO_COMPILE)
                or any(v.owner in of_work for v in node.inputs)
            ):
                of_work.add(node)
        needed_outside = (v for node in self._nodes if node not in self.fusible for v in node.inputs)
        return views - ({variable.owner for variable in [*fgraph.outputs, *needed_outside]} & of_work)

    def groups(self) -> Iterator[list[Apply]]:
        """Each group, without its views, in an order that they can be merged in."""
        work = [node for node in self._nodes if not self.is_view(node)]
        earliest: dict[Apply, int] = {}
        for node in work:
            owners = [source.owner for source in self.sources[node] if source.owner]
            crossings = (earliest[o] + (o in self.fusible and node not in self.fusible) for o in owners)
            earliest[node] = max(crossings, default=0)
        last = max(earliest.values(), default=0)
        latest = dict.fromkeys(work, last)
        for node in reversed(work):
            level = latest[node] if node in self.fusible else earliest[node] - 1
            for owner in (source.owner for source in self.sources[node] if source.owner):
                latest[owner] = min(latest[owner], level)

        arrivals = defaultdict(list)
        for node in (node for node in work if node in self.fusible):
            arrivals[earliest[node]].append(node)
        order, ready = {node: position for position, node in enumerate(work)}, list[Apply]()
        for level in range(last + 1):
            ready = sorted(ready + arrivals[level], key=order.__getitem__)
            taken = self._with_neighbours({node for node in ready if latest[node] == level}, ready)
            parts = self._cut([node for node in ready if node in taken])
            yield from (part for part in parts if part and not self._is_trivial(part))
            ready = [node for node in ready if node not in taken]

    def _is_trivial(self, group: Sequence[Apply]) -> bool:
        """One operation on single numbers, between nodes that PyTensor runs, costs less than calling a kernel."""
        (node, *others) = group
        is_scalar = all(map(is_uniform, [*node.inputs, *node.outputs])) and not inner_graphs(node)
        return is_scalar and not others and len(self.fusible) < len(self._nodes)

    def _with_neighbours(self, needed: set[Apply], ready: Sequence[Apply]) -> set[Apply]:
        """The nodes that this level must hold, and the ready ones that touch the same arrays."""
        touching: dict[Variable, list[Apply]] = defaultdict(list)
        for node in ready:
            for variable in [*self.sources[node], *node.outputs]:
                touching[variable].append(node)
        available, taken, stack = set(ready), set[Apply](), list(needed)
        while stack:
            if (node := stack.pop()) not in taken:
                taken.add(node)
                stack.extend(source.owner for source in self.sources[node] if source.owner in available)
                for variable in (v for v in [*self.sources[node], *node.outputs] if not is_uniform(v)):
                    stack.extend(touching.pop(variable, ()))
        return taken

    def _cut(self, group: Sequence[Apply]) -> Iterator[list[Apply]]:
        """The group in parts that Numba can each call, since it passes at most 1,000 values."""
        members, part, passed = set(group), dict[Apply, None](), set[Variable]()
        for node in group:
            if len(passed) >= MAX_PASSED:
                yield list(part)
                part, passed = {}, set()
            part[node] = None
            passed.update(v for v in self.sources[node] if v.owner not in part and not isinstance(v, Constant))
            passed.update(v for v in node.outputs if not members.issuperset(self.readers[v]))
        yield list(part)
