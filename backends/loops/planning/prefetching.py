"""Let a tile loop fetch its next tile while it computes.

Otherwise the first nest of each tile only waits for memory, and the costly one leaves memory idle.
"""

from dataclasses import replace

from ofg.backends.loops.ir.plan import LoopNest, Plan, Storage, TileLoop
from ofg.backends.loops.ir.tuning import Tuning


def with_prefetches(plan: Plan, tuning: Tuning) -> Plan:
    """Not in the body of a sequential loop, whose arrays are mostly in cache."""
    return plan.with_outer_loops(lambda loop: _prefetching(plan, loop, tuning))


def _prefetching(plan: Plan, loop: TileLoop, tuning: Tuning) -> TileLoop:
    dims = max((nest.dims for nest in loop.nests), key=len)
    nests = [nest for nest in loop.nests if nest.dims == dims]
    if len(nests) < 2 or len(dims) < 2 or any(nest.products for nest in loop.nests):
        return loop
    streamed = dict.fromkeys(
        operand
        for nest in nests
        for operand in nest.operands
        if plan.buffers[operand.buffer].storage is not Storage.TILE and all(operand.along) and not operand.lookups
    )
    if len(streamed) > tuning.max_prefetched:
        return loop
    busiest = max(nests, key=lambda nest: nest.weight(tuning))

    def extended(nest: LoopNest) -> LoopNest:
        operands = (*nest.operands, *streamed)
        return replace(nest, operands=operands, ahead=tuple(range(len(nest.operands), len(operands))))

    return replace(loop, nests=tuple(extended(nest) if nest is busiest else nest for nest in loop.nests))
