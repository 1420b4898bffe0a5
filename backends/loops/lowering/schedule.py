"""Order a region's work into loop nests, and group the nests into tile loops."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import pairwise
from operator import or_

from ofg.backends.loops.ir.dataflow import (
    Access,
    Array,
    Computed,
    Dim,
    Space,
    Work,
    Write,
    indices_of,
    operands_of,
    space_of,
)
from ofg.backends.loops.ir.op_traits import CHEAP
from ofg.backends.loops.ir.tuning import Tuning
from ofg.backends.loops.lowering.translate import Translation


@dataclass(eq=False)
class PendingNest:
    """A loop nest that is being scheduled. Whatever it reads and does not compute, it loads."""

    space: Space
    writes: list[Write]
    computed: set[Computed] = field(default_factory=set)

    def holds(self, access: Access) -> bool:
        return access.array in self.computed and access.streams(self.space)

    @property
    def reads(self) -> Iterator[Access]:
        works: list[Work] = [*self.computed, *self.writes]
        for work in works:
            yield from indices_of(work)
            yield from (access for access in operands_of(work) if not self.holds(access))


class Schedule:
    def __init__(self, translation: Translation, results: Sequence[Array], tuning: Tuning) -> None:
        self._tuning = tuning
        self._translation, self._work = translation, translation.work
        self._unite_dims()
        # Leading axes come first: those with the most axes after them in any loop.
        depths: dict[Dim, int] = {}
        for loop in ([dim.root for dim in work.dims if dim] for work in self._work):
            depths |= {dim: max(depths.get(dim, 0), len(loop) - axis) for axis, dim in enumerate(loop)}
        self.order = {dim: position for position, dim in enumerate(sorted(depths, key=lambda dim: -depths[dim]))}

        self._stored = set(results)
        for work in self._work:
            self._stored.update(index.array for index in indices_of(work))
            self._stored.update(a.array for a in operands_of(work) if not a.streams(space_of(work.dims)))
        self.nests = list(self._order_writes())
        self._homes: dict[Computed, PendingNest] = {}
        self._costs: dict[Computed, tuple[int, frozenset[Array]]] = {}
        for work in self._work:
            if isinstance(work, Computed):
                self._estimate(work)
        for nest in self.nests:
            self._pull_values(nest)
        self.tile_loops = _TileLoops(self.nests, self.order).merged()

    def _unite_dims(self) -> None:
        # First fuse producers with their consumers, and then any other loops of equal length.
        for work in self._work:
            for access in [*operands_of(work), *indices_of(work), *([work.target] if isinstance(work, Write) else [])]:
                for dim, own in access.whole_axes:
                    dim.unite(own)
        by_length: dict[int, list[Dim]] = defaultdict(list)
        for dim in (dim for work in self._work for dim in work.dims if dim):
            others = by_length[self._translation.sizes.canonical(dim.length)]
            if not any(dim.root is other.root for other in others) and not any(map(dim.unite, others)):
                others.append(dim)

    def _store(self, array: Computed) -> Write:
        itself = Access(self._translation.whole(array), array.dims)
        return Write(array.dims, itself, itself, "set")

    def _order_writes(self) -> Iterator[PendingNest]:
        """List scheduling: a nest takes every ready write of its space, and the critical path goes first."""
        writes: list[Write] = []
        waits: list[int] = []  # for each write, a bit for each one that must be complete first
        needs: dict[Array, int] = {}
        written_by: dict[Array, int] = defaultdict(int)
        for work in self._work:
            space = space_of(work.dims)
            masks = [(needs if a.streams(space) else written_by)[a.array] for a in operands_of(work)]
            mask = reduce(or_, [*masks, *(written_by[index.array] for index in indices_of(work))])
            if isinstance(work, Computed):
                needs[work] = mask
            if isinstance(work, Write) or work in self._stored:
                write = work if isinstance(work, Write) else self._store(work)
                written_by[write.target.array] |= 1 << len(writes)
                writes.append(write)
                waits.append(mask)
        heights = [0] * len(writes)
        for later in reversed(range(len(writes))):
            for earlier in (i for i in range(later) if waits[later] >> i & 1):
                heights[earlier] = max(heights[earlier], heights[later] + 1)

        spaces, pending, done = [space_of(write.dims) for write in writes], list(range(len(writes))), 0
        while pending:
            ready = [i for i in pending if not waits[i] & ~done]
            space = spaces[min(ready, key=lambda i: (bool(spaces[i]), -heights[i], len(spaces[i])))]
            taken = [i for i in ready if spaces[i] == space]
            done |= sum(1 << i for i in taken)
            pending = [i for i in pending if not done >> i & 1]
            yield PendingNest(space, [writes[i] for i in taken])

    def _estimate(self, array: Computed) -> None:
        """Record what the value costs to compute again, if that is no more than keeping it would."""
        if type(array.op) not in CHEAP or indices_of(array) or array in self._stored:
            return
        space, n_ops, loads = space_of(array.dims), 1, frozenset[Array]()
        for access in array.operands:
            if isinstance(access.array, Computed) and access.array in self._costs:
                n_ops, loads = n_ops + self._costs[access.array][0], loads | self._costs[access.array][1]
            elif (
                space_of(d for d, axis in zip(access.dims, access.view.axes, strict=True) if axis.source is not None)
                == space
            ):
                loads |= {access.array}
        if n_ops <= self._tuning.max_recomputed_ops and len(loads) <= self._tuning.max_recomputed_loads:
            self._costs[array] = n_ops, loads

    def _pull_values(self, nest: PendingNest) -> None:
        """Compute in this nest what its writes need, unless an earlier nest has it and can store it."""
        stack = [write.value for write in nest.writes]
        while stack:
            array = (access := stack.pop()).array
            if not isinstance(array, Computed) or array in nest.computed or not access.streams(nest.space):
                continue
            # A value's home is the first nest that computes it. An op's several outputs share one.
            source = array.operands[0].array if isinstance(array.op, int) else array
            assert isinstance(source, Computed)
            home = self._homes.setdefault(source, nest) if source is array else self._homes.get(source, nest)
            if home is nest or array in self._costs:
                nest.computed.add(array)
                stack.extend(array.operands)
            elif array not in self._stored:
                self._stored.add(array)
                home.computed.add(array)
                home.writes.append(self._store(array))


@dataclass(eq=False)
class _Tiling:
    """Nests that share a tile loop, and the nests that they depend on. Both masks have a bit for each nest."""

    tiled: Space
    members: int
    upstream: int


class _TileLoops:
    def __init__(self, nests: Sequence[PendingNest], order: dict[Dim, int]) -> None:
        self._nests, self._order = nests, order
        writers: dict[Array, list[tuple[int, Space]]] = defaultdict(list)
        for position, nest in enumerate(nests):
            for write in nest.writes:
                writers[write.target.array].append((position, write.target.aligned))
        # For a writer and a reader, the dimensions along which a tile needs only the same tile.
        self._shared: dict[tuple[int, int], Space] = {}
        self._groups: list[_Tiling] = []
        for reader, nest in enumerate(nests):
            upstream = 0
            for access in nest.reads:
                for writer, aligned in writers[access.array]:
                    self._shared[writer, reader] = (
                        self._shared.get((writer, reader), aligned) & aligned & access.aligned
                    )
                    upstream |= 1 << writer | self._groups[writer].upstream
            self._groups.append(_Tiling(nest.space, 1 << reader, upstream))

    def merged(self) -> list[tuple[Space, list[PendingNest]]]:
        # Nests over the same space gain the most from sharing tiles, so those are merged first, from the largest.
        by_space: dict[Space, list[int]] = defaultdict(list)
        for position, nest in enumerate(self._nests):
            by_space[nest.space].append(position)
        for space in sorted(by_space, key=len, reverse=True):
            for pair in pairwise(by_space[space]):
                self._merge(*pair, may_drop_rows=True)
        for pair in sorted(self._shared, key=lambda pair: (-len(self._shared[pair]), pair)):
            self._merge(*pair, may_drop_rows=False)
        groups = sorted(dict.fromkeys(self._groups), key=lambda group: (group.upstream & ~group.members).bit_count())
        return [(g.tiled, [nest for i, nest in enumerate(self._nests) if g.members >> i & 1]) for g in groups]

    def _merge(self, first: int, second: int, may_drop_rows: bool) -> None:
        ends = self._groups[first], self._groups[second]
        if ends[0] is ends[1] or not ends[0].tiled & ends[1].tiled:
            return
        members, upstream = ends[0].members | ends[1].members, ends[0].upstream | ends[1].upstream
        between = [g for g in self._groups if g.members & upstream and g.upstream & members]
        parts = {*ends, *between}
        members = sum(part.members for part in parts)
        inner = [dims for (writer, reader), dims in self._shared.items() if members >> writer & members >> reader & 1]
        tiled = frozenset.intersection(*(part.tiled for part in parts), *inner)
        rows = min(ends[0].tiled | ends[1].tiled, key=self._order.__getitem__)
        if not tiled or not (may_drop_rows or rows in tiled):
            return
        whole = _Tiling(tiled, members, upstream)
        self._groups = [whole if group in parts else group for group in self._groups]
        for group in self._groups:
            if group.upstream & members:
                group.upstream |= members | upstream
