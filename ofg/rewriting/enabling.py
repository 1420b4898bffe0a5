"""`enable` and `disable`: give ofg's compiler passes to functions that hold no ofg op."""

from contextlib import AbstractContextManager, ExitStack

_enabled = False


def is_enabled() -> bool:
    return _enabled


def enable() -> AbstractContextManager[object]:
    """Apply ofg's passes to every function compiled from now on, in any thread.

    In a `with` statement, the earlier setting comes back on exit. Compiled functions stay as they are.
    """
    return _set(True)


def disable() -> AbstractContextManager[object]:
    """Undo `enable`. Functions that hold an ofg op still get the passes."""
    return _set(False)


def _set(enabled: bool) -> ExitStack:
    global _enabled
    restore = ExitStack()
    restore.callback(_set, _enabled)
    _enabled = enabled
    return restore
