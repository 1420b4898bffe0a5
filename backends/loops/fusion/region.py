"""The op that stands for a fused region, and the compiler pass that puts it into a graph."""

from collections.abc import Sequence

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import general_toposort

from ofg import compat
from ofg.backends.loops.fusion.partition import Partition
from ofg.backends.loops.ir.plan import Plan
from ofg.backends.loops.ir.tuning import Tuning
from ofg.backends.loops.lowering.fusible import is_literal
from ofg.backends.loops.lowering.planner import plan_region
from ofg.backends.loops.rewriting.reductions import remove_intermediates
from ofg.backends.loops.rewriting.unrolling import unroll_short_axes
from ofg.graph.body import Body
from ofg.graph.rebuilding import copy_if_changed, replace_outputs


class Region(compat.FinalizedOpFromGraph):
    """A part of a graph that runs as one kernel. Its inner graph says what it computes."""

    def __str__(self) -> str:
        return "Region"

    def plan(self, tuning: Tuning) -> Plan:
        return plan_region(self.fgraph.inputs, self.fgraph.toposort(), self.fgraph.outputs, tuning)


def fuse_regions(fgraph: FunctionGraph, tuning: Tuning) -> None:
    compat.open_fusible_stock_ops(fgraph)
    unroll_short_axes(fgraph, tuning)
    remove_intermediates(fgraph)
    partition = Partition(fgraph, tuning)
    made: dict[Variable, Variable] = {}
    for group in partition.groups():
        members = set(group)
        outputs = [v for node in group for v in node.outputs if not members.issuperset(partition.readers[v])]
        sources = dict.fromkeys(v for node in group for v in partition.sources[node] if v.owner not in members)
        inputs = [v for v in sources if not is_literal(v)]
        made |= zip(outputs, _region(inputs, outputs).make_node(*inputs).outputs, strict=True)
    if made:
        replace_outputs(fgraph, _redirected(fgraph.outputs, made), reason="ofg_loops")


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


def _region(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Region:
    body = Body(inputs, outputs)
    return Region(body.inputs, body.outputs, fgraph=body.freeze())
