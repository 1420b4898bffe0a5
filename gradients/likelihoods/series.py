"""Series that are summed until they converge, with derivatives of every order in every parameter.

A series is stated once, as a step. Its derivative is the same step on jets, which carry a value together with
its partial derivatives. That loop runs until the derivatives have converged too: at a whole-number shape a
continued fraction ends early, and its derivative does not.
"""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from itertools import product
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.assumptions import UNIT_MAGNITUDE, FactState, register_assumption
from pytensor.graph.basic import Apply, Variable, equal_computations
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.scalar.loop import ScalarLoop
from pytensor.tensor.elemwise import Elemwise

from ofg.composite.decorator import op
from ofg.gradients.likelihoods.slopes import differentiate_by_directions
from ofg.rewriting.positions import register_pass

# Near the mode a sum takes up to 8 sqrt(shape) steps. One that needs more than this gives NaN.
MAX_STEPS = 10_000_000
_TOLERANCE = 4e-15


def _number(value: Any) -> Any:
    return ps.constant(value, dtype="float64") if isinstance(value, int | float) else value


class Jet:
    """`parts[mask]` is the derivative along the directions whose bits are set. A missing one is zero."""

    def __init__(self, parts: dict[int, Any], size: int) -> None:
        self.parts, self.size = parts, size

    def like(self, other: Any) -> Jet:
        return other if isinstance(other, Jet) else Jet({0: _number(other)}, self.size)

    def part(self, mask: int) -> Any:
        return self.parts.get(mask, _number(0))

    def _summed(self, terms: Sequence[tuple[int, Any]]) -> Jet:
        masks = sorted({mask for mask, _ in terms})
        return Jet({m: reduce(ps.add, [term for mask, term in terms if mask == m]) for m in masks}, self.size)

    def __add__(self, other: Any) -> Jet:
        return self._summed([*self.parts.items(), *self.like(other).parts.items()])

    def __neg__(self) -> Jet:
        return Jet({mask: -part for mask, part in self.parts.items()}, self.size)

    def __sub__(self, other: Any) -> Jet:
        return self + -self.like(other)

    def __mul__(self, other: Any) -> Jet:
        pairs = product(self.parts.items(), self.like(other).parts.items())
        return self._summed([(i | j, a * b) for (i, a), (j, b) in pairs if not i & j])

    def __truediv__(self, other: Jet) -> Jet:
        inverse, quotient = _number(1) / other.parts[0], dict[int, Any]()
        for mask in range(self.size):
            known = [
                q * other.parts[mask ^ i] for i, q in quotient.items() if i | mask == mask and mask ^ i in other.parts
            ]
            quotient[mask] = reduce(ps.sub, known, self.part(mask)) * inverse
        return Jet(quotient, self.size)

    def where(self, condition: Any, otherwise: Jet) -> Jet:
        masks = sorted({*self.parts, *otherwise.parts})
        return Jet({mask: ps.switch(condition, self.part(mask), otherwise.part(mask)) for mask in masks}, self.size)


# From the step's number (1, 2, ...), the last ratio and the parameters: the ratios of the next terms, each to the
# one before. A ratio may need the one before it, so each is a function of that.
type Step = Callable[..., Sequence[Callable[[Jet], Jet]]]

_MADE_FROM: dict[Any, tuple[Step, int, tuple[int, ...]]] = {}


@cache
def _loop(step: Step, n_parameters: int, directions: tuple[int, ...]) -> ScalarLoop:
    size, count = 2 ** len(directions), ps.float64()
    values = [ps.float64() for _ in range(n_parameters)]
    parameters = [
        Jet({0: value} | {1 << bit: _number(1) for bit, wrt in enumerate(directions) if wrt == position}, size)
        for position, value in enumerate(values)
    ]
    before = [Jet({mask: ps.float64() for mask in range(size)}, size) for _ in range(3)]
    (total, term, ratio), moving = before, []
    for next_ratio in step(count, *parameters):
        ratio = next_ratio(ratio)
        term = term * ratio
        total = total + term
        for mask in range(size):
            # A derivative that is zero by chance is still known to this fraction of the value.
            scale = abs(total.part(mask)) + abs(total.part(0)) * _number(1e-6) if mask else abs(total.part(0))
            moving.append(abs(term.part(mask)) > scale * _number(_TOLERANCE))

    def flat(jets: Sequence[Jet]) -> list[Any]:
        return [jet.part(mask) for jet in jets for mask in range(size)]

    has_settled: Any = ps.eq(reduce(ps.or_, moving), False)
    loop = ScalarLoop([*flat(before), count], [*flat([total, term, ratio]), count + _number(1)], values, has_settled)
    _MADE_FROM[loop] = step, n_parameters, directions
    return loop


def series(step: Step, *parameters: Any) -> Any:
    """1 + r1 + r1 r2 + ..., for float64 parameters."""
    return _series(*parameters, step=step, directions=())


@op(inline=True)
def _series(*parameters: Any, step: Step, directions: tuple[int, ...]) -> Any:
    size = 2 ** len(directions)
    one, zero = [1.0] + [0.0] * (size - 1), [0.0] * size
    initial = [pt.constant(value, dtype="float64") for value in (*one, *one, *zero, 1.0)]
    loop = Elemwise(_loop(step, len(parameters), directions))
    results: Any = loop(pt.constant(MAX_STEPS, dtype="int64"), *initial, *parameters)
    return pt.switch(results[-1], results[size - 1], np.nan)


differentiate_by_directions(_series)


def _origin(node: Apply) -> tuple[Step, list[Any], tuple[int, ...]] | None:
    """The step, the parameters and the directions, if the node sums a series."""
    loop = getattr(node.op, "scalar_op", None)
    found = _MADE_FROM.get(loop) if isinstance(loop, ScalarLoop) else None
    return found and (found[0], node.inputs[-found[1] :], found[2])


@register_assumption(UNIT_MAGNITUDE, Elemwise, prepend=True)
def _is_no_sign(key: Any, op: Any, feature: Any, fgraph: Any, node: Apply, states: Any) -> list[FactState]:
    """Stock's rule raises on an op with several results, and is asked about any `sign` or `abs` downstream."""
    return [FactState.FALSE if _origin(node) else FactState.UNKNOWN] * len(node.outputs)


@node_rewriter([Elemwise])
def share_series(fgraph: FunctionGraph, node: Apply) -> dict[Variable, Variable] | None:
    """The loop for a derivative sums the series too."""
    if (own := _origin(node)) is None or own[2]:
        return None
    for other, _ in (client for parameter in own[1] for client in fgraph.clients[parameter]):
        if (found := _origin(other)) and found[2] and found[0] is own[0] and equal_computations(found[1], own[1]):
            return {node.outputs[0]: other.outputs[0], node.outputs[-1]: other.outputs[-1]}
    return None


register_pass("ofg_share_series", dfs_rewriter(share_series), "fast_run")
