"""`enable` and `disable`: give ofg's compiler passes to functions that hold no ofg op."""

from contextlib import AbstractContextManager, ExitStack
from numbers import Integral

_enabled, _threads = False, 1


def is_enabled() -> bool:
    return _enabled


def n_threads() -> int:
    return _threads


def enable(*, threads: int = 1) -> AbstractContextManager[object]:
    """Apply ofg's passes to every function compiled from now on, in any thread.

    On Numba, their large loops run on this many `threads`, with the same results on any number.
    In a `with` statement, the earlier setting comes back on exit. Compiled functions stay as they are.
    """
    if isinstance(threads, bool) or not isinstance(threads, Integral):
        raise TypeError(f"threads must be an integer, not {type(threads).__name__}.")
    if threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}.")
    return _set(True, int(threads))


def disable() -> AbstractContextManager[object]:
    """Undo `enable`. Functions that hold an ofg op still get the passes."""
    return _set(False, 1)


def _set(enabled: bool, threads: int) -> ExitStack:
    global _enabled, _threads
    restore = ExitStack()
    restore.callback(_set, _enabled, _threads)
    _enabled, _threads = enabled, threads
    return restore
