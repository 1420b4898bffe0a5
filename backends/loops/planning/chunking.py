"""Which tile loops can run as independent chunks, and so on several threads."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from ofg.backends.loops.ir.plan import Chunks, Combine, Load, Operand, Plan, Storage, TileLoop
from ofg.backends.loops.ir.tuning import Tuning
from ofg.graph.rebuilding import is_stock


def with_chunks(plan: Plan, tuning: Tuning) -> Plan:
    """A sequential loop's body has none, as chunks allocate."""
    return plan.with_outer_loops(lambda loop: replace(loop, chunks=_chunks(plan, loop, tuning)))


def _chunks(plan: Plan, loop: TileLoop, tuning: Tuning) -> Chunks | None:
    is_known = all(isinstance(plan.extents[dim], int) for nest in loop.nests for dim in nest.dims)
    if is_known and loop.work(plan.extents, tuning) < tuning.min_shared_work:
        return None
    if not all(is_stock(op) for nest in loop.nests for op, *_ in nest.lane_calls):  # a user's may not be thread-safe
        return None
    stores, loaded = defaultdict[int, list[tuple[Combine, Any]]](list), set[int]()
    for nest in loop.nests:
        loaded |= {nest.operands[step.action.operand].buffer for step in nest.steps if isinstance(step.action, Load)}
        for store in nest.stores:
            operand = nest.operands[store.operand]
            stores[operand.buffer].append((store.combine, _place(operand, nest.dims, loop.tiled[0])))
    private = list[tuple[int, Combine]]()
    for buffer, pairs in stores.items():
        (combine, *others), places = dict.fromkeys(combine for combine, _ in pairs), {place for _, place in pairs}
        # Parts that are set do not overlap. Those that are added to may, as a stencil's do.
        is_apart = None not in places and (len(places) == 1 or (combine == "set" and not others))
        if (storage := plan.buffers[buffer].storage) is not Storage.TILE and not is_apart:
            if others or combine == "set" or buffer in loaded or storage not in (Storage.TEMPORARY, Storage.RESULT):
                return None
            private.append((buffer, combine))
    return Chunks(tuning.min_shared_work, tuple(private))


def _place(operand: Operand, dims: Sequence[int], cut: int) -> Hashable:
    """Stores with the same place reach an element from the same chunk. None if one store may reach it from several."""
    moves = dict(zip(dims, operand.along, strict=True))
    if operand.lookups or not (axes := {axis for axis, _ in moves[cut]}):
        return None
    on_those = ((dim, move) for dim, own in moves.items() for move in own if move[0] in axes)
    return tuple(operand.starts[axis] for axis in sorted(axes)), tuple(on_those)
