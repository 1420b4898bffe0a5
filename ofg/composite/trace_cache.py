"""A bounded store of traces, for `@op` and `to_torch`."""

from collections import OrderedDict
from collections.abc import Hashable
from threading import Lock
from typing import Any

from ofg.autodiff import revisions

_MAX_TRACES = 128


class Traces[T]:
    """The most recently used traces. Threads may share it, and a copy or a pickle of it is empty.

    Any trace may hold a call of any op, so all are dropped when an op that is in use gets a new rule.
    """

    def __init__(self) -> None:
        self._items: OrderedDict[Hashable, T] = OrderedDict()
        self._lock, self._revision = Lock(), revisions.latest()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if self._revision != (latest := revisions.latest()):
                self._items.clear()
                self._revision = latest
            if (trace := self._items.get(key)) is not None:
                self._items.move_to_end(key)
            return trace

    def add(self, key: Hashable, trace: T) -> T:
        with self._lock:
            trace = self._items.setdefault(key, trace)
            if len(self._items) > _MAX_TRACES:
                self._items.popitem(last=False)
            return trace

    def __len__(self) -> int:
        return len(self._items)

    def __reduce__(self) -> tuple[Any, ...]:
        return Traces, ()
