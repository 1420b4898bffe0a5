"""Lower `Unalias`: compare the ranges of addresses that two arrays cover, as NumPy's `may_share_memory` does."""

from collections.abc import Callable
from typing import Any

from pytensor.graph.basic import Apply
from pytensor.link.numba.dispatch.basic import register_funcify_and_cache_key

from ofg.backends.numba.source import compile_source
from ofg.rewriting.aliasing import Unalias


@register_funcify_and_cache_key(Unalias)
def _compile(op: Unalias, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], str]:
    lines = []
    for position, variable in enumerate(node.inputs):
        reaches = [f"(a{position}.shape[{i}] - 1) * a{position}.strides[{i}]" for i in range(variable.type.ndim)]
        start = f"np.int64(a{position}.ctypes.data)"
        lines += [
            f"low{position} = {start}" + "".join(f" + min({reach}, 0)" for reach in reaches),
            f"high{position} = {start} + a{position}.itemsize" + "".join(f" + max({reach}, 0)" for reach in reaches),
        ]
    overlaps = " or ".join(f"(low0 < high{i} and low{i} < high0)" for i in range(1, len(node.inputs)))
    # `np.copy` keeps a contiguous layout, so both branches have the type that the argument has.
    return compile_source("unalias", len(node.inputs), [*lines, f"return np.copy(a0) if {overlaps} else a0"])
