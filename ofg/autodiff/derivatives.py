"""One op's link table and derivative graphs, from its body, its rules and its declared pattern."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from pytensor.graph.basic import Variable
from pytensor.tensor.type import float_dtypes

from ofg.autodiff import revisions
from ofg.autodiff.forward import propagate
from ofg.autodiff.links import (
    Links,
    Table,
    add_terms,
    disconnected,
    is_disconnected,
    keep_terms,
    mask_of,
    positions,
    transpose_table,
)
from ofg.autodiff.reverse import Shared, backpropagate, graph_table, probe, transpose
from ofg.autodiff.rules import Mode, Rule
from ofg.graph.body import Body
from ofg.graph.expansion import open_plain_ops
from ofg.graph.rebuilding import cast_term, dtype_of, placeholder, term_placeholder, zero_term

type Terms = dict[int, Variable]

# The transpositions under way, by the identity of the definition. Each thread has its own, as threads share ops.
_transposing: ContextVar[tuple[tuple[int, Mode], ...]] = ContextVar("transposing", default=())


@dataclass(frozen=True)
class Definition:
    """Everything that decides an op's derivatives."""

    body: Body
    rules: Mapping[Mode, Rule]
    declared: tuple[int, ...] | None = None  # for each output, a mask of the inputs that it may depend on
    # Whether cotangents are cast to the dtypes of their inputs. Stock's are not, and a plain op mimics it.
    keeps_dtypes: bool = False
    n_captured: int = 0  # trailing inputs that the rules do not know of
    core: Any = None  # the op of one row, if this one is a batch of it and has no derivatives of its own
    checkpoint: bool = False  # whether the pullback computes the body again, so that none of its values are kept


