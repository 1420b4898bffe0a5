"""A region as loops over memory. A plan is plain data: it needs no LLVM, and its text is its cache key.

A *loop nest* loads elements, computes in registers, and stores or accumulates. A *tile loop* cuts some dimensions
into tiles and runs all its nests on one tile before the next, so what they hand to each other stays in cache.
The parts of a plan refer to each other by position.
"""

from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate
from typing import Any, Literal

from pytensor.scalar.basic import ScalarOp

from ofg.backends.loops.ir.op_traits import has_vector_form

# An integer that is known before any loop runs, such as a length or an index, by its position in `Plan.numbers`.
type SymInt = int
type Expression = tuple[Any, ...]  # how to compute one: a name, then its operands
type Combine = Literal["set", "add", "multiply", "max", "min"]
type Signature = tuple[ScalarOp, tuple[str, ...], str]  # an op, its operands' dtypes, and its result's


class ErrorCode(Enum):
    """The errors that a kernel reports, each with its exception and message."""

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
        """The kernel's return value. Those above zero come from a function that is called lane by lane."""
        return -100 - list(ErrorCode).index(self)

    def exception(self) -> Exception:
        kind, message = self.value
        return kind(message)


@dataclass(frozen=True)
class Check:
    left: SymInt
    relation: Literal["==", "<="]
    right: SymInt
    error: ErrorCode


class Storage(Enum):
    ARGUMENT = auto()
    RESULT = auto()
    TEMPORARY = auto()
    TILE = auto()  # holds only the current tile of its tile loop
    LITERAL = auto()
    NUMBER = auto()  # a length, read as a value


@dataclass(frozen=True)
class Buffer:
    storage: Storage
    position: int  # among the arguments, the results or the numbers
    dtype: str
    shape: tuple[SymInt, ...]
    dims: tuple[int | None, ...]
    starts_as: Combine  # it is filled with the identity of this, unless it is "set"
    data: bytes


@dataclass(frozen=True)
class Lookup:
    """An axis that is indexed by the elements of another operand."""

    index: int
    axis: int | None
    step: int
    length: SymInt


@dataclass(frozen=True)
class Operand:
    """A buffer as a nest sees it: its first element, and for each dimension an axis and a step along it."""

    buffer: int
    starts: tuple[SymInt, ...]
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
class Extract:
    """One of several outputs."""

    step: int
    output: int


@dataclass(frozen=True)
class Step:
    action: Constant | Load | Compute | Extract
    dtype: str


@dataclass(frozen=True)
class Store:
    step: int
    operand: int
    combine: Combine


@dataclass(frozen=True)
class LoopNest:
    dims: tuple[int, ...]
    operands: tuple[Operand, ...]
    steps: tuple[Step, ...]
    stores: tuple[Store, ...]

    def signature(self, step: Step) -> Signature:
        assert isinstance(step.action, Compute)
        return step.action.op, tuple(self.steps[operand].dtype for operand in step.action.steps), step.dtype

    @property
    def most_live(self) -> int:
        """The most values that the body holds at once. A broadcast operand is held throughout, and stores come last."""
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
class TileLoop:
    tiled: tuple[int, ...]
    nests: tuple[LoopNest, ...]

    @property
    def buffers(self) -> list[int]:
        return sorted({operand.buffer for nest in self.nests for operand in nest.operands})


@dataclass(frozen=True)
class Plan:
    arguments: tuple[tuple[str, int], ...]  # each one's dtype and rank
    numbers: tuple[Expression, ...]
    checks: tuple[Check, ...]
    extents: tuple[SymInt, ...]  # of each dimension
    buffers: tuple[Buffer, ...]
    tile_loops: tuple[TileLoop, ...]

    @property
    def nests(self) -> list[LoopNest]:
        return [nest for tile_loop in self.tile_loops for nest in tile_loop.nests]

    @property
    def lane_calls(self) -> list[Signature]:
        """The ops that have no vector form, and so are called lane by lane."""
        calls = (nest.signature(step) for nest in self.nests for step in nest.steps if isinstance(step.action, Compute))
        return [signature for signature in dict.fromkeys(calls) if not has_vector_form(*signature)]

    @property
    def results(self) -> list[Buffer]:
        return sorted((b for b in self.buffers if b.storage is Storage.RESULT), key=lambda buffer: buffer.position)
