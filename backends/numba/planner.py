"""Turn a region's graph into a plan: translate it, schedule it, and give each array a place in memory."""

from collections import Counter
from collections.abc import Sequence

from pytensor.graph.basic import Apply, Variable

from ofg.backends.numba import plan
from ofg.backends.numba.dataflow import Access, Argument, Array, Assembled, Computed, Count, Literal
from ofg.backends.numba.lengths import Lengths
from ofg.backends.numba.plan import Place
from ofg.backends.numba.schedule import Draft, Schedule
from ofg.backends.numba.translate import Translation


def plan_region(inputs: Sequence[Variable], nodes: Sequence[Apply], outputs: Sequence[Variable]) -> plan.Plan:
    translation = Translation(inputs, nodes, outputs)
    for _, value, target in translation.assumed:
        translation.lengths.require_equal(value, target)
    results = [translation.view(output).array for output in outputs]
    schedule = Schedule(translation, results)

    buffers: dict[Array, int] = {}
    computed = [work for work in translation.work if isinstance(work, Computed)]
    phases = [
        plan.Phase(
            tuple(sorted(map(schedule.order.__getitem__, tiled))),
            tuple(_SweepWriter(draft, schedule, translation.lengths, buffers).write(computed) for draft in drafts),
        )
        for tiled, drafts in schedule.phases
    ]
    n_phases = Counter(buffer for phase in phases for buffer in phase.buffers)

    def describe(array: Array) -> plan.Buffer:
        position, data = 0, b""
        if isinstance(array, Argument):
            place, position = Place.ARGUMENT, array.position
        elif isinstance(array, Count):
            place, position = Place.NUMBER, array.number
        elif isinstance(array, Literal):
            place, data = Place.LITERAL, array.data
        elif array in results:
            place, position = Place.RESULT, results.index(array)
        else:
            place = Place.TILE if n_phases[buffers[array]] == 1 else Place.TEMPORARY
        dims = tuple(schedule.order.get(dim.root) if dim else None for dim in array.dims)
        starts_as = array.starts_as if isinstance(array, Assembled) else "set"
        return plan.Buffer(place, position, array.dtype, tuple(array.shape), dims, starts_as, data)

    return plan.Plan(
        tuple(getattr(variable.type, "ndim", 0) for variable in inputs),
        tuple(translation.lengths.formulas),
        tuple(translation.lengths.checks),
        tuple(dim.length for dim in schedule.order),
        tuple(map(describe, buffers)),
        tuple(phases),
    )


class _SweepWriter:
    def __init__(self, draft: Draft, schedule: Schedule, lengths: Lengths, buffers: dict[Array, int]) -> None:
        self._draft, self._leader, self._buffers = draft, lengths.leader, buffers
        self._dims = sorted(draft.space, key=schedule.order.__getitem__)
        self._positions = tuple(schedule.order[dim] for dim in self._dims)
        self._operands: dict[plan.Operand, int] = {}
        self._steps: dict[plan.Step, int] = {}
        self._values: dict[Array, int] = {}

    def write(self, in_order: Sequence[Computed]) -> plan.Sweep:
        for array in (array for array in in_order if array in self._draft.computed):
            steps = tuple(map(self._value, array.operands))
            action = plan.Pick(steps[0], array.op) if isinstance(array.op, int) else plan.Compute(array.op, steps)
            self._values[array] = self._step(plan.Step(action, array.dtype))
        stores = [plan.Store(self._value(w.value), self._operand(w.target), w.combine) for w in self._draft.writes]
        return plan.Sweep(self._positions, tuple(self._operands), tuple(self._steps), tuple(stores))

    def _step(self, step: plan.Step) -> int:
        return self._steps.setdefault(step, len(self._steps))

    def _value(self, access: Access) -> int:
        array = access.array
        if self._draft.holds(access):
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
            plan.Lookup(self._operand(index), axis.source, axis.step, self._leader(axis.length))
            for axis, index in access.lookups
        )
        buffer = self._buffers.setdefault(access.array, len(self._buffers))
        operand = plan.Operand(buffer, access.view.starts, tuple(map(moves.get, self._dims)), lookups)
        return self._operands.setdefault(operand, len(self._operands))
