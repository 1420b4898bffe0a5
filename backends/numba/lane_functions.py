"""PyTensor's own Numba code for a scalar op, for use inside a loop of ours."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import pytensor.scalar as ps
from pytensor import config
from pytensor.link.numba.dispatch.basic import numba_funcify_and_cache_key


def lane_function(op: ps.ScalarOp, dtypes: Sequence[str]) -> tuple[Any, str | None]:
    """The jitted function, and its cache key if it has one."""
    return _jitted(op, tuple(dtypes), config.numba__fastmath)


# Numba takes a while over each, and a long formula uses the same few many times.
@lru_cache(maxsize=256)
def _jitted(op: ps.ScalarOp, dtypes: tuple[str, ...], fastmath: bool) -> tuple[Any, str | None]:
    node = op.make_node(*(ps.get_scalar_type(dtype)() for dtype in dtypes))
    function, key = numba_funcify_and_cache_key(op, node=node)
    # Stock's key has only the op's class, though its code calls whichever function the instance names.
    return function, key and f"{key} {getattr(op, 'nfunc_spec', None)}"
