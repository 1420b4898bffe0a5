"""The text of `explain`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from pytensor.graph.basic import Apply
from pytensor.tensor.elemwise import Elemwise

from ofg.backends.loops.fusion.region import Region
from ofg.backends.loops.ir.plan import Storage
from ofg.backends.loops.ir.tuning import Tuning
from ofg.backends.loops.lowering.fusible import WRITES, is_uniform, is_view, refusal
from ofg.graph.rebuilding import core_op


def describe(fgraph: Any, tuning: Tuning) -> Iterator[str]:
    nodes = fgraph.toposort()
    left: dict[str, list[str]] = {}
    for node in nodes:
        if isinstance(node.op, Region):
            yield from _region(node.op, tuning)
        else:
            left.setdefault(_reason(node, tuning), []).append(_name(node))
    for reason, names in left.items():
        yield f"Left to PyTensor, as {reason}: {_counted(names)}"
    for node in nodes:
        if not isinstance(node.op, Region) and _holds_regions(node):
            yield f"Inside {_name(node)}:"
            yield from (f"  {line}" for line in describe(node.op.fgraph, tuning))


def _holds_regions(node: Apply) -> bool:
    inner = node.op.fgraph.apply_nodes if hasattr(node.op, "fgraph") else ()
    return isinstance(node.op, Region) or any(map(_holds_regions, inner))


def _name(node: Apply) -> str:
    return type(core_op(node)).__name__


def _counted(names: Iterable[str]) -> str:
    return ", ".join(name + f" x{count}" * (count > 1) for name, count in sorted(Counter(names).items()))


def _region(op: Region, tuning: Tuning) -> Iterator[str]:
    plan = op.plan(tuning)
    yield f"Fused: {_counted(_name(node) for node in op.fgraph.apply_nodes if not is_view(node))}"
    for tile_loop in (tile_loop for tile_loop in plan.tile_loops if tile_loop.tiled):
        ranks = ", ".join(f"{len(nest.dims)}-d" for nest in tile_loop.nests)
        yield f"  one pass over memory, in tiles, with these loops: {ranks}"
    temporaries = [b for b in plan.buffers if b.storage is Storage.TEMPORARY and any(dim is not None for dim in b.dims)]
    yield f"  temporary arrays: {_counted(f'{len(b.shape)}-d {b.dtype}' for b in temporaries) or 'none'}"
    if by_lane := [type(scalar_op).__name__ for scalar_op, *_ in plan.lane_calls]:
        yield f"  called lane by lane, for want of a vector form: {_counted(by_lane)}"


def _reason(node: Apply, tuning: Tuning) -> str:
    if is_view(node):
        return (
            refusal(node, tuning) or "it only makes a view, a length or a filled array for what is outside the regions"
        )
    if all(map(is_uniform, [*node.inputs, *node.outputs])):
        return "it is scalar work that no loop needs beside it, or computes a length"
    if isinstance(node.op, WRITES) or type(node.op).__name__ == "ComputedWrite":
        return "it writes into an existing array, or its value may broadcast or overwrite at run time"
    # By now stock has fused elementwise ops with each other, and with some reductions and lookups.
    is_stock_loop = isinstance(node.op, Elemwise) or type(node.op).__module__.startswith("pytensor.tensor.rewriting")
    if is_stock_loop or (reason := refusal(node, tuning)) is None:
        return "it is plain arithmetic or stands alone, so a region would save nothing"
    return reason
