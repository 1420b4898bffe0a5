"""Step through a scan on batches of points. PyTensor's own loop would compile its step first."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ofg.graph.loops import Kind, Loop
from ofg.testing.batches import Batch, widened, width_of


def run_scan(op: Any, operands: Sequence[Batch], step: Callable[[list[Batch]], list[Batch]]) -> list[Batch]:
    loop, graph = Loop.of(op, op.fgraph, operands), op.fgraph
    if (n_steps := int(loop.n_steps[0])) < 0 or any(len(rows) < n_steps for rows in loop.rows.values()):
        raise ValueError(f"A scan cannot take {n_steps} steps over sequences of {list(map(len, loop.rows.values()))}.")
    traces = [[state.given] if state.kind is Kind.UNTRACED else list(state.given) for state in loop.states]
    collected: list[list[Batch]] = [[] for _ in loop.collected]
    n_rows = [int(length[0]) for length in op.outer_nitsot(list(operands))]
    for t in range(n_steps):
        given = loop.fixed | {variable: rows[t] for variable, rows in loop.rows.items()}
        for state, trace in zip(loop.states, traces, strict=True):
            given |= {variable: trace[(t + tap) % len(trace)] for tap, variable in state.reads.items()}
        found = dict(zip(graph.outputs, step([given[variable] for variable in graph.inputs]), strict=True))
        for state, trace in zip(loop.states, traces, strict=True):
            for tap, variable in state.writes.items():
                trace[(t + tap) % len(trace)] = found[variable]
        for variable, rows in zip(loop.collected, collected, strict=True):
            rows.append(found[variable])
        if loop.until is not None and found[loop.until].all():
            traces = [trace[: t + 1 + state.span] for state, trace in zip(loop.states, traces, strict=True)]
            n_rows = [t + 1] * len(collected)
            break

    states = [
        trace[0] if state.kind is Kind.UNTRACED else _stacked(trace).astype(state.given.dtype) if trace else state.given
        for state, trace in zip(loop.states, traces, strict=True)
    ]
    outputs = [
        _stacked([*rows, *[np.zeros_like(rows[0])] * (length - len(rows))][-length:])
        if rows
        else np.zeros((0,) * (variable.type.ndim + 1) + (1,), variable.type.dtype)
        for variable, rows, length in zip(loop.collected, collected, n_rows, strict=True)
    ]
    return loop.in_order(states, outputs)


def _stacked(rows: Sequence[Batch]) -> Batch:
    width = width_of(rows)
    return np.stack([widened(row, width) for row in rows])
