"""Reverse mode of a scan: a scan backward in time, which reads the states from their traces and computes the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.scan.utils import expand_empty
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.type import DenseTensorType, float_dtypes

from ofg.autodiff.links import add_terms, disconnected, filled_term, is_live
from ofg.autodiff.reverse import backpropagate
from ofg.graph.loops import Kind, Loop, State
from ofg.graph.rebuilding import cast_term, dtype_of, is_zeros, merged_into, placeholder, zero_term


@dataclass
class _Window:
    """The cotangents of the rows of a trace that one step can touch, by tap. It slides back a row at each step."""

    state: State
    position: int
    seed: Any
    carried: dict[int, Any]
    entering: Any = field(default_factory=disconnected)


class ScanReverse:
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
        self._seeds = loop.split(
            [filled_term(c, o) if is_live(c) else c for c, o in zip(cotangents, outputs, strict=True)]
        )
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
            if self._is_wanted[place.given] and dtype_of(state.given) in float_dtypes:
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
            collected.append(filled_term(found[variable], variable))
        for variable in (v for v in loop.fixed if v in found and is_live(found[v])):
            finishers[layout.fixed[variable]] = partial(lambda i, ends, _: ends[i], len(states))
            term = found[variable] if isinstance(variable.type, DenseTensorType) else _refuse(variable)
            # In the term's own precision, which may be above that of a float32 parameter.
            total = variable.type.clone(dtype=term.dtype)()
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
                row = self._n - 1 + tap if state.kind is Kind.MIT_MOT else tap - 1 - state.span
                last = seed if is_untraced else seed[row]
            else:
                last = zero_term(state.given if is_untraced else state.given[0])
            update = after[tap - 1] if is_live(after[tap - 1]) else zero_term(variable)
            states.append(self._carried(variable, cast_term(update, variable), last))
        if state.kind is Kind.MIT_MOT:
            collected.append(filled_term(after[state.span], model))

        def finish(ends: Sequence[Any], rows: Sequence[Any]) -> Any:
            if is_untraced:
                return ends[first]
            result, zeros = pt.stack(ends[first : first + state.span]) if state.span else None, zero_term(state.given)
            if state.kind is not Kind.MIT_MOT and self._n_back is self._n:
                return zeros[: state.span].set(result)
            whole, start = seed if is_live(seed) else zeros, self._n - self._n_back
            whole = whole if result is None else whole[start : start + state.span].set(result)
            if state.kind is Kind.MIT_MOT:
                return whole[start + state.span : self._n + state.span].set(rows[leaving][::-1])
            return zeros[: state.span].set(whole[: state.span])

        return finish

    def _of_sequence(self, sequence: Any, position: int, _: Any, rows: Sequence[Any]) -> Any:
        term = rows[position][::-1]
        return term if self._is_whole else zero_term(sequence)[self._n - self._n_back : self._n].set(term)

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
