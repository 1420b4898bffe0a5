"""Keep the results of an op that is called, not inlined, as finite as they would be inline.

PyTensor turns `switch(c, g, 0) / x` into `switch(c, g / x, 0)`, which keeps the NaNs of an untaken branch
out of a gradient. It cannot do so across a call, so masks are moved into and out of the body here.
"""

from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import Any

import pytensor.tensor as pt
from pytensor.compile.mode import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.tensor.type import DenseTensorType, float_dtypes

from ofg.composite.op_from_graph import Inlining, OpFromGraph
from ofg.graph.body import Body
from ofg.graph.rebuilding import is_zeros, placeholder
from ofg.rewriting import compilation


def is_kept_call(node: Apply) -> bool:
    return isinstance(node.op, OpFromGraph) and node.op.inlining is Inlining.CALLED


def _is_float_tensor(variable: Variable) -> bool:
    return isinstance(variable.type, DenseTensorType) and variable.type.dtype in float_dtypes


def _unmasked(variable: Any) -> tuple[Variable, Variable] | None:
    """`(keep, value)` if the variable is `switch(keep, value, 0)`, or a nest of such."""
    conditions, dtype = [], getattr(variable, "dtype", None)
    while _is_float_tensor(variable) and variable.owner_op == pt.switch:
        condition, if_true, if_false = variable.owner.inputs
        kept, dropped = (if_true, if_false) if is_zeros(if_false) else (if_false, if_true)
        if not is_zeros(dropped, or_negative=False) or not all(dropped.broadcastable):
            break
        # Not `~condition`: PyTensor's Python code for a fused graph turns ~True into -2.
        is_keep = kept is if_true and condition.dtype == "bool"
        conditions.append(condition if is_keep else (pt.neq if kept is if_true else pt.eq)(condition, 0))
        variable = kept
    return (reduce(and_, conditions), variable.astype(dtype)) if conditions else None


def _masked(keep: Variable, value: Any) -> Variable:
    return pt.switch(keep, value, pt.constant(0, dtype=value.dtype))


def _parts(argument: Any) -> tuple[str, Sequence[Variable]]:
    """How an argument is passed: as a mask and a value, as the shape of its zeros, or whole."""
    if (pair := _unmasked(argument)) is not None:
        return "masked", pair
    if _is_float_tensor(argument) and is_zeros(argument, or_negative=False):
        return "zeros", list(argument.shape) if argument.ndim else []
    return "whole", [argument]


def _assemble(how: str, parts: Sequence[Variable], like: Any) -> Variable:
    if how == "whole":
        return parts[0]
    return like.type.filter_variable(_masked(*parts) if how == "masked" else pt.zeros(parts, like.dtype))


@node_rewriter([OpFromGraph])
def move_masks(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    if not is_kept_call(node) or (state := compilation.current(fgraph)) is None:
        return None
    body, passed = node.op.body_for(node.inputs), [_parts(argument) for argument in node.inputs]
    key = (move_masks, body, *((how, *(part.type for part in parts)) for how, parts in passed))
    if key not in (memo := state.memo):
        memo[key] = _with_masks_outside(body, passed, state)
    if memo[key] is None:
        return None
    op, masked_outputs = memo[key]
    results = iter(op.make_node(*(part for _, parts in passed for part in parts)).outputs)
    return [_masked(next(results), next(results)) if masked else next(results) for masked in masked_outputs]


def _with_masks_outside(
    body: Body, passed: Sequence[tuple[str, Sequence[Variable]]], state: compilation.Compilation
) -> tuple[OpFromGraph, list[bool]] | None:
    """An op that takes and returns masks apart from their values, or None if there are no masks."""
    absorbs = any(how != "whole" for how, _ in passed)
    if absorbs:
        groups = [[placeholder(part) for part in parts] for _, parts in passed]
        ways = [how for how, _ in passed]
        arguments = list(map(_assemble, ways, groups, body.inputs, strict=True))
        body = Body([part for group in groups for part in group], body.bind(arguments))
    body = state.stabilized(body)
    pairs = [_unmasked(output) for output in body.outputs]
    if not absorbs and not any(pairs):
        return None
    outputs = [part for pair, output in zip(pairs, body.outputs, strict=True) for part in pair or [output]]
    return OpFromGraph(body.inputs, outputs, inline=False), [pair is not None for pair in pairs]


# It takes turns with the rewrites that move masks through the graph around the call.
optdb["canonicalize"].register("ofg_move_masks", move_masks, "fast_run", use_db_name_as_tag=False)
