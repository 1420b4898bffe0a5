"""Walk a loop's space in tiles, and move elements between strided arrays and a tile's buffers.

A tile is a box that is consecutive in C order. An operand that is not contiguous over it, because it is
strided or broadcast, is first copied into a buffer that stays in the L1 cache. So one vector loop serves
every layout, and it runs at full width even when the last axis is short.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from ofg.backends.numba.vectors import element_type

TILE_SIZE = 256
INDEX = cgutils.intp_t
ADDRESS = cgutils.voidptr_t
# From this length on, a copy runs along the last axis even if another is longer: its stride is smallest.
_LONG_RUN = 12


def smaller(builder: Any, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def larger(builder: Any, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed(">", a, b), a, b)


def offset(builder: Any, address: ir.Value, indices: Sequence[ir.Value], strides: Sequence[ir.Value]) -> ir.Value:
    return builder.gep(address, [reduce(builder.add, map(builder.mul, indices, strides), INDEX(0))])


def c_strides(builder: Any, lengths: Sequence[ir.Value], itemsize: int) -> list[ir.Value]:
    strides = [INDEX(itemsize)]
    for length in reversed(lengths):
        strides.insert(0, builder.mul(strides[0], length))
    return strides[1:]


@contextmanager
def counting(builder: Any, stop: ir.Value, step: ir.Value | int = 1, plain: bool = True) -> Iterator[ir.Value]:
    """Loop from zero. A plain loop is left as written, which saves LLVM much time."""
    with cgutils.for_range_slice(builder, INDEX(0), stop, INDEX(step) if isinstance(step, int) else step) as loop:
        yield loop[0]
        latch = builder.block
    if plain:
        module = builder.module
        hints = [["llvm.loop.unroll.disable"], ["llvm.loop.isvectorized", ir.IntType(32)(1)]]
        # A loop's metadata must list itself first, which llvmlite can only be told afterwards.
        identity = ir.MDValue(module, [], name=str(len(module.metadata)))
        identity.operands = _SelfListing((identity, *map(module.add_metadata, hints)))
        latch.terminator.set_metadata("llvm.loop", identity)


class _SelfListing(tuple):
    """llvmlite hashes a metadata node by its operands, which here include the node."""

    def __hash__(self) -> int:
        return id(self)


@dataclass(frozen=True)
class Tile:
    builder: Any
    starts: list[ir.Value]
    lengths: list[ir.Value]
    size: ir.Value

    def is_contiguous(self, strides: Sequence[ir.Value], itemsize: int) -> ir.Value:
        builder, result = self.builder, cgutils.true_bit
        dense = c_strides(builder, self.lengths, itemsize)
        for length, stride, wanted in zip(self.lengths, strides, dense, strict=True):
            fits = builder.or_(_equal(builder, length, 1), builder.icmp_signed("==", stride, wanted))
            result = builder.and_(result, fits)
        return result

    def gather(self, buffer: ir.Value, corner: ir.Value, strides: Sequence[ir.Value], dtype: np.dtype) -> None:
        """Copy the tile's elements of an array into the buffer."""
        self._transfer(_copy_run, buffer, c_strides(self.builder, self.lengths, dtype.itemsize), corner, strides, dtype)

    def accumulate(self, corner: ir.Value, strides: Sequence[ir.Value], buffer: ir.Value, dtype: np.dtype) -> None:
        """Add the buffer into an array, summing wherever a stride is zero."""
        self._transfer(_add_run, corner, strides, buffer, c_strides(self.builder, self.lengths, dtype.itemsize), dtype)

    def _transfer(
        self,
        run: Callable[["_Run"], None],
        target: ir.Value,
        target_strides: Sequence[ir.Value],
        source: ir.Value,
        source_strides: Sequence[ir.Value],
        dtype: np.dtype,
    ) -> None:
        function = _transfer_function(self.builder.module, run, len(self.lengths), dtype)
        self.builder.call(function, [target, source, *self.lengths, *target_strides, *source_strides])


@contextmanager
def each_tile(builder: Any, extents: Sequence[ir.Value], width: int) -> Iterator[Tile]:
    # A tile takes whole trailing axes while they fit, then part of one more.
    box: list[ir.Value] = []
    room = INDEX(TILE_SIZE)
    for extent in reversed(extents):
        extent = larger(builder, extent, INDEX(1))
        whole_vectors = builder.and_(room, INDEX(-width))
        part = builder.select(_equal(builder, whole_vectors, 0), room, whole_vectors)
        box.insert(0, builder.select(builder.icmp_signed("<=", extent, room), extent, part))
        room = larger(builder, builder.udiv(room, extent), INDEX(1))
    with ExitStack() as loops:
        starts = [loops.enter_context(counting(builder, *axis)) for axis in zip(extents, box, strict=True)]
        lengths = [
            smaller(builder, side, builder.sub(extent, start))
            for side, extent, start in zip(box, extents, starts, strict=True)
        ]
        yield Tile(builder, starts, lengths, reduce(builder.mul, lengths))


