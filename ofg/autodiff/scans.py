"""Both modes of a scan, from the same modes of its step.

Forward mode is one scan that carries each tangent beside its value. Reverse mode is a scan backward in time, which
reads the states from their traces and computes the rest of the step again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial, reduce
from operator import or_
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.scan.utils import expand_empty
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.type import DenseTensorType, float_dtypes

from ofg.autodiff import revisions
from ofg.autodiff.forward import propagate
from ofg.autodiff.links import Links, Table, add_terms, disconnected, is_live, mask_of, null, positions, transpose_table
from ofg.autodiff.patterns import STAND_INS
from ofg.autodiff.reverse import Shared, backpropagate, graph_table, transpose
from ofg.graph.loops import Kind, Loop, State
from ofg.graph.rebuilding import cast_term, dtype_of, is_zeros, merged_into, placeholder, term_placeholder, zero_term


class ScanDerivatives:
    def __init__(self, op: Scan) -> None:
        self._op, self._step = op, op.fgraph.unfreeze()

    def _loop(self, inputs: Sequence[Any]) -> Loop:
        return Loop.of(self._op, self._step, inputs)

    @cached_property
    def _layout(self) -> Loop:
        """With the position of each input in its place."""
        return self._loop(range(self._op.n_outer_inputs))

    @cached_property
    def link_table(self) -> Table:
        loop, step = self._layout, self._step
        inner = dict(zip(step.outputs, graph_table(step.inputs, step.outputs), strict=True))
        found = {variable: Links(1 << position) for variable, position in (loop.rows | loop.fixed).items()}
        states, previous = [Links(1 << state.given) for state in loop.states], None
        while previous != (previous := [(links.mask, links.null_mask) for links in states]):
            found |= {v: links for s, links in zip(loop.states, states, strict=True) for v in s.reads.values()}
            upstream = [found[variable] for variable in step.inputs]
            states = [
                reduce(or_, (inner[value].compose(upstream) for value in state.writes.values()), links)
                for state, links in zip(loop.states, states, strict=True)
            ]
        return loop.in_order(states, [inner[value].compose(upstream) for value in loop.collected])

    def _sources(self, shared: Shared) -> dict[Variable, int]:
        """What moves each input of the step."""
        loop, given = self._layout, shared or [1 << position for position in range(self._op.n_outer_inputs)]
        sources = {variable: given[position] for variable, position in (loop.rows | loop.fixed).items()}
        for state, links in zip(loop.states, loop.split(self.link_table)[0], strict=True):
            sources |= dict.fromkeys(state.reads.values(), reduce(or_, (given[i] for i in positions(links.mask))))
        return sources

    def pushforward(self, inputs: Any, outputs: Any, tangents: Any, shared: Shared = None) -> list[Variable]:
        decided = [links.outcome(Links.of(tangents)) for links in self.link_table]
        if self._op.truncate_gradient != -1:  # which only reverse mode defines
            wanted = mask_of(term is None for term in decided)
            terms = transpose(partial(self.pullback, inputs, outputs), outputs, tangents, wanted, stop=inputs)
        else:
            terms = _forward(self._loop(inputs), self._loop(tangents), self._sources(shared), decided)
        return [term if known is None else known for known, term in zip(decided, terms, strict=True)]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any, shared: Shared = None) -> list[Variable]:
        decided = [links.outcome(Links.of(cotangents)) for links in transpose_table(self.link_table, len(inputs))]
        sources = self._sources(shared)
        is_wanted = [known is None and (not shared or bool(shared[i])) for i, known in enumerate(decided)]
        # A state that moves is carried even if its first value does not.
        for state in self._layout.states:
            is_wanted[state.given] = decided[state.given] is None and any(map(sources.get, state.reads.values()))
        try:
            found = _Reverse(self._loop(inputs), self._layout, outputs, cotangents, is_wanted, sources).terms()
        except NotImplementedError as error:
            found = dict.fromkeys(range(len(inputs)), null(f"{self._op}: {error}"))
        return [
            known if known is not None else found[i] if i in found else _nothing(given)
            for i, (known, given) in enumerate(zip(decided, inputs, strict=True))
        ]


def _nothing(primal: Variable) -> Variable:
    return zero_term(primal) if dtype_of(primal) else disconnected()


def _like(term: Any, primal: Variable) -> Any:
    """The term in the primal's own type, or zeros if there is none."""
    return term_placeholder(primal).type.filter_variable(
        cast_term(term, primal) if is_live(term) else zero_term(primal)
    )


