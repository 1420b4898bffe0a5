"""Turn a region's graph into a plan: translate it, schedule each block, and give each array a place in memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import applys_between

import ofg.backends.loops.lowering.readers  # noqa: F401
from ofg.backends.loops.ir import errors, plan
from ofg.backends.loops.ir.dataflow import (
    Access,
    Argument,
    Array,
    Assembled,
    Axis,
    Block,
    BranchTask,
    CallTask,
    Computed,
    Indirect,
    Integers,
    Literal,
    LoopTask,
    Table,
    Task,
    View,
)
from ofg.backends.loops.ir.plan import Assumptions, Parameter, Storage, Symbol, SymInt
from ofg.backends.loops.ir.tuning import Tuning
from ofg.backends.loops.lowering.fusible import expanded_size, is_view
from ofg.backends.loops.lowering.readers.control import never_made
from ofg.backends.loops.lowering.scope import MAX_OPERANDS, Program, Scope
from ofg.backends.loops.lowering.translate import translate
from ofg.backends.loops.planning.chunking import with_chunks
from ofg.backends.loops.planning.donation import with_donations
from ofg.backends.loops.planning.generalization import generalized
from ofg.backends.loops.planning.placement import placed
from ofg.backends.loops.planning.prefetching import with_prefetches
from ofg.backends.loops.planning.row_loops import with_row_loops
from ofg.backends.loops.planning.schedule import PendingNest, Schedule
from ofg.backends.loops.planning.specialization import parameters_of

_REPEATS = 64  # operands for each kind of step


def plan_region(
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    tuning: Tuning,
    assumptions: Assumptions = Assumptions(),  # noqa: B008
    in_place: Mapping[int, Sequence[int]] | None = None,
    in_c_order: bool = False,
) -> plan.Plan:
    """`in_place` is a destroy map: each of those results is left in its argument. See also `may_be_strided`."""
    repeats = _is_repetitive(list(applys_between(inputs, outputs)))
    # A guard that failed after an argument was overwritten could not hand the call on.
    program = Program(tuning, assumptions.is_usual and not in_place, repeats, bool(in_place), in_c_order)
    scope, results, symbols = _translated(program, inputs, outputs, dict(assumptions.small), in_place or {})
    if program.has_dead_code and program.is_usual:  # it may have been an assumption that made a check fail
        return plan_region(inputs, outputs, tuning, assumptions._replace(is_usual=False), in_place, in_c_order)

    planner = _Planner(program, results)
    body = planner.statements(scope.blocks)
    windows = tuple(planner.window(result, scope.block) for result in results)
    draft = plan.Plan(
        arguments=tuple((v.type.dtype, getattr(v.type, "ndim", 0)) for v in inputs),
        extents=tuple(planner.extents),
        buffers=tuple(map(planner.describe, planner.buffers)),
        body=body,
        results=windows,
        lane_calls=(),
        parameters=(),
        constants=tuple(data for data, _ in program.constants.values()),
        sites=tuple(program.sites),
    )
    parameters, draft = parameters_of(draft, scope.sizes, symbols), with_row_loops(draft, tuning, scope.sizes.symbol)
    draft = replace(
        draft,
        buffers=placed(draft),
        lane_calls=tuple(dict.fromkeys(signature for nest in draft.nests for signature in nest.lane_calls)),
        parameters=parameters,
    )
    return generalized(with_prefetches(with_chunks(with_donations(draft), tuning), tuning), tuning, scope.sizes.symbol)


def may_be_strided(output: Variable) -> bool:
    """Whether a region's result may be a view of its own memory. All others are in C order."""
    return output.owner is not None and is_view(output.owner)


def _is_repetitive(nodes: Sequence[Apply]) -> bool:
    """Whether the graph is long, and made of few kinds of step, as a sum of many terms or an unrolled chain is."""
    kinds = {(node.op, *(variable.owner_op for variable in node.inputs)) for node in nodes}
    return expanded_size(nodes) > max(MAX_OPERANDS, _REPEATS * len(kinds))


