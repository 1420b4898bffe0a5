"""Where a node came from, for the messages of run-time errors."""

from collections.abc import Sequence
from itertools import islice

from pytensor.graph.basic import Apply
from pytensor.graph.traversal import ancestors

from ofg.graph.rebuilding import core_op, source_line

_NEARBY = 30  # variables


def op_name(node: Apply) -> str:
    return type(core_op(node)).__name__


def place_of(origin: Sequence[Apply]) -> str:
    """The innermost of these nested nodes, and the source line of the first that has one."""
    if not origin:
        return "a fused region"
    names = " in ".join(map(op_name, reversed(origin)))
    for node in reversed(origin):
        if line := source_line(node.outputs[0]):
            return f"{names}, at {line}"
    # Some of PyTensor's rewrites drop the line of what they replace.
    line = next(filter(None, map(source_line, islice(ancestors(origin[0].inputs), _NEARBY))), None)
    return f"{names}, near {line}" if line else names
