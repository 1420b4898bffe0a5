"""Emit a sweep: a loop nest over a table of operands, whose innermost loop runs in vectors."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np

from ofg.backends.numba.combining import COMBINE, identity
from ofg.backends.numba.frame import Frame
from ofg.backends.numba.layout import Table
from ofg.backends.numba.lookups import Picked, checked_positions
from ofg.backends.numba.machine import CELL, Code, Int, Integer, dot
from ofg.backends.numba.plan import Load, Lookup, Operand, Place, Plan, Store, Sweep
from ofg.backends.numba.steps import Steps
from ofg.backends.numba.streams import Accumulator, Reader, Run, Writer, runs_of
from ofg.backends.numba.target import Target
from ofg.backends.numba.vectors import Lanes, Slot, where

# Polynomials are long chains of dependent operations, and the processor needs independent ones to stay busy.
# So a vector is two registers. A body of up to this many steps has registers to spare, and takes four.
_SHORT_BODY = 16
_MAX_VECTOR_BYTES = 128
# Values that fit no register spill to the stack. A body whose values would take more than this gets narrower vectors.
_MAX_LIVE_BYTES = 16 * 1024
# Each operand has a scratch buffer that holds one run. Together they take about this many elements.
_BUFFERED = 16_384


def vector_lanes(code: Code, target: Target, sweep: Sweep | None = None) -> Lanes:
    steps = sweep.steps if sweep else ()
    floats = [np.dtype(step.dtype).itemsize for step in steps if "float" in step.dtype]
    n_bytes = min(target.register_bytes * (4 if 0 < len(steps) <= _SHORT_BODY else 2), _MAX_VECTOR_BYTES)
    width, n_live = n_bytes // max(floats, default=8), sweep.most_live if sweep else 0
    while width > 2 and width * CELL * n_live > _MAX_LIVE_BYTES:
        width //= 2
    return Lanes(code, width, target)


class SweepCells:
    """What follows the operands in a sweep's table: a stride and a length for each lookup, then two cells a store."""

    def __init__(self, sweep: Sweep) -> None:
        rank = len(sweep.dims)
        first = rank + len(sweep.operands) * (rank + 2)
        lookups = [(position, lookup) for position, operand in enumerate(sweep.operands) for lookup in operand.lookups]
        self.lookups = {key: first + 2 * position for position, key in enumerate(lookups)}
        self.states = [first + 2 * (len(lookups) + position) for position in range(len(sweep.stores))]
        self.size = first + 2 * (len(lookups) + len(sweep.stores))


def emit_scalar_sweep(steps: Steps, runs: Sequence[Run]) -> None:
    """A sweep over no dimension, in place."""
    values = steps.emit(lambda operand: steps.lanes.load(runs[operand].element(0), runs[operand].dtype), 1, {})
    for store in steps.sweep.stores:
        address, dtype = runs[store.operand].element(0), runs[store.operand].dtype
        COMBINE[store.combine](steps.lanes.load(address, dtype), values[store.step].astype(dtype)).store(address)


