"""The variants of a region's kernel, and the function that finds the one for a call.

A sequential loop over small arrays is several times faster once their lengths are constants. Where the graph does not
know them, the kernel is compiled at its first call, for the lengths that it meets. Each variant starts with guards, and
a call tries one after another. Python is entered only to compile the next variant, and to word an error.
"""

import ctypes
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from hashlib import sha256
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import llvmlite.binding as llvm
import numpy as np
from numba.core.compiler_lock import global_compiler_lock

from ofg.backends.loops.codegen.abi import Frame
from ofg.backends.loops.fusion.fixed_data import Prepared
from ofg.backends.loops.ir.errors import FIRST_SITE, MISMATCH, RAISED
from ofg.backends.loops.ir.plan import Assumptions, Parameter, Plan
from ofg.backends.loops.runtime import threads
from ofg.backends.loops.runtime.cache import Kernel, kernel_name, load_function, load_kernel
from ofg.backends.loops.runtime.data_guard import DataGuard, Variant
from ofg.backends.loops.simd.builder import Code, Int, Integer, MutableInt
from ofg.backends.loops.simd.target import Target

MAX_SPECIALIZED = 8  # after which further lengths get a kernel that serves all
_N_SLOTS = MAX_SPECIALIZED + 3
_WORD = ctypes.c_int64
_CALLBACK = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD, _WORD)

_ON_TWO_WORDS = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD)
_exceptions: dict[int, Callable[[], BaseException]] = {}  # by thread. Numba asks twice, and a traceback holds arrays.
_tables: dict[str, Any] = {}  # by symbol. Code that Numba has linked may refer to one for good.
_named: WeakValueDictionary[str, Variants] = WeakValueDictionary()


def last_exception() -> BaseException:
    """Why this thread's last kernel failed."""
    return _exceptions.get(threading.get_ident(), lambda: RuntimeError("A kernel has failed in another thread."))()


def _dispatch(code: Code, table: Int, frame: Int) -> Integer:
    """A table has a callback, and then for each slot the addresses of a kernel and of its constants."""
    slot, status = MutableInt(code, 0), MutableInt(code, MISMATCH)
    with code.while_(lambda: status.get() == MISMATCH):
        cell = 1 + 2 * slot.get()
        with code.when(code.read(table, cell) == 0, likely=False):
            has_failed = code.call_address(code.read(table), frame, slot.get(), MISMATCH) != 0
            with code.when(has_failed):
                code.ret(RAISED)
        code.builder.fence("acquire")
        status.set(code.call_address(code.read(table, cell), frame, code.read(table, cell + 1)))
        slot.set(slot.get() + 1)
    with code.when(status.get() <= FIRST_SITE, likely=False):
        code.call_address(code.read(table), frame, slot.get() - 1, status.get())
    return status.get()


class SharedData(NamedTuple):
    positions: Sequence[int]  # among the arguments
    planner: Callable[[Mapping[int, np.ndarray], Assumptions], Prepared | None]


def _kept(function: Callable[..., object], *arguments: Any) -> int:
    """A status. What the function raises cannot cross the machine code."""
    try:
        function(*arguments)
    except BaseException as error:
        _exceptions[threading.get_ident()] = partial(lambda error: error, error)
        return RAISED
    return 0


