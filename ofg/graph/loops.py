"""A scan by its parts, which can be added to and put together again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan, ScanInfo

from ofg.graph.rebuilding import captured_variables, placeholder, substitute


class Kind(IntEnum):
    """PyTensor's kinds of state, in its order: with multiple or single input taps and output taps, or with no trace."""

    MIT_MOT = 0
    MIT_SOT = 1
    SIT_SOT = 2
    UNTRACED = 3


@dataclass(frozen=True)
class State:
    """Taps count rows from the first one that the first step may touch."""

    kind: Kind
    given: Any  # the buffer or, without a trace, the first value
    reads: dict[int, Any]
    writes: dict[int, Any]

    @property
    def span(self) -> int:
        """How many more rows than steps there are."""
        return max([*self.reads, *self.writes])


@dataclass(frozen=True)
class Loop:
    """`rows` and `fixed` map variables of the step to sequences, and to what is the same in all steps."""

    like: Scan  # which has the settings
    n_steps: Any
    rows: dict[Any, Any]
    states: list[State]
    collected: list[Any]
    fixed: dict[Any, Any]
    until: Any = None

    @classmethod
    def of(cls, op: Any, step: Any, inputs: Sequence[Any]) -> Loop:
        """`step` is the op's inner graph, and `inputs` has anything for each input of a node."""
        info, inputs = op.info, list(inputs)
        given, read, written = iter(inputs[1 + info.n_seqs :]), iter(step.inputs[info.n_seqs :]), iter(step.outputs)

        def state(kind: Kind, reads: Sequence[int], writes: Sequence[int]) -> State:
            past = -min(0, *reads, *writes)
            return State(
                kind,
                next(given),
                {past + tap: next(read) for tap in reads},
                {past + tap: next(written) for tap in writes},
            )

        states = [
            state(Kind.MIT_MOT, *taps) for taps in zip(info.mit_mot_in_slices, info.mit_mot_out_slices, strict=True)
        ]
        states += [state(Kind.MIT_SOT, taps, [0]) for taps in info.mit_sot_in_slices]
        states += [state(Kind.SIT_SOT, taps, [0]) for taps in info.sit_sot_in_slices]
        collected = [next(written) for _ in range(info.n_nit_sot)]
        states += [state(Kind.UNTRACED, [-1], [0]) for _ in range(info.n_untraced_sit_sot)]
        rows = dict(zip(op.inner_seqs(step.inputs), op.outer_seqs(inputs), strict=True))
        fixed = dict(zip(read, op.outer_non_seqs(inputs), strict=True))
        return cls(op, inputs[0], rows, states, collected, fixed, next(written, None))

    @property
    def _n_traces(self) -> int:
        return sum(state.kind is not Kind.UNTRACED for state in self.states)

    def in_order[T](self, states: Sequence[T], collected: Sequence[T]) -> list[T]:
        """As a node has its outputs."""
        return [*states[: self._n_traces], *collected, *states[self._n_traces :]]

    def split[T](self, outputs: Sequence[T]) -> tuple[list[T], list[T]]:
        """The reverse of `in_order`."""
        start, stop = self._n_traces, self._n_traces + len(self.collected)
        return [*outputs[:start], *outputs[stop:]], list(outputs[start:stop])

    @property
    def results(self) -> list[Any]:
        """Those of the step."""
        traced, untraced = (
            [value for state in states for value in state.writes.values()]
            for states in (self.states[: self._n_traces], self.states[self._n_traces :])
        )
        return [*traced, *self.collected, *untraced, *[self.until] * (self.until is not None)]

    def substituted(self, replacements: Mapping[Variable, Variable]) -> Loop:
        new = dict(zip(self.results, substitute(self.results, replacements), strict=True))
        states = [replace(s, writes={tap: new[value] for tap, value in s.writes.items()}) for s in self.states]
        return replace(self, states=states, collected=[new[v] for v in self.collected], until=new.get(self.until))

    def run(self) -> tuple[list[Any], list[Any]]:
        """The outputs of a new scan: for each state, and for each collected value."""
        order = sorted(range(len(self.states)), key=lambda i: self.states[i].kind)
        loop = replace(self, states=[self.states[i] for i in order])
        reads = [variable for state in loop.states for variable in state.reads.values()]
        # A rule may use variables of its own.
        outer = {v: placeholder(v) for v in captured_variables([*self.rows, *reads, *self.fixed], loop.results)}
        results = substitute(loop.results, outer)
        used = set(ancestors(results))
        rows, fixed = (
            {inner: given for inner, given in group.items() if inner in used}
            for group in (self.rows, self.fixed | {inner: given for given, inner in outer.items()})
        )

        def taps(kind: Kind, side: str) -> tuple[tuple[int, ...], ...]:
            states = (state for state in loop.states if state.kind is kind)
            return tuple(tuple(tap - s.span * (kind is not Kind.MIT_MOT) for tap in getattr(s, side)) for s in states)

        info = ScanInfo(
            len(rows),
            taps(Kind.MIT_MOT, "reads"),
            taps(Kind.MIT_MOT, "writes"),
            taps(Kind.MIT_SOT, "reads"),
            taps(Kind.SIT_SOT, "reads"),
            len(self.collected),
            len(loop.states) - loop._n_traces,
            len(fixed),
            self.until is not None,
        )
        op = Scan([*rows, *reads, *fixed], results, info, mode=self.like.mode, name=self.like.name)
        lengths = [self.n_steps] * len(self.collected)
        node = op.make_node(self.n_steps, *rows.values(), *(s.given for s in loop.states), *lengths, *fixed.values())
        states, collected = loop.split(node.outputs)
        return [states[order.index(i)] for i in range(len(order))], collected
