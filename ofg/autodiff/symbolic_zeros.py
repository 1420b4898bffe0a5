"""Remove absent terms from a graph that was written as if they were all there.

Filling them with zeros would waste work, and would turn `0 * inf` into NaN.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import pytensor.scalar as ps
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Alloc, ExtractDiag, Join, MakeVector, Split
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor, IncSubtensor, Subtensor

from ofg.autodiff.links import disconnected
from ofg.graph.expansion import open_plain_ops
from ofg.graph.rebuilding import copy_if_changed, core_op, is_zeros, replay, zero_term

_ALL, _FIRST = slice(None), slice(1)
_LINEAR_IN_FIRST = (
    *(ps.Neg, ps.Identity, ps.Cast, ps.TrueDiv, ViewOp, DimShuffle, Sum, Reshape, SpecifyShape),
    *(Alloc, Subtensor, AdvancedSubtensor, Split, ExtractDiag),
)
# For each kind of op: its result is zero if any, or if all, of these operands are.
_VANISHES: dict[Any, tuple[Any, slice]] = {
    _LINEAR_IN_FIRST: (any, _FIRST),
    (ps.Mul, Dot): (any, _ALL),
    ps.Second: (any, slice(1, 2)),
    (ps.Add, ps.Sub, Join, MakeVector): (all, _ALL),
    ps.Switch: (all, slice(1, 3)),
    (IncSubtensor, AdvancedIncSubtensor): (all, slice(2)),
}


def drop_terms(outputs: Sequence[Variable], absent: Mapping[Variable, Variable]) -> list[Variable]:
    """Rewrite `outputs` without the keys of `absent`, which maps each such term to its primal.

    An output that is zero without them comes back disconnected. Zeros are written only where an op
    needs the operand, as a join or a norm does.
    """
    outputs = open_plain_ops(outputs)
    replacements = {term: zero_term(primal) for term, primal in absent.items()}
    vanished = set(replacements.values())

    def remake(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        results = copy_if_changed(node, inputs)
        if _vanishes(node, inputs, vanished):
            results = [result.zeros_like() for result in results]  # type: ignore[attr-defined]
            vanished.update(results)
        elif isinstance(core_op(node), ps.Add | ps.Sub) and not vanished.isdisjoint(inputs):
            shorter = _sum_of_the_rest(node, inputs, vanished)
            if shorter.type == results[0].type:
                return [shorter]
        return results

    results = replay(toposort(outputs), outputs, replacements, remake)
    return [disconnected() if result in vanished else result for result in results]


def _vanishes(node: Apply, inputs: list[Variable], vanished: set[Variable]) -> bool:
    for kinds, (quantifier, operands) in _VANISHES.items():
        if isinstance(core_op(node), kinds) and not vanished.isdisjoint(inputs[operands]):
            return quantifier(variable in vanished or is_zeros(variable) for variable in inputs[operands])
    return False


def _sum_of_the_rest(node: Apply, inputs: list[Any], vanished: set[Variable]) -> Variable:
    first, *rest = (variable for variable in inputs if variable not in vanished)
    if isinstance(core_op(node), ps.Sub) and inputs[0] in vanished:
        return -first
    return sum(rest, first)
