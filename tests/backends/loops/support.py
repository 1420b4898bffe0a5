"""Plans and kernels of graphs as they are written, without PyTensor's rewrites or Numba's compiler."""

from functools import partial

import pytest
from pytensor.graph.fg import FunctionGraph

from ofg.backends.loops.codegen.kernel import emit_kernel
from ofg.backends.loops.fusion.region import Region, fuse_regions
from ofg.backends.loops.ir.tuning import Tuning
from ofg.backends.loops.planning.planner import plan_region
from ofg.backends.loops.runtime.cache import optimized
from ofg.backends.loops.runtime.launch import Launcher
from ofg.backends.loops.runtime.variants import Variants
from ofg.backends.loops.simd.target import host_target

TUNING = Tuning()
# The generic processor has 128-bit vectors and, on x86, no fused multiply-add.
OTHER_PROCESSORS = {"generic": "", "haswell": "+avx,+avx2,+fma"}


def skip_unless_the_host_has(features):
    if not set(features.split(",")) <= {"", *host_target().features.split(",")}:
        pytest.skip(f"This processor lacks {features}.")


def plan_of(inputs, outputs, tuning=TUNING):
    return plan_region(inputs, outputs, tuning)


def plans_of(outputs, tuning=TUNING):
    """Of each region that the graph is cut into."""
    fgraph = FunctionGraph(outputs=outputs)
    fuse_regions(fgraph, tuning)
    return [node.op.plan(tuning) for node in fgraph.toposort() if isinstance(node.op, Region)]


def launcher(inputs, outputs, target=None):
    target = target or host_target()
    return Launcher(Variants(partial(plan_region, inputs, outputs, target.tuning), target))


def optimized_module(plan, target):
    return optimized(emit_kernel(plan, "kernel", target), target)
