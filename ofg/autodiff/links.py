"""The algebra of connected, disconnected and null, for derivative terms and for tables of links.

A *term* is a tangent or a cotangent. It is live (a value), disconnected (no dependence at all) or
null (undefined or not implemented). A *table* says the same of each input-output pair of an op.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph.basic import Variable
from pytensor.graph.null_type import NullType

from ofg.graph.rebuilding import cast_term, term_placeholder, zero_term


def disconnected() -> Variable:
    return Variable(disconnected_type, None)


def null(reason: str) -> Variable:
    return Variable(NullType(reason), None)


def is_disconnected(term: Variable) -> bool:
    return isinstance(term.type, DisconnectedType)


def is_null(term: Variable) -> bool:
    return isinstance(term.type, NullType)


def is_live(term: Variable) -> bool:
    return not isinstance(term.type, DisconnectedType | NullType)


def why_null(term: Variable) -> str:
    return term.type.why_null


def add_terms(total: Any, term: Any) -> Variable:
    """Disconnected is the identity of addition, and null absorbs everything."""
    if is_null(total) or is_disconnected(term):
        return total
    if is_null(term) or is_disconnected(total):
        return term
    return total + term


def filled_term(term: Any, primal: Variable) -> Any:
    """The term in the primal's own type, or zeros if there is none."""
    value = cast_term(term, primal) if is_live(term) else zero_term(primal)
    return term_placeholder(primal).type.filter_variable(value)


def keep_terms(terms: Sequence[Variable], mask: int) -> list[Variable]:
    """Disconnect every term whose bit is not set."""
    absent = disconnected()
    return [term if mask >> position & 1 else absent for position, term in enumerate(terms)]


def mask_of(flags: Iterable[object]) -> int:
    return sum(1 << position for position, flag in enumerate(flags) if flag)


def positions(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


@dataclass(frozen=True, slots=True)
class Links:
    """One row of a table: the sources that one target is linked to, as a bit mask.

    `nulls` pairs disjoint parts of `mask` with the reason that they are null.
    """

    mask: int = 0
    nulls: tuple[tuple[int, str], ...] = ()

    @classmethod
    def of(cls, terms: Sequence[Variable]) -> Links:
        nulls = tuple((1 << position, why_null(term)) for position, term in enumerate(terms) if is_null(term))
        return cls(mask_of(not is_disconnected(term) for term in terms), nulls)

    @property
    def null_mask(self) -> int:
        return sum(part for part, _ in self.nulls)

    @property
    def live_mask(self) -> int:
        return self.mask & ~self.null_mask

    def __or__(self, other: Links) -> Links:
        """Links along either of two paths."""
        added = other.only(~self.null_mask).nulls if other.nulls else ()
        return Links(self.mask | other.mask, self.nulls + added)

    def __and__(self, other: Links) -> Links:
        """Links that two descriptions of one op both allow."""
        return (self | other).only(self.mask & other.mask)

    def only(self, mask: int) -> Links:
        return Links(self.mask & mask, tuple((part & mask, why) for part, why in self.nulls if part & mask))

    def reason(self, position: int) -> str | None:
        return next((why for part, why in self.nulls if part >> position & 1), None)

    def compose(self, upstream: Sequence[Links]) -> Links:
        """Follow these links on through each source's own links."""
        result = Links()
        for position in positions(self.mask):
            step, why = upstream[position], self.reason(position)
            result |= step if why is None or not step.mask else step | Links(step.mask, ((step.mask, why),))
        return result

    def outcome(self, seeds: Links) -> Variable | None:
        """The target's term if the links alone decide it, or None if it has to be computed."""
        reached = seeds.only(self.mask) | self.only(seeds.mask)
        if reached.nulls:
            return null(reached.nulls[0][1])
        return None if reached.mask else disconnected()


type Table = Sequence[Links]


def transpose_table(table: Table, n_sources: int) -> list[Links]:
    masks = [0] * n_sources
    nulls: list[dict[str, int]] = [{} for _ in range(n_sources)]
    for target, links in enumerate(table):
        for source in positions(links.mask):
            masks[source] |= 1 << target
        for part, why in links.nulls:
            for source in positions(part):
                nulls[source][why] = nulls[source].get(why, 0) | 1 << target
    return [
        Links(mask, tuple((part, why) for why, part in reasons.items()))
        for mask, reasons in zip(masks, nulls, strict=True)
    ]
