"""The op that stands for a fused region, and the compiler pass that puts it into a graph."""

from collections.abc import Sequence

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import general_toposort

from ofg import compat
from ofg.backends.numba.fusible import is_literal
from ofg.backends.numba.intermediates import remove_intermediates
from ofg.backends.numba.partition import Partition
from ofg.backends.numba.plan import Plan
from ofg.backends.numba.planner import plan_region
from ofg.backends.numba.unrolling import unroll_short_axes
from ofg.body import Body
from ofg.graphs import copy_if_changed, replace_outputs


class Region(compat.FinalizedOpFromGraph):
    """A part of a graph that Numba runs as one kernel. Its inner graph says what it computes."""

    def __str__(self) -> str:
        return "Region"

    @property
    def plan(self) -> Plan:
        return plan_region(self.fgraph.inputs, self.fgraph.toposort(), self.fgraph.outputs)


def fuse_regions(fgraph: FunctionGraph) -> None:
    compat.open_fusible_stock_ops(fgraph)
    unroll_short_axes(fgraph)
    remove_intermediates(fgraph)
    partition = Partition(fgraph)
    made: dict[Variable, Variable] = {}
    for run in partition.runs():
        members = set(run)
        outputs = [v for node in run for v in node.outputs if not members.issuperset(partition.readers[v])]
        sources = dict.fromkeys(v for node in run for v in partition.sources[node] if v.owner not in members)
        inputs = [v for v in sources if not is_literal(v)]
        made |= zip(outputs, _region(inputs, outputs).make_node(*inputs).outputs, strict=True)
    if made:
        replace_outputs(fgraph, _redirected(fgraph.outputs, made), reason="ofg_loops")


def _redirected(outputs: Sequence[Variable], made: dict[Variable, Variable]) -> list[Variable]:
    """The graph with each variable taken from its region, where the regions still read the old variables."""

    def owners(variables: Sequence[Variable]) -> list[Apply]:
        return [node for variable in variables if (node := made.get(variable, variable).owner)]

    new: dict[Variable, Variable] = {}

    def latest(variables: Sequence[Variable]) -> list[Variable]:
        return [new.get(made.get(variable, variable), variable) for variable in variables]

    for node in general_toposort(owners(outputs), lambda node: owners(node.inputs)):
        new |= zip(node.outputs, copy_if_changed(node, latest(node.inputs)), strict=True)
    return latest(outputs)


def _region(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Region:
    body = Body(inputs, outputs)
    return Region(body.inputs, body.outputs, fgraph=body.freeze())
