"""Stand in for a scan in both drivers: its links, and its derivatives, from those of its step."""

from collections.abc import Sequence
from functools import cached_property, lru_cache, partial, reduce
from operator import or_
from typing import Any

from pytensor.graph.basic import Variable
from pytensor.scan.op import Scan

from ofg.autodiff import revisions
from ofg.autodiff.links import Links, Table, disconnected, mask_of, null, positions, transpose_table
from ofg.autodiff.patterns import STAND_INS
from ofg.autodiff.reverse import Shared, graph_table, transpose
from ofg.autodiff.scan_forward import scan_forward
from ofg.autodiff.scan_reverse import ScanReverse
from ofg.graph.loops import Loop
from ofg.graph.rebuilding import brief, dtype_of, zero_term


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
            terms = scan_forward(self._loop(inputs), self._loop(tangents), self._sources(shared), decided)
        return [term if known is None else known for known, term in zip(decided, terms, strict=True)]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any, shared: Shared = None) -> list[Variable]:
        decided = [links.outcome(Links.of(cotangents)) for links in transpose_table(self.link_table, len(inputs))]
        sources = self._sources(shared)
        is_wanted = [known is None and (not shared or bool(shared[i])) for i, known in enumerate(decided)]
        # A state that moves is carried even if its first value does not.
        for state in self._layout.states:
            is_wanted[state.given] = decided[state.given] is None and any(map(sources.get, state.reads.values()))
        try:
            found = ScanReverse(self._loop(inputs), self._layout, outputs, cotangents, is_wanted, sources).terms()
        except NotImplementedError as error:
            found = dict.fromkeys(range(len(inputs)), null(f"{brief(self._op)}: {error}"))
        return [
            known if known is not None else found[i] if i in found else _nothing(given)
            for i, (known, given) in enumerate(zip(decided, inputs, strict=True))
        ]


def _nothing(primal: Variable) -> Variable:
    return zero_term(primal) if dtype_of(primal) else disconnected()


@lru_cache(maxsize=128)
def _derivatives(op: Scan, revision: int) -> ScanDerivatives:
    return ScanDerivatives(op)


STAND_INS[Scan] = lambda op: _derivatives(op, revisions.latest())
