"""Emit a loop nest over a table of operands. Its innermost loop runs in vectors, over one segment of the last axis."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.scalar as ps

from ofg.backends.loops.codegen.abi import Frame
from ofg.backends.loops.codegen.arithmetic import Arithmetic
from ofg.backends.loops.codegen.gather_scatter import GatherScatter, Held, Positions, Runs, checked_positions
from ofg.backends.loops.codegen.reductions import identity
from ofg.backends.loops.codegen.short_rows import are_dense, emit_row, may_go_by_rows
from ofg.backends.loops.codegen.streams import Accumulator, Indexing, Reader, Segment, Writer
from ofg.backends.loops.codegen.tiling import OperandTable
from ofg.backends.loops.ir.op_traits import CHEAP
from ofg.backends.loops.ir.plan import Compute, Load, Lookup, LoopNest, Operand, Plan, Storage, Store
from ofg.backends.loops.ir.tuning import Tuning
from ofg.backends.loops.simd.builder import CELL, Code, Int, Integer, dot
from ofg.backends.loops.simd.target import Target
from ofg.backends.loops.simd.vectors import Lanes, MutableVector, where

# Values that fit no register spill to the stack. A body whose values would take more than this gets narrower vectors.
_MAX_LIVE_BYTES = 16 * 1024
_IN_C_ORDER = (Storage.RESULT, Storage.TEMPORARY, Storage.CONSTANT)


def _has_runs(operand: Operand) -> bool:
    return bool(operand.lookups) and operand.along == ((),) and all(lookup.has_runs for lookup in operand.lookups)


def _registers(nest: LoopNest, tuning: Tuning) -> int:
    """In one vector."""
    ops = set(map(type, nest.ops))
    is_plain = ops <= {*CHEAP, ps.TrueDiv} and not any(operand.lookups for operand in nest.operands)
    if is_plain and len(nest.dims) == 1 and sum(nest.operands[store.operand].is_uniform for store in nest.stores) > 2:
        return tuning.many_totals_registers
    if len(nest.steps) <= tuning.short_body:
        return tuning.short_body_registers
    return tuning.flat_registers if len(nest.dims) == 1 else tuning.registers


def vector_lanes(code: Code, target: Target, nest: LoopNest | None = None, is_narrow: bool = False) -> Lanes:
    steps = nest.steps if nest else ()
    floats = [np.dtype(step.dtype).itemsize for step in steps if "float" in step.dtype]
    tuning = target.tuning
    n_bytes = target.register_bytes * (_registers(nest, tuning) if nest else tuning.registers)
    width, n_live = n_bytes // max(floats, default=8), nest.most_live if nest else 0
    if is_narrow or (nest and any(map(_has_runs, nest.operands))):
        width = tuning.run_lanes
    while width > 2 and width * CELL * n_live > _MAX_LIVE_BYTES:
        width //= 2
    return Lanes(code, width, target)


class NestCells:
    """After the operands, a nest's table has a stride, a length and a status for each lookup, and two cells a store."""

    def __init__(self, nest: LoopNest) -> None:
        rank = len(nest.dims)
        first = rank + len(nest.operands) * (rank + 2)
        lookups = [(position, lookup) for position, operand in enumerate(nest.operands) for lookup in operand.lookups]
        self.lookups = {key: first + 3 * position for position, key in enumerate(lookups)}
        self.states = [first + 3 * len(lookups) + 2 * position for position in range(len(nest.stores))]
        self.size = first + 3 * len(lookups) + 2 * len(nest.stores)


def _constant_stride(plan: Plan, operand: Operand, lookup: Lookup) -> int | None:
    """That of a looked-up axis is folded into the address, where any other is a multiplication."""
    buffer = plan.buffers[operand.buffer]
    match lookup.moves:
        case ((axis, int(step)),) if buffer.storage in _IN_C_ORDER and axis == len(buffer.shape) - 1:
            return np.dtype(buffer.dtype).itemsize * step
    return None


def nest_key(plan: Plan, nest: LoopNest) -> Hashable:
    """All that a nest's function depends on. Nests that agree in it share one."""
    labels: dict[Hashable, int] = {}

    def described(operand: Operand) -> Hashable:
        lookups = tuple(
            (
                replace(lookup, moves=(), length=labels.setdefault((lookup.length,), len(labels)), site=0),
                _constant_stride(plan, operand, lookup),
            )
            for lookup in operand.lookups
        )
        label = labels.setdefault(operand.buffer, len(labels))
        return label, plan.buffers[operand.buffer].dtype, tuple(map(bool, operand.along)), lookups

    return (
        tuple(map(described, nest.operands)),
        nest.steps,
        nest.stores,
        nest.ahead,
        nest.overwriting,
        may_go_by_rows(plan, nest),
    )


