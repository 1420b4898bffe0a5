"""Wrap an op's derivative graph as an op of its own, so that everything holds at the next order too."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from ofg.autodiff.checkpoints import recomputed
from ofg.autodiff.links import disconnected, is_live
from ofg.autodiff.reverse import Shared
from ofg.autodiff.rules import Mode
from ofg.composite.read_outputs import relink_outputs
from ofg.graph.generators import with_next_generators
from ofg.graph.rebuilding import captured_variables


class DerivativeCall:
    """A derivative of `parent` as an op of its own, which takes only the arguments that it uses."""

    def __init__(self, parent: Any, mode: Mode, live: int, shared: Shared, op_class: type) -> None:
        derivatives = parent.derivatives
        seeds, self.terms = derivatives.build(mode, live, shared)
        self.targets = [target for target, term in self.terms.items() if is_live(term)]
        if not self.targets:
            return
        results = relink_outputs(parent, derivatives, [self.terms[target] for target in self.targets], op_class)
        if parent.definition.checkpoint and mode is Mode.REVERSE:
            results = recomputed(results, derivatives.inputs, seeds)
        results = with_next_generators(results)
        primals = [*derivatives.inputs, *derivatives.outputs]
        slots = [*primals, *seeds]
        tied = len(parent.definition.rules) == len(Mode)
        used = set(slots if tied else ancestors(results, slots))
        self.slots = [slot for slot, variable in enumerate(slots) if variable in used and is_live(variable)]
        self.captured = captured_variables(slots, results)
        entries = [
            _OtherRule(parent, mode.other, self.targets, slot - len(primals)) if slot >= len(primals) else None
            for slot in self.slots
        ]
        op = op_class(
            [*(slots[slot] for slot in self.slots), *self.captured],
            results,
            inline=parent.inline,
            pullback=[*entries, *(None for _ in self.captured)] if tied else None,
            name=f"{parent}_{mode}",
        )
        self.op = op.redefined(replace(op.definition, keeps_dtypes=derivatives.keeps_dtypes))

    def __call__(self, arguments: Sequence[Variable]) -> dict[int, Variable]:
        if not self.targets:
            return self.terms
        results = self.op.make_node(*(arguments[slot] for slot in self.slots), *self.captured).outputs
        return self.terms | dict(zip(self.targets, results, strict=False))


@dataclass(frozen=True)
class _OtherRule:
    """With rules for both modes, each is the other's derivative in its seed.

    Stock's default pushforward is the pullback of a pullback, and this is how it meets the forward rule.
    """

    parent: Any
    mode: Mode
    seed_positions: Sequence[int]
    target: int

    def __call__(self, arguments: list[Variable], _: list[Variable], terms: list[Variable]) -> Variable:
        n_inputs, n_outputs = len(self.parent.input_types), len(self.parent.output_types)
        inputs, outputs = arguments[:n_inputs], arguments[n_inputs : n_inputs + n_outputs]
        seeds = [disconnected()] * self.mode.sides(n_inputs, n_outputs)[0]
        for position, term in zip(self.seed_positions, terms, strict=False):
            seeds[position] = term
        return self.parent.derivative(self.mode, inputs, outputs, seeds)[self.target]