class Variants:
    """`dispatcher(address, frame)` runs the kernel. A status of `FIRST_SITE` or below is for `last_exception`."""

    def __init__(
        self,
        planner: Callable[[Assumptions], Plan],
        target: Target,
        data: SharedData | None = None,
        n_threads: int | Callable[[], int] = 1,
        pool: Kernel | None = None,
    ) -> None:
        self.plan, self._planner, self.target = planner(Assumptions()), planner, target
        self.compiled: dict[Assumptions, Plan] = {}
        self._constants: list[Any] = []
        self._callback, self._n_threads = _CALLBACK(self._serve), n_threads
        own_pool = _ON_TWO_WORDS(partial(_kept, threads.share, n_threads)) if n_threads != 1 else 0
        self._pool = pool.address if pool else own_pool
        renew = _ON_TWO_WORDS(partial(_kept, self._renew, data))
        self.guard = data and DataGuard(renew, Frame(self.plan).arguments, target)  # which takes the first slot
        self._attach((_WORD * (1 + 2 * _N_SLOTS))())
        self.dispatcher = load_function("ofg_dispatch", 2, _dispatch, target)

    def _attach(self, table: Any) -> None:
        first = [self.guard.kernel.address, ctypes.addressof(self.guard.state)] if self.guard else [0, 0]
        table[:] = [ctypes.cast(self._callback, ctypes.c_void_p).value, *first, *[0] * (2 * _N_SLOTS - 2)]
        self._table, self.address = table, ctypes.addressof(table)

    @cached_property
    def _code(self) -> Hashable:
        return kernel_name(self.plan, self.target), self.plan.sites, self._n_threads

    def _is_like(self, other: Variants) -> bool:
        """An exception's class may have been defined anew, or a large constant written to."""
        pairs = zip(self.plan.constants, other.plan.constants, strict=False)
        is_same_code = not (self.guard or other.guard) and self._code == other._code
        return is_same_code and all(a.shape == b.shape and a.tobytes() == b.tobytes() for a, b in pairs)

    @global_compiler_lock
    def named(self) -> tuple[Variants, str]:
        """These or their like, with a symbol for their table that lasts as long as they are kept.

        It is the first that is free for such a frame, whatever the kernel. So Numba's cache has its caller already.
        """
        frame = self.plan.arguments, [len(window.shape) for window in self.plan.results], len(self.plan.lane_calls)
        names = (f"{self.dispatcher.name}_{sha256(repr(frame).encode()).hexdigest()}_{i}" for i in count())
        name = next(name for name in names if (other := _named.get(name)) is None or self._is_like(other))
        if (variants := _named.setdefault(name, self)) is self:
            self._attach(_tables.setdefault(name, self._table))
            llvm.add_symbol(name, self.address)
            self.compile_early()  # so that processes that fork from this one need not
        return variants, name

    @global_compiler_lock
    def compile_early(self) -> None:
        """The first variant, unless it depends on a call's lengths or data."""
        if not self.plan.parameters and not self.guard:
            self._compile(Assumptions())

    def _serve(self, frame: int, slot: int, status: int) -> int:
        cells, slot = (_WORD * Frame(self.plan).size).from_address(frame), slot - bool(self.guard)
        if status == MISMATCH:
            return _kept(self._compile_for, cells, slot)
        if status != RAISED:
            site = list(self.compiled.values())[slot].sites[FIRST_SITE - status]
            _exceptions[threading.get_ident()] = partial(site.exception, *cells[Frame.COMPARED : Frame.COMPARED + 2])
        return 1

    @global_compiler_lock
    def _compile_for(self, cells: Any, slot: int) -> None:
        if slot == len(self.compiled):  # or another thread has got there first
            assumptions = self._assumptions(cells, self.plan.parameters if slot < MAX_SPECIALIZED else ())
            self._compile(assumptions._replace(is_usual=assumptions not in self.compiled))

    @global_compiler_lock
    def _renew(self, shared: SharedData, frame: int, stale: int) -> None:
        cells = (_WORD * Frame(self.plan).size).from_address(frame)
        data = {position: self._argument(cells, position) for position in shared.positions}

        def prepare() -> Variant | None:
            parameters = [parameter for parameter in self.plan.parameters if parameter.position not in data]
            if (prepared := shared.planner(data, self._assumptions(cells, parameters))) is None:
                return None
            return Variant(*self._load(prepared.plan), prepared.fixed, prepared.sealed)

        assert self.guard
        self.guard.renew(stale, data, prepare)

    def _argument(self, cells: Any, position: int) -> np.ndarray:
        """A view of the caller's memory."""
        (dtype, rank), start = self.plan.arguments[position], Frame(self.plan).arguments[position]
        address, *numbers = cells[start : start + 1 + 2 * rank]
        layout = {"shape": tuple(numbers[:rank]), "strides": tuple(numbers[rank:]), "typestr": np.dtype(dtype).str}
        return np.asarray(SimpleNamespace(__array_interface__={**layout, "data": (address, True), "version": 3}))

    def _assumptions(self, cells: Any, parameters: Sequence[Parameter]) -> Assumptions:
        def value(parameter: Parameter) -> int | None:
            array = self._argument(cells, parameter.position)
            number = int(array) if parameter.axis is None else array.shape[parameter.axis]
            return number if 0 <= number <= self.target.tuning.specialized_length else None

        return Assumptions(tuple((parameter, value(parameter)) for parameter in parameters))

    def _load(self, plan: Plan) -> tuple[Plan, Kernel, Any]:
        """With its table of constants. All variants have one frame."""
        plan = replace(plan, lane_calls=self.plan.lane_calls)
        words = [ctypes.cast(self._pool, ctypes.c_void_p).value or 0, *(data.ctypes.data for data in plan.constants)]
        return plan, load_kernel(plan, self.target), (_WORD * len(words))(*words)

    def _compile(self, assumptions: Assumptions) -> None:
        plan, kernel, constants = self._load(self.plan if assumptions == Assumptions() else self._planner(assumptions))
        cell = 1 + 2 * (bool(self.guard) + len(self.compiled))
        self._constants.append(constants)
        self.compiled[assumptions] = plan
        self._table[cell + 1] = ctypes.addressof(constants)
        self._table[cell] = kernel.address