class NestEmitter:
    """The body of a function of a table, the frame and scratch memory, which returns a status."""

    def __init__(self, plan: Plan, nest: LoopNest, frame: Frame, lanes: Lanes, table: Int, frame_address: Int) -> None:
        self.plan, self.nest, self.lanes, self.code, self.cells = plan, nest, lanes, lanes.code, NestCells(nest)
        self.table = OperandTable(self.code, table, len(nest.dims))
        self.steps = Arithmetic(nest, self.lanes, frame, frame_address, self._stop_unless_zero)
        self.dtypes = [np.dtype(plan.buffers[operand.buffer].dtype) for operand in nest.operands]
        self.loaded = [step.action.operand for step in nest.steps if isinstance(step.action, Load)]
        n_buffers = sum(not operand.is_uniform for operand in nest.operands) - len(nest.ahead)
        self.tuning = lanes.target.tuning
        is_flat = len(nest.dims) == 1 and all(lookup.is_inside for _, lookup in self.cells.lookups)
        # Stores that may overlap go through buffers, which should stay in the first cache.
        is_flat &= len({nest.operands[store.operand].buffer for store in nest.stores}) == len(nest.stores)
        longest = self.tuning.max_flat_segment if is_flat else self.tuning.max_segment
        self.segment_length = min(max(self.tuning.buffered // max(n_buffers, 1) & -64, 64), longest)

    def _stop_unless_zero(self, status: Integer) -> None:
        with self.code.when(status != 0, likely=False):
            self.code.ret(status)

    def emit(self) -> None:
        code, table, width = self.code, self.table, self.lanes.width
        axes = {key: self._looked_up_axis(*key, cell) for key, cell in self.cells.lookups.items()}
        if may_go_by_rows(self.plan, self.nest):
            (n_rows, length), segments_at = table.extents(), self._segments(axes)
            is_short = (length > 1) & (length <= self.tuning.short_row)
            with code.when(is_short & are_dense(code, self.nest, segments_at([0, 0]))):
                with code.loop(n_rows) as row:
                    emit_row(self.steps, segments_at([row, 0]), length)
                code.ret(0)
        if table.rank > 1:
            table.arrange(len(self.nest.operands), self.tuning)
        (*outer, length), segments_at = table.extents(), self._segments(axes)
        with code.when(length == 0, likely=False):
            code.ret(0)

        # The loop over segments is outermost, so that strided rows reuse their cache lines. A remainder that is
        # shorter than a vector joins the last segment.
        with ExitStack() as loops:
            start = loops.enter_context(code.loop(code.max(length - (width - 1), 1), self.segment_length))
            n = code.select(length - start < self.segment_length + width, length - start, self.segment_length)
            indices = [*(loops.enter_context(code.loop(extent)) for extent in outer), start]
            self._emit_segments(segments_at(indices), n)

    def _segments(self, axes: Mapping[Any, Any]) -> Callable[[Sequence[Integer]], list[Segment]]:
        """Read the table as it is now. Gives each operand's segment along the last axis, from a position."""
        table, operands = self.table, self.nest.operands
        addresses = [self.code.read(table.row(position)) for position in range(len(operands))]
        strides: list[Sequence[Integer]] = [
            table.strides(position) if any(operand.along) else [0] * table.rank
            for position, operand in enumerate(operands)
        ]

        def segments_at(indices: Sequence[Integer]) -> list[Segment]:
            segments: list[Segment] = []
            for i, (dtype, address, own) in enumerate(zip(self.dtypes, addresses, strides, strict=True)):
                picks = [Indexing(segments[lookup.index], *axes[i, lookup]) for lookup in operands[i].lookups]
                segments.append(Segment(self.lanes, dtype, address + dot(indices, own), own[-1], picks))
            return segments

        return segments_at

    def _looked_up_axis(self, position: int, lookup: Lookup, cell: int) -> tuple[Integer, Integer, Any, bool]:
        """Its stride, its length, how to fail if an index is outside it, and whether none can be."""
        code, table = self.code, self.table.address

        def fail_if(condition: Int) -> None:
            with code.when(condition, likely=False):
                code.write(self.steps.frame_address, Frame.COMPARED + 1, code.read(table, cell + 1))
                code.ret(code.read(table, cell + 2))

        stride = _constant_stride(self.plan, self.nest.operands[position], lookup)
        return (
            code.read(table, cell) if stride is None else stride,
            code.read(table, cell + 1),
            fail_if,
            lookup.is_inside,
        )

    def _gathers_and_scatters(
        self, segments: Sequence[Segment], n: Integer, capacity: int
    ) -> tuple[dict[int, GatherScatter | Held], list[Runs]]:
        """The operands that move only by their indices, in a nest where those change with every element."""
        positions, indexed, runs = dict[Any, Positions](), dict[int, GatherScatter | Held](), dict[Any, Runs]()
        overwritten = {store.operand for store in self.nest.stores if store.combine == "set"}
        for i, operand in enumerate(self.nest.operands):
            if operand.lookups and operand.along == ((),) and i not in overwritten:
                keys = tuple((lookup.index, lookup.length) for lookup in operand.lookups)
                for key, indexing in zip(keys, segments[i].lookups, strict=True):
                    if key not in positions:
                        positions[key] = checked_positions(indexing, n, capacity)
                indexed[i] = table = GatherScatter(segments[i], own := [positions[key] for key in keys])
                if _has_runs(operand):
                    runs[keys] = shared = runs.get(keys) or Runs(self.lanes, own)
                    indexed[i] = held = Held(table)
                    (shared.gathers if i in self.loaded else shared.scatters).append(held)
        return indexed, list(runs.values())

    def _factors(self, store: Store) -> Sequence[int]:
        """The two of a total that is an inner product, which takes fused multiply-adds. Otherwise the step itself."""
        step, operand = self.nest.steps[store.step], self.nest.operands[store.operand]
        is_total = operand.is_uniform or _has_runs(operand)
        if is_total and store.combine == "add" and step.dtype == self.dtypes[store.operand] == "float64":
            match step.action:
                case Compute(ps.Mul(), (a, b)):
                    return a, b
                case Compute(ps.Sqr(), (a,)):
                    return a, a
        return [store.step]

    def _emit_segments(self, segments: Sequence[Segment], n: Integer) -> None:
        code, lanes, operands, width = self.code, self.lanes, self.nest.operands, self.lanes.width
        capacity, loads = self.segment_length + width, dict[int, Callable]()
        indexed, all_runs = self._gathers_and_scatters(segments, n, capacity)
        for i in self.loaded:
            if operands[i].is_uniform:
                value = lanes.splat(lanes.on(code, 1).load(segments[i].address, segments[i].dtype))
                loads[i] = lambda _, value=value: value
            else:
                loads[i] = (indexed.get(i) or Reader(segments[i], n, capacity, operands[i].may_repeat)).load

        # Stores may overlap, as a stencil's do. Scatters land at once, or else the first store does, and the
        # others are combined in when the segment is over.
        written = {operands[store.operand].buffer for store in self.nest.stores if store.operand in indexed}
        writers, sinks = [], list[tuple[Store, GatherScatter | Held | Accumulator]]()
        for store, state in zip(self.nest.stores, self.cells.states, strict=True):
            operand, segment = operands[store.operand], segments[store.operand]
            if store.operand in indexed:
                sinks.append((store, indexed[store.operand]))
            elif store.combine == "set" or operand.lookups or (operand.buffer in written and not operand.is_uniform):
                overwrites = store.operand in self.nest.overwriting
                writers.append((store.step, Writer(segment, n, capacity, store.combine, overwrites)))
            else:
                cells, is_inner = self.table.address + state * CELL, len(self._factors(store)) > 1
                sinks.append((store, Accumulator(segment, n, capacity, store.combine, cells, is_inner)))
            written.add(operand.buffer)

        # The last vector moves back to end with the segment. Its overlap is stored twice, but reduced once.
        last, dividers = code.max(n - width, 0), self.steps.dividers(segments)
        with code.loop(n, width) as due:
            position = code.min(due, last)
            for i in self.nest.ahead:
                segments[i].prefetch(position)
            for runs in all_runs:
                runs.advance(position)
            values = self.steps.emit(lambda operand: loads[operand](position), code.min(n, width), dividers)
            for step, writer in writers:
                writer.store(position, values[step])
            terms = [
                [MutableVector(values[step].astype(self.dtypes[store.operand])) for step in self._factors(store)]
                for store, _ in sinks
            ]
            with code.when(due + width > n, likely=False):
                lane = lanes.constant(range(width), "int32")
                valid = (lane >= lanes.of_int(due - position, "int32")) & (lane < lanes.of_int(n, "int32"))
                for (store, _), factors in zip(sinks, terms, strict=True):
                    for factor in factors:
                        factor.set(where(valid, factor.get(), identity(store.combine, self.dtypes[store.operand])))
            for (_, sink), factors in zip(sinks, terms, strict=True):
                sink.add(position, *(factor.get() for factor in factors))
        for runs in all_runs:
            runs.finish()
        accumulators = [sink for _, sink in sinks if isinstance(sink, Accumulator)]
        for accumulator in accumulators:
            accumulator.collapse()
        for finish in [*(output.finish for output in accumulators), *(output.finish for _, output in writers)]:
            finish()
