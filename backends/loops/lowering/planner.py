"""Turn a region's graph into a plan: translate it, schedule it, and give each array a place in memory."""

from collections import Counter
from collections.abc import Sequence

from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.type import TensorType

from ofg.backends.loops.ir import plan
from ofg.backends.loops.ir.dataflow import Access, Argument, Array, Assembled, Computed, Count, Literal
from ofg.backends.loops.ir.plan import Storage
from ofg.backends.loops.ir.sizes import Sizes
from ofg.backends.loops.ir.tuning import Tuning
from ofg.backends.loops.lowering.schedule import PendingNest, Schedule
from ofg.backends.loops.lowering.translate import Translation


def plan_region(
    inputs: Sequence[Variable], nodes: Sequence[Apply], outputs: Sequence[Variable], tuning: Tuning
) -> plan.Plan:
    translation = Translation(inputs, nodes, outputs)
    for _, value, target in translation.assumed:
        translation.sizes.require_equal(value, target)
    results = [translation.view(output).array for output in outputs]
    schedule = Schedule(translation, results, tuning)

    buffers: dict[Array, int] = {}
    computed = [work for work in translation.work if isinstance(work, Computed)]
    tile_loops = [
        plan.TileLoop(
            tuple(sorted(map(schedule.order.__getitem__, tiled))),
            tuple(
                _NestBuilder(pending, schedule, translation.sizes, buffers).write(computed) for pending in pending_nests
            ),
        )
        for tiled, pending_nests in schedule.tile_loops
    ]
    n_tile_loops = Counter(buffer for tile_loop in tile_loops for buffer in tile_loop.buffers)

    def describe(array: Array) -> plan.Buffer:
        position, data = 0, b""
        if isinstance(array, Argument):
            storage, position = Storage.ARGUMENT, array.position
        elif isinstance(array, Count):
            storage, position = Storage.NUMBER, array.number
        elif isinstance(array, Literal):
            storage, data = Storage.LITERAL, array.data
        elif array in results:
            storage, position = Storage.RESULT, results.index(array)
        else:
            storage = Storage.TILE if n_tile_loops[buffers[array]] == 1 else Storage.TEMPORARY
        dims = tuple(schedule.order.get(dim.root) if dim else None for dim in array.dims)
        starts_as = array.starts_as if isinstance(array, Assembled) else "set"
        return plan.Buffer(storage, position, array.dtype, tuple(array.shape), dims, starts_as, data)

    return plan.Plan(
        # An index that is no tensor is passed as a 64-bit integer.
        tuple((v.type.dtype, v.type.ndim) if isinstance(v.type, TensorType) else ("int64", 0) for v in inputs),
        tuple(translation.sizes.expressions),
        tuple(translation.sizes.checks),
        tuple(dim.length for dim in schedule.order),
        tuple(map(describe, buffers)),
        tuple(tile_loops),
    )


class _NestBuilder:
    def __init__(self, pending: PendingNest, schedule: Schedule, sizes: Sizes, buffers: dict[Array, int]) -> None:
        self._pending, self._canonical, self._buffers = pending, sizes.canonical, buffers
        self._dims = sorted(pending.space, key=schedule.order.__getitem__)
        self._positions = tuple(schedule.order[dim] for dim in self._dims)
        self._operands: dict[plan.Operand, int] = {}
        self._steps: dict[plan.Step, int] = {}
        self._values: dict[Array, int] = {}

    def write(self, in_order: Sequence[Computed]) -> plan.LoopNest:
        for array in (array for array in in_order if array in self._pending.computed):
            steps = tuple(map(self._value, array.operands))
            action = plan.Extract(steps[0], array.op) if isinstance(array.op, int) else plan.Compute(array.op, steps)
            self._values[array] = self._step(plan.Step(action, array.dtype))
        stores = [plan.Store(self._value(w.value), self._operand(w.target), w.combine) for w in self._pending.writes]
        return plan.LoopNest(self._positions, tuple(self._operands), tuple(self._steps), tuple(stores))

    def _step(self, step: plan.Step) -> int:
        return self._steps.setdefault(step, len(self._steps))

    def _value(self, access: Access) -> int:
        array = access.array
        if self._pending.holds(access):
            return self._values[array]
        if isinstance(array, Literal) and not access.lookups:
            return self._step(plan.Step(plan.Constant(array.data), array.dtype))
        action = plan.Load(self._operand(access))
        return self._step(plan.Step(action, array.dtype))

    def _operand(self, access: Access) -> int:
        moves = {
            dim.root: (axis.source, axis.step)
            for axis, dim in zip(access.view.axes, access.dims, strict=True)
            if dim and axis.source is not None
        }
        lookups = tuple(
            plan.Lookup(self._operand(index), axis.source, axis.step, self._canonical(axis.length))
            for axis, index in access.lookups
        )
        buffer = self._buffers.setdefault(access.array, len(self._buffers))
        operand = plan.Operand(buffer, access.view.starts, tuple(map(moves.get, self._dims)), lookups)
        return self._operands.setdefault(operand, len(self._operands))
