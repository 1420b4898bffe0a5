"""A count of the rules that were set on ops already in use. Whatever was traced under a lower count may be stale."""

from itertools import count

_counter = count(1)
_latest = 0


def latest() -> int:
    return _latest


def advance() -> int:
    global _latest
    _latest = next(_counter)
    return _latest
