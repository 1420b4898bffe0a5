"""Run one of the loop compiler's kernels as a custom call of XLA's, with no Python in between.

The cells and structures here are those of `xla/ffi/api/c_api.h`, which comes with jaxlib.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import numpy as np

from ofg.backends.loops.runtime.cache import load_function
from ofg.backends.loops.runtime.launch import Launcher, described, offering
from ofg.backends.loops.runtime.variants import last_exception
from ofg.backends.loops.simd.builder import CELL, Code, Int, Integer
from ofg.backends.loops.simd.target import Target

_EXTENSION, _API, _N_ARGUMENTS, _ARGUMENTS, _RESULTS = 1, 2, 7, 9, 14  # of a call frame
_DATA = 3  # of a buffer
_API_VERSION, _CREATE_ERROR = 4, 6  # of the API
_KIND, _METADATA, _OWN_VERSION = 1, 3, 1  # of an extension, and the last of its metadata
_NEWEST_VERSION = 6 << 32  # 0.6, with the minor number in the upper half
_ASKS_FOR_METADATA, _INVALID_ARGUMENT, _LOWER_HALF = 1, 3, 2**32 - 1
# A record has these, then the frame's cell for each argument and for the result, and then a frame to copy.
_LAUNCH, _TABLE, _ON_FAILURE, _FRAME_SIZE, _FIRST_CELL = range(5)

_ON_A_WORD = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)


def _handler(code: Code, call: Int) -> Integer:
    """The first argument is a record, and the second result is room for a frame. XLA owns all that is written."""
    extension = code.read(call, _EXTENSION)
    with code.when(extension != 0), code.when(code.read(extension, _KIND) & _LOWER_HALF == _ASKS_FOR_METADATA):
        version = code.min(code.read(code.read(call, _API), _API_VERSION) & ~_LOWER_HALF, _NEWEST_VERSION)
        code.write(code.read(extension, _METADATA), _OWN_VERSION, 3 * CELL, 0, version)
        code.ret(0)

    def data(buffers: int, position: Integer) -> Int:
        return code.read(code.read(code.read(call, buffers), position), _DATA)

    record, frame, n = data(_ARGUMENTS, 0), data(_RESULTS, 1), code.read(call, _N_ARGUMENTS) - 1
    with code.loop(code.read(record, _FRAME_SIZE)) as cell:
        code.write(frame, cell, code.read(record, _FIRST_CELL + n + 1 + cell))
    with code.loop(n) as position:
        code.write(frame, code.read(record, _FIRST_CELL + position), data(_ARGUMENTS, position + 1))
    code.write(frame, code.read(record, _FIRST_CELL + n), data(_RESULTS, 0))
    with code.when(code.call_address(code.read(record, _LAUNCH), code.read(record, _TABLE), frame) != 0, likely=False):
        code.ret(code.call_address(code.read(record, _ON_FAILURE), code.read(call, _API)))
    return 0


@_ON_A_WORD
def _error(api: int) -> int:
    error = last_exception()
    message = ctypes.create_string_buffer(f"{type(error).__name__}: {error}".encode())
    arguments = (ctypes.c_int64 * 4)(4 * CELL, 0, ctypes.addressof(message), _INVALID_ARGUMENT)
    create = _ON_A_WORD(ctypes.c_int64.from_address(api + _CREATE_ERROR * CELL).value)
    return int(create(ctypes.addressof(arguments)))


@cache
def _target_name(target: Target) -> str:
    handler = load_function("ofg_xla", 1, _handler, target)
    jax.ffi.register_ffi_target("ofg_kernel", jax.ffi.pycapsule(_ON_A_WORD(handler.address)))
    return "ofg_kernel"


class CustomCall:
    """A kernel whose one result is a new vector, on arrays of these shapes. It must outlive the code that calls it."""

    def __init__(self, launcher: Launcher, shapes: Sequence[Sequence[int]], result: jax.ShapeDtypeStruct) -> None:
        variants, frame = launcher.variants, launcher.frame
        # XLA's threads flush subnormal numbers to zero, and would do so to the kernel's constants.
        variants.compile_early()
        arrays = (np.empty(shape, dtype) for shape, (dtype, _) in zip(shapes, variants.plan.arguments, strict=True))
        template = offering(launcher, [*map(described, arrays)], [result.shape], [result.size * result.dtype.itemsize])
        functions = [variants.dispatcher.address, variants.address, ctypes.cast(_error, ctypes.c_void_p).value]
        # Without its 64-bit mode, JAX has no integers that are as wide as a cell.
        self._record = np.array([*functions, frame.size, *frame.arguments, *frame.results, *template], "int64").view(
            "uint32"
        )
        results = [result, jax.ShapeDtypeStruct((2 * frame.size,), "uint32")]
        self._call = jax.ffi.ffi_call(_target_name(variants.target), results, vmap_method="sequential")
        self._launcher = launcher

    def __call__(self, *arrays: Any) -> Any:
        return self._call(self._record, *arrays)[0]