class SweepEmitter:
    """The body of a function of a table, the frame and scratch memory, which returns a status."""

    def __init__(self, plan: Plan, sweep: Sweep, frame: Frame, lanes: Lanes, table: Int, frame_address: Int) -> None:
        self.plan, self.sweep, self.lanes, self.code, self.cells = plan, sweep, lanes, lanes.code, SweepCells(sweep)
        self.table = Table(self.code, table, len(sweep.dims))
        self.steps = Steps(sweep, self.lanes, frame, frame_address, self._stop_unless_zero)
        self.dtypes = [np.dtype(plan.buffers[operand.buffer].dtype) for operand in sweep.operands]
        self.loaded = [step.action.operand for step in sweep.steps if isinstance(step.action, Load)]
        n_buffers = sum(not operand.is_uniform for operand in sweep.operands)
        self.chunk = min(max(_BUFFERED // max(n_buffers, 1) & -64, 64), 512)

    def _stop_unless_zero(self, status: Integer) -> None:
        with self.code.when(status != 0, likely=False):
            self.code.give(status)

    def emit(self) -> None:
        code, table, operands, width = self.code, self.table, self.sweep.operands, self.lanes.width
        if table.rank > 1:
            table.arrange(len(operands))
        *outer, length = table.extents()
        addresses = [code.read(table.row(position)) for position in range(len(operands))]
        strides: list[Sequence[Integer]] = [
            table.strides(position) if any(operand.along) else [0] * table.rank
            for position, operand in enumerate(operands)
        ]
        axes = {
            (operands[position].buffer, lookup): self._looked_up_axis(operands[position], lookup, cell)
            for (position, lookup), cell in self.cells.lookups.items()
        }
        with code.when(length == 0, likely=False):
            code.give(0)

        # Chunks are outermost, so that strided rows reuse their cache lines. The last takes in a short remainder.
        with ExitStack() as nest:
            start = nest.enter_context(code.loop(code.max(length - (width - 1), 1), self.chunk))
            n = code.select(length - start < self.chunk + width, length - start, self.chunk)
            indices = [*(nest.enter_context(code.loop(extent)) for extent in outer), start]
            places = [
                (dtype, address + dot(indices, own), own[-1])
                for dtype, address, own in zip(self.dtypes, addresses, strides, strict=True)
            ]
            runs = runs_of(
                operands, self.lanes, places, lambda o, lookup: axes[o.buffer, lookup], self._stop_unless_zero
            )
            self._run(runs, n)

    def _looked_up_axis(self, operand: Operand, lookup: Lookup, cell: int) -> tuple[Integer, Integer]:
        """Its stride and length. A constant stride is folded into the address, where any other is a multiplication."""
        buffer, length = self.plan.buffers[operand.buffer], self.code.read(self.table.address, cell + 1)
        if buffer.place in (Place.RESULT, Place.TEMPORARY) and lookup.axis == len(buffer.shape) - 1:
            return np.dtype(buffer.dtype).itemsize * lookup.step, length
        return self.code.read(self.table.address, cell), length

    def _picked(self, runs: Sequence[Run], n: Integer, capacity: int) -> dict[int, Picked]:
        """The operands that move only by their indices, in a sweep where those change with every element."""
        positions, picked = dict[tuple[int, int], Int](), {}
        for i, operand in enumerate(self.sweep.operands):
            if operand.lookups and operand.along == (None,):
                keys = [(lookup.index, lookup.length) for lookup in operand.lookups]
                for key, indexing in zip(keys, runs[i].lookups, strict=True):
                    if key not in positions:
                        positions[key] = checked_positions(indexing, n, capacity)
                picked[i] = Picked(runs[i], [positions[key] for key in keys])
        return picked

    def _run(self, runs: Sequence[Run], n: Integer) -> None:
        code, lanes, operands, width = self.code, self.lanes, self.sweep.operands, self.lanes.width
        capacity, loads = self.chunk + width, dict[int, Callable]()
        picked = self._picked(runs, n, capacity)
        for i in self.loaded:
            if operands[i].is_uniform:
                value = lanes.splat(lanes.on(code, 1).load(runs[i].address, runs[i].dtype))
                loads[i] = lambda _, value=value: value
            else:
                loads[i] = (picked.get(i) or Reader(runs[i], n, capacity, operands[i].may_repeat)).load

        # Stores may overlap, as a stencil's do. Scatters land at once, or else the first store does, and the
        # others are combined in when the run is over.
        written = {operands[store.operand].buffer for store in self.sweep.stores if store.operand in picked}
        writers, sinks = [], list[tuple[Store, Picked | Accumulator]]()
        for store, state in zip(self.sweep.stores, self.cells.states, strict=True):
            operand, run = operands[store.operand], runs[store.operand]
            if store.operand in picked:
                sinks.append((store, picked[store.operand]))
            elif store.combine == "set" or operand.lookups or (operand.buffer in written and not operand.is_uniform):
                writers.append((store.step, Writer(run, n, capacity, store.combine)))
            else:
                sinks.append((store, Accumulator(run, n, capacity, store.combine, self.table.address + state * CELL)))
            written.add(operand.buffer)

        # The last vector moves back to end with the run. What it repeats is stored again, but not counted again.
        last, dividers = code.max(n - width, 0), self.steps.dividers(runs)
        with code.loop(n, width) as due:
            position = code.min(due, last)
            values = self.steps.emit(lambda operand: loads[operand](position), code.min(n, width), dividers)
            for step, writer in writers:
                writer.store(position, values[step])
            terms = [Slot(values[store.step].astype(runs[store.operand].dtype)) for store, _ in sinks]
            with code.when(due + width > n, likely=False):
                lane = lanes.constant(range(width), "int32")
                valid = (lane >= lanes.of_int(due - position, "int32")) & (lane < lanes.of_int(n, "int32"))
                for (store, _), term in zip(sinks, terms, strict=True):
                    term.set(where(valid, term.get(), identity(store.combine, runs[store.operand].dtype)))
            for (_, sink), term in zip(sinks, terms, strict=True):
                sink.add(position, term.get())
        accumulators = [sink for _, sink in sinks if isinstance(sink, Accumulator)]
        for accumulator in accumulators:
            accumulator.collapse()
        for finish in [*(output.finish for output in accumulators), *(output.finish for _, output in writers)]:
            finish()
