"""`enable` and `disable`: give ofg's compiler passes to functions that hold no ofg op."""

from contextlib import AbstractContextManager, ExitStack
from numbers import Integral

_enabled, _threads = False, 1


def is_enabled() -> bool:
    return _enabled


def n_threads() -> int:
    return _threads


def enable(*, threads: int = 1) -> AbstractContextManager[object]:
    """Compile every function from now on with ofg, in any thread, and give PyMC's models and JAX its derivatives.

    Without this, only a function that holds an ofg op is compiled so. Compiled functions stay as they are.

    Parameters
    ----------
    threads : int
        How many threads share a large loop on Numba. Results are the same on any number.

    Returns
    -------
    context manager
        The change holds at once. In a `with` statement, the earlier setting comes back on exit.

    Examples
    --------
    >>> import ofg
    >>> import pytensor
    >>> import pytensor.tensor as pt
    >>> x = pt.dvector()
    >>> with ofg.enable():
    ...     total = pytensor.function([x], pt.exp(x).sum())
    >>> total([0.0, 0.0]).item()
    2.0
    """
    if isinstance(threads, bool) or not isinstance(threads, Integral):
        raise TypeError(f"threads must be an integer, not {type(threads).__name__}.")
    if threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}.")
    return _set(True, int(threads))


def disable() -> AbstractContextManager[object]:
    """Undo `enable`. A function that holds an ofg op is still compiled with ofg.

    Returns
    -------
    context manager
        The change holds at once. In a `with` statement, the earlier setting comes back on exit.

    Examples
    --------
    >>> import ofg
    >>> import pytensor
    >>> import pytensor.tensor as pt
    >>> x = pt.dvector()
    >>> with ofg.enable(), ofg.disable():
    ...     total = pytensor.function([x], pt.exp(x).sum(), mode="NUMBA")
    >>> ofg.explain(total)
    Nothing is fused: ...
    """
    return _set(False, 1)


def _set(enabled: bool, threads: int) -> ExitStack:
    global _enabled, _threads
    restore = ExitStack()
    restore.callback(_set, _enabled, _threads)
    _enabled, _threads = enabled, threads
    return restore
