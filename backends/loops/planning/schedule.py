"""Order a block's work into loop nests and tasks, and group the nests into tile loops."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import pairwise
from math import inf, prod
from operator import or_
from typing import Any

from ofg.backends.loops.ir.dataflow import (
    Access,
    Array,
    Block,
    Computed,
    Dim,
    Space,
    Task,
    View,
    Work,
    Write,
    indices_of,
    operands_of,
    space_of,
)
from ofg.backends.loops.ir.op_traits import CHEAP, weight_of
from ofg.backends.loops.ir.tuning import Tuning


@dataclass(eq=False)
class PendingNest:
    """A loop nest that is being scheduled, or else a task. Whatever it reads and does not compute, it loads."""

    space: Space
    writes: list[Write]
    task: Task | None = None
    computed: set[Computed] = field(default_factory=set)
    follows: set[int] = field(default_factory=set)  # the nests whose reads or writes it must not overtake
    is_unrolled: bool = False

    def holds(self, access: Access) -> bool:
        return access.array in self.computed and access.streams(self.space)

    @property
    def reads(self) -> Iterator[Access]:
        works: list[Work] = [*self.computed, *self.writes]
        for work in works:
            yield from indices_of(work)
            yield from (access for access in operands_of(work) if not self.holds(access))


def _is_scattered(access: Access) -> bool:
    """Whether unrolled code moves its elements one by one."""
    moves, along_memory = [axis.moves for axis in access.view.axes if axis.moves], ((len(access.array.shape) - 1, 1),)
    return bool(access.lookups) or (bool(moves) and along_memory not in moves)


def _bits(mask: int) -> Iterator[int]:
    while mask:
        yield (position := mask.bit_length() - 1)
        mask ^= 1 << position


class Schedule:
    def __init__(self, block: Block, tuning: Tuning, is_repeated: bool) -> None:
        self._block, self._tuning, self._is_repeated = block, tuning, is_repeated
        self._work = [work for work in block.work if not isinstance(work, Task)]
        self._unite_dims()
        # Leading axes come first: those with the most axes after them in any loop.
        depths: dict[Dim, int] = {}
        for loop in ([dim.root for dim in work.dims if dim] for work in self._work):
            depths |= {dim: max(depths.get(dim, 0), len(loop) - axis) for axis, dim in enumerate(loop)}
        self.order = {dim: position for position, dim in enumerate(sorted(depths, key=lambda dim: -depths[dim]))}

        self._stored = self._must_store()
        self.nests = self._order_writes()
        self._homes: dict[Computed, PendingNest] = {}
        self._costs: dict[Computed, tuple[int, frozenset[Array]]] = {}
        for work in self._work:
            if isinstance(work, Computed):
                self._estimate(work)
        for nest in self.nests:
            self._pull_values(nest)
        for nest in self.nests:
            nest.is_unrolled = nest.task is None and self._is_worth_unrolling(nest)
        self.tile_loops = _TileLoops(self.nests, self.order).merged()

    def _size(self, space: Space) -> float:
        lengths: list[Any] = [self._block.equal.find(dim.length) for dim in space]
        return prod(lengths) if all(isinstance(length, int) for length in lengths) else inf

    def _is_worth_unrolling(self, nest: PendingNest) -> bool:
        """Starting a tiled nest costs more than a little work, and it has as much code as `unrolled_ops`."""
        size, tuning = self._size(nest.space), self._tuning
        weight = len(nest.writes) + sum(weight_of(array.op, tuning) for array in nest.computed)
        if not self._is_repeated:  # where saving a few nanoseconds cannot repay seconds of compiling
            weight += tuning.shuffle_ops * sum(map(_is_scattered, [*nest.reads, *(w.target for w in nest.writes)]))
        return size <= tuning.always_unrolled or (size <= tuning.unrolled_size and size * weight <= tuning.unrolled_ops)

    def _unite_dims(self) -> None:
        # First fuse producers with their consumers, and then any other loops of equal length.
        for work in self._work:
            for access in [*operands_of(work), *indices_of(work), *([work.target] if isinstance(work, Write) else [])]:
                for dim, own in access.whole_axes:
                    dim.unite(own)
        by_length: dict[Any, list[Dim]] = defaultdict(list)
        # Unrolled nests gain nothing by it, and are better off each with its own order of lanes.
        loops = [work for work in self._work if self._size(space_of(work.dims)) > self._tuning.unrolled_size]
        for dim in (dim for work in loops for dim in work.dims if dim):
            others = by_length[self._block.equal.find(dim.length)]
            if not any(dim.root is other.root for other in others) and not any(map(dim.unite, others)):
                others.append(dim)

    def _must_store(self) -> set[Array]:
        """What is read from memory, and what cannot be put off because an operand is about to be overwritten."""
        stored, overwritten = set(self._block.exported), set[Array]()
        for work in reversed(self._block.work):
            if isinstance(work, Task):
                overwritten |= work.writes
                continue
            stored.update(index.array for index in indices_of(work))
            stored.update(a.array for a in operands_of(work) if not a.streams(space_of(work.dims)))
            if isinstance(work, Write):
                overwritten.add(work.target.array)
            elif any(access.array in overwritten for access in [*work.operands, *indices_of(work)]):
                stored.add(work)
        # An op's several outputs are kept one by one.
        together = {array for array in stored if not array.dtype}
        return stored - together | {
            w for w in self._work if isinstance(w, Computed) and w.operands[0].array in together
        }

    def _store(self, array: Computed) -> Write:
        itself = Access(View.of(array), array.dims, is_local=True, stage=array.stage)
        return Write(array.dims, itself, itself, "set")

    def _dependences(self) -> tuple[list[Write | Task], list[int], list[int]]:
        """The writes and tasks. For each, a bit for each one that it needs, and for each that it must not overtake."""
        units, inputs, hazards = list[Write | Task](), list[int](), list[int]()
        needs: dict[Array, int] = {}
        written_by, read_by, settled = (defaultdict[Array, int](int) for _ in range(3))
        combines: dict[Array, str | None] = {}
        for work in self._block.work:
            if isinstance(work, Task):
                reads, masks = work.reads, [written_by[array] for array in work.reads]
            else:
                space, indices = space_of(work.dims), [index.array for index in indices_of(work)]
                masks = [(needs if a.streams(space) else written_by)[a.array] for a in operands_of(work)]
                masks += map(written_by.__getitem__, indices)
                reads = {*indices, *(access.array for access in operands_of(work))}
            mask = reduce(or_, masks, 0)
            if isinstance(work, Computed):
                needs[work] = mask
                if isinstance(work.op, int):
                    source: Any = work.operands[0].array
                    reads = {access.array for access in source.operands}
                if work not in self._stored:
                    continue
                work = self._store(work)
            bit, hazard = 1 << len(units), 0
            combine = work.combine if isinstance(work, Write) else None
            for array in [work.target.array] if isinstance(work, Write) else work.writes:
                if isinstance(work, Task) or work.overwrites or combines.get(array) != combine:
                    settled[array] = written_by[array]
                hazard |= settled[array] | read_by[array]
                written_by[array] |= bit
                combines[array] = combine
            for array in reads:
                read_by[array] |= bit
            units.append(work)
            inputs.append(mask)
            hazards.append(hazard)
        return units, inputs, hazards

    def _order_writes(self) -> list[PendingNest]:
        """List scheduling: a nest takes every ready write of its space and stage, and the critical path goes first."""
        units, inputs, hazards = self._dependences()
        waits, heights = list(map(or_, inputs, hazards, strict=True)), [0] * len(units)
        for later in reversed(range(len(units))):
            for earlier in _bits(waits[later]):
                heights[earlier] = max(heights[earlier], heights[later] + 1)

        spaces = [space_of(unit.dims if isinstance(unit, Write) else ()) for unit in units]
        kinds = [(space, isinstance(u, Write) and u.value.stage) for space, u in zip(spaces, units, strict=True)]
        pending, done, nests, homes = list(range(len(units))), 0, list[PendingNest](), dict[int, int]()
        while pending:
            ready = [i for i in pending if not waits[i] & ~done]
            first = min(ready, key=lambda i: (bool(spaces[i]), -heights[i], len(spaces[i])))
            if isinstance(task := units[first], Task):
                taken, nest = [first], PendingNest(spaces[first], [], task)
            else:
                writes = {i: w for i in ready if kinds[i] == kinds[first] and isinstance(w := units[i], Write)}
                taken, nest = list(writes), PendingNest(spaces[first], list(writes.values()))
            nest.follows = {homes[earlier] for i in taken for earlier in _bits(hazards[i])}
            homes |= dict.fromkeys(taken, len(nests))
            nests.append(nest)
            done |= sum(1 << i for i in taken)
            pending = [i for i in pending if not done >> i & 1]
        return nests

    def _estimate(self, array: Computed) -> None:
        """Record what the value costs to compute again, if that is no more than keeping it would."""
        if type(array.op) not in CHEAP or indices_of(array) or array in self._stored:
            return
        space, n_ops, loads = space_of(array.dims), 1, frozenset[Array]()
        for access in array.operands:
            if isinstance(access.array, Computed) and access.array in self._costs:
                n_ops, loads = n_ops + self._costs[access.array][0], loads | self._costs[access.array][1]
            elif space_of(d for d, axis in zip(access.dims, access.view.axes, strict=True) if axis.moves) == space:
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
        # For a nest and a later one that depends on it, the dimensions along which a tile needs only the same tile.
        self._shared: dict[tuple[int, int], Space] = {}
        self._groups: list[_Tiling] = []
        for position, nest in enumerate(nests):
            reads = [(access.array, access.aligned) for access in nest.reads]
            reads += [(array, frozenset()) for array in (nest.task.reads if nest.task else ())]
            shared = dict.fromkeys(nest.follows, frozenset[Dim]())
            for array, along in reads:
                for writer, aligned in writers[array]:
                    shared[writer] = shared.get(writer, aligned) & aligned & along
            self._shared |= {(earlier, position): dims for earlier, dims in shared.items()}
            upstream = reduce(or_, (1 << earlier | self._groups[earlier].upstream for earlier in shared), 0)
            self._groups.append(_Tiling(frozenset() if nest.is_unrolled else nest.space, 1 << position, upstream))
            for write in nest.writes:
                writers[write.target.array].append((position, write.target.aligned))
            for array in nest.task.writes if nest.task else ():
                writers[array].append((position, frozenset()))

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
        return [(g.tiled, [self._nests[i] for i in sorted(_bits(g.members))]) for g in groups]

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