def _equal(builder: Any, value: ir.Value, number: int) -> ir.Value:
    return builder.icmp_signed("==", value, INDEX(number))


@dataclass(frozen=True)
class _Run:
    """The innermost loop of a transfer."""

    builder: Any
    dtype: np.dtype
    length: ir.Value
    target: ir.Value
    target_stride: ir.Value
    source: ir.Value
    source_stride: ir.Value

    def element(self, address: ir.Value, index: ir.Value, stride: ir.Value) -> ir.Value:
        pointer = element_type(self.dtype, in_memory=True).as_pointer()
        return self.builder.bitcast(offset(self.builder, address, [index], [stride]), pointer)

    def specialize(self, cases: Sequence[tuple[int | None, int | None]], emit: Callable[..., None]) -> None:
        """Emit the run for each pair of known strides, in elements, and then for any others."""
        builder, actual = self.builder, (self.target_stride, self.source_stride)
        with ExitStack() as branches:
            for case in cases:
                known = [a if k is None else INDEX(k * self.dtype.itemsize) for k, a in zip(case, actual, strict=True)]
                matches = builder.and_(*(builder.icmp_signed("==", *pair) for pair in zip(known, actual, strict=True)))
                then, otherwise = branches.enter_context(builder.if_else(matches))
                with then:
                    emit(case, *known)
                branches.enter_context(otherwise)
            emit((None, None), *actual)


def _copy_run(run: _Run) -> None:
    def emit(case: tuple[int | None, int | None], target_stride: ir.Value, source_stride: ir.Value) -> None:
        with counting(run.builder, run.length, plain=None in case) as index:
            value = run.builder.load(run.element(run.source, index, source_stride))
            run.builder.store(value, run.element(run.target, index, target_stride))

    run.specialize([(1, 1), (1, 0)], emit)


def _add_run(run: _Run) -> None:
    builder = run.builder

    def add(total: ir.Value, index: ir.Value, stride: ir.Value) -> None:
        operands = builder.load(total), builder.load(run.element(run.source, index, stride))
        builder.store(
            builder.fadd(*operands, flags=["reassoc"]) if run.dtype.kind == "f" else builder.add(*operands),
            total,
        )

    def emit(case: tuple[int | None, int | None], target_stride: ir.Value, source_stride: ir.Value) -> None:
        with counting(builder, run.length, plain=case == (None, None)) as index:
            add(run.element(run.target, index, target_stride), index, source_stride)

    run.specialize([(1, 1), (0, 1), (0, None)], emit)


def _transfer_function(module: ir.Module, run: Callable[[_Run], None], rank: int, dtype: np.dtype) -> ir.Function:
    name = f"ofg{run.__name__}_{rank}d_{dtype.name}"
    if name in module.globals:
        return module.globals[name]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ADDRESS] * 2 + [INDEX] * (3 * rank)), name)
    function.linkage = "internal"
    function.attributes.add("noinline")
    target, source, *numbers = function.args
    for address in (target, source):
        address.add_attribute("noalias")
    lengths, target_strides, source_strides = (numbers[part * rank : (part + 1) * rank] for part in range(3))
    builder = ir.IRBuilder(function.append_basic_block())

    # The run goes along the longest axis; the nest around it counts only to 1 on that axis.
    axis, best = INDEX(rank - 1), [lengths[-1], target_strides[-1], source_strides[-1]]
    short = builder.icmp_signed("<", lengths[-1], INDEX(_LONG_RUN))
    for other in range(rank - 1):
        better = builder.and_(short, builder.icmp_signed(">", lengths[other], best[0]))
        candidate = [lengths[other], target_strides[other], source_strides[other]]
        axis = builder.select(better, INDEX(other), axis)
        best = [builder.select(better, new, old) for new, old in zip(candidate, best, strict=True)]
    with ExitStack() as loops:
        counts = [builder.select(_equal(builder, axis, i), INDEX(1), length) for i, length in enumerate(lengths)]
        indices = [loops.enter_context(counting(builder, count)) for count in counts]
        target, source = (
            offset(builder, target, indices, target_strides),
            offset(builder, source, indices, source_strides),
        )
        run(_Run(builder, dtype, best[0], target, best[1], source, best[2]))
    builder.ret_void()
    return function
