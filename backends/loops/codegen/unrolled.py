"""Emit a small loop nest without loops: all of its iterations side by side, in the lanes of a few vectors."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from ofg.backends.loops.codegen.arithmetic import Arithmetic
from ofg.backends.loops.codegen.context import KernelContext
from ofg.backends.loops.codegen.memory import Placed, c_strides
from ofg.backends.loops.codegen.reductions import COMBINE
from ofg.backends.loops.codegen.registers import Element, elements_of, gather, packed, power_of_two
from ofg.backends.loops.ir.plan import Load, LoopNest, Operand, Storage, Store
from ofg.backends.loops.simd.builder import Integer, dot
from ofg.backends.loops.simd.vectors import Vector, where

type Place = tuple[tuple[int, ...], int]  # indices along the dimensions whose strides are not constant, and an offset

_IN_REGISTERS = (Storage.REGISTERS, Storage.INTEGERS)


class UnrolledNest:
    """A *point* is one iteration, by its position in the order that they are laid out in."""

    def __init__(self, kernel: KernelContext, nest: LoopNest) -> None:
        self._kernel, self._nest = kernel, nest
        self._plan, self._registers, self._wide = kernel.plan, kernel.registers, kernel.registers.wide
        extents: list[Any] = [kernel.plan.extents[dim] for dim in nest.dims]
        self._extents = [max(extent, 0) for extent in extents]
        self._loaded: dict[int, list[Element]] = {}

    def emit(self) -> None:
        if not (size := prod(self._extents)):
            return
        # Reduced dimensions go first, and the others as in the target. A sum then adds whole vectors.
        target = max(
            (self._nest.operands[store.operand] for store in self._nest.stores), key=lambda o: o.along.count(())
        )
        order = sorted(range(len(self._extents)), key=lambda dim: [source for source, _ in target.along[dim]])
        order = list(range(len(order))) if target.lookups else order
        points = np.indices([self._extents[dim] for dim in order]).reshape(len(order), size)
        self._points = points[np.argsort(order).astype(int)].T
        row = prod(n for n, moves in zip(self._extents, target.along, strict=True) if moves)
        self._is_plain = self._nest.is_cheap
        if self._is_plain and 1 < row < size:  # a vector for each row, so that the sum takes no shuffles
            self._wide = self._wide.on(self._wide.code, min(self._wide.width, power_of_two(row)))
        if self._is_plain and size <= self._wide.target.tuning.scalar_size and self._reads_single_numbers():
            self._wide = self._wide.on(self._wide.code, 1)
        slots = self._padded([range(start, start + row) for start in range(0, size, row)])

        values = [dict[int, Element]() for _ in self._nest.stores]
        for start in range(0, len(slots), self._wide.width):
            chunk = slots[start : start + self._wide.width]
            results = self._compute([*chunk, *[None] * (power_of_two(len(chunk)) - len(chunk))])
            for store, found in zip(self._nest.stores, values, strict=True):
                vector = results[store.step].astype(self._dtype(self._nest.operands[store.operand]))
                found |= {point: (vector, lane) for lane, point in enumerate(chunk) if point is not None}
        for store, found in zip(self._nest.stores, values, strict=True):
            self._store(store, [found[point] for point in range(size)])

    def _reads_single_numbers(self) -> bool:
        """Whether an operand was stacked from scalars. Packing those, and unpacking the result, lengthens a step."""
        loaded = (step.action.operand for step in self._nest.steps if isinstance(step.action, Load))
        held = (self._load(i) for i in loaded if self._is_in_registers(self._nest.operands[i]))
        return any(len(set(elements)) > 1 and all(v.lanes.width == 1 for v, _ in elements) for elements in held)

    def _padded[T](self, rows: Sequence[Sequence[T]]) -> list[T | None]:
        """One after another, so that none lies across two vectors unless it must."""
        n, width = len(rows[0]), self._wide.width
        padding = [None] * (power_of_two(n) - n if n < width else -n % width if len(rows) > 1 else 0)
        return [item for row in rows for item in [*row, *padding]]

    def _compute(self, points: Sequence[int | None]) -> list[Vector]:
        # A spare lane could send a function down its rare path, or keep a loop running, so it repeats a real one.
        if not self._is_plain:
            points = [
                max(p or 0 for p in points[: lane + 1]) if point is None else point for lane, point in enumerate(points)
            ]

        def load(operand: int) -> Vector:
            elements = self._load(operand)
            return gather([None if point is None else elements[point] for point in points])

        kernel, lanes = self._kernel, self._wide.on(self._wide.code, len(points))
        steps = Arithmetic(
            self._nest, lanes, kernel.frame, kernel.frame_address, kernel.stop_unless_zero, kernel.calls_functions
        )
        return steps.emit(load, len(points), {})

    def _dtype(self, operand: Operand) -> np.dtype:
        return np.dtype(self._plan.buffers[operand.buffer].dtype)

    def _places(self, operand: Operand) -> tuple[list[Place], Callable[[Place], Any]]:
        """Where each point's element is, and how to get a place's address. In registers, that counts elements."""
        if self._is_in_registers(operand):
            memory = Placed(0, c_strides(1, list(map(self._kernel.number, self._plan.buffers[operand.buffer].shape))))
        else:
            self._kernel.blocks.spell_out([operand.buffer])
            memory = self._kernel.memory[operand.buffer]
        own = memory.strides
        first = memory.address + dot(list(map(self._kernel.number, operand.starts)), own)
        strides = [self._kernel.stride(own, moves) for moves in operand.along]
        varying = [dim for dim, stride in enumerate(strides) if not isinstance(stride, int)]
        offsets = self._points @ np.array([stride if isinstance(stride, int) else 0 for stride in strides], "int64")
        places = list(zip(map(tuple, self._points[:, varying].tolist()), offsets.tolist(), strict=True))
        return places, lambda place: first + dot(place[0], [strides[dim] for dim in varying]) + place[1]

    def _is_in_registers(self, operand: Operand) -> bool:
        return self._plan.buffers[operand.buffer].storage in _IN_REGISTERS and operand.is_fixed

    def _looked_up(self, operand: Operand) -> list[Integer]:
        """Each point's address, once its indices are checked."""
        places, address_of = self._places(operand)
        addresses, own = list(map(address_of, places)), self._kernel.memory[operand.buffer].strides
        for lookup in operand.lookups:
            length, stride = self._kernel.number(lookup.length), self._kernel.stride(own, lookup.moves)
            indices = self._load(lookup.index)
            distinct, checked = list(dict.fromkeys(indices)), []
            for given in packed(
                [*distinct, *distinct[-1:] * (power_of_two(len(distinct)) - len(distinct))], self._wide.width
            ):
                index, lengths = given.astype("int64"), given.lanes.of_int(length, "int64")
                checked.append(index := index + where(index < 0, lengths, 0) if given.dtype.kind == "i" else index)
                self._kernel.fail_if(((index < 0) | (index >= lengths)).any(), lookup.site, 0, length)
            pairs = zip(distinct, elements_of(checked), strict=False)
            offsets = {element: gather([position]).as_int() * stride for element, position in pairs}
            addresses = [address + offsets[index] for address, index in zip(addresses, indices, strict=True)]
        return addresses

    def _runs(self, places: Sequence[Place], itemsize: int) -> Iterator[Sequence[Place]]:
        """The sorted places, in pieces that are each one access to memory. Loads and stores cut them alike."""
        start = 0
        while start < len(places):
            n, (indices, offset) = 1, places[start]
            while n < self._wide.width and places[start + n : start + n + 1] == [(indices, offset + n * itemsize)]:
                n += 1
            yield places[start : (start := start + power_of_two(n + 1) // 2)]

    def _read(self, places: Sequence[Place], address_of: Callable[[Place], Integer], dtype: np.dtype) -> list[Element]:
        runs = self._runs(places, dtype.itemsize)
        return elements_of(self._wide.on(self._wide.code, len(run)).load(address_of(run[0]), dtype) for run in runs)

    def _load(self, position: int) -> list[Element]:
        """Each point's element of an operand."""
        if position not in self._loaded:
            operand, single = self._nest.operands[position], self._wide.on(self._wide.code, 1)
            buffer, dtype = self._plan.buffers[operand.buffer], self._dtype(operand)
            if operand.lookups:
                self._loaded[position] = [(single.load(address, dtype), 0) for address in self._looked_up(operand)]
                return self._loaded[position]
            places, address_of = self._places(operand)
            distinct: list[Any] = sorted(set(places))
            if not self._is_in_registers(operand):
                elements = self._read(distinct, address_of, dtype)
            elif buffer.storage is Storage.REGISTERS:
                elements = self._registers.read(operand.buffer, map(address_of, distinct))
            else:
                numbers = (self._kernel.number(buffer.data[address_of(place)]) for place in distinct)
                elements = [(single.of_int(number, dtype), 0) for number in numbers]
            found = dict(zip(distinct, elements, strict=True))
            self._loaded[position] = [found[place] for place in places]
        return self._loaded[position]

    def _combined(self, combine: str, first: Sequence[Sequence[Element]], second: Sequence[Sequence[Element]]) -> Any:
        """Row by row and element by element."""
        sides = (packed(self._padded(rows), self._wide.width) for rows in (first, second))
        results = elements_of(map(COMBINE[combine], *sides, strict=True))  # type: ignore[index]
        n, step = len(first[0]), len(self._padded(first)) // len(first)
        return [results[row * step : row * step + n] for row in range(len(first))]

    def _store(self, store: Store, values: Sequence[Element]) -> None:
        operand, combine = self._nest.operands[store.operand], store.combine
        single, dtype = self._wide.on(self._wide.code, 1), self._dtype(operand)
        if operand.lookups:  # one after another, since two may have the same address
            for address, value in zip(self._looked_up(operand), values, strict=True):
                COMBINE[combine](single.load(address, dtype), gather([value])).store(address)
            return
        places, address_of = self._places(operand)
        terms = defaultdict[Place, list[Element]](list)
        for place, value in zip(places, values, strict=True):
            terms[place].append(value)
        targets: list[Any] = sorted(terms)
        rows = list(zip(*map(terms.__getitem__, targets), strict=True))
        while half := len(rows) // 2:  # in pairs, which is quicker and more accurate than in turn
            rows = [*self._combined(combine, rows[:half], rows[half : 2 * half]), *rows[2 * half :]]

        if not self._is_in_registers(operand):
            if combine != "set":
                rows = self._combined(combine, [self._read(targets, address_of, dtype)], rows)
            new = dict(zip(targets, rows[0], strict=True))
            for run in self._runs(targets, dtype.itemsize):
                gather([new[place] for place in run]).store(address_of(run[0]))
            return
        offsets, contents = list(map(address_of, targets)), self._registers.contents[operand.buffer]
        is_first = combine == self._plan.buffers[operand.buffer].starts_as and contents.keys().isdisjoint(offsets)
        if combine != "set" and not is_first:
            rows = self._combined(combine, [self._registers.read(operand.buffer, offsets)], rows)
        contents.update(zip(offsets, rows[0], strict=True))
