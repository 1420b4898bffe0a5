"""The op that stands for a fused region, and the compiler pass that puts it into a graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from typing import Any

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import general_toposort
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.sharedvar import TensorSharedVariable

from ofg import compat
from ofg.backends.loops.fusion.partition import Partition
from ofg.backends.loops.fusion.preparation import prepare
from ofg.backends.loops.ir.plan import Assumptions, Plan
from ofg.backends.loops.ir.tuning import Tuning
from ofg.backends.loops.lowering.fusible import inner_graphs, is_view, may_be_numbers
from ofg.backends.loops.lowering.origins import op_name
from ofg.backends.loops.planning.planner import plan_region
from ofg.graph.body import Body
from ofg.graph.rebuilding import copy_if_changed, replace_outputs
from ofg.rewriting import compilation
from ofg.rewriting.enabling import n_threads

_MAX_NAMES = 6


class Region(compat.FinalizedOpFromGraph):
    """A part of a graph that runs as one kernel. Its inner graph says what it computes."""

    body: Body  # the same graph, with its source lines
    came_from: Sequence[str] = ()  # the names of the ofg ops that it holds parts of
    profiled: FunctionGraph | None = None  # the function's graph, if that has a profile
    data: Sequence[int] = ()  # the inputs that are shared variables, and that the function does not update
    returned: Sequence[int] = ()  # the outputs that the function returns, and that nothing else in it reads
    n_threads = 1

    def __str__(self) -> str:
        work = [node for node in self.body.nodes if not is_view(node) and not all(map(may_be_numbers, node.inputs))]
        # Loops, products and reductions say more than the arithmetic around them.
        work.sort(key=lambda node: (not inner_graphs(node), isinstance(node.op, Elemwise)))
        parts = [self.came_from, list(dict.fromkeys(map(op_name, work)))]
        return f"Region{{{': '.join(_listed(names) for names in parts if names)}}}"

    @property
    def is_prepared(self) -> bool:
        """Whether it is planned again for the contents of its shared data."""
        return not self.destroy_map and any(self.body.inputs[position].type.ndim for position in self.data)

    def plan(self, tuning: Tuning, assumptions: Assumptions = Assumptions()) -> Plan:  # noqa: B008
        return plan_region(self.body.inputs, self.body.outputs, tuning, assumptions, self.destroy_map)

    def overwriting(self, destroy_map: Mapping[int, Any]) -> Region:
        twin = copy(self)
        twin.destroy_map = dict(destroy_map)
        return twin


def _listed(names: Sequence[str]) -> str:
    return ", ".join([*names[:_MAX_NAMES], *["..."] * (len(names) > _MAX_NAMES)])


def region_of(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Region:
    body = Body(inputs, outputs)
    region = Region(body.inputs, body.outputs, fgraph=body.freeze())
    region.body = body
    return region


def fuse_regions(fgraph: FunctionGraph, tuning: Tuning, takes: Callable[[Apply], bool] | None = None) -> None:
    """`takes` lets a backend choose among the nodes that a kernel can hold. Those then include every kept call."""
    partition = Partition(fgraph, prepare(fgraph, tuning, takes))
    made: dict[Variable, Variable] = {}
    returned = {v for v in fgraph.outputs if fgraph.outputs.count(v) == 1} if compilation.is_outermost(fgraph) else ()
    updates: Any = fgraph.update_mapping or {}
    updated = {fgraph.inputs[position] for position in updates.values()}
    data = {variable for variable in fgraph.inputs if isinstance(variable, TensorSharedVariable)} - updated
    for group in partition.groups():
        members = set(group)
        outputs = [v for node in group for v in node.outputs if not members.issuperset(partition.readers[v])]
        sources = dict.fromkeys(v for node in group for v in partition.sources[node] if v.owner not in members)
        region = region_of(inputs := [v for v in sources if not isinstance(v, Constant)], outputs)
        region.came_from = _came_from(fgraph, region.body.nodes)
        region.profiled = fgraph if getattr(fgraph, "profile", None) else None
        region.data = [position for position, variable in enumerate(inputs) if variable in data]
        region.returned = [
            i for i, v in enumerate(outputs) if v in returned and set(partition.readers[v]) <= {None, *group}
        ]
        region.n_threads = n_threads()
        made |= zip(outputs, region.make_node(*inputs).outputs, strict=True)
    if made:
        replace_outputs(fgraph, _redirected(fgraph.outputs, made), reason="ofg_loops")


def _came_from(fgraph: FunctionGraph, nodes: Iterable[Apply]) -> list[str]:
    state = compilation.current(fgraph)
    names = (name for node in nodes for name in state.opened_ops(node.outputs[0])) if state else ()
    # PyTensor copies an op's text into a comment of the code that it generates.
    return [name for name in dict.fromkeys(names) if name.isidentifier()]


def _redirected(outputs: Sequence[Variable], made: dict[Variable, Variable]) -> list[Variable]:
    """Rebuild the graph on the regions' outputs. `made` maps old variables to those, and regions read old ones."""

    def owners(variables: Sequence[Variable]) -> list[Apply]:
        return [node for variable in variables if (node := made.get(variable, variable).owner)]

    new: dict[Variable, Variable] = {}

    def latest(variables: Sequence[Variable]) -> list[Variable]:
        return [new.get(made.get(variable, variable), variable) for variable in variables]

    for node in general_toposort(owners(outputs), lambda node: owners(node.inputs)):
        new |= zip(node.outputs, copy_if_changed(node, latest(node.inputs)), strict=True)
    return latest(outputs)
