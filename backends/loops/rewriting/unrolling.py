"""Write out work on tall matrices of a few columns as work on each column.

A softmax over four classes, and the matrix products on either side of it, then become one loop over rows that keeps
everything in registers. Code grows with the columns, so a connected piece of such work is unrolled whole or not at all.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot

from ofg.backends.loops.ir.op_traits import weight_of
from ofg.backends.loops.ir.tuning import Tuning
from ofg.backends.loops.lowering.fusible import LOOKUPS, REDUCTIONS
from ofg.backends.loops.lowering.paired_products import paired_products
from ofg.backends.loops.rewriting.column_rules import Rule, Widths, by_vectors, rule_for
from ofg.backends.loops.rewriting.columns import Unrolled, short_axis
from ofg.graph.rebuilding import copy_if_changed, core_op, replace_outputs


def unroll_short_axes(fgraph: FunctionGraph, tuning: Tuning) -> None:
    nodes = fgraph.toposort()
    widths = _widths(nodes)
    rules = {node: rule for node in nodes if (rule := rule_for(node, widths, tuning))}
    paired = paired_products(nodes, tuning.max_shared_vectors).items()
    rules |= {node: rule for node, i in paired if node not in rules and (rule := by_vectors(node, i, tuning))}
    pieces = ({node: rules[node] for node in piece} for piece in _pieces(rules, tuning))
    chosen = {node for piece in pieces if _pays(piece, tuning) for node in piece}
    if not chosen:
        return
    graph = Unrolled(tuning)
    for node in nodes:
        if node in chosen:
            graph.made |= zip(node.outputs, rules[node].build(graph), strict=True)
        else:
            graph.made |= zip(node.outputs, copy_if_changed(node, list(map(graph.whole, node.inputs))), strict=True)
    replace_outputs(fgraph, list(map(graph.whole, fgraph.outputs)), reason="ofg_unrolling")


def _widths(nodes: Sequence[Apply]) -> Widths:
    """In `X @ B`, B tells how wide X is. The gradient's `X.T @ G` has no such factor."""
    widths: dict[tuple[Variable, int], int] = {}
    for left, right in (node.inputs for node in nodes if isinstance(node.op, Dot)):
        known = {(left, 1): right.type.shape[0], (right, 0): left.type.shape[1]}
        widths |= {key: width for key, width in known.items() if width}
    for node in (node for node in nodes if isinstance(node.op, DimShuffle) and node.op.new_order == (1, 0)):
        (matrix,), (transposed,) = node.inputs, node.outputs
        widths |= {(transposed, 1 - axis): widths[matrix, axis] for axis in (0, 1) if (matrix, axis) in widths}
    return widths


def _pieces(rules: Mapping[Apply, Rule], tuning: Tuning) -> Iterator[list[Apply]]:
    """The nodes, grouped where they share a tall matrix."""
    touching: dict[Variable, list[Apply]] = defaultdict(list)
    for node in rules:
        for variable in (v for v in [*node.inputs, *node.outputs] if short_axis(v, tuning) is not None):
            touching[variable].append(node)
    seen: set[Apply] = set()
    for first in rules:
        piece, stack = [], [first]
        while stack:
            if (node := stack.pop()) not in seen:
                seen.add(node)
                piece.append(node)
                stack.extend(other for v in [*node.inputs, *node.outputs] for other in touching.pop(v, ()))
        yield piece


def _pays(rules: Mapping[Apply, Rule], tuning: Tuning) -> bool:
    size = sum(rule.copies * weight_of(core_op(node), tuning) for node, rule in rules.items())
    if size > tuning.max_unrolled_ops or not any(rule.mixes for rule in rules.values()):
        return False
    # A matrix that comes from outside has to be packed column by column, which plain arithmetic does not repay.
    # If it is wide, a two-dimensional loop does as well for elementwise work and reductions.
    read = (v for node in rules for v in node.inputs[isinstance(node.op, LOOKUPS) :])  # a table is not packed
    given = (v for v in read if v.owner not in rules and not isinstance(v, Constant))
    # Packing one that is far shorter than the rest, as a table's prior does, costs little.
    longest = max(length or 0 for node in rules for v in node.outputs for length in (0, *v.type.shape))
    packed = [
        v for v in given if _needs_packing(v, tuning) and (None in v.type.shape or 8 * max(v.type.shape) > longest)
    ]
    is_wide = any(
        tuning.wide_columns <= (n or 0) <= tuning.max_columns for variable in packed for n in variable.type.shape
    )
    if is_wide and all(type(node.op) in REDUCTIONS for node, rule in rules.items() if rule.mixes):
        return False
    return not packed or any(weight_of(core_op(node), tuning) > 1 for node in rules)


def _needs_packing(variable: Variable, tuning: Tuning) -> bool:
    shape = getattr(variable.type, "shape", ())
    return len(shape) == 2 and 1 not in shape and (None in shape or max(shape) >= tuning.min_rows)
