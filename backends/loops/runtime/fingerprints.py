"""A hash of an array's bytes that runs as fast as the cache can deliver them, to notice writes in place.

It is the NH hash of UMAC (Black and others, 1999), with a key that is drawn in each process: any one change goes
unnoticed with a chance of about 1 in 2**31. A plain sum beside it makes certain of a change to a single word.
"""

import numpy as np

from ofg.backends.loops.runtime.cache import Kernel, load_function
from ofg.backends.loops.simd.builder import CELL, Int, Integer
from ofg.backends.loops.simd.target import Target
from ofg.backends.loops.simd.vectors import Lanes, MutableVector

N_WORDS = 32  # in a fingerprint
_LANES, _BLOCK = N_WORDS // 2, 2048  # a block, in bytes, is as long as the key
_WORDS = np.dtype("uint64")
_ODD = 0x9E3779B97F4A7C15

_room = np.random.default_rng().integers(2**64, size=(_BLOCK + 64) // CELL, dtype=_WORDS)
KEY = _room.ctypes.data + -_room.ctypes.data % 64


def _emit(lanes: Lanes, data: Int, n_bytes: Int, key: Int, result: Int) -> None:
    code, step = lanes.code, _LANES * CELL
    products, plain = (MutableVector(lanes.constant(0, _WORDS)) for _ in range(2))

    def absorb(address: Integer, offset: Integer) -> None:
        keyed = lanes.load(address, _WORDS) + lanes.load(key + offset, _WORDS)
        products.set(products.get() + (keyed & 2**32 - 1) * (keyed >> 32))
        plain.set(plain.get() + keyed)

    whole, rest = n_bytes & -step, code.stack(step)
    lanes.constant(0, _WORDS).store(rest)
    code.call_external("memcpy", rest, data + whole, n_bytes - whole)
    with code.loop(whole, _BLOCK) as start:
        with code.loop(code.min(whole - start, _BLOCK), step) as offset:
            absorb(data + start + offset, offset)
        # One to one, and not linear, so that the order of blocks counts.
        products.set((products.get() ^ (products.get() >> 29)) * _ODD)
    absorb(rest, 0)
    products.get().store(result)
    plain.get().store(result + step)


def fingerprint(target: Target) -> Kernel:
    """A function of an address, a number of bytes, `KEY`, and room for the result."""
    return load_function("ofg_fingerprint", 4, lambda code, *words: _emit(Lanes(code, _LANES, target), *words), target)
