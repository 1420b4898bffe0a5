"""A region as a sequence of statements. A plan is plain data: it needs no LLVM, and its text is its cache key.

A *loop nest* loads elements, computes in registers, and stores or accumulates. A *tile loop* cuts some dimensions
into tiles and runs all its nests on one tile before the next, so what they hand to each other stays in cache.
The parts of a plan refer to each other by position.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import accumulate
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np
from pytensor.scalar.basic import ScalarOp

from ofg.backends.loops.ir.errors import Site
from ofg.backends.loops.ir.op_traits import CHEAP, Term, has_vector_form, structure_of, weight_of
from ofg.backends.loops.ir.tuning import Tuning


@dataclass(frozen=True, slots=True)
class Symbol:
    """An integer that is known only as the kernel runs, such as a length or an index."""

    number: int

    def __repr__(self) -> str:
        return f"n{self.number}"


type SymInt = Symbol | int
type Moves = tuple[tuple[int, SymInt], ...]  # for one step along a loop: each axis of an array that moves, and how far
type Combine = Literal["set", "add", "multiply", "max", "min"]
type Signature = tuple[ScalarOp, tuple[str, ...], str]  # an op, its operands' dtypes, and its result's


class Storage(Enum):
    ARGUMENT = auto()
    CONSTANT = auto()
    RESULT = auto()
    TEMPORARY = auto()
    TILE = auto()  # holds only the current tile of its tile loop
    REGISTERS = auto()  # small, and only ever touched at positions that are known when compiling
    LITERAL = auto()  # one value throughout
    INTEGERS = auto()  # lengths, read as values
    INDIRECT = auto()  # at an address that was read


@dataclass(frozen=True)
class Buffer:
    storage: Storage
    dtype: str
    shape: tuple[SymInt, ...]
    position: int = 0  # among the arguments, the constants or the results
    dims: tuple[int | None, ...] = ()  # of a tile
    starts_as: Combine = "set"  # it is filled with the identity of this, unless it is "set"
    data: bytes | tuple[SymInt, ...] = b""
    site: int = 0  # for when it is too big
    donor: int | None = None  # the result whose memory a temporary has, until that is written


@dataclass(frozen=True)
class Lookup:
    """An axis that is indexed by the elements of another operand."""

    index: int
    moves: Moves
    length: SymInt
    site: int
    is_inside: bool  # whether the indices are constants, none of them negative or too large
    has_runs: bool  # whether most vectors of them also repeat the one before


@dataclass(frozen=True)
class Operand:
    """A buffer as a loop sees it: its first element, and how it moves along each dimension."""

    buffer: int
    starts: tuple[SymInt, ...]
    along: tuple[Moves, ...]
    lookups: tuple[Lookup, ...] = ()

    @property
    def may_repeat(self) -> bool:
        """Whether it broadcasts along some dimension, which may be the one that the lanes go along."""
        return not self.lookups and () in self.along

    @property
    def is_uniform(self) -> bool:
        return not self.lookups and not any(self.along)

    @property
    def is_fixed(self) -> bool:
        """Whether each of its positions is known when compiling."""
        steps = [step for moves in self.along for _, step in moves]
        return not self.lookups and all(isinstance(number, int) for number in [*self.starts, *steps])


@dataclass(frozen=True)
class Window:
    """An operand outside any nest, and so with a shape of its own."""

    operand: Operand
    shape: tuple[SymInt, ...]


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

    def __repr__(self) -> str:
        return f"Compute({structure_of(self.op)}, {self.steps})"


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


class Product(NamedTuple):
    """The operands of `result[i] += matrix[i, j] * vector[j]`, where `i` is along the dimension that is `kept`."""

    matrix: int
    vector: int
    result: int
    kept: int
    dtype: str


@dataclass(frozen=True)
class LoopNest:
    """As a statement by itself, it has small constant extents and is unrolled."""

    dims: tuple[int, ...]
    operands: tuple[Operand, ...]
    steps: tuple[Step, ...]
    stores: tuple[Store, ...]
    ahead: tuple[int, ...] = ()  # operands that it only prefetches, a tile further on
    overwriting: tuple[int, ...] = ()  # operands that it stores to over what it loads

    def signature(self, step: Step) -> Signature:
        assert isinstance(step.action, Compute)
        return step.action.op, tuple(self.steps[operand].dtype for operand in step.action.steps), step.dtype

    def weight(self, tuning: Tuning) -> int:
        """Its work on one element, in plain operations."""
        if self.products:
            return 2
        return sum(weight_of(s.action.op, tuning) if isinstance(s.action, Compute) else 1 for s in self.steps)

    @property
    def ops(self) -> list[ScalarOp]:
        return [step.action.op for step in self.steps if isinstance(step.action, Compute)]

    @property
    def is_cheap(self) -> bool:
        return all(type(op) in CHEAP for op in self.ops)

    @property
    def lane_calls(self) -> list[Signature]:
        """Each use of an op that has no vector form, and so is called lane by lane."""
        calls = (self.signature(step) for step in self.steps if isinstance(step.action, Compute))
        return [signature for signature in calls if not has_vector_form(*signature)]

    @property
    def products(self) -> list[Product]:
        """Empty, unless it does nothing else."""
        found = list[Product]()
        for store in self.stores:
            step, result = self.steps[store.step], self.operands[store.operand]
            if not (isinstance(step.action, Compute) and isinstance(step.action.op, Term)):
                return []
            match [self.steps[source].action for source in step.action.steps], list(map(bool, result.along)):
                case [Load(matrix), Load(vector)], [first, second] if first != second and store.combine == "add":
                    found.append(Product(matrix, vector, store.operand, int(second), step.dtype))
                case _:
                    return []
        return found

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
class Chunks:
    """How a tile loop is cut along its first dimension, for threads."""

    min_work: int  # in plain operations, below which it stays whole
    private: tuple[tuple[int, Combine], ...]  # the buffers that each chunk reduces into a copy of


@dataclass(frozen=True)
class TileLoop:
    tiled: tuple[int, ...]
    nests: tuple[LoopNest, ...]
    chunks: Chunks | None = None

    def work(self, extents: Any, tuning: Tuning) -> Any:
        """In plain operations, given the extent of each dimension."""
        return sum(nest.weight(tuning) * prod(extents[dim] for dim in nest.dims) for nest in self.nests)


@dataclass(frozen=True)
class Define:
    """An argument's `length` or `stride`, or one of the operations in `sizes.py`."""

    symbol: Symbol
    name: str
    operands: tuple[SymInt, ...]


