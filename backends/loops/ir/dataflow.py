"""A region as arrays, and how each reads or writes the others. Nothing is ordered or placed in memory yet."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytensor.scalar.basic import ScalarOp

from ofg.backends.loops.ir.plan import Check, Combine, Define, Moves, Symbol, SymInt
from ofg.graph.equivalence import UnionFind


class Dim:
    """An axis to loop over. Two of equal length may be united, so that their loops fuse, unless one loop needs both."""

    def __init__(self, length: SymInt, loop: object, classes: UnionFind[Dim]) -> None:
        self.length, self._loops, self._classes = length, {loop}, classes

    @property
    def root(self) -> Dim:
        return self._classes.find(self)

    def unite(self, other: Dim) -> bool:
        small, large = sorted((self.root, other.root), key=lambda dim: len(dim._loops))
        if small is not large and small._loops.isdisjoint(large._loops):
            self._classes.merge(small, into=large)
            large._loops |= small._loops
        return small.root is large


type Dims = Sequence[Dim | None]  # None for an axis that broadcasts
type Space = frozenset[Dim]  # an iteration space


def space_of(dims: Iterable[Dim | None]) -> Space:
    return frozenset(dim.root for dim in dims if dim)


@dataclass(eq=False)
class Array:
    dtype: str
    shape: Sequence[SymInt]
    dims: Dims
    block: Block | None = field(default=None, kw_only=True)  # that makes it
    origin: Any = field(default=None, kw_only=True)  # the node that it comes from


@dataclass(eq=False)
class Argument(Array):
    position: int


@dataclass(eq=False)
class Table(Array):
    """A constant that is too large to be part of the code."""

    position: int
    bound: int = 0  # if it has integers, and none is negative: one more than the largest
    has_runs: bool = False


@dataclass(eq=False)
class Indirect(Array):
    """What a loop's body or a branch has allocated, in C order."""

    address: SymInt


@dataclass(eq=False)
class Literal(Array):
    data: bytes


@dataclass(eq=False)
class Integers(Array):
    values: tuple[SymInt, ...]  # in C order


@dataclass(eq=False)
class Computed(Array):
    """An elementwise op or, where `op` is a position, that output of its only operand."""

    op: ScalarOp | int
    operands: Sequence[Access]
    stage: int


@dataclass(eq=False)
class Assembled(Array):
    """The result of writes: a reduction, a join, increments, or what a loop or a routine fills in."""

    starts_as: Combine


@dataclass(frozen=True)
class Axis:
    """An axis of a view. Without moves, it repeats one element."""

    length: SymInt
    moves: Moves = ()
    is_whole: bool = False


@dataclass(frozen=True)
class View:
    array: Array
    starts: tuple[SymInt, ...]
    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, array: Array) -> View:
        axes = tuple(Axis(length, ((axis, 1),), is_whole=True) for axis, length in enumerate(array.shape))
        return cls(array, (0,) * len(axes), axes)

    @property
    def shape(self) -> list[SymInt]:
        return [axis.length for axis in self.axes]

    @property
    def dtype(self) -> str:
        return self.array.dtype


@dataclass(frozen=True, eq=False)
class Access:
    """A view inside a loop. Each of its axes runs along a dimension, or is looked up in an index array."""

    view: View
    dims: Dims
    is_local: bool  # whether the array is of the same block, without which their loops cannot fuse
    stage: int
    lookups: Sequence[tuple[Axis, Access, int]] = ()  # each with the site of its bounds check

    @property
    def array(self) -> Array:
        return self.view.array

    @property
    def whole_axes(self) -> Iterator[tuple[Dim, Dim]]:
        """The dimensions of the loop and of the array, for each axis that is read from end to end."""
        for axis, dim in zip(self.view.axes, self.dims, strict=True):
            if dim and axis.is_whole and self.is_local and (own := self.array.dims[axis.moves[0][0]]):
                yield dim, own

    @property
    def aligned(self) -> Space:
        """The dimensions along which position `i` of the loop touches only position `i` of the array."""
        return space_of(dim for dim, own in self.whole_axes if dim.root is own.root)

    def streams(self, space: Space) -> bool:
        """Whether a loop over this space can compute the element where it needs it."""
        array = self.array
        is_plain = isinstance(array, Computed) and self.is_local and self.stage == array.stage and not self.lookups
        return is_plain and self.aligned == space_of(array.dims) == space


@dataclass(eq=False)
class Write:
    """Writes with the same `combine` may come in any order, unless one `overwrites` what others have written."""

    dims: Dims
    target: Access
    value: Access
    combine: Combine
    overwrites: bool = False


@dataclass(eq=False)
class Task:
    """Work that is no loop nest, and so reads and writes whole arrays in memory."""

    reads: set[Array]
    writes: set[Array]


@dataclass(eq=False)
class LoopTask(Task):
    counter: Symbol
    count: SymInt
    body: Sequence[Block]
    until: SymInt
    n_taken: Symbol


@dataclass(eq=False)
class BranchTask(Task):
    condition: SymInt
    if_true: Sequence[Block]
    if_false: Sequence[Block]


@dataclass(eq=False)
class CallTask(Task):
    routine: str
    views: Sequence[View]
    numbers: Sequence[SymInt]


type Work = Computed | Write


@dataclass(eq=False)
class Block:
    """Work that is scheduled together. Its integers are all known, and checked, before any of it starts.

    A long block has several *stages*. They may share a tile loop, but not a loop nest.
    """

    prologue: list[Define | Check | tuple[Symbol, View]] = field(default_factory=list)
    work: list[Work | Task] = field(default_factory=list)
    arrays: list[Array] = field(default_factory=list)
    written: set[Array] = field(default_factory=set)
    exported: set[Array] = field(default_factory=set)  # which something else reads, from memory
    equal: UnionFind[SymInt] = field(default_factory=UnionFind)


def operands_of(work: Work) -> Sequence[Access]:
    return work.operands if isinstance(work, Computed) else [work.value]


def indices_of(work: Work) -> list[Access]:
    accesses = work.operands if isinstance(work, Computed) else [work.target]
    return [index for access in accesses for _, index, _ in access.lookups]
