"""A region as arrays, and how each reads or writes the others. Nothing is ordered or placed in memory yet."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from pytensor.scalar.basic import ScalarOp

from ofg.backends.loops.ir.plan import Combine, SymInt
from ofg.graph.equivalence import UnionFind


class Dim:
    """An axis to loop over. Two of equal length may be united, so that their loops fuse, unless one loop needs both."""

    def __init__(self, length: SymInt, loop: object, classes: "UnionFind[Dim]") -> None:
        self.length, self._loops, self._classes = length, {loop}, classes

    @property
    def root(self) -> "Dim":
        return self._classes.find(self)

    def unite(self, other: "Dim") -> bool:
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


@dataclass(eq=False)
class Argument(Array):
    position: int


@dataclass(eq=False)
class Literal(Array):
    data: bytes


@dataclass(eq=False)
class Count(Array):
    number: SymInt


@dataclass(eq=False)
class Computed(Array):
    """An elementwise op or, where `op` is a position, that output of its only operand."""

    op: ScalarOp | int
    operands: Sequence["Access"]


@dataclass(eq=False)
class Assembled(Array):
    """The result of writes, in any order: a reduction, a join, or increments of zeros."""

    starts_as: Combine
    writes: list["Write"] = field(default_factory=list)


@dataclass(frozen=True)
class Axis:
    """An axis of a view. Without a source, it repeats one element."""

    length: SymInt
    source: int | None = None
    step: int = 1
    is_whole: bool = False


@dataclass(frozen=True)
class View:
    array: Array
    starts: tuple[SymInt, ...]
    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, array: Array, zero: SymInt) -> "View":
        axes = tuple(Axis(length, axis, is_whole=True) for axis, length in enumerate(array.shape))
        return cls(array, (zero,) * len(axes), axes)

    @property
    def shape(self) -> list[SymInt]:
        return [axis.length for axis in self.axes]


@dataclass(frozen=True, eq=False)
class Access:
    """A view inside a loop. Each of its axes runs along a dimension, or is looked up in an index array."""

    view: View
    dims: Dims
    lookups: Sequence[tuple[Axis, "Access"]] = ()

    @property
    def array(self) -> Array:
        return self.view.array

    @property
    def whole_axes(self) -> Iterator[tuple[Dim, Dim]]:
        """The dimensions of the loop and of the array, for each axis that is read from end to end."""
        for axis, dim in zip(self.view.axes, self.dims, strict=True):
            if dim and axis.is_whole and axis.source is not None and (own := self.array.dims[axis.source]):
                yield dim, own

    @property
    def aligned(self) -> Space:
        """The dimensions along which position `i` of the loop touches only position `i` of the array."""
        return space_of(dim for dim, own in self.whole_axes if dim.root is own.root)

    def streams(self, space: Space) -> bool:
        """Whether a loop over this space can compute the element where it needs it."""
        array = self.array
        return isinstance(array, Computed) and not self.lookups and self.aligned == space_of(array.dims) == space


@dataclass(eq=False)
class Write:
    dims: Dims
    target: Access
    value: Access
    combine: Combine


type Work = Computed | Write


def operands_of(work: Work) -> Sequence[Access]:
    return work.operands if isinstance(work, Computed) else [work.value]


def indices_of(work: Work) -> list[Access]:
    accesses = work.operands if isinstance(work, Computed) else [work.target]
    return [index for access in accesses for _, index in access.lookups]
