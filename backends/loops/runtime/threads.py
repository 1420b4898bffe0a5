"""The pool that takes the chunks of a large loop."""

import ctypes
import os
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache

_WORKER = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)


@cache
def _pool(n_helpers: int, process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads, and so needs a pool of its own."""
    return ThreadPoolExecutor(n_helpers, "ofg")


def share(n_threads: int, worker: int, job: int) -> None:
    """Run `worker(job)`, which takes chunks until none is left, in this thread and in any helpers that are free.

    Calls through ctypes release the GIL. Numba's own pools are safe either after a fork or for several callers.
    """
    helpers, work = list[Future[int]](), _WORKER(worker)
    try:
        helpers += (_pool(n_threads - 1, os.getpid()).submit(work, job) for _ in range(n_threads - 1))
        work(job)
    finally:  # the job is the caller's memory, so no helper may outlast an interrupt
        wait([helper for helper in helpers if not helper.cancel()])
