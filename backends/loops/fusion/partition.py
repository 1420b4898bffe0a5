"""Choose the regions of a graph.

The nodes that a region cannot hold cut the graph into levels. Each level gives one group of nodes. No path
leaves a group and comes back to it, so merging a group into one node never makes a cycle.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.shape import Shape_i
from pytensor.tensor.subtensor import IncSubtensor
from pytensor.tensor.type import discrete_dtypes

from ofg.backends.loops.fusion.cost import is_profitable
from ofg.backends.loops.ir.tuning import Tuning
from ofg.backends.loops.lowering.fusible import (
    LOOKUPS,
    MAX_LIVE,
    WRITES,
    is_literal,
    is_uniform,
    is_view,
    n_live,
    number_inputs,
    refusal,
)
from ofg.backends.loops.lowering.translate import Translation
from ofg.gradients.rewriting.known_lengths import known_lengths
from ofg.graph.rebuilding import dtype_of, is_zeros

MAX_OPERANDS = 2000  # in one group, since LLVM's time grows faster than a loop's length


class Partition:
    def __init__(self, fgraph: FunctionGraph, tuning: Tuning) -> None:
        nodes, outputs = fgraph.toposort(), fgraph.outputs
        self._nodes, self._tuning = nodes, tuning
        self.fusible = {node for node in nodes if refusal(node, tuning) is None}
        self._exclude_shape_arithmetic()
        self._exclude_unsuitable_writes(fgraph)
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
        return node in self.fusible and is_view(node)

    def _exclude_shape_arithmetic(self) -> None:
        """Lengths and positions must be known before a kernel starts, so stock computes them."""
        stack = [variable for node in self.fusible for variable in number_inputs(node)]
        seen = set()
        while stack:
            node = stack.pop().owner
            if node is not None and node not in seen and not isinstance(node.op, Shape_i):
                seen.add(node)
                stack.extend(v for v in node.inputs if is_uniform(v) and dtype_of(v) in discrete_dtypes)
        self.fusible -= seen

    def _exclude_unsuitable_writes(self, fgraph: FunctionGraph) -> None:
        """Keep a write only where it cannot broadcast at run time, and stock would not simply work in place."""
        if not any(isinstance(node.op, (*WRITES, *LOOKUPS)) for node in self.fusible):
            return
        whole = Translation([], [node for node in self._nodes if node in self.fusible], fgraph.outputs)
        whole.trust_static_shapes()
        unproven = {node for node, value, target in whole.assumed if not whole.sizes.are_equal(value, target)}
        known = known_lengths(fgraph)
        self.fusible -= {node for node in unproven if not (isinstance(node.op, IncSubtensor) and known.fills(node))}
        uses = Counter([*fgraph.outputs, *(variable for node in self._nodes for variable in node.inputs)])
        for node in (node for node in self._nodes if isinstance(node.op, WRITES) and not is_zeros(node.inputs[0])):
            base = node.inputs[0]
            is_fresh = base.owner in self.fusible and not self.is_view(base.owner) and uses[base] == 1
            if not is_fresh or getattr(node.op, "set_instead_of_inc", False):
                self.fusible.discard(node)

    def groups(self) -> Iterator[list[Apply]]:
        """Each group that is worth a region, without its views, in an order that they can be merged in."""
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
            yield from (part for part in parts if is_profitable(part, self.sources, self._tuning))
            ready = [node for node in ready if node not in taken]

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
        """The group in parts that each fit one kernel."""
        part, size, loaded = dict[Apply, None](), 0, set[Variable]()
        pending = Counter[Variable]()  # for each value of the part, the readers still to come
        for node in group:
            arrays = {variable for variable in node.inputs if not is_literal(variable)}
            if size >= MAX_OPERANDS or n_live({*loaded, *pending, *arrays}) > MAX_LIVE:
                yield list(part)
                part, size, loaded, pending = {}, 0, set(), Counter()
            part[node] = None
            size += len(self.sources[node])
            loaded.update(variable for variable in arrays if variable.owner not in part)
            pending.update({output: len(self.readers[output]) for output in node.outputs})
            pending -= Counter(self.sources[node])
        yield list(part)
