"""The variant of a kernel that is prepared for the present shared data, and the guard that notices when those change.

Preparing takes about as long as compiling. So data that keep changing, as minibatches do, go to the general kernel,
and are looked at again only after ever longer waits.
"""

import ctypes
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ofg.backends.loops.ir.errors import FIRST_SITE, MISMATCH, RAISED
from ofg.backends.loops.ir.plan import Plan
from ofg.backends.loops.runtime import fingerprints
from ofg.backends.loops.runtime.cache import Kernel, load_function
from ofg.backends.loops.simd.builder import CELL, Code, Int, Integer, MutableInt
from ofg.backends.loops.simd.target import Target

FREE_PREPARATIONS = 3  # in a row that have not paid
PAID = 10**8  # calls times elements of data, by which one has
_NEVER = 2**62

_WORD = ctypes.c_int64
# The guard's state, which it has in place of a kernel's constants
_CALLBACK, _FINGERPRINT, _KEY, _RECORD, _N_USERS = range(5)
# A record. Each condition that follows has: an argument's cell, how many of the cells after that must match, how many
# bytes to hash, an address at which they need no hashing, and the address of those cells' values and the fingerprint.
_KERNEL, _CONSTANTS, _N_CALLS, _MOST_CALLS, _N_CONDITIONS, _CONDITIONS = range(6)


@dataclass(frozen=True)
class Variant:
    plan: Plan
    kernel: Kernel
    constants: Any  # as words
    fixed: Sequence[int]  # the arguments whose contents it assumes
    sealed: Mapping[int, np.ndarray]  # those that cannot change, kept so that nothing else gets their addresses


def _holds(code: Code, frame: Int, state: Int, record: Int) -> Int:
    n_misses, digest = MutableInt(code, 0), code.stack(fingerprints.N_WORDS * CELL)

    def compare(first: Integer, second: Integer, n_words: Integer) -> None:
        with code.loop(n_words) as i:
            n_misses.set(n_misses.get() | code.read(first, i) - code.read(second, i))

    with code.loop(5 * code.read(record, _N_CONDITIONS), 5) as start:
        cell, n_cells, n_bytes, sealed, expected = (code.read(record, _CONDITIONS + start + i) for i in range(5))
        compare(frame + (cell + 1) * CELL, expected, n_cells)
        with code.when((n_misses.get() == 0) & (n_bytes > 0) & (code.read(frame, cell) != sealed)):
            code.call_address(
                code.read(state, _FINGERPRINT), code.read(frame, cell), n_bytes, code.read(state, _KEY), digest
            )
            compare(digest, expected + n_cells * CELL, fingerprints.N_WORDS)
    return (n_misses.get() == 0) & (code.read(record, _N_CALLS) < code.read(record, _MOST_CALLS))


def _guard(code: Code, frame: Int, state: Int) -> Integer:
    """Whatever the prepared kernel refuses goes on to the general one, which words any error."""
    with code.while_(lambda: code.int(True)):
        code.add_atomically(state + _N_USERS * CELL, 1)
        record, status = code.add_atomically(state + _RECORD * CELL, 0), MutableInt(code, MISMATCH)
        with code.when(holds := _holds(code, frame, state, record)):
            code.write(record, _N_CALLS, code.read(record, _N_CALLS) + 1)  # which threads may undercount
            with code.when(code.read(record, _KERNEL) != 0):
                status.set(code.call_address(code.read(record, _KERNEL), frame, code.read(record, _CONSTANTS)))
        code.add_atomically(state + _N_USERS * CELL, -1)
        with code.when(holds):
            code.ret(code.select((status.get() <= FIRST_SITE) & (status.get() != RAISED), MISMATCH, status.get()))
        with code.when(code.call_address(code.read(state, _CALLBACK), frame, record) != 0):
            code.ret(RAISED)
    return 0


class DataGuard:
    """`kernel` takes `state` for its constants. When no record holds, it calls back, with the frame and that record."""

    def __init__(self, callback: Any, cells: Sequence[int], target: Target) -> None:
        self.kernel = load_function("ofg_data_guard", 2, _guard, target)
        self._cells, self._callback, self._size, self._n_unpaid = cells, callback, 1, 0
        self._fingerprint = ctypes.CFUNCTYPE(*[_WORD] * 5)(hashing := fingerprints.fingerprint(target).address)
        self.state = (_WORD * 5)(ctypes.cast(callback, ctypes.c_void_p).value or 0, hashing, fingerprints.KEY)
        self.variant: Variant | None = None
        self._records: list[tuple[Any, ...]] = []  # with what each refers to. Threads may still be using earlier ones.
        self._install(None, {}, most_calls=0)

    def renew(self, stale: int, data: Mapping[int, np.ndarray], prepare: Callable[[], Variant | None]) -> None:
        if stale != self.state[_RECORD]:  # another thread has got there first
            return
        record = self._records[-1][0]
        has_waited = record[_MOST_CALLS] != _NEVER
        self._n_unpaid = 0 if not has_waited and record[_N_CALLS] * self._size >= PAID else self._n_unpaid
        self._size = max(sum(array.size for array in data.values()), 1)
        if self._n_unpaid >= FREE_PREPARATIONS and not has_waited:
            wait = (PAID // self._size + 1) << self._n_unpaid - FREE_PREPARATIONS
            return self._install(None, {}, min(wait, _NEVER - 1))
        self._install(prepare(), data, _NEVER)
        self._n_unpaid += 1

    def _install(self, variant: Variant | None, data: Mapping[int, np.ndarray], most_calls: int) -> None:
        words, expected = [variant.kernel.address, ctypes.addressof(variant.constants)] if variant else [0, 0], []
        words += [0, most_calls, len(data)]
        for position, array in data.items():
            is_fixed = variant is not None and position in variant.fixed
            numbers = [*array.shape, *array.strides * is_fixed]
            expected.append(cells := (_WORD * (len(numbers) + fingerprints.N_WORDS))(*numbers))
            sealed = array.ctypes.data if variant and position in variant.sealed else 0
            words += [self._cells[position], len(numbers), array.nbytes * is_fixed, sealed, ctypes.addressof(cells)]
            if is_fixed:
                digest = ctypes.addressof(cells) + len(numbers) * CELL
                self._fingerprint(array.ctypes.data, array.nbytes, fingerprints.KEY, digest)
        self._records.append((record := (_WORD * len(words))(*words), expected, variant))
        self.state[_RECORD], self.variant = ctypes.addressof(record), variant
        time.sleep(0)  # releases the GIL, which orders that store before the load below
        if not self.state[_N_USERS]:
            del self._records[:-1]