def _is_real(variable: Variable) -> bool:
    return dtype_of(variable) in float_dtypes


def _forward(loop: Loop, tangents: Loop, sources: dict[Variable, int], decided: Sequence[Any]) -> list[Variable]:
    given = {variable: term for variable, term in (tangents.rows | tangents.fixed).items() if is_live(term)}
    is_open = [known is None for known in loop.split(decided)[0]]
    moving = {i for i, state in enumerate(tangents.states) if is_open[i] and is_live(state.given)}
    values = [*(value for state in loop.states for value in state.writes.values()), *loop.collected]
    while True:
        reads = (variable for i in sorted(moving) for variable in loop.states[i].reads.values())
        seeds = {variable: term_placeholder(variable) for variable in [*given, *reads]}
        shared = [sources[variable] or 1 for variable in seeds]
        found = dict(zip(values, propagate(seeds.items(), values, shared=shared), strict=True))
        reached = {
            i for i, s in enumerate(loop.states) if is_open[i] and any(is_live(found[v]) for v in s.writes.values())
        }
        if reached <= moving:
            break
        moving |= reached

    def tangent_of(state: State, buffer: Any) -> State:
        if state.kind in (Kind.MIT_SOT, Kind.SIT_SOT):
            first = state.given[: state.span]
            start = pt.empty_like(
                state.given, zero_term(first).dtype
            )[
                : state.span
            ].set(  # type: ignore[attr-defined]
                _like(buffer[: state.span] if is_live(buffer) else buffer, first)
            )
        else:
            start = _like(buffer, state.given)
        writes = {tap: _like(found[value], value) for tap, value in state.writes.items()}
        return replace(state, given=start, reads={tap: seeds[v] for tap, v in state.reads.items()}, writes=writes)

    added = {i: tangent_of(loop.states[i], tangents.states[i].given) for i in sorted(moving)}
    collected = {i: found[value] for i, value in enumerate(loop.collected) if is_live(found[value])}
    states, rows = replace(
        loop,
        rows=loop.rows | {seeds[v]: _like(given[v], outer) for v, outer in loop.rows.items() if v in given},
        fixed=loop.fixed | {seeds[v]: _like(given[v], outer) for v, outer in loop.fixed.items() if v in given},
        states=[*added.values(), *loop.states],
        collected=[*collected.values(), *loop.collected],
    ).run()
    by_state, by_value = dict(zip(added, states, strict=False)), dict(zip(collected, rows, strict=False))
    return loop.in_order(
        [by_state.get(i, disconnected()) for i in range(len(loop.states))],
        [by_value.get(i, disconnected()) for i in range(len(loop.collected))],
    )


@dataclass
class _Window:
    """The cotangents of the rows of a trace that one step can touch, by tap. It slides back a row at each step."""

    state: State
    position: int
    seed: Any
    carried: dict[int, Any]
    entering: Any = field(default_factory=disconnected)