def _translated(
    program: Program,
    inputs: Sequence[Any],
    outputs: Sequence[Variable],
    small: Mapping[Parameter, int | None],
    in_place: Mapping[int, Sequence[int]],
) -> tuple[Scope, list[View], dict[SymInt, Parameter]]:
    """The outermost scope, the results, and the symbol of each parameter."""
    scope, symbols = Scope(program), dict[SymInt, Parameter]()
    program.site(errors.MEMORY)  # the first site
    results = [never_made(scope, output) for output in outputs]

    def specialized(number: SymInt, parameter: Parameter) -> SymInt:
        symbols[number] = parameter
        if (value := small.get(parameter)) is not None:
            scope.sizes.require_equal(number, value, None)
        elif parameter in small:
            is_small = scope.sizes.equal(number, scope.sizes.min(scope.sizes.max(number, 0), limit))
            scope.sizes.require_at_most(is_small, 0, None)
        return scope.sizes.canonical(number)

    with scope.running():
        given, arguments, limit = [], [], program.tuning.specialized_length
        for position, variable in enumerate(inputs):
            shape = []
            for axis, static in enumerate(getattr(variable.type, "shape", ())):
                length = scope.sizes.define("length", position, axis)
                scope.sizes.require_equal(length, length if static is None else static, errors.STATIC)
                shape.append(specialized(length, Parameter(position, axis)) if static is None else static)
            arguments.append(view := View.of(Argument(variable.type.dtype, shape, [None] * len(shape), position)))
            if not shape and "int" in view.dtype and scope.are_numbers([view]):
                view = scope.integers(specialized(scope.number(view), Parameter(position, None)), view.dtype)
            given.append(view)
        scope.owned |= {arguments[position].array for (position,) in in_place.values()}
        values = translate(scope, inputs, outputs, given)
        homes = {output: arguments[position] for output, (position,) in in_place.items()}
        results = _results(scope, outputs, values, homes)
    return scope, results, symbols


def _results(
    scope: Scope, outputs: Sequence[Variable], values: Sequence[View], homes: Mapping[int, View]
) -> list[View]:
    """Each in memory of its own, or in its home."""
    results, taken = list[View](), set[Array]()
    for position, (output, value) in enumerate(zip(outputs, values, strict=True)):
        is_own = isinstance(value.array, Assembled | Computed) and value.array not in taken
        repeats = any(not axis.moves and scope.sizes.canonical(axis.length) != 1 for axis in value.axes)
        # A small part of an array is copied, so that the rest can be freed.
        is_part = value != View.of(value.array) and scope.is_small(value.shape)
        is_free = may_be_strided(output) and not scope.program.in_c_order
        is_usable = not repeats and not is_part and (is_free or scope.is_contiguous(value))
        if value != homes.get(position) and not (is_own and is_usable):
            value = scope.fresh(value)
        taken.add(value.array)
        scope.export(value.array)
        results.append(value)
    for position, home in homes.items():
        if results[position] != home:
            scope.write(home, results[position], overwrites=True)
            results[position] = home
    return results


