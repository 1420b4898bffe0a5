"""Emit a sweep: a loop nest over a table of operands, whose innermost loop runs in vectors."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np

from ofg.backends.numba.combining import COMBINE
from ofg.backends.numba.frame import Frame, numba_target
from ofg.backends.numba.layout import Table
from ofg.backends.numba.machine import CELL, Code, Int, Integer, dot
from ofg.backends.numba.plan import Load, Plan, Step, Sweep
from ofg.backends.numba.steps import Steps
from ofg.backends.numba.streams import Accumulator, Indexing, Reader, Run, Writer
from ofg.backends.numba.vectors import Lanes

# Polynomials are long chains of dependent operations, and the processor needs independent ones to stay busy.
# So a vector is two registers. A body of up to this many steps has registers to spare, and takes four.
_SHORT_BODY = 16
_MAX_VECTOR_BYTES = 128
# Each operand has a buffer on the stack that holds one run. Together they take about this many elements.
_BUFFERED = 16_384


def vector_lanes(code: Code, steps: Sequence[Step] = ()) -> Lanes:
    target, floats = numba_target(), [np.dtype(step.dtype).itemsize for step in steps if "float" in step.dtype]
    n_bytes = min(target.register_bytes * (4 if 0 < len(steps) <= _SHORT_BODY else 2), _MAX_VECTOR_BYTES)
    return Lanes(code, n_bytes // max(floats, default=8), target.has_fma)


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
    """The body of a function of a table and the frame, which returns a status."""

    def __init__(self, plan: Plan, sweep: Sweep, frame: Frame, code: Code, table: Int, frame_address: Int) -> None:
        self.sweep, self.code, self.cells = sweep, code, SweepCells(sweep)
        self.table = Table(code, table, len(sweep.dims))
        self.lanes = vector_lanes(code, sweep.steps)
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
        lookups = {
            key: [code.read(table.address, cell + i) for i in (0, 1)] for key, cell in self.cells.lookups.items()
        }
        with code.when(length == 0, likely=False):
            code.give(0)

        # Chunks are outermost, so that strided rows reuse their cache lines. The last takes in a short remainder.
        with ExitStack() as nest:
            start = nest.enter_context(code.loop(code.max(length - (width - 1), 1), self.chunk))
            n = code.select(length - start < self.chunk + width, length - start, self.chunk)
            indices = [*(nest.enter_context(code.loop(extent)) for extent in outer), start]
            runs: list[Run] = []
            for position, operand in enumerate(operands):
                address = addresses[position] + dot(indices, strides[position])
                picks = [Indexing(runs[lookup.index], *lookups[position, lookup]) for lookup in operand.lookups]
                runs.append(
                    Run(
                        self.lanes, self.dtypes[position], address, strides[position][-1], picks, self._stop_unless_zero
                    )
                )
            self._run(runs, n)

    def _run(self, runs: Sequence[Run], n: Integer) -> None:
        code, lanes, operands, width = self.code, self.lanes, self.sweep.operands, self.lanes.width
        capacity, loads = self.chunk + width, dict[int, Callable]()
        for i in self.loaded:
            if operands[i].is_uniform:
                value = lanes.splat(lanes.on(code, 1).load(runs[i].address, runs[i].dtype))
                loads[i] = lambda _, value=value: value
            else:
                loads[i] = Reader(runs[i], n, capacity, operands[i].may_repeat).load

        # Stores may overlap, as a stencil's do. All but the first are combined in once the run is over.
        written: set[int] = set()
        writers, accumulators = [], []
        for store, state in zip(self.sweep.stores, self.cells.states, strict=True):
            operand, run = operands[store.operand], runs[store.operand]
            if store.combine == "set" or operand.lookups or (operand.buffer in written and not operand.is_uniform):
                writers.append((store.step, Writer(run, n, capacity, store.combine)))
            else:
                address = self.table.address + state * CELL
                accumulators.append((store.step, Accumulator(run, n, capacity, store.combine, address)))
            written.add(operand.buffer)

        # The last vector moves back to end with the run. What it repeats is stored again, but not counted again.
        last, dividers = code.max(n - width, 0), self.steps.dividers(runs)
        with code.loop(n, width) as due:
            position = code.min(due, last)
            values = self.steps.emit(lambda operand: loads[operand](position), code.min(n, width), dividers)
            for step, writer in writers:
                writer.store(position, values[step])
            for step, accumulator in accumulators:
                accumulator.offer(values[step])
            with code.when(due + width > n, likely=False):
                lane = lanes.constant(range(width), "int32")
                valid = (lane >= lanes.of_int(due - position, "int32")) & (lane < lanes.of_int(n, "int32"))
                for _, accumulator in accumulators:
                    accumulator.keep_only(valid)
            for _, accumulator in accumulators:
                accumulator.accept(position)
        for _, accumulator in accumulators:
            accumulator.collapse()
        for finish in [*(output.finish for _, output in accumulators), *(output.finish for _, output in writers)]:
            finish()
