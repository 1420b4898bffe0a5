"""Plans and kernels of graphs as they are written, without PyTensor's rewrites or Numba's compiler."""

import pytest
from pytensor.graph.fg import FunctionGraph

from ofg.backends.loops.fusion.region import Region, fuse_regions
from ofg.backends.loops.ir.tuning import Tuning
from ofg.backends.loops.lowering.planner import plan_region
from ofg.backends.loops.runtime.launch import Launcher
from ofg.backends.loops.simd.target import host_target
from ofg.graph.body import Body

TUNING = Tuning()
# The generic processor has 128-bit vectors and, on x86, no fused multiply-add.
OTHER_PROCESSORS = {"generic": "", "haswell": "+avx,+avx2,+fma"}


def skip_unless_the_host_has(features):
    if not set(features.split(",")) <= {"", *host_target().features.split(",")}:
        pytest.skip(f"This processor lacks {features}.")


def plan_of(inputs, outputs, tuning=TUNING):
    body = Body(inputs, outputs)
    return plan_region(body.inputs, body.nodes, body.outputs, tuning)


def plans_of(outputs, tuning=TUNING):
    """Of each region that the graph is cut into."""
    fgraph = FunctionGraph(outputs=outputs)
    fuse_regions(fgraph, tuning)
    return [node.op.plan(tuning) for node in fgraph.toposort() if isinstance(node.op, Region)]


def launcher(inputs, outputs, target=None):
    return Launcher(plan_of(inputs, outputs), target or host_target())
