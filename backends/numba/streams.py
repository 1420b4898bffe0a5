"""How a sweep reads and writes one operand along a run of its last axis.

The body of a loop only ever loads and stores whole vectors. An operand that is not contiguous along the run
goes through a scratch buffer, which is packed before the body and unpacked after it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ofg.backends.numba import transfers
from ofg.backends.numba.combining import COMBINE, across_lanes, compensated_sum, identity
from ofg.backends.numba.machine import Int, Integer, Variable
from ofg.backends.numba.plan import Combine, Lookup, Operand, Problem
from ofg.backends.numba.vectors import Lanes, Slot, Vector


@dataclass(frozen=True)
class Indexing:
    """An index operand, and the axis that it picks from."""

    indices: "Run"
    stride: Integer
    length: Integer


@dataclass(frozen=True)
class Run:
    """Elements at a fixed stride from an address, each moved on by its indices, if it has any."""

    lanes: Lanes
    dtype: np.dtype
    address: Integer
    stride: Integer
    lookups: Sequence[Indexing]
    stop_unless_zero: Callable[[Integer], None]

    def element(self, i: Integer) -> Integer:
        code, address = self.lanes.code, self.address + i * self.stride
        for lookup in self.lookups:
            given = self.lanes.on(code, 1).load(lookup.indices.element(i), lookup.indices.dtype).as_int()
            index = Variable(code, given)
            with code.when(given.is_outside(lookup.length), likely=False):
                index.set(given + lookup.length)
                self.stop_unless_zero(code.select(index.get().is_outside(lookup.length), Problem.INDEX.status, 0))
            address = address + index.get() * lookup.stride
        return address

    @contextmanager
    def by_element(self, n: Integer, whole: Callable[[Integer], None]) -> Iterator[tuple[Int, Integer]]:
        """Loop over positions and addresses, or, where no index changes along the run, call `whole` on the first."""
        code = self.lanes.code
        fixed = reduce(lambda a, b: a & b, (code.int(lookup.indices.stride) == 0 for lookup in self.lookups))
        with code.either(fixed) as (once, each):
            with once:
                whole(self.element(0))
            with each, code.loop(n) as i:
                yield i, self.element(i)

    def is_dense(self, n: Integer) -> Int:
        return (self.lanes.code.int(self.stride) == self.dtype.itemsize) & (n >= self.lanes.width)


def runs_of(
    operands: Sequence[Operand],
    lanes: Lanes,
    places: Sequence[tuple[np.dtype, Integer, Integer]],
    axis_of: Callable[[Operand, Lookup], tuple[Integer, Integer]],
    stop_unless_zero: Callable[[Integer], None],
) -> list[Run]:
    """`places` has each operand's dtype, address and stride. `axis_of` gives a looked-up axis's stride and length."""
    runs: list[Run] = []
    for operand, place in zip(operands, places, strict=True):
        picks = [Indexing(runs[lookup.index], *axis_of(operand, lookup)) for lookup in operand.lookups]
        runs.append(Run(lanes, *place, picks, stop_unless_zero))
    return runs


class Reader:
    def __init__(self, run: Run, n: Integer, capacity: int, may_broadcast: bool) -> None:
        lanes, code, dtype, size = run.lanes, run.lanes.code, run.dtype, run.dtype.itemsize
        self._run, buffer, single = run, code.scratch.take(capacity * size), lanes.on(code, 1)
        self._mask: Integer | None = None
        if run.lookups:
            source = Variable(code, buffer)

            def whole_row(first: Integer) -> None:
                source.set(code.select(run.is_dense(n), first, buffer))
                with code.when(~run.is_dense(n)):
                    transfers.pack(lanes, dtype, buffer, first, run.stride, n)

            with run.by_element(n, whole_row) as (i, at):
                single.load(at, dtype).store(buffer + i * size)
            with code.loop(lanes.width, start=n) as i:
                single.load(buffer, dtype).store(buffer + i * size)
            self.address: Integer = source.get()
            return
        is_dense = is_ready = run.is_dense(n)
        if may_broadcast:  # then one vector is enough, and every position is masked to zero
            repeats = code.int(run.stride) == 0
            lanes.splat(single.load(run.address, dtype)).store(buffer)
            self._mask, is_ready = code.select(repeats, 0, -1), is_dense | repeats
        with code.when(~is_ready):
            transfers.pack(lanes, dtype, buffer, run.address, run.stride, n)
        self.address = code.select(is_dense, run.address, buffer)

    def load(self, position: Integer) -> Vector:
        position = position if self._mask is None else position & self._mask
        return self._run.lanes.load(self.address + position * self._run.dtype.itemsize, self._run.dtype)


class Writer:
    """Stores vectors straight into a dense target that is merely set, and otherwise combines them in afterwards."""

    def __init__(self, run: Run, n: Integer, capacity: int, combine: Combine) -> None:
        code = run.lanes.code
        self._run, self._n, self._combine = run, n, combine
        self._buffer = code.scratch.take(capacity * run.dtype.itemsize)
        self._is_direct = run.is_dense(n) if combine == "set" and not run.lookups else code.int(False)
        self._address = code.select(self._is_direct, run.address, self._buffer)

    def store(self, position: Integer, vector: Vector) -> None:
        vector.astype(self._run.dtype).store(self._address + position * self._run.dtype.itemsize)

    def finish(self) -> None:
        run, lanes, dtype, combine = self._run, self._run.lanes, self._run.dtype, self._combine

        def unpack(first: Integer) -> None:
            transfers.unpack(lanes, dtype, combine, first, run.stride, self._buffer, self._n)

        if not run.lookups:
            with lanes.code.when(~self._is_direct):
                unpack(run.address)
            return
        single = lanes.on(lanes.code, 1)
        with run.by_element(self._n, unpack) as (i, at):
            COMBINE[combine](single.load(at, dtype), single.load(self._buffer + i * dtype.itemsize, dtype)).store(at)


class Accumulator:
    """Reduces in a register where the run is along a reduced axis, and in memory where it is across them.

    `state` is two cells that outlast the run: where the last sum went, and what its rounding lost. With that
    put back, the error of a long sum does not grow with its length.
    """

    def __init__(self, run: Run, n: Integer, capacity: int, combine: Combine, state: Integer) -> None:
        lanes, code = run.lanes, run.lanes.code
        self._run, self._n, self._combine, self._state = run, n, combine, state
        # One register, however many a vector has. Folding the terms down to that takes no more operations.
        width = min(lanes.width, lanes.target.register_bytes // run.dtype.itemsize)
        self._partial = Slot(lanes.on(code, width).constant(identity(combine, run.dtype), run.dtype))
        self._is_total = type(run.stride) is int
        if not self._is_total:
            self._in_register, self._buffer = (
                code.int(run.stride) == 0,
                code.scratch.take(capacity * run.dtype.itemsize),
            )
            self._is_packed = ~(self._in_register | run.is_dense(n))
            self._address = code.select(self._is_packed, self._buffer, run.address)
            with code.when(self._is_packed, likely=False):
                transfers.pack(lanes, run.dtype, self._buffer, run.address, run.stride, n)

    def add(self, position: Integer, terms: Vector) -> None:
        run, combine = self._run, COMBINE[self._combine]

        def in_memory() -> None:
            address = self._address + position * run.dtype.itemsize
            combine(run.lanes.load(address, run.dtype), terms).store(address)

        def in_register() -> None:
            partial = self._partial.get()
            self._partial.set(combine(partial, across_lanes(self._combine, terms, partial.lanes.width)))

        self._either(in_register, in_memory)

    def collapse(self) -> None:
        """This comes before any call, across which the vector could not stay in registers."""
        self._collapsed = across_lanes(self._combine, self._partial.get())

    def finish(self) -> None:
        run = self._run

        def in_memory() -> None:
            with run.lanes.code.when(self._is_packed, likely=False):
                transfers.unpack(run.lanes, run.dtype, "set", run.address, run.stride, self._buffer, self._n)

        self._either(self._add_partial, in_memory)

    def _either(self, in_register: Callable[[], None], in_memory: Callable[[], None]) -> None:
        if self._is_total:
            return in_register()
        with self._run.lanes.code.either(self._in_register) as (then, otherwise):
            with then:
                in_register()
            with otherwise:
                in_memory()

    def _add_partial(self) -> None:
        run, code = self._run, self._run.lanes.code
        single = run.lanes.on(code, 1)
        before, partial = single.load(run.address, run.dtype), self._collapsed
        if (self._combine, run.dtype) != ("add", np.float64):
            return COMBINE[self._combine](before, partial).store(run.address)
        with code.either(code.read(self._state) == run.address) as (again, first):
            with again:
                total, lost = compensated_sum(before, partial + single.load(self._state + 8, run.dtype))
                total.store(run.address)
                lost.store(self._state + 8)
            with first:
                (before + partial).store(run.address)
                code.write(self._state, 0, run.address, 0)
