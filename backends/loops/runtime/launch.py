"""Run a plan's kernel on NumPy arrays, through `ctypes`, with no function for Numba to compile."""

import ctypes
from typing import Any

import numpy as np

from ofg.backends.loops.codegen.abi import Frame
from ofg.backends.loops.ir.plan import ErrorCode, Plan, Signature
from ofg.backends.loops.runtime.cache import load_kernel
from ofg.backends.loops.simd.target import Target

_WORD = ctypes.c_int64
_KERNEL = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD)
_LANE_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int32, *[_WORD] * 5)
_ERRORS = {error.status: error for error in ErrorCode}


class Launcher:
    """A kernel as a function from arrays to a list of new arrays. It reads its arguments in place, at any strides.

    A call releases the GIL, and threads may share a launcher. An op without a vector form runs in Python.
    """

    def __init__(self, plan: Plan, target: Target) -> None:
        self._frame, self._arguments, self._results = Frame(plan), plan.arguments, plan.results
        self.kernel = load_kernel(plan, target)
        self._function = _KERNEL(self.kernel.address)

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        self._check(arrays)
        frame, raised = (_WORD * self._frame.size)(), list[BaseException]()
        for cell, array in zip(self._frame.arguments, arrays, strict=True):
            frame[cell : cell + 1 + 2 * array.ndim] = [array.ctypes.data, *array.shape, *array.strides]
        callbacks = {cell: _by_lane(signature, raised) for signature, cell in self._frame.lane_functions.items()}
        for cell, callback in callbacks.items():
            frame[cell] = ctypes.cast(callback, ctypes.c_void_p).value or 0

        def call(execute: bool) -> None:
            if status := self._function(ctypes.addressof(frame), execute):
                raise raised[0] if raised else _ERRORS[status].exception()

        call(execute=False)
        results = []
        for cell, buffer in zip(self._frame.results, self._results, strict=True):
            results.append(np.empty(frame[cell + 1 : cell + 1 + len(buffer.shape)], buffer.dtype))
            frame[cell] = results[-1].ctypes.data
        call(execute=True)
        return results

    def _check(self, arrays: tuple[Any, ...]) -> None:
        """A kernel trusts the types of its arguments, and checks only their lengths."""
        if len(arrays) != len(self._arguments):
            raise TypeError(f"The kernel takes {len(self._arguments)} arrays, not {len(arrays)}.")
        for position, (array, (dtype, rank)) in enumerate(zip(arrays, self._arguments, strict=True)):
            if not isinstance(array, np.ndarray) or array.dtype != dtype or array.ndim != rank:
                given = (
                    f"a {array.ndim}-d {array.dtype} array"
                    if isinstance(array, np.ndarray)
                    else f"a {type(array).__name__}"
                )
                raise TypeError(f"Argument {position} of the kernel must be a {rank}-d {dtype} array, not {given}.")


def _by_lane(signature: Signature, raised: list[BaseException]) -> Any:
    """A function that fills the first slot from the others. What it raises cannot cross the kernel, and so is kept."""
    op, operand_dtypes, result_dtype = signature

    def compute(_result: int, _exception: int, slots: int, slot_size: int, n: int) -> int:
        result, *operands = (
            np.frombuffer((ctypes.c_char * slot_size).from_address(slots + position * slot_size), dtype, n)
            for position, dtype in enumerate([result_dtype, *operand_dtypes])
        )
        try:
            result[:] = [op.impl(*lane) for lane in zip(*operands, strict=True)]
        except BaseException as error:
            raised.append(error)
        return len(raised)

    return _LANE_FUNCTION(compute)
