"""Which calls `inline=None` keeps: those of an op that is called many times, where that is safe.

Writing out a hundred calls makes compiling ten times slower. But PyTensor's stabilizing rewrites cannot
reach across a call. Most centre on a logarithm or a division, so a call is kept only if no chain of plain
arithmetic leads from it to one of those, or from one into it. The rest mend `exp(x) - 1` and the like, so it
must not lie between such a function and the 1 either.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.tensor import special
from pytensor.tensor.elemwise import DimShuffle

from ofg.composite.op_from_graph import Inlining, OpFromGraph
from ofg.graph.body import Body
from ofg.graph.expansion import MANY_CALLS
from ofg.graph.rebuilding import core_op, fill_value

_CENTRES = (ps.Log, ps.Log1p, ps.Log1mexp, ps.Log2, ps.Log10, ps.TrueDiv, ps.Reciprocal, special.XLogY)
# A rewrite may end at one of these, but does not look past it.
_ENDS = (ps.Exp, ps.Expm1, ps.Sigmoid, ps.Softplus, ps.Tanh, ps.Sin, ps.Cos, ps.Erf, ps.Erfc, special.Softmax)
_NEAR_ONE = (ps.Exp, ps.Sigmoid, ps.Erf, ps.Erfc)


def repeated_ops(nodes: Iterable[Apply]) -> set[OpFromGraph]:
    """The ops with `inline=None` that one graph, this one or a body within it, calls many times."""
    repeated, seen, graphs = set[OpFromGraph](), set[Body](), [nodes]
    while graphs:
        ops = [node.op for node in graphs.pop() if isinstance(node.op, OpFromGraph)]
        calls = Counter(op.body for op in ops)
        repeated |= {op for op in ops if calls[op.body] >= MANY_CALLS}
        graphs += [body.nodes for body in calls if body not in seen]
        seen |= calls.keys()
    return {op for op in repeated if op.inlining is Inlining.UNLESS_REPEATED}


class _Role(NamedTuple):
    """How a node takes part in chains of arithmetic."""

    leads_to_centre: bool  # from its inputs
    comes_from_centre: bool  # at its outputs
    passes: bool  # from its inputs to its outputs


def _near_a_logarithm(node: Apply) -> _Role:
    is_centre = isinstance(core_op(node), _CENTRES)
    return _Role(is_centre, is_centre, not isinstance(core_op(node), _ENDS))


def _near_a_cancellation(node: Apply) -> _Role:
    is_sum = isinstance(core_op(node), ps.Add | ps.Sub)
    passes = is_sum or isinstance(core_op(node), ps.Neg | DimShuffle)
    return _Role(is_sum and any(map(_is_unit, node.inputs)), isinstance(core_op(node), _NEAR_ONE), passes)


def _is_unit(variable: Variable) -> bool:
    value = fill_value(variable)
    return value is not None and bool((abs(value) == 1).all())


class _Chains:
    def __init__(self, stock_role: Callable[[Apply], _Role]) -> None:
        self._stock_role = stock_role
        self._roles: dict[Op, _Role] = {}

    def role(self, node: Apply) -> _Role:
        if not isinstance(node.op, OpFromGraph):
            return self._stock_role(node)
        if node.op not in self._roles:
            body = node.op.body
            self._roles[node.op] = _Role(
                not self.before_centres(body.nodes).isdisjoint(body.inputs),
                not self.after(body.nodes).isdisjoint(body.outputs),
                not self.after(body.nodes, body.inputs).isdisjoint(body.outputs),
            )
        return self._roles[node.op]

    def before_centres(self, nodes: Sequence[Apply]) -> set[Variable]:
        found: set[Variable] = set()
        for node in reversed(nodes):
            role = self.role(node)
            if role.leads_to_centre or (role.passes and not found.isdisjoint(node.outputs)):
                found.update(node.inputs)
        return found

    def after(self, nodes: Sequence[Apply], sources: Iterable[Variable] = ()) -> set[Variable]:
        """What arithmetic makes of the centres' results, and of `sources`."""
        found = set(sources)
        for node in nodes:
            role = self.role(node)
            if role.comes_from_centre or (role.passes and not found.isdisjoint(node.inputs)):
                found.update(node.outputs)
        return found


def safe_to_keep(nodes: Sequence[Apply], candidates: set[OpFromGraph]) -> set[Apply]:
    """The calls of `candidates`, among these sorted nodes, that no stabilizing rewrite could need to cross."""
    logarithms, cancellations = _Chains(_near_a_logarithm), _Chains(_near_a_cancellation)
    near = logarithms.before_centres(nodes) | logarithms.after(nodes)
    near |= cancellations.before_centres(nodes) & cancellations.after(nodes)
    return {node for node in nodes if node.op in candidates and near.isdisjoint([*node.inputs, *node.outputs])}
