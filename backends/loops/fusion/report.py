"""The text of `explain`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pytensor.compile.ops import DeepCopyOp
from pytensor.graph.basic import Apply

from ofg import compat
from ofg.backends.loops.fusion.preparation import reason_to_leave
from ofg.backends.loops.fusion.region import Region
from ofg.backends.loops.ir.plan import Branch, Call, Loop, Statement, Storage, TileLoop, walk
from ofg.backends.loops.ir.tuning import Tuning
from ofg.backends.loops.lowering.fusible import is_uniform, is_view, refusal
from ofg.backends.loops.lowering.origins import op_name

_KINDS = {Loop: "sequential loop", Branch: "branch", TileLoop: "tile loop"}


def describe(fgraph: Any, tuning: Tuning) -> Iterator[str]:
    nodes = fgraph.toposort()
    left: dict[str, list[str]] = {}
    for node in nodes:
        if isinstance(node.op, Region):
            yield from _region(node.op, tuning)
        else:
            left.setdefault(_reason(node), []).append(op_name(node))
    for reason, names in left.items():
        yield f"Left to PyTensor, as {reason}: {_counted(names)}"
    for node in nodes:
        if not isinstance(node.op, Region) and _holds_regions(node):
            yield f"Inside {op_name(node)}:"
            yield from (f"  {line}" for line in describe(node.op.fgraph, tuning))


def _holds_regions(node: Apply) -> bool:
    inner = node.op.fgraph.apply_nodes if hasattr(node.op, "fgraph") else ()
    return isinstance(node.op, Region) or any(map(_holds_regions, inner))


def _counted(names: Iterable[str]) -> str:
    return ", ".join(name + f" x{count}" * (count > 1) for name, count in sorted(Counter(names).items()))


def _region(op: Region, tuning: Tuning) -> Iterator[str]:
    plan = op.plan(tuning)
    yield f"Fused: {_counted(op_name(node) for node in op.body.nodes if not is_view(node)) or 'copies of views'}"
    yield from (f"  {line}" for line in _loops(plan.body))
    temporaries = [b for b in plan.buffers if b.storage is Storage.TEMPORARY and set(b.shape) - {1}]
    yield f"  temporary arrays: {_counted(f'{len(b.shape)}-d {b.dtype}' for b in temporaries) or 'none'}"
    if plan.parameters:
        yield f"  compiled when it is called, for its steps' lengths of {tuning.specialized_length} or less"
    if op.is_prepared:
        yield "  planned again when it is called, if work on its shared data can be done once"
    if by_lane := [type(scalar_op).__name__ for scalar_op, *_ in plan.lane_calls]:
        yield f"  called lane by lane, for want of a vector form: {_counted(by_lane)}"


def _loops(statements: Sequence[Statement]) -> Iterator[str]:
    for statement in statements:
        match statement:
            case TileLoop(_, nests):
                ranks = ", ".join(f"{len(nest.dims)}-d" for nest in nests)
                yield f"one pass over memory, in tiles, with these loops: {ranks}"
            case Loop() | Branch():
                parts = [_KINDS.get(type(part)) or getattr(part, "routine", None) for part in walk([statement])]
                inside = _counted(filter(None, parts[1:]))
                yield f"a {parts[0]}, with: {inside}" if inside else f"a {parts[0]} of straight-line code"
            case Call(routine):
                yield f"a call of {routine}"


def _reason(node: Apply) -> str:
    if isinstance(node.op, compat.OpWithCoreShape):  # which PyTensor has wrapped around it by now
        node = node.op.fgraph.outputs[0].owner
    # Stock has also fused and scalarized what it was left.
    is_stock_loop = type(node.op).__module__.startswith("pytensor.tensor.rewriting")
    reason = refusal(node) if is_stock_loop else reason_to_leave(node)
    if reason and not reason.endswith("in place"):
        return reason
    if is_view(node) or isinstance(node.op, DeepCopyOp):
        return "it only makes a view, a length or a copy of what is outside the regions"
    if all(map(is_uniform, [*node.inputs, *node.outputs])):
        return "it is one operation on single numbers, which costs less than calling a kernel"
    return "it works in place, or regions are turned off"
