"""Arrays that nothing will write to, such as a sampler's private copies of the data. Upper layers list them."""

from collections.abc import Callable, Iterable

import numpy as np

SOURCES: list[Callable[[], Iterable[np.ndarray]]] = []


def sealed_arrays() -> dict[int, np.ndarray]:
    """By address. Whoever keeps one can take it that the memory at that address does not change."""
    arrays = (array for source in SOURCES for array in source())
    return {array.ctypes.data: array for array in arrays if array.flags.owndata and not array.flags.writeable}
