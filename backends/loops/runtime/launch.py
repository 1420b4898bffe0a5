"""Run a plan's kernel through `ctypes`, with no function for Numba to compile."""

import ctypes
from array import array as words
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ofg.backends.loops.codegen.abi import Frame
from ofg.backends.loops.ir.errors import RAISED
from ofg.backends.loops.ir.plan import Storage
from ofg.backends.loops.runtime.cache import load_function
from ofg.backends.loops.runtime.lane_calls import from_libm, in_python, is_in_libm
from ofg.backends.loops.runtime.variants import Variants, last_exception
from ofg.backends.loops.simd.builder import CELL, Code, Int, Integer

_WORD = ctypes.c_int64
_ON_TWO_WORDS = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD)


class Result(NamedTuple):
    """Where a kernel has left an array. The offset and the strides are in bytes."""

    block: Any
    offset: int
    shape: list[int]
    strides: list[int]


def described(array: np.ndarray) -> list[int]:
    return [array.ctypes.data, *array.shape, *array.strides]


class Launcher:
    """A kernel as a function from arrays to a list of new arrays. It reads its arguments in place, at any strides.

    A call releases the GIL, and threads may share a launcher. An op without a vector form runs in Python, unless
    the C library has it.
    """

    def __init__(self, variants: Variants) -> None:
        self.variants, self.frame = variants, Frame(variants.plan)
        self.launch = _ON_TWO_WORDS(variants.dispatcher.address)
        cells = self.frame.lane_functions
        self.python_calls = {signature: cell for signature, cell in cells.items() if not is_in_libm(signature[0])}
        self._blank = words("q", bytes(self.frame.size * CELL))
        for signature in cells.keys() - self.python_calls.keys():
            self._blank[cells[signature]] = from_libm(signature, variants.target)

    def allocate(self, n_bytes: int) -> np.ndarray:
        return np.empty(n_bytes, "uint8")

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        self._check(arrays)
        plan, results = self.variants.plan, list[np.ndarray]()
        placed = self.run(list(map(described, arrays)), self.allocate, lambda block: block.ctypes.data)
        for window, (block, offset, shape, strides) in zip(plan.results, placed, strict=True):
            buffer = plan.buffers[window.operand.buffer]
            if buffer.storage is Storage.ARGUMENT:
                results.append(arrays[buffer.position])
            elif 0 in shape:
                results.append(np.empty(shape, buffer.dtype))
            else:
                results.append(np.ndarray(shape, buffer.dtype, block, offset, strides))
        return results

    def frame_for(self, arguments: Sequence[Sequence[int]]) -> words[int]:
        """Each argument is an address, a shape, and strides in bytes."""
        frame = self._blank[:]
        for cell, numbers in zip(self.frame.arguments, arguments, strict=True):
            frame[cell : cell + len(numbers)] = words("q", numbers)
        return frame

    def run[B](
        self, arguments: Sequence[Sequence[int]], allocate: Callable[[int], B], address_of: Callable[[B], int]
    ) -> list[Result]:
        """On the memory of any library, whose types the caller has checked."""
        frame, raised, blocks = self.frame_for(arguments), list[BaseException](), dict[int, B]()
        start = frame.buffer_info()[0]

        def provide(owner: int, n_bytes: int) -> int:
            try:
                blocks[(owner - start) // CELL] = block = allocate(n_bytes)
                return address_of(block)
            except BaseException as error:  # which cannot cross the kernel
                raised.extend([error] * (not isinstance(error, Exception)))  # the kernel words a lack of memory
                return 0

        callbacks = {cell: in_python(signature, raised) for signature, cell in self.python_calls.items()}
        callbacks[Frame.ALLOCATE] = _ON_TWO_WORDS(provide)
        for cell, callback in callbacks.items():
            frame[cell] = ctypes.cast(callback, ctypes.c_void_p).value or 0
        if self.launch(self.variants.address, start):
            raise raised[0] if raised else last_exception()

        results = []
        for cell, window in zip(self.frame.results, self.variants.plan.results, strict=True):
            block, rank = blocks.get(cell), len(window.shape)
            address, *numbers = frame[cell + 1 : cell + 2 + 2 * rank]
            results.append(
                Result(block, 0 if block is None else address - address_of(block), numbers[:rank], numbers[rank:])
            )
        return results

    def _check(self, arrays: tuple[Any, ...]) -> None:
        """A kernel trusts the types of its arguments, and checks only their lengths."""
        if len(arrays) != len(wanted := self.variants.plan.arguments):
            raise TypeError(f"The kernel takes {len(wanted)} arrays, not {len(arrays)}.")
        for position, (array, (dtype, rank)) in enumerate(zip(arrays, wanted, strict=True)):
            if not isinstance(array, np.ndarray) or array.dtype != dtype or array.ndim != rank:
                given = (
                    f"a {array.ndim}-d {array.dtype} array"
                    if isinstance(array, np.ndarray)
                    else f"a {type(array).__name__}"
                )
                raise TypeError(f"Argument {position} of the kernel must be a {rank}-d {dtype} array, not {given}.")


class Relaunch:
    """An earlier call again, on other memory with the same layout. It never calls back to Python to allocate.

    The caller brings a block for each result, of the size that it had then. No op may run in Python.
    """

    def __init__(
        self, launcher: Launcher, arguments: Sequence[Sequence[int]], results: Sequence[Result], sizes: Sequence[int]
    ) -> None:
        cells, variants = launcher.frame.results, launcher.variants
        self._launch, self._table, self._cells = launcher.launch, variants.address, launcher.frame.arguments + cells
        shapes = [result.shape for result in results]
        self._template = offering(launcher, arguments, shapes, sizes)
        lengths = (cell + 2 + axis for cell, shape in zip(cells, shapes, strict=True) for axis in range(len(shape)))
        self._shapes = itemgetter(Frame.ALLOCATE, *lengths)  # which needs one cell at least
        self._expected = self._shapes(self._template)

    def __call__(self, addresses: Sequence[int]) -> bool:
        """Those of the arguments, and then of the blocks. False if a check failed, or a result has another shape."""
        frame = self._template[:]
        for position, cell in enumerate(self._cells):
            frame[cell] = addresses[position]
        if (status := self._launch(self._table, frame.buffer_info()[0])) == RAISED:
            raise last_exception()
        return not status and self._shapes(frame) == self._expected


def offering(
    launcher: Launcher, arguments: Sequence[Sequence[int]], shapes: Sequence[Sequence[int]], sizes: Sequence[int]
) -> words[int]:
    """A frame for a caller that has a block of each result's size, and puts its address in the result's first cell."""
    frame = launcher.frame_for(arguments)
    frame[Frame.ALLOCATE] = load_function("ofg_offered", 2, _offered, launcher.variants.target).address
    for cell, shape, n_bytes in zip(launcher.frame.results, shapes, sizes, strict=True):
        frame[cell + 1 : cell + 2 + len(shape)] = words("q", [n_bytes, *shape])
    return frame


def _offered(code: Code, owner: Int, n_bytes: Int) -> Integer:
    """Until the kernel ends, a result's first two cells have the address and the size of the caller's block."""
    return code.select(code.read(owner, 1) == n_bytes, code.read(owner), 0)
