"""Whether a group of nodes would be faster as a region than in PyTensor's own loops."""

import math
from collections.abc import Mapping, Sequence

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from ofg.backends.loops.ir.op_traits import COSTLY
from ofg.backends.loops.ir.tuning import Tuning
from ofg.backends.loops.lowering.fusible import LOOKUPS, REDUCTIONS, index_entries, is_uniform

type Sources = Mapping[Apply, Sequence[Variable]]


def is_profitable(group: Sequence[Apply], sources: Sources, tuning: Tuning) -> bool:
    """`sources` has the variables that each node reads, seen through views."""
    sizes = {node: _size(node) for node in group if not all(map(is_uniform, [*node.inputs, *node.outputs]))}
    largest = max(sizes.values(), default=0)
    heavy = {node for node, size in sizes.items() if size >= largest / tuning.negligible_ratio}
    if largest >= tuning.long_array and all(_fits_a_plain_loop(node, heavy, sources) for node in heavy):
        return False
    if sum(type(node.op) in REDUCTIONS for node in sizes) > 1 and any(map(_is_elementwise, sizes)):
        return True
    for node in sizes:
        # A region checks indices as it goes, where stock's lookup would need a pass of its own.
        if isinstance(node.op, LOOKUPS) or _is_costly(node):
            return True
        stock_would_fuse = _is_elementwise(node) or type(node.op) in REDUCTIONS
        feeding = [v.owner for v in sources[node] if v.owner in sizes and not is_uniform(v)]
        if not all(stock_would_fuse and _is_elementwise(owner) for owner in feeding):
            return True
    return False


def _size(node: Apply) -> float:
    shapes = (getattr(variable.type, "shape", ()) for variable in [*node.inputs, *node.outputs])
    return max(math.inf if None in shape else math.prod(shape) for shape in shapes)


def _fits_a_plain_loop(node: Apply, heavy: set[Apply], sources: Sources) -> bool:
    """Stock makes one loop of plain arithmetic, with the reductions that end it and its lookups in vectors.

    That loop is the faster one: LLVM may reassociate it and multiply by reciprocals, which no region does.
    """
    fed = [variable for variable in sources[node] if variable.owner in heavy and not is_uniform(variable)]
    rank = max(map(_rank, sources[node]), default=0)
    # A value that is sliced, or is used again along another axis, makes stock store it and start another loop.
    if any(v not in map(_unshuffled, node.inputs) or isinstance(v.owner.op, Join) or _rank(v) < rank for v in fed):
        return False
    if _is_elementwise(node):  # over columns of a matrix, stock's loop would be strided
        return not _is_costly(node) and rank <= _rank(node.outputs[0])
    if isinstance(node.op, LOOKUPS):
        return rank <= 1 and all(isinstance(entry, Constant) for entry in index_entries(node))
    return type(node.op) in REDUCTIONS or (isinstance(node.op, Join) and node.outputs[0].type.ndim == 1)


def _unshuffled(variable: Variable) -> Variable:
    return _unshuffled(variable.owner.inputs[0]) if isinstance(variable.owner_op, DimShuffle) else variable


def _rank(variable: Variable) -> int:
    return getattr(variable.type, "broadcastable", ()).count(False)


def _is_elementwise(node: Apply) -> bool:
    return isinstance(node.op, Elemwise)


def _is_costly(node: Apply) -> bool:
    return _is_elementwise(node) and type(node.op.scalar_op) in COSTLY
