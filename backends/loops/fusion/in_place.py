"""The compiler pass that lets a region write into an argument, as for the update of a few rows of a shared variable."""

from contextlib import suppress

from pytensor.graph.fg import FunctionGraph
from pytensor.graph.utils import InconsistencyError

from ofg.backends.loops.fusion.region import Region
from ofg.backends.loops.lowering.fusible import WRITES


def overwrite_arguments(fgraph: FunctionGraph) -> None:
    for node in [node for node in fgraph.toposort() if isinstance(node.op, Region)]:
        body = node.op.body
        for position, output in enumerate(body.outputs):
            base = output
            while isinstance(base.owner_op, WRITES):
                base = base.owner.inputs[0]
            if base is output or base not in body.inputs or [body.inputs.index(base)] in node.op.destroy_map.values():
                continue
            new = node.op.overwriting({**node.op.destroy_map, position: [body.inputs.index(base)]}).make_node(
                *node.inputs
            )
            with suppress(InconsistencyError):  # if the argument is protected, or something else still needs it
                fgraph.replace_all_validate(list(zip(node.outputs, new.outputs, strict=True)), reason="ofg_in_place")
                node = new
