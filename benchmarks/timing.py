"""Time contenders side by side, each in a process of its own, after checking that they agree."""

import ctypes
import math
import multiprocessing
import re
import time
import timeit
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.testing import assert_allclose

import ofg

SIZES = ("usual", "small", "large")  # in this order, so that the usual size meets the empty cache
_ROUNDS, _MAX_SECONDS = 12, 1.0


@dataclass
class Figures:
    """One contender's, by size. `start` is the time from the formula to the first result."""

    start: dict
    seconds: dict
    memory: dict


def warm_up():
    """Pay the one-off imports, so that they are charged to nobody's first call."""
    x = pt.dvector()
    for function in (pt.cos, ofg.op(lambda x: pt.tanh(x))):
        pytensor.function([x], function(x).prod(), mode="NUMBA")(np.ones(2))


def race(contenders, inputs, tolerance=1e-9, prepare=lambda: None, round_seconds=0.015):
    """Each contender turns the inputs of one size into a call, which returns arrays.

    They must agree to `tolerance`, relative to each array's largest element.
    """
    figures = {name: Figures({}, {}, {}) for name in contenders}
    with ExitStack() as stack:
        workers, expected, cached = {}, {}, _cached()
        for name, start in contenders.items():
            ask = workers[name] = stack.enter_context(_worker(_Contender(start, inputs, round_seconds), prepare))
            for size in filter(inputs.__contains__, SIZES):
                figures[name].start[size], results = ask("start", size)
                for got, wanted in zip(results, expected.setdefault(size, results), strict=True):
                    allowed = tolerance * np.abs(wanted).max(initial=0)
                    assert_allclose(got, wanted, rtol=0, atol=allowed, equal_nan=False, err_msg=f"{name}, {size}")
            # Nobody finds what another has compiled.
            for path in sorted(_cached() - cached, reverse=True):
                path.rmdir() if path.is_dir() else path.unlink()
        for size in inputs:
            # Interleaved, so that drift hits all alike. Long calls get fewer rounds.
            times = {name: [] for name in workers}
            for _ in range(_ROUNDS):
                for name, ask in workers.items():
                    times[name] += [ask("time", size)] if sum(times[name]) < _MAX_SECONDS else []
            for name, ask in workers.items():
                figures[name].seconds[size] = best = min(times[name])
                figures[name].memory[size] = ask("memory", size) if best < _MAX_SECONDS else None
    return figures


def _cached():
    return set(Path(pytensor.config.base_compiledir).rglob("*"))


class _Contender:
    def __init__(self, start, inputs, round_seconds):
        self._round_seconds = round_seconds
        self._start, self._inputs, self._calls, self._counts = start, inputs, {}, {}

    def start(self, size):
        began = time.perf_counter()
        self._calls[size] = self._start(self._inputs[size])
        results = self._calls[size]()
        return time.perf_counter() - began, [np.asarray(result) for result in results]

    def time(self, size):
        count = self._counts.get(size, 1)
        seconds = timeit.timeit(self._calls[size], number=count) / count
        self._counts[size] = math.ceil(self._round_seconds / seconds)
        return seconds

    def memory(self, size):
        """How far one call raises the resident memory, in bytes, once the allocator has given back what it held."""
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, _ = _peak_memory(), self._calls[size]()
        return _peak_memory() - before


def _peak_memory():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def _worker(contender, prepare):
    """A function that calls the contender's methods in a forked process."""
    here, there = multiprocessing.Pipe()

    def serve():
        prepare()
        while True:
            method, size = there.recv()
            there.send(getattr(contender, method)(size))

    def ask(*request):
        here.send(request)
        return here.recv()

    process = multiprocessing.get_context("fork").Process(target=serve)
    process.start()
    there.close()
    try:
        yield ask
    finally:
        process.kill()
        process.join()
