"""Forward mode of a scan: one scan that carries each tangent beside its value."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from ofg.autodiff.forward import propagate
from ofg.autodiff.links import disconnected, filled_term, is_live
from ofg.graph.loops import Kind, Loop, State
from ofg.graph.rebuilding import term_placeholder


def scan_forward(loop: Loop, tangents: Loop, sources: dict[Variable, int], decided: Sequence[Any]) -> list[Variable]:
    """`tangents` is the loop with a tangent in each input's place, and `decided` has the terms that need no scan."""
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
            rows = filled_term(buffer[: state.span] if is_live(buffer) else buffer, first)
            start = pt.empty_like(state.given, rows.dtype)[: state.span].set(rows)
        else:
            start = filled_term(buffer, state.given)
        writes = {tap: filled_term(found[value], value) for tap, value in state.writes.items()}
        return replace(state, given=start, reads={tap: seeds[v] for tap, v in state.reads.items()}, writes=writes)

    added = {i: tangent_of(loop.states[i], tangents.states[i].given) for i in sorted(moving)}
    collected = {i: found[value] for i, value in enumerate(loop.collected) if is_live(found[value])}
    states, rows = replace(
        loop,
        rows=loop.rows | {seeds[v]: filled_term(given[v], outer) for v, outer in loop.rows.items() if v in given},
        fixed=loop.fixed | {seeds[v]: filled_term(given[v], outer) for v, outer in loop.fixed.items() if v in given},
        states=[*added.values(), *loop.states],
        collected=[*collected.values(), *loop.collected],
    ).run()
    by_state, by_value = dict(zip(added, states, strict=False)), dict(zip(collected, rows, strict=False))
    return loop.in_order(
        [by_state.get(i, disconnected()) for i in range(len(loop.states))],
        [by_value.get(i, disconnected()) for i in range(len(loop.collected))],
    )
