"""nutpie samples on read-only copies of the data, which need no check for changes in each call."""

import gc
from collections.abc import Iterator

import numpy as np
from nutpie.compile_pymc import CompiledPyMCModel

from ofg import sealed


def _copies() -> Iterator[np.ndarray]:
    # A kernel is given bare addresses, and nutpie keeps no list of its models. Each refers to its class.
    for model in gc.get_referrers(CompiledPyMCModel):
        if type(model) is CompiledPyMCModel:
            yield from getattr(model, "shared_data", {}).values()


sealed.SOURCES.append(_copies)
