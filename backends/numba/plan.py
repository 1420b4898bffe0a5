"""A region as loops over memory. A plan is plain data: it needs no LLVM, and its text is its cache key.

A *sweep* is one loop nest: it loads elements, computes in registers, and stores or accumulates. A *phase*
cuts some dimensions into tiles and runs its sweeps on one tile at a time, so what they hand to each other
stays in cache. Everything refers to everything else by position.
"""

from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate
from typing import Any, Literal

from pytensor.scalar.basic import ScalarOp

# An integer that is known before any loop runs: a length, an index or an offset.
type Number = int
type Formula = tuple[Any, ...]  # how to compute one: a name, then its operands
type Combine = Literal["set", "add", "multiply", "max", "min"]


class Problem(Enum):
    """What a kernel can refuse to do."""

    LENGTHS = (
        ValueError,
        "Operands have different lengths where their shapes must match. Runtime broadcasting not allowed: "
        "an axis broadcasts only if its static length is 1.",
    )
    SHAPE = AssertionError, "SpecifyShape: an axis does not have the length that was specified."
    NEGATIVE = ValueError, "A length or a split size is negative."
    SPLIT = ValueError, "The split sizes are not one for each piece, or do not sum to the length of the axis."
    EMPTY = ValueError, "An empty axis has no maximum or minimum."
    INDEX = IndexError, "An index is out of bounds for its axis."
    TOO_BIG = ValueError, "The broadcast result is too big for an array."
    MEMORY = MemoryError, "There is not enough memory for an array."

    @property
    def status(self) -> int:
        """The kernel's return value. Those above zero are Numba's, from a function called lane by lane."""
        return -100 - list(Problem).index(self)


@dataclass(frozen=True)
class Check:
    left: Number
    relation: Literal["==", "<="]
    right: Number
    problem: Problem


class Place(Enum):
    ARGUMENT = auto()
    RESULT = auto()
    TEMPORARY = auto()
    TILE = auto()  # holds only the current tile of its phase
    LITERAL = auto()
    NUMBER = auto()  # a length, read as a value


@dataclass(frozen=True)
class Buffer:
    place: Place
    position: int  # among the arguments, the results or the numbers
    dtype: str
    shape: tuple[Number, ...]
    dims: tuple[int | None, ...]
    starts_as: Combine  # it is filled with the identity of this, unless it is "set"
    data: bytes


@dataclass(frozen=True)
class Lookup:
    """An axis that is indexed by the elements of another operand."""

    index: int
    axis: int | None
    step: int
    length: Number


@dataclass(frozen=True)
class Operand:
    """A buffer as a sweep sees it: its first element, and for each dimension an axis and a step along it."""

    buffer: int
    starts: tuple[Number, ...]
    along: tuple[tuple[int, int] | None, ...]
    lookups: tuple[Lookup, ...]

    @property
    def may_repeat(self) -> bool:
        """Whether it broadcasts along some dimension, which may be the one that the lanes go along."""
        return not self.lookups and None in self.along

    @property
    def is_uniform(self) -> bool:
        return not self.lookups and not any(self.along)


@dataclass(frozen=True)
class Constant:
    data: bytes


@dataclass(frozen=True)
class Load:
    operand: int


@dataclass(frozen=True)
class Compute:
    op: ScalarOp
    steps: tuple[int, ...]


@dataclass(frozen=True)
class Pick:
    """One of several outputs."""

    step: int
    output: int


@dataclass(frozen=True)
class Step:
    action: Constant | Load | Compute | Pick
    dtype: str


@dataclass(frozen=True)
class Store:
    step: int
    operand: int
    combine: Combine


@dataclass(frozen=True)
class Sweep:
    dims: tuple[int, ...]
    operands: tuple[Operand, ...]
    steps: tuple[Step, ...]
    stores: tuple[Store, ...]

    @property
    def most_live(self) -> int:
        """The most values that the body holds at once. What may repeat is held throughout, and stores come last."""
        starts, ends = list(range(len(self.steps))), list(range(len(self.steps)))
        for position, step in enumerate(self.steps):
            match step.action:
                case Compute(_, sources):
                    for source in sources:
                        ends[source] = max(ends[source], position)
                case Load(operand) if self.operands[operand].may_repeat:
                    starts[position], ends[position] = 0, len(self.steps)
        for store in self.stores:
            ends[store.step] = len(self.steps)
        changes = Counter(starts)
        changes.subtract(end + 1 for end in ends)
        return max(accumulate(changes[position] for position in range(len(self.steps))), default=0)


@dataclass(frozen=True)
class Phase:
    tiled: tuple[int, ...]
    sweeps: tuple[Sweep, ...]

    @property
    def buffers(self) -> list[int]:
        return sorted({operand.buffer for sweep in self.sweeps for operand in sweep.operands})


@dataclass(frozen=True)
class Plan:
    argument_ranks: tuple[int, ...]
    numbers: tuple[Formula, ...]
    checks: tuple[Check, ...]
    extents: tuple[Number, ...]  # of each dimension
    buffers: tuple[Buffer, ...]
    phases: tuple[Phase, ...]

    @property
    def sweeps(self) -> list[Sweep]:
        return [sweep for phase in self.phases for sweep in phase.sweeps]

    @property
    def results(self) -> list[Buffer]:
        return sorted((b for b in self.buffers if b.place is Place.RESULT), key=lambda buffer: buffer.position)
