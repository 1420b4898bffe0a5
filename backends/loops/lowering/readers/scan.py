"""A scan as a sequential loop, with the meaning that PyTensor's Numba backend gives its buffers.

A *trace* is a buffer with a row for each step, after the rows that it starts with. Where only the last rows are read,
PyTensor makes it shorter, and the steps go round it. A state that is small is also carried from one step to the next,
and so stays in registers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.subtensor import Subtensor

from ofg.backends.loops.ir import errors, views
from ofg.backends.loops.ir.dataflow import View
from ofg.backends.loops.ir.plan import SymInt
from ofg.backends.loops.lowering.fusible import index_entries
from ofg.backends.loops.lowering.hoisting import hoist_sequence_work
from ofg.backends.loops.lowering.outlets import Rows
from ofg.backends.loops.lowering.readers.control import never_made
from ofg.backends.loops.lowering.scope import Scope
from ofg.backends.loops.lowering.translate import reads, translate


@dataclass
class _State:
    """Taps count rows from the first one that the first step may touch."""

    trace: View | None
    reads: Sequence[int]
    writes: Sequence[int]
    carried: dict[int, View]  # by the tap that reads it, which the tap after that writes
    goes_round: bool = False
    rows: Rows | None = None  # for a trace that the steps only write

    def row(self, step: Scope, counter: SymInt, tap: int) -> View:
        assert self.trace is not None
        position = step.sizes.add(counter, tap)
        if self.goes_round:
            position = step.sizes.define("cycle", position, self.trace.shape[0])
        return views.row(step.sizes, self.trace, position)

    def targets(self, step: Scope, counter: SymInt, tap: int) -> list[View]:
        rows = [self.row(step, counter, tap)] if self.trace else []
        return [*rows, self.carried[tap - 1]] if tap - 1 in self.carried else rows


def _only_last_row(scope: Scope, output: Variable) -> bool:
    def takes_last(client: Any) -> bool:
        first = index_entries(client)[0] if client and type(client.op) is Subtensor and client.op.idx_list else None
        return isinstance(first, Constant) and first.data == -1

    return all(map(takes_last, scope.clients[output]))


def _traced(scope: Scope, node: Apply, position: int, buffer: View, n: SymInt) -> _State:
    info, sizes, length = node.op.info, scope.sizes, buffer.shape[0]
    taps, is_mit_mot = info.tap_array[position], position < info.n_mit_mot
    past = -min(0, *taps)
    reads = [past + tap for tap in taps]
    writes = [past + tap for tap in info.mit_mot_out_slices[position]] if is_mit_mot else [past]
    sizes.require_at_most(sizes.add(n, max(reads + writes)) if is_mit_mot else past, length, errors.TRACE)
    if (reads, writes) == ([0], [1]) and not is_mit_mot and _only_last_row(scope, node.outputs[position]):
        return _State(None, reads, writes, {0: scope.fresh(views.row(sizes, buffer, 0))})
    is_small = scope.is_small(buffer.shape[1:])
    carried = {tap: scope.fresh(views.row(sizes, buffer, tap)) for tap in reads if is_small and tap + 1 in writes}
    is_full = is_mit_mot or sizes.canonical(length) == sizes.add(n, past)
    # Rows that lie across memory, as a batch's do at first, would be packed at each use.
    is_across = any(own < first for first, _ in buffer.axes[0].moves for axis in buffer.axes for own, _ in axis.moves)
    return _State(
        scope.writable(buffer, contiguous=is_across or not is_full), reads, writes, carried, goes_round=not is_full
    )


def _near(scope: Scope, view: View) -> View:
    """A small operand is loaded once, whole. Integers that may be lengths are known from here on."""
    if scope.are_numbers([view]) and len(view.axes) < 2:
        return scope.integers(scope.numbers(view), view.dtype)
    return scope.copy(view) if "float" in view.dtype and scope.is_small(view.shape) else view


def _increment_of(state: Variable, update: Variable, uses: Sequence[Variable]) -> Variable | None:
    """`term`, if the update is `state + term` and nothing else uses either."""
    if update.owner_op != pt.add or state not in update.owner.inputs or uses.count(state) + uses.count(update) > 2:
        return None
    others = [term for term in update.owner.inputs if term is not state]
    term = others[0] if len(others) == 1 else pt.add(*others)
    is_alike = (term.type.dtype, term.type.broadcastable) == (update.type.dtype, update.type.broadcastable)
    return term if is_alike else None


def _sequences(scope: Scope, op: Any, inputs: Sequence[View], n: SymInt) -> dict[Variable, View]:
    """By the variable of the step that takes its rows. Small products are quicker in the step than in BLAS."""
    given = [views.narrowed(scope.sizes, sequence, 0, 0, n) for sequence in op.outer_seqs(inputs)]
    matrices = [view for view in op.outer_non_seqs(inputs) if len(view.axes) == 2]
    hoisted = hoist_sequence_work(op, takes_products=not all(scope.is_small(view.shape) for view in matrices))
    stacked = translate(scope, hoisted.given, hoisted.stacked, [*given, *op.outer_non_seqs(inputs)])
    return dict(zip(hoisted.variables, stacked, strict=True))


@reads(Scan)
def _scan(scope: Scope, node: Apply, *inputs: View) -> list[View]:
    op, info, sizes = node.op, node.op.info, scope.sizes
    n, *n_rows = map(scope.number, [inputs[0], *op.outer_nitsot(inputs)])
    sizes.require_at_most(0, n, errors.N_STEPS)
    for sequence in op.outer_seqs(inputs):
        sizes.require_at_most(n, sequence.shape[0], errors.SEQUENCE)
    for length in n_rows:
        sizes.require_at_most(sizes.min(n, 1), length, errors.TRACE)
    sequences = _sequences(scope, op, inputs, n)
    fixed = [_near(scope, view) for view in op.outer_non_seqs(inputs)]
    buffers = [*op.outer_mitmot(inputs), *op.outer_mitsot(inputs), *op.outer_sitsot(inputs)]
    traced = [_traced(scope, node, position, buffer, n) for position, buffer in enumerate(buffers)]
    untraced = [
        _State(None, [0], [1], {0: scope.fresh(view) if scope.is_small(view.shape) else scope.writable(view)})
        for view in op.outer_untraced_sit_sot(inputs)
    ]
    collected = [_State(None, [], [0], {}, sizes.canonical(length) != sizes.canonical(n)) for length in n_rows]
    states = [*traced, *collected, *untraced]
    with scope.loop(n) as (step, counter, n_taken):
        rows = {v: _near(step, views.row(step.sizes, sequence, counter)) for v, sequence in sequences.items()}
        _step(scope, step, counter, op, states, rows, fixed, n_rows)
    if info.as_while:
        scope.barrier()

    results = []
    for position, (state, output) in enumerate(zip(states, node.outputs, strict=True)):
        n_written = sizes.add(n_taken if info.as_while else n, state.writes[0])
        state.trace = state.rows.outside() if state.rows else state.trace
        if state.trace is not None:
            results.append(state.trace if position < info.n_mit_mot else _finished(scope, state, n_written, op))
        elif position < len(traced):
            results.append(_last_row(scope, state.carried[0], buffers[position].shape[0], n_written, op))
        else:
            results.append(state.carried[0] if state.carried else never_made(scope, output))
    return results


def _step(
    outer: Scope,
    step: Scope,
    counter: SymInt,
    op: Any,
    states: Sequence[_State],
    rows: Mapping[Variable, View],
    fixed: Sequence[View],
    n_rows: Sequence[SymInt],
) -> None:
    graph, taps = op.fgraph, [(state, tap) for state in states for tap in state.reads]
    past = [state.carried.get(tap) or _near(step, state.row(step, counter, tap)) for state, tap in taps]
    step.owned |= {view.array for state in states for view in state.carried.values()}
    updates = [(state, tap) for state in states for tap in state.writes]
    others = graph.inputs[op.info.n_seqs :]
    outputs, combines = list(graph.outputs), ["set"] * len(updates)

    # A large sum, such as the gradient of a weight matrix, is added to where it is.
    uses = [*(variable for node in toposort(graph.outputs) for variable in node.inputs), *outputs]
    variables = {id(state): variable for (state, _), variable in zip(taps, others, strict=False)}
    for position, (state, _) in enumerate(updates):
        is_large = state.trace is None and state.carried and not step.is_small(state.carried[0].shape)
        if is_large and (term := _increment_of(variables[id(state)], outputs[position], uses)) is not None:
            outputs[position], combines[position] = term, "add"

    values = translate(step, [*rows, *others], outputs, [*rows.values(), *past, *fixed])
    if op.info.as_while:
        step.until = step.number(step.cast(values[-1], "bool") if "float" in values[-1].dtype else values[-1])
    lengths, mutated = iter(n_rows), {view.array for s in states for view in [s.trace, *s.carried.values()] if view}
    pending = list[tuple[list[View], View, Any]]()
    for (state, tap), value, combine in zip(updates, values, combines, strict=False):
        if not state.reads:
            state.rows = Rows(outer, step, counter, next(lengths), value)
            state.trace = state.rows.inside
        targets = [target for target in state.targets(step, counter, tap) if target != value or combine == "add"]
        # All states change at once, so one that takes another's value must have read it first.
        pending.append((targets, step.copy(value) if value.array in mutated else value, combine))
    for targets, value, combine in pending:
        for target in targets:
            for own, length in zip(value.shape, target.shape, strict=True):
                step.sizes.require_equal(own, length, errors.STATE)
            step.write(target, step.cast(value, target.dtype), combine, overwrites=True)


def _finished(scope: Scope, state: _State, n_written: SymInt, op: Any) -> View:
    """The trace, with its oldest row first. Rows that no step reached are cut off after `until`, and otherwise zero."""
    assert state.trace is not None
    length = state.trace.shape[0]
    if state.goes_round:
        scope.call("finish_trace", [state.trace], [], n_written, int(not op.info.as_while))
    if not op.info.as_while:
        return state.trace
    return views.narrowed(scope.sizes, state.trace, 0, 0, scope.sizes.min(length, n_written))


def _last_row(scope: Scope, state: View, length: SymInt, n_written: SymInt, op: Any) -> View:
    """Stands for a trace of which only the last row is read."""
    if not op.info.as_while and (is_unreached := scope.sizes.less(n_written, length)) != 0:
        condition = views.repeated(scope.integers(is_unreached, "bool"), state.shape)
        state = scope.compute(ps.switch, state.dtype, condition, scope.literal(0, state.dtype, state.shape), state)
    return views.repeated(state, [length, *state.shape], range(1, 1 + len(state.axes)))
