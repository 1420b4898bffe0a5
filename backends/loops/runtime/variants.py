"""The variants of a region's kernel, and the function that finds the one for a call.

A sequential loop over small arrays is several times faster once their lengths are constants. Where the graph does not
know them, the kernel is compiled at its first call, for the lengths that it meets. Each variant starts with guards, and
a call tries one after another. Python is entered only to compile the next variant, and to word an error.
"""

import ctypes
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any
from weakref import WeakValueDictionary

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock

from ofg.backends.loops.codegen.abi import Frame
from ofg.backends.loops.ir.errors import FIRST_SITE, MISMATCH
from ofg.backends.loops.ir.plan import Assumptions, Parameter, Plan
from ofg.backends.loops.runtime.cache import kernel_name, load, load_kernel, versioned
from ofg.backends.loops.simd.builder import Code, Int, Integer, MutableInt, define_function
from ofg.backends.loops.simd.target import Target

MAX_SPECIALIZED = 8  # after which further lengths get a kernel that serves all
_N_SLOTS = MAX_SPECIALIZED + 2
_WORD = ctypes.c_int64
_CALLBACK = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD, _WORD)

_exceptions: dict[int, Callable[[], BaseException]] = {}  # by thread. Numba asks twice, and a traceback holds arrays.
_tables: dict[str, Any] = {}  # by symbol. Code that Numba has linked may refer to one for good.
_named: WeakValueDictionary[str, Variants] = WeakValueDictionary()


def last_exception() -> BaseException:
    """Why this thread's last kernel failed."""
    return _exceptions.get(threading.get_ident(), lambda: RuntimeError("A kernel has failed in another thread."))()


def _digests(plan: Plan) -> list[bytes]:
    return [sha256(data.reshape(-1).view("uint8").data).digest() for data in plan.constants]


def _dispatch(code: Code, table: Int, frame: Int) -> Integer:
    """A table has a callback, and then for each slot the addresses of a kernel and of its constants."""
    slot, status = MutableInt(code, 0), MutableInt(code, MISMATCH)
    with code.while_(lambda: status.get() == MISMATCH):
        cell = 1 + 2 * slot.get()
        with code.when(code.read(table, cell) == 0, likely=False):
            has_failed = code.call_address(code.read(table), frame, slot.get(), MISMATCH) != 0
            with code.when(has_failed):
                code.ret(FIRST_SITE)
        code.builder.fence("acquire")
        status.set(code.call_address(code.read(table, cell), frame, code.read(table, cell + 1)))
        slot.set(slot.get() + 1)
    with code.when(status.get() <= FIRST_SITE, likely=False):
        code.call_address(code.read(table), frame, slot.get() - 1, status.get())
    return status.get()


class Variants:
    """`dispatcher(address, frame)` runs the kernel. A status of `FIRST_SITE` or below is for `last_exception`."""

    def __init__(self, planner: Callable[[Assumptions], Plan], target: Target, plan: Plan | None = None) -> None:
        self.plan, self._planner, self._target = plan or planner(Assumptions()), planner, target
        self.compiled: dict[Assumptions, Plan] = {}
        self._constants: list[Any] = []
        self._callback = _CALLBACK(self._serve)
        self._attach((_WORD * (1 + 2 * _N_SLOTS))())

        def emit() -> ir.Module:
            define_function(module := ir.Module(name), name, 2, _dispatch)
            return module

        self.dispatcher = load(name := versioned("ofg_dispatch", target), emit, target)

    def _attach(self, table: Any) -> None:
        table[:] = [ctypes.cast(self._callback, ctypes.c_void_p).value, *[0] * (2 * _N_SLOTS)]
        self._table, self.address = table, ctypes.addressof(table)

    @classmethod
    @global_compiler_lock
    def named(cls, plan: Plan, planner: Callable[[Assumptions], Plan], target: Target) -> tuple[Variants, str]:
        """With a symbol for their table, which is the same in each process. It lasts as long as they are kept."""
        contents = _digests(plan)
        name = "ofg_table_" + sha256(repr((kernel_name(plan, target), plan.sites, contents)).encode()).hexdigest()
        # An exception's class may have been defined anew, or a large constant written to.
        while (variants := _named.get(name)) and (variants.plan.sites, _digests(variants.plan)) != (
            plan.sites,
            contents,
        ):
            name += "_"
        if variants is None:
            variants = _named[name] = cls(planner, target, plan)
            variants._attach(_tables.setdefault(name, variants._table))
            llvm.add_symbol(name, variants.address)
            if not plan.parameters:  # now, so that processes that fork from this one need not
                variants._compile(Assumptions())
        return variants, name

    def _serve(self, frame: int, slot: int, status: int) -> int:
        cells = (_WORD * Frame(self.plan).size).from_address(frame)
        if status != MISMATCH:
            site = list(self.compiled.values())[slot].sites[FIRST_SITE - status]
            _exceptions[threading.get_ident()] = partial(site.exception, *cells[Frame.COMPARED : Frame.COMPARED + 2])
            return 1
        try:
            with global_compiler_lock:
                if slot == len(self.compiled):  # or another thread has got there first
                    self._compile(self._assumptions(cells))
        except BaseException as error:  # which cannot cross the machine code
            _exceptions[threading.get_ident()] = partial(lambda error: error, error)
            return 1
        return 0

    def _assumptions(self, cells: Any) -> Assumptions:
        """For a call that no variant has accepted."""
        starts, limit = Frame(self.plan).arguments, self._target.tuning.specialized_length

        def value(parameter: Parameter) -> int | None:
            start, dtype = starts[parameter.position], np.dtype(self.plan.arguments[parameter.position][0])
            if parameter.axis is None:
                number = int(np.frombuffer(ctypes.string_at(cells[start], dtype.itemsize), dtype)[0])
            else:
                number = cells[start + 1 + parameter.axis]
            return number if 0 <= number <= limit else None

        parameters = self.plan.parameters if len(self.compiled) < MAX_SPECIALIZED else ()
        usual = Assumptions(tuple((parameter, value(parameter)) for parameter in parameters))
        return usual._replace(is_usual=usual not in self.compiled)

    def _compile(self, assumptions: Assumptions) -> None:
        plan = self.plan
        if assumptions != Assumptions():  # all variants have one frame
            plan = replace(self._planner(assumptions), lane_calls=plan.lane_calls)
        kernel, slot = load_kernel(plan, self._target), len(self.compiled)
        self._constants.append((_WORD * len(plan.constants))(*(data.ctypes.data for data in plan.constants)))
        self.compiled[assumptions] = plan
        self._table[2 + 2 * slot] = ctypes.addressof(self._constants[-1])
        self._table[1 + 2 * slot] = kernel.address