class _Reverse:
    def __init__(
        self,
        loop: Loop,
        layout: Loop,
        outputs: Sequence[Any],
        cotangents: Sequence[Any],
        is_wanted: Sequence[bool],
        sources: dict[Variable, int],
    ) -> None:
        self._loop, self._layout, self._sources, self._is_wanted = loop, layout, sources, is_wanted
        self._traces, collected = loop.split(outputs)
        self._seeds = loop.split([_like(c, o) if is_live(c) else c for c, o in zip(cotangents, outputs, strict=True)])
        self._n = loop.n_steps if loop.until is None else self._n_taken(collected)
        limit = loop.like.truncate_gradient
        self._is_whole = limit == -1 and loop.until is None
        self._n_back = self._n if limit == -1 else pt.minimum(self._n, limit)
        self._rows: dict[Variable, Any] = {}

    def _n_taken(self, collected: Sequence[Any]) -> Any:
        pairs = zip(self._loop.states, self._traces, strict=True)
        lengths = [trace.shape[0] - s.span for s, trace in pairs if s.kind in (Kind.MIT_SOT, Kind.SIT_SOT)]
        if not lengths and not collected:
            raise NotImplementedError("It stops early, and keeps nothing that tells when.")
        return lengths[0] if lengths else collected[0].shape[0]

    def _row(self, array: Any, like: Variable, tap: int = 0, span: int | None = 0) -> Any:
        """A row for each step, from the last. The array has `span` more rows than that or, if None, any number more."""
        rows = array[tap : tap + self._n if span is None else tap - span or None][::-1]
        self._rows[inner := pt.tensor(dtype=rows.dtype, shape=rows.type.shape[1:])] = rows[: self._n_back]
        return like.type.clone(dtype=rows.dtype).filter_variable(inner)

    def _windows(self) -> list[_Window]:
        windows = []
        for state, place, seed in zip(self._loop.states, self._layout.states, self._seeds[0], strict=True):
            if self._is_wanted[place.given] and _is_real(state.given):
                model = next(iter(state.reads.values()))
                window = _Window(state, place.given, seed, {t: placeholder(model) for t in range(1, state.span + 1)})
                if is_live(seed) and state.kind is not Kind.UNTRACED:
                    window.entering = self._row(seed, model, 0, None if state.kind is Kind.MIT_MOT else state.span)
                windows.append(window)
        return windows

    def terms(self) -> dict[int, Variable]:
        loop, layout, windows = self._loop, self._layout, self._windows()
        pairs = [
            (v, self._row(seed, v)) for v, seed in zip(loop.collected, self._seeds[1], strict=True) if is_live(seed)
        ]
        pairs += [(v, w.carried.get(tap, w.entering)) for w in windows for tap, v in w.state.writes.items()]
        wrt = [variable for variable, position in (layout.rows | layout.fixed).items() if self._is_wanted[position]]
        wrt += [variable for window in windows for variable in window.state.reads.values()]
        shared = [self._sources[variable] for variable in wrt]
        # A slope may spell a result of the step again, as that of tanh does, and the trace already holds that.
        found = dict(zip(wrt, merged_into(backpropagate(pairs, wrt, shared=shared), loop.results), strict=True))

        states, collected, finishers = list[State](), list[Variable](), {}
        for window in windows:
            finishers[window.position] = self._slide(window, found, states, collected)
        for variable in (v for v in loop.rows if v in found and is_live(found[v])):
            finishers[layout.rows[variable]] = partial(self._of_sequence, loop.rows[variable], len(collected))
            collected.append(_like(found[variable], variable))
        for variable in (v for v in loop.fixed if v in found and is_live(found[v])):
            finishers[layout.fixed[variable]] = partial(lambda i, ends, _: ends[i], len(states))
            term = found[variable] if isinstance(variable.type, DenseTensorType) else _refuse(variable)
            # In the term's own precision, which may be above that of a float32 parameter.
            total = variable.type.clone(dtype=term.dtype)()  # type: ignore[attr-defined]
            states.append(self._carried(total, total + term, loop.fixed[variable].zeros_like(dtype=total.dtype)))
        if not finishers:
            return {}
        backward = Loop(loop.like, self._n_back, self._rows, states, collected, loop.fixed)
        traces, rows = self._reading_residuals(backward).run()
        ends = [trace[-1] for trace in traces]
        return {position: finish(ends, rows) for position, finish in finishers.items()}

    def _carried(self, variable: Variable, update: Any, first: Any) -> State:
        first = variable.type.filter_variable(first)
        # PyTensor shortens a buffer of zeros without allocating it, but not one whose first row alone is a constant.
        is_total = is_zeros(first)
        start = pt.alloc(first, self._n_back + 1, *first.shape) if is_total else expand_empty(first[None], self._n_back)
        return State(Kind.SIT_SOT, start, {0: variable}, {1: variable.type.filter_variable(update)})

    def _slide(self, window: _Window, found: Any, states: list[State], collected: list[Variable]) -> Any:
        """Adds what the step back carries and gives for this state. Returns what makes its cotangent from those."""
        state, seed, model = window.state, window.seed, next(iter(window.state.reads.values()))
        after = {0: window.entering} | window.carried | dict.fromkeys(state.writes, disconnected())
        for tap, variable in state.reads.items():
            after[tap] = add_terms(after[tap], found[variable])
        is_untraced, first, leaving = state.kind is Kind.UNTRACED, len(states), len(collected)
        for tap, variable in window.carried.items():
            if is_live(seed):
                last = (
                    seed
                    if is_untraced
                    else seed[self._n - 1 + tap if state.kind is Kind.MIT_MOT else tap - 1 - state.span]
                )
            else:
                last = zero_term(state.given if is_untraced else state.given[0])
            update = after[tap - 1] if is_live(after[tap - 1]) else zero_term(variable)
            states.append(self._carried(variable, cast_term(update, variable), last))
        if state.kind is Kind.MIT_MOT:
            collected.append(_like(after[state.span], model))

        def finish(ends: Sequence[Any], rows: Sequence[Any]) -> Any:
            if is_untraced:
                return ends[first]
            result, zeros = pt.stack(ends[first : first + state.span]) if state.span else None, zero_term(state.given)
            if state.kind is not Kind.MIT_MOT and self._n_back is self._n:
                return zeros[: state.span].set(result)  # type: ignore[index]
            whole, start = seed if is_live(seed) else zeros, self._n - self._n_back
            whole = whole if result is None else whole[start : start + state.span].set(result)
            if state.kind is Kind.MIT_MOT:
                return whole[start + state.span : self._n + state.span].set(rows[leaving][::-1])
            return zeros[: state.span].set(whole[: state.span])  # type: ignore[index]

        return finish

    def _of_sequence(self, sequence: Any, position: int, _: Any, rows: Sequence[Any]) -> Any:
        term = rows[position][::-1]
        return term if self._is_whole else zero_term(sequence)[self._n - self._n_back : self._n].set(term)  # type: ignore[index]

    def _reading_residuals(self, backward: Loop) -> Loop:
        """The step back still reads the forward step's variables. Each becomes a row of a trace."""
        loop, known = self._loop, dict[Variable, Any]()
        for variable, sequence in loop.rows.items():
            known[variable] = partial(self._row, sequence, variable, 0, 0 if loop.until is None else None)
        for state, trace in zip(loop.states, self._traces, strict=True):
            if state.kind is Kind.MIT_MOT:  # of which only the rows that no later step overwrites are still there
                kept = {tap: variable for tap, variable in state.reads.items() if tap < min(state.writes)}
                known |= {variable: partial(self._row, trace, variable, tap, None) for tap, variable in kept.items()}
            elif state.kind is not Kind.UNTRACED:
                taps = state.reads | {tap: value for tap, value in state.writes.items() if value.owner is not None}
                known |= {v: partial(self._row, trace, v, tap, state.span) for tap, v in taps.items()}

        # What no trace holds, such as a random draw, is collected by running the scan again.
        needed = list(ancestors(backward.results, known))
        draws = [v for v in needed if v.owner and _is_dense(v) and any(map(_is_generator, v.owner.inputs))]
        needed = list(ancestors(backward.results, [*known, *draws]))
        reads = {variable for state in loop.states for variable in state.reads.values()}
        lost = [v for v in needed if v in draws or (v in reads and v not in known)]
        own = {*self._rows, *(variable for state in backward.states for variable in state.reads.values())}
        if not all(map(_is_dense, lost)) or not own.isdisjoint(ancestors(lost)):
            raise NotImplementedError("Its gradient needs a state that cannot be stored for each step.")
        again = replace(loop, collected=[*lost, *loop.collected]).run()[1] if lost else []
        known |= {variable: partial(self._row, rows, variable) for variable, rows in zip(lost, again, strict=False)}
        return backward.substituted({variable: known[variable]() for variable in needed if variable in known})


def _is_dense(variable: Variable) -> bool:
    return isinstance(variable.type, DenseTensorType)


def _is_generator(variable: Variable) -> bool:
    return isinstance(variable.type, RandomType)


def _refuse(variable: Variable) -> Any:
    raise NotImplementedError(f"It cannot sum the gradient of a {variable.type} over its steps.")


@lru_cache(maxsize=128)
def _derivatives(op: Scan, revision: int) -> ScanDerivatives:
    return ScanDerivatives(op)


STAND_INS[Scan] = lambda op: _derivatives(op, revisions.latest())
