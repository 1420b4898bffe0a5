"""Lower the ops of ours that return their first input: `After`, and `Unalias`, which may copy it."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from pytensor.graph.basic import Apply
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key

from ofg.autodiff.checkpoints import After
from ofg.rewriting.aliasing import Unalias


@register_funcify_default_op_cache_key(After)
def _compile_after(op: After, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], int]:
    @numba_njit
    def after(value: Any, *_: Any) -> Any:
        return value

    return after, 1


@numba.extending.register_jitable
def _bounds(array: Any) -> tuple[Any, Any]:
    """The range of addresses that it covers, which is what NumPy's `may_share_memory` compares."""
    low = high = np.int64(array.ctypes.data)
    for length, stride in zip((1, *array.shape), (0, *array.strides)):  # noqa: B905
        low, high = low + min((length - 1) * stride, 0), high + max((length - 1) * stride, 0)
    return low, high + array.itemsize


@register_funcify_default_op_cache_key(Unalias)
def _compile(op: Unalias, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], int]:
    @numba_njit
    def unalias(array: Any, other: Any) -> Any:
        (low, high), (other_low, other_high) = _bounds(array), _bounds(other)
        # `np.copy` keeps a contiguous layout, so both branches have the type that the argument has.
        return np.copy(array) if low < other_high and other_low < high else array

    return unalias, 1
