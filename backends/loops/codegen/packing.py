"""Small shared functions that move a segment of elements between strided memory and a dense buffer."""

import numpy as np

from ofg.backends.loops.codegen.reductions import COMBINE, identity
from ofg.backends.loops.ir.plan import Combine
from ofg.backends.loops.simd.builder import Code, Int, Integer
from ofg.backends.loops.simd.vectors import Lanes


def pack(lanes: Lanes, dtype: np.dtype, buffer: Integer, source: Integer, stride: Integer, n: Integer) -> None:
    """Copy `n` elements into the buffer. If they do not fill one vector, the last is repeated."""
    bits, size, unroll = _bits(dtype), dtype.itemsize, lanes.target.tuning.pack_unroll

    def define(code: Code, buffer: Int, source: Int, stride: Int, n: Int) -> None:
        single, several, whole = lanes.on(code, 1), lanes.on(code, unroll), n & -unroll
        with code.loop(whole, unroll) as i:
            first = source + i * stride
            several.of([single.load(first + k * stride, bits) for k in range(unroll)]).store(buffer + i * size)
        with code.loop(code.max(n, lanes.width), start=whole) as i:
            single.load(source + code.min(i, n - 1) * stride, bits).store(buffer + i * size)

    lanes.code.call_shared(f"pack_{size}_{lanes.width}", define, buffer, source, stride, n)


def unpack(
    lanes: Lanes, dtype: np.dtype, combine: Combine, target: Integer, stride: Integer, buffer: Integer, n: Integer
) -> None:
    """Combine the buffer's first `n` elements into the target."""
    dtype, size = _bits(dtype) if combine == "set" else dtype, dtype.itemsize
    tuning = lanes.target.tuning
    unroll = tuning.pack_unroll

    def define(code: Code, target: Int, stride: Int, buffer: Int, n: Int) -> None:
        def move(width: int, place: Integer, i: Integer) -> None:
            some = lanes.on(code, width)
            COMBINE[combine](some.load(place, dtype), some.load(buffer + i * size, dtype)).store(place)

        dense = code.select(stride == size, n & -lanes.width, 0)
        with code.loop(dense, lanes.width) as i:
            move(lanes.width, target + i * size, i)
            for line in range(0, lanes.width * size, 64):  # fetch the next tile meanwhile
                code.prefetch(target + (i + tuning.tile_size) * size + line)
        whole = code.max(n & -unroll, dense)
        with code.loop(whole, unroll, start=dense) as i:
            for k in range(unroll):
                move(1, target + i * stride + k * stride, i + k)
        with code.loop(n, start=whole) as i:
            move(1, target + i * stride, i)

    lanes.code.call_shared(f"{combine}_{dtype.name}_{lanes.width}", define, target, stride, buffer, n)


def fill(lanes: Lanes, dtype: np.dtype, combine: Combine, target: Integer, n: Integer) -> None:
    """Set `n` consecutive elements to the reduction's identity."""

    def define(code: Code, target: Int, n: Int) -> None:
        whole = n & -lanes.width
        for width, start, stop in ((lanes.width, 0, whole), (1, whole, n)):
            with code.loop(stop, width, start) as i:
                lanes.on(code, width).constant(identity(combine, dtype), dtype).store(target + i * dtype.itemsize)

    lanes.code.call_shared(f"fill_{combine}_{dtype.name}", define, target, n)


def _bits(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"f{dtype.itemsize}" if dtype.itemsize >= 4 else f"u{dtype.itemsize}")