class _Planner:
    def __init__(self, program: Program, results: Sequence[View]) -> None:
        self.program, self._results = program, {view.array: position for position, view in enumerate(results)}
        self.buffers: dict[Array, int] = {}
        self.extents: list[SymInt] = []
        self._dims: dict[Any, int] = {}
        self._users: dict[int, list[Any]] = defaultdict(list)  # of each buffer: its tile loops' blocks, or None

    def _buffer(self, array: Array) -> int:
        return self.buffers.setdefault(array, len(self.buffers))

    def statements(self, blocks: Sequence[Block], is_repeated: bool = False) -> tuple[plan.Statement, ...]:
        bodies = [list(self._work(block, is_repeated)) for block in blocks]
        statements = list[plan.Statement]()
        for block, body in zip(blocks, bodies, strict=True):
            for line in block.prologue:
                # Lengths that are found equal further on are not yet so here.
                statements.append(plan.Read(line[0], self._operand(line[1], None)) if isinstance(line, tuple) else line)
            needed = [a for a in block.arrays if a in self.buffers or a in block.exported or a in self._results]
            statements += [plan.Allocate(tuple(map(self._buffer, needed)))] * bool(needed) + body
        return tuple(statements)

    def _work(self, block: Block, is_repeated: bool) -> Iterator[plan.Statement]:
        schedule = Schedule(block, self.program.tuning, is_repeated)
        for dim in schedule.order:
            self._dims[dim] = len(self.extents)
            self.extents.append(block.equal.find(dim.length))
        ranks = {work: rank for rank, work in enumerate(block.work)}
        for tiled, group in schedule.tile_loops:
            if group[0].task:
                yield self._task(group[0].task, block, is_repeated)
                continue
            nests = tuple(_NestBuilder(self, pending, block, self._dims).write(ranks) for pending in group)
            statement = plan.TileLoop(tuple(sorted(map(self._dims.__getitem__, tiled))), nests) if tiled else nests[0]
            for buffer in plan.buffers_of(statement):
                self._users[buffer].append(block if tiled else None)
            yield statement

    def _task(self, task: Task, block: Block, is_repeated: bool) -> plan.Statement:
        find = block.equal.find
        if isinstance(task, LoopTask):
            body = self.statements(task.body, is_repeated=True)
            return plan.Loop(task.counter, find(task.count), body, task.until, task.n_taken)
        if isinstance(task, BranchTask):
            return plan.Branch(
                task.condition, *(self.statements(side, is_repeated) for side in (task.if_true, task.if_false))
            )
        assert isinstance(task, CallTask)
        windows = tuple(self.window(view, block) for view in task.views)
        return plan.Call(task.routine, windows, tuple(map(find, task.numbers)))

    def _operand(self, view: View, block: Block | None) -> plan.Operand:
        starts = tuple(map(block.equal.find, view.starts)) if block else view.starts
        return plan.Operand(self._buffer(view.array), starts, tuple(_moves(axis, block) for axis in view.axes))

    def window(self, view: View, block: Block) -> plan.Window:
        return plan.Window(self._operand(view, block), tuple(map(block.equal.find, view.shape)))

    def describe(self, array: Array) -> plan.Buffer:
        shape = tuple(map(array.block.equal.find, array.shape) if array.block else array.shape)
        if isinstance(array, Argument | Table):
            storage = Storage.ARGUMENT if isinstance(array, Argument) else Storage.CONSTANT
            return plan.Buffer(storage, array.dtype, shape, array.position)
        if isinstance(array, Literal):
            return plan.Buffer(Storage.LITERAL, array.dtype, shape, data=array.data)
        if isinstance(array, Integers):
            return plan.Buffer(Storage.INTEGERS, array.dtype, shape, data=array.values)
        if isinstance(array, Indirect):
            return plan.Buffer(Storage.INDIRECT, array.dtype, shape, data=(array.address,))
        assert array.block is not None
        starts_as = array.starts_as if isinstance(array, Assembled) else "set"
        may_fail = any(isinstance(length, Symbol) or length > 2**16 for length in shape) or len(shape) > 2
        site = self.program.site(errors.TOO_BIG, array.origin) if may_fail else 0
        buffer = plan.Buffer(Storage.TEMPORARY, array.dtype, shape, starts_as=starts_as, site=site)
        if array in self._results:
            return replace(buffer, storage=Storage.RESULT, position=self._results[array])
        if self._users[self.buffers[array]] == [array.block] and array not in array.block.exported:
            dims = tuple(self._dims.get(dim.root) if dim else None for dim in array.dims)
            return replace(buffer, storage=Storage.TILE, dims=dims)
        return buffer


def _moves(axis: Any, block: Block | None) -> plan.Moves:
    return tuple((source, block.equal.find(step) if block else step) for source, step in axis.moves)


class _NestBuilder:
    def __init__(self, planner: _Planner, pending: PendingNest, block: Block, numbers: Mapping[Any, int]) -> None:
        self._planner, self._pending, self._block = planner, pending, block
        self._dims = sorted(pending.space, key=numbers.__getitem__)
        self._positions = tuple(numbers[dim] for dim in self._dims)
        self._operands: dict[plan.Operand, int] = {}
        self._steps: dict[plan.Step, int] = {}
        self._values: dict[Array, int] = {}

    def write(self, ranks: Mapping[Any, int]) -> plan.LoopNest:
        for array in sorted(self._pending.computed, key=ranks.__getitem__):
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
        # Nests that differ only in their numbers can share their code, if they load those.
        is_loaded = self._planner.program.is_repetitive and not self._pending.is_unrolled and "float" in array.dtype
        if isinstance(array, Literal) and not access.lookups and not is_loaded:
            return self._step(plan.Step(plan.Constant(array.data), array.dtype))
        return self._step(plan.Step(plan.Load(self._operand(access)), array.dtype))

    def _lookup(self, axis: Axis, index: Access, site: int) -> plan.Lookup:
        length, array = self._block.equal.find(axis.length), index.array
        is_inside = isinstance(array, Table) and isinstance(length, int) and 0 < array.bound <= length
        has_runs = is_inside and isinstance(array, Table) and array.has_runs
        return plan.Lookup(self._operand(index), _moves(axis, self._block), length, site, is_inside, has_runs)

    def _operand(self, access: Access) -> int:
        whole = self._planner.window(access.view, self._block).operand
        moves = {dim.root: own for own, dim in zip(whole.along, access.dims, strict=True) if dim}
        lookups = tuple(self._lookup(*lookup) for lookup in access.lookups)
        operand = replace(whole, along=tuple(moves.get(dim, ()) for dim in self._dims), lookups=lookups)
        return self._operands.setdefault(operand, len(self._operands))
