"""The arrays of a loop: checking their lengths, allocating results, and reading operands tile by tile."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.np import arrayobj

from ofg.backends.numba.plan import Axes, Load, Result
from ofg.backends.numba.tiles import ADDRESS, INDEX, TILE_SIZE, Tile, c_strides, counting, offset
from ofg.backends.numba.vectors import Lanes, element_type, numba_type


@dataclass(frozen=True)
class Strided:
    """An array as the loop sees it: a stride in bytes for each axis of the loop."""

    address: ir.Value
    strides: list[ir.Value]

    @classmethod
    def of(cls, builder: Any, array: Any, axes: Axes) -> "Strided":
        strides = [INDEX(0) if axis is None else builder.extract_value(array.strides, axis) for axis in axes]
        return cls(builder.bitcast(array.data, ADDRESS), strides)

    def corner(self, tile: Tile) -> ir.Value:
        return offset(tile.builder, self.address, tile.starts, self.strides)


def element_address(builder: Any, address: ir.Value, index: ir.Value, dtype: str | np.dtype) -> ir.Value:
    return offset(builder, address, [index], [INDEX(np.dtype(dtype).itemsize)])


def tile_buffer(lanes: Lanes, dtype: np.dtype) -> ir.Value:
    with lanes.builder.goto_entry_block():
        buffer = lanes.builder.alloca(element_type(dtype, in_memory=True), TILE_SIZE + lanes.width)
    buffer.align = 64
    return lanes.builder.bitcast(buffer, ADDRESS)


class Reader:
    """Gives, for each tile, an address from which whole vectors of one operand can be loaded."""

    def __init__(self, lanes: Lanes, array: Strided, dtype: np.dtype) -> None:
        self._lanes, self._array, self._dtype = lanes, array, dtype
        self._buffer = tile_buffer(lanes, dtype)
        self._held_corner = cgutils.alloca_once_value(lanes.builder, ADDRESS(None))
        self._held_size = cgutils.alloca_once_value(lanes.builder, INDEX(0))

    def address(self, tile: Tile) -> ir.Value:
        builder, strides, corner = tile.builder, self._array.strides, self._array.corner(tile)
        whole_vectors = builder.icmp_signed("==", builder.and_(tile.size, INDEX(self._lanes.width - 1)), INDEX(0))
        in_place = builder.and_(whole_vectors, tile.is_contiguous(strides, self._dtype.itemsize))
        # A row that is broadcast down a matrix is the same in every tile.
        held = builder.and_(
            builder.icmp_unsigned("==", corner, builder.load(self._held_corner)),
            builder.icmp_signed("==", tile.size, builder.load(self._held_size)),
        )
        with builder.if_then(builder.not_(builder.or_(in_place, held))):
            tile.gather(self._buffer, corner, strides, self._dtype)
            # Stale bytes in the padding could be subnormal, and slow.
            padding = element_address(builder, self._buffer, tile.size, self._dtype)
            self._lanes.constant(1, self._dtype).store(padding)
            builder.store(corner, self._held_corner)
            builder.store(tile.size, self._held_size)
        return builder.select(in_place, corner, self._buffer)


class Arrays:
    """The extents of a loop, which all its operands are checked to have, and new arrays of those extents."""

    def __init__(self, context: Any, lanes: Lanes, rank: int, loads: Sequence[Load], arguments: Sequence[Any]) -> None:
        self._context, self._lanes, self._builder = context, lanes, lanes.builder
        self.extents = [self._common_length(axis, loads, arguments) for axis in range(rank)]

    def _common_length(self, axis: int, loads: Sequence[Load], arguments: Sequence[Any]) -> ir.Value:
        builder = self._builder
        first, *others = (
            builder.extract_value(arguments[load.argument].shape, load.axes[axis])
            for load in loads
            if load.axes[axis] is not None
        )
        self._refuse_if(
            reduce(builder.or_, (builder.icmp_signed("!=", first, other) for other in others), cgutils.false_bit),
            "The operands of an elementwise operation have different lengths. Runtime broadcasting not "
            "allowed: an axis broadcasts only if its static length is 1.",
        )
        return first

    def _refuse_if(self, condition: ir.Value, message: str) -> None:
        with self._builder.if_then(condition, likely=False):
            self._context.call_conv.return_user_exc(self._builder, ValueError, (message,))

    def empty(self, result: Result, dtype: str) -> Any:
        """An uninitialized array, with room past its end for the last vector to be stored whole."""
        context, builder, itemsize = self._context, self._builder, np.dtype(dtype).itemsize
        along = dict(zip(result.axes, self.extents, strict=True))
        shape = [along.get(axis, INDEX(1)) for axis in range(result.ndim)]
        size = INDEX(1)
        for length in shape:
            size, overflow = cgutils.muladd_with_overflow(builder, size, length, INDEX(0))
            self._refuse_if(overflow, "The broadcast result is too big for an array.")
        flat_type = numba.types.Array(numba_type(dtype), 1, "C")
        flat = arrayobj._empty_nd_impl(context, builder, flat_type, [builder.add(size, INDEX(self._lanes.width))])
        array = context.make_array(flat_type.copy(ndim=result.ndim))(context, builder)
        arrayobj.populate_array(array, flat.data, shape, c_strides(builder, shape, itemsize), itemsize, flat.meminfo)
        return array

    def zeros(self, result: Result, dtype: str) -> Any:
        array = self.empty(result, dtype)
        cgutils.memset(self._builder, array.data, self._builder.mul(array.nitems, array.itemsize), 0)
        return array

    def converted(self, array: Any, result: Result, dtype: str, new_dtype: str) -> Any:
        """Give up an array made here for a copy of another dtype."""
        if new_dtype == dtype:
            return array
        builder, new = self._builder, self.empty(result, new_dtype)
        with counting(builder, array.nitems, self._lanes.width) as index:
            values = self._lanes.load(builder.gep(array.data, [index]), np.dtype(dtype))
            values.astype(new_dtype).store(builder.gep(new.data, [index]))
        self._context.nrt.decref(builder, numba.types.MemInfoPointer(numba.types.voidptr), array.meminfo)
        return new