@dataclass(frozen=True)
class Read:
    """An element of an array, as an integer."""

    symbol: Symbol
    operand: Operand


@dataclass(frozen=True)
class Check:
    """Without a site it is a guard: if that fails, the call goes to another variant of the kernel."""

    left: SymInt
    relation: Literal["==", "<=", "indexes"]  # the last is -right <= left < right
    right: SymInt
    site: int | None


@dataclass(frozen=True)
class Allocate:
    buffers: tuple[int, ...]


@dataclass(frozen=True)
class Loop:
    """Runs its body `count` times, or until a step ends with `until` not zero."""

    counter: Symbol
    count: SymInt
    body: tuple[Statement, ...]
    until: SymInt
    n_taken: Symbol


@dataclass(frozen=True)
class Branch:
    condition: SymInt
    if_true: tuple[Statement, ...]
    if_false: tuple[Statement, ...]


@dataclass(frozen=True)
class Call:
    """One of the routines in `codegen/routines.py`."""

    routine: str
    windows: tuple[Window, ...]
    numbers: tuple[SymInt, ...]


type Statement = Define | Read | Check | Allocate | LoopNest | TileLoop | Loop | Branch | Call


def walk(statements: Sequence[Statement]) -> Iterator[Statement]:
    """Each statement, and then those within it. The nests of a tile loop count too."""
    for statement in statements:
        yield statement
        match statement:
            case TileLoop(_, inner) | Loop(_, _, inner):
                yield from walk(inner)
            case Branch(_, if_true, if_false):
                yield from walk(if_true + if_false)


def buffers_of(statement: Statement) -> list[int]:
    """All that it reads or writes."""
    operands = list[Operand]()
    for part in walk([statement]):
        match part:
            case LoopNest():
                operands += part.operands
            case Read():
                operands.append(part.operand)
            case Call():
                operands += [window.operand for window in part.windows]
    return sorted({operand.buffer for operand in operands})


class Parameter(NamedTuple):
    """A length of an argument or, without an axis, the value of one that is a single integer."""

    position: int
    axis: int | None


class Assumptions(NamedTuple):
    """What a variant of a kernel is specialized for, and checks with guards."""

    small: tuple[tuple[Parameter, int | None], ...] = ()  # each one's value, or None if that is not small
    is_usual: bool = True  # whether no value broadcasts at run time, and reshaped arguments are contiguous


@dataclass(frozen=True)
class Plan:
    arguments: tuple[tuple[str, int], ...]  # each one's dtype and rank
    extents: tuple[SymInt, ...]  # of each dimension
    buffers: tuple[Buffer, ...]
    body: tuple[Statement, ...]
    results: tuple[Window, ...]
    lane_calls: tuple[Signature, ...] = field(repr=False)
    parameters: tuple[Parameter, ...] = field(repr=False)  # which decide the shapes inside sequential loops
    constants: tuple[np.ndarray, ...] = field(repr=False, compare=False)
    sites: tuple[Site, ...] = field(repr=False)

    @property
    def nests(self) -> list[LoopNest]:
        """Tiled or unrolled."""
        return self.every(LoopNest)

    @property
    def tile_loops(self) -> list[TileLoop]:
        return self.every(TileLoop)

    def every[T](self, kind: type[T]) -> list[T]:
        return [statement for statement in walk(self.body) if isinstance(statement, kind)]

    def with_outer_loops(self, rewrite: Callable[[TileLoop], TileLoop]) -> Plan:
        """With each tile loop rewritten, other than those in a sequential loop or a branch."""
        return replace(self, body=tuple(rewrite(part) if isinstance(part, TileLoop) else part for part in self.body))
