"""Run a plan's kernel on NumPy arrays, through `ctypes`, with no function for Numba to compile."""

import ctypes
from typing import Any

import numpy as np

from ofg.backends.loops.codegen.abi import Frame
from ofg.backends.loops.ir.plan import Signature, Storage
from ofg.backends.loops.runtime.variants import Variants, last_exception
from ofg.backends.loops.simd.builder import CELL

_WORD = ctypes.c_int64
_ON_TWO_WORDS = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD)
_LANE_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int32, *[_WORD] * 5)


class Launcher:
    """A kernel as a function from arrays to a list of new arrays. It reads its arguments in place, at any strides.

    A call releases the GIL, and threads may share a launcher. An op without a vector form runs in Python.
    """

    def __init__(self, variants: Variants) -> None:
        self.variants, self._plan, self._frame = variants, variants.plan, Frame(variants.plan)
        self._launch = _ON_TWO_WORDS(variants.dispatcher.address)

    def allocate(self, n_bytes: int) -> np.ndarray:
        return np.empty(n_bytes, "uint8")

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        self._check(arrays)
        frame, raised, memory = (_WORD * self._frame.size)(), list[BaseException](), dict[int, np.ndarray]()
        for cell, array in zip(self._frame.arguments, arrays, strict=True):
            frame[cell : cell + 1 + 2 * array.ndim] = [array.ctypes.data, *array.shape, *array.strides]

        def allocate(owner: int, n_bytes: int) -> int:
            try:
                memory[(owner - ctypes.addressof(frame)) // CELL] = block = self.allocate(n_bytes)
            except MemoryError:
                return 0
            return block.ctypes.data

        callbacks = {cell: _by_lane(signature, raised) for signature, cell in self._frame.lane_functions.items()}
        callbacks[Frame.ALLOCATE] = _ON_TWO_WORDS(allocate)
        for cell, callback in callbacks.items():
            frame[cell] = ctypes.cast(callback, ctypes.c_void_p).value or 0
        if self._launch(self.variants.address, ctypes.addressof(frame)):
            raise raised[0] if raised else last_exception()

        results = []
        for cell, window in zip(self._frame.results, self._plan.results, strict=True):
            buffer, rank = self._plan.buffers[window.operand.buffer], len(window.shape)
            address, *numbers = frame[cell + 1 : cell + 2 + 2 * rank]
            if buffer.storage is Storage.ARGUMENT:
                results.append(arrays[buffer.position])
            elif 0 in numbers[:rank]:
                results.append(np.empty(numbers[:rank], buffer.dtype))
            else:
                offset = address - memory[cell].ctypes.data
                results.append(np.ndarray(numbers[:rank], buffer.dtype, memory[cell], offset, numbers[rank:]))
        return results

    def _check(self, arrays: tuple[Any, ...]) -> None:
        """A kernel trusts the types of its arguments, and checks only their lengths."""
        if len(arrays) != len(self._plan.arguments):
            raise TypeError(f"The kernel takes {len(self._plan.arguments)} arrays, not {len(arrays)}.")
        for position, (array, (dtype, rank)) in enumerate(zip(arrays, self._plan.arguments, strict=True)):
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