class Derivatives:
    """Builds derivative graphs on the placeholders `inputs` and `outputs`."""

    def __init__(self, definition: Definition, title: str) -> None:
        self.revision = revisions.latest()
        self.calls: dict[tuple[Mode, int, Shared], Any] = {}  # the op's derivatives as ops, by what `build` takes
        self._definition, self._body, self._rules = definition, definition.body, definition.rules
        self._declared, self._title = definition.declared, title
        self._n_ruled = len(self._body.inputs) - definition.n_captured
        self.keeps_dtypes = definition.keeps_dtypes or bool(definition.rules)
        self.inputs = self._body.inputs
        self.outputs = [placeholder(output) for output in self._body.outputs]

    @cached_property
    def table(self) -> Table:
        """For each output, its links to the inputs. This one table drives both modes."""
        reverse, forward = (self._uncut_tables[mode] for mode in Mode)
        table = [a & b for a, b in zip(reverse, forward, strict=True)]
        for position in range(self._n_ruled, len(self.inputs)) if self._rules else ():
            table = [
                links | unseen.only(links.mask) for links, unseen in zip(table, self._unseen(position), strict=True)
            ]
        if self._declared is not None:
            table = [links.only(mask) for links, mask in zip(table, self._declared, strict=True)]
        return table

    def _unseen(self, position: int) -> Table:
        """Null links from a captured variable to the outputs that it moves only by jumps, as a bisection's target does.

        The rules do not speak for it, and the body's derivative of zero is what rules are written to replace.
        """
        variable, outputs = self.inputs[position], self._body.outputs
        if dtype_of(variable) not in float_dtypes:
            return [Links()] * len(outputs)
        why = (
            f"{self._title} has a rule, and captures a variable that reaches its result only through comparisons or "
            "rounding. Make that an argument, so that the rule can speak for it."
        )
        tangents = propagate([(variable, term_placeholder(variable))], outputs)
        return [
            Links(1 << position, ((1 << position, why),))
            if is_disconnected(t) and dtype_of(o) in float_dtypes
            else Links()
            for t, o in zip(tangents, outputs, strict=True)
        ]

    @cached_property
    def by_target(self) -> dict[Mode, Table]:
        """The table as each mode reads it: for each target, its links to the seeds."""
        return {mode: self._oriented(self.table, mode) for mode in Mode}

    @cached_property
    def connection_pattern(self) -> list[list[bool]]:
        rows, width = self.by_target[Mode.REVERSE], len(self.outputs)
        return [[digit == "1" for digit in reversed(f"{links.mask:0{width}b}")] for links in rows]

    def build(self, mode: Mode, live: int, shared: Shared = None) -> tuple[list[Variable], Terms]:
        """Placeholders for the seeds in the mask `live`, and the terms that the table leaves to compute."""
        seed_primals, target_primals = mode.sides(self.inputs, self.outputs)
        seeds = [term_placeholder(p) if live >> i & 1 else disconnected() for i, p in enumerate(seed_primals)]

        # Targets that must not see some seed are differentiated apart, without it.
        groups: dict[int, int] = defaultdict(int)
        for target, links in enumerate(self.by_target[mode]):
            if links.mask & live and not links.null_mask & live:
                groups[self._cuts[mode][target] & live] |= 1 << target

        terms = {}
        for cut, wanted in groups.items():
            found = self._terms(mode, keep_terms(seeds, ~cut), wanted, shared)
            for target in positions(wanted):
                term, primal = found[target], target_primals[target]
                if is_disconnected(term):
                    # Linked through a step such as a comparison, whose derivative is zero.
                    term = zero_term(primal) if dtype_of(primal) else term
                terms[target] = cast_term(term, primal) if mode is Mode.FORWARD or self.keeps_dtypes else term
        return seeds, terms

    def is_transposing(self, mode: Mode) -> bool:
        return (id(self._definition), mode) in _transposing.get()

    def _terms(self, mode: Mode, seeds: list[Variable], wanted: int, shared: Shared) -> Terms:
        """From this mode's rule, else from the transpose of the other's, else from the body."""
        terms = self._from_rule(mode, seeds)
        rest = wanted & ~mask_of(target in terms for target in range(wanted.bit_length()))
        # A forward rule may apply its own op to the tangent; transposing that needs the body's pullback.
        if not rest or mode.other not in self._rules or self.is_transposing(mode):
            return self._from_body(mode, seeds, rest, shared) | terms
        token = _transposing.set((*_transposing.get(), (id(self._definition), mode)))
        try:
            target_primals = mode.sides(self.inputs, self.outputs)[1]
            transposed = transpose(partial(self._to_transpose, mode.other), target_primals, seeds, rest)
        finally:
            _transposing.reset(token)
        return dict(enumerate(transposed)) | terms

    def _to_transpose(self, mode: Mode, seeds: list[Variable]) -> list[Variable]:
        targets = range(len(self.by_target[mode]))
        terms = self._from_rule(mode, seeds)
        terms |= self._from_body(mode, seeds, mask_of(target not in terms for target in targets))
        # An op's pullback is built for all its inputs, which could lead back to this very transposition.
        return open_plain_ops([terms[target] for target in targets])

    def _from_body(self, mode: Mode, seeds: Sequence[Variable], wanted: int, shared: Shared = None) -> Terms:
        seed_primals, target_primals = mode.sides(self._body.inputs, self._body.outputs)
        targets = list(positions(wanted))
        if not targets:
            return {}
        driver: Any = backpropagate if mode is Mode.REVERSE else propagate
        shared = [shared[target] for target in targets] if shared and mode is Mode.REVERSE else shared
        pairs = zip(seed_primals, seeds, strict=True)
        terms = driver(pairs, [target_primals[target] for target in targets], shared=shared)
        return dict(zip(targets, terms, strict=True))

    def _from_rule(self, mode: Mode, seeds: list[Variable]) -> Terms:
        if mode not in self._rules:
            return {}
        apply = partial(self._rules[mode].apply, self._title, self.inputs[: self._n_ruled], self.outputs)
        if mode is Mode.REVERSE:
            return apply(seeds)
        ruled = seeds[: self._n_ruled]
        terms = apply(ruled)
        if all(map(is_disconnected, seeds[self._n_ruled :])):
            return terms
        captured = self._from_body(mode, keep_terms(seeds, -1 << self._n_ruled), (1 << len(self.outputs)) - 1)
        if all(map(is_disconnected, ruled)):
            return captured
        return {target: add_terms(term, captured[target]) for target, term in terms.items()}

    @cached_property
    def _uncut_tables(self) -> dict[Mode, Table]:
        """For each mode, the links of the graphs that `_terms` builds."""
        said = {mode: self._rule_table(mode) for mode in self._rules}
        everything = [(1 << len(self.inputs)) - 1] * len(self.outputs)
        if any(stated == everything for _, stated in said.values()):
            body: Table = [Links()] * len(self.outputs)
        else:
            body = graph_table(self._body.inputs, self._body.outputs)
        tables = {}
        for mode in Mode:
            table = body
            for links, stated in (said[source] for source in (mode.other, mode) if source in said):
                table = [old.only(~mask) | new for old, new, mask in zip(table, links, stated, strict=True)]
            tables[mode] = table
        return tables

    def _rule_table(self, mode: Mode) -> tuple[Table, list[int]]:
        """For each output, the links that the rule gives it, and a mask of the inputs that it speaks of."""
        seed_primals, target_primals = mode.sides(self.inputs, self.outputs)
        absent = disconnected()

        def linear(seeds: list[Variable]) -> list[Variable]:
            terms = self._from_rule(mode, seeds)
            return [terms.get(target, absent) for target in range(len(target_primals))]

        by_seed, n_outputs = probe(linear, seed_primals), len(self.outputs)
        if mode is Mode.REVERSE:
            return by_seed, [self._rules[mode].stated(self._n_ruled)] * n_outputs
        stated, all_inputs = self._rules[mode].stated(n_outputs), (1 << len(self.inputs)) - 1
        masks = [all_inputs if stated >> output & 1 else 0 for output in range(n_outputs)]
        return transpose_table(by_seed, n_outputs), masks

    @cached_property
    def _cuts(self) -> dict[Mode, list[int]]:
        """For each mode and target, the seeds that would reach it although the table says that they don't."""
        cuts = {}
        for mode, uncut in self._uncut_tables.items():
            extra = [Links(loose.mask & ~exact.mask) for loose, exact in zip(uncut, self.table, strict=True)]
            cuts[mode] = [links.mask for links in self._oriented(extra, mode)]
        return cuts

    def _oriented(self, table: Table, mode: Mode) -> Table:
        return table if mode is Mode.FORWARD else transpose_table(table, len(self.inputs))
