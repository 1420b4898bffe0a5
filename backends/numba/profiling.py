"""Report each region's time to PyTensor's profiler, which by itself sees a Numba function only as a whole."""

import ctypes
import time
from typing import Any
from uuid import uuid4

import llvmlite.binding as llvm
from pytensor.graph.basic import Apply

from ofg.backends.loops.runtime.cache import Kernel

_DISPATCHER = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)


def timed(dispatcher: Kernel, fgraph: Any, node: Apply) -> Kernel:
    """A stand-in for the dispatcher, which adds each call to the graph's profile."""
    dispatch, key = _DISPATCHER(dispatcher.address), (fgraph, node)

    def call(table: int, frame: int) -> int:
        start, profile = time.perf_counter(), fgraph.profile
        status = dispatch(table, frame)
        profile.apply_time[key] += time.perf_counter() - start
        profile.apply_callcount[key] += 1
        profile.apply_cimpl[node] = True
        return int(status)

    callback = _DISPATCHER(call)
    stand_in = Kernel(f"ofg_timed_{uuid4().hex}", ctypes.cast(callback, ctypes.c_void_p).value or 0, callback)
    llvm.add_symbol(stand_in.name, stand_in.address)
    return stand_in
