"""Give some of the stock ops that no region holds another Numba lowering, by swapping in a subclass.

Stock's code for a split, and for filling an array, takes Numba three seconds each to compile: more than most regions.
"""

from collections.abc import Callable
from copy import copy
from itertools import pairwise
from typing import Any

from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.link.numba.dispatch.basic import register_funcify_and_cache_key
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc, Split

from ofg.backends.loops.ir.plan import ErrorCode
from ofg.backends.loops.lowering.fusible import is_uniform
from ofg.backends.numba.scalar_scan import ScalarScan, is_all_scalars
from ofg.backends.numba.source import compile_source
from ofg.graph.rebuilding import placeholder


class Fill(Alloc):
    """An `Alloc` of one value."""


class SliceSplit(Split):
    """A `Split`, run as one slicing for each piece."""


# For a stock op's class: its substitute, and the nodes that this can stand in for.
_SUBSTITUTES: dict[type, tuple[type, Callable[[Apply], bool]]] = {
    Alloc: (Fill, lambda node: is_uniform(node.inputs[0])),
    Split: (SliceSplit, lambda node: True),
    Scan: (ScalarScan, lambda node: is_all_scalars(node.op.fgraph)),
}


def substitute_ops(fgraph: FunctionGraph) -> None:
    for node in [node for node in fgraph.toposort() if type(node.op) in _SUBSTITUTES]:
        substitute, applies = _SUBSTITUTES[type(node.op)]
        if applies(node):
            op = copy(node.op)
            op.__class__ = substitute
            outputs = Apply(op, node.inputs, [placeholder(output) for output in node.outputs]).outputs
            fgraph.replace_all_validate(list(zip(node.outputs, outputs, strict=True)), reason="ofg_substitutes")


@register_funcify_and_cache_key(Fill)
def _fill(op: Fill, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], str]:
    shape = "".join(f"np.int64(a{position}.item()), " for position in range(1, len(node.inputs)))
    line = f"return np.full(({shape}), a0.item(), np.dtype('{node.outputs[0].type.dtype}'))"
    return compile_source("fill", len(node.inputs), [line])


@register_funcify_and_cache_key(SliceSplit)
def _split(op: SliceSplit, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], str]:
    wrong, negative = (f"raise ValueError({error.value[1]!r})" for error in (ErrorCode.SPLIT, ErrorCode.NEGATIVE))
    edges = [f"edge{position}" for position in range(len(node.outputs) + 1)]
    lines = [f"if len(a1) != {len(node.outputs)}: {wrong}", "edge0 = 0"]
    for position, (start, stop) in enumerate(pairwise(edges)):
        lines += [f"{stop} = {start} + np.int64(a1[{position}])", f"if {stop} < {start}: {negative}"]
    pieces = ", ".join(f"a0[{':, ' * op.axis}{start}:{stop}]" for start, stop in pairwise(edges))
    return compile_source("split", 2, [*lines, f"if {edges[-1]} != a0.shape[{op.axis}]: {wrong}", f"return {pieces}"])
