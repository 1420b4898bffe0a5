"""PyTensor's rule: an axis broadcasts only if its type says that its length is 1."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ofg.backends.loops.ir.dataflow import Axis, View
from ofg.backends.loops.ir.plan import SymInt
from ofg.backends.loops.lowering.scope import Scope


def _units(variable: Any) -> Sequence[bool]:
    return getattr(variable.type, "broadcastable", ())


def broadcast(scope: Scope, variables: Sequence[Any], views: Sequence[View], rank: int | None = None) -> list[View]:
    """Views of one shape, or which agree on their first `rank` axes."""
    rank = len(views[0].axes) if rank is None else rank
    pairs = list(zip(variables, views, strict=True))
    shape = [next((view.shape[axis] for v, view in pairs if not _units(v)[axis]), 1) for axis in range(rank)]
    return [spread(scope, variable, view, [*shape, *view.shape[rank:]]) for variable, view in pairs]


def spread(scope: Scope, variable: Any, view: View, shape: Sequence[SymInt]) -> View:
    """The variable's view, broadcast to a shape."""
    added = len(shape) - len(view.axes)
    axes = [Axis(length) for length in shape]
    for position, (axis, is_unit) in enumerate(zip(view.axes, _units(variable), strict=True), start=added):
        scope.sizes.require_equal(1 if is_unit else shape[position], axis.length)
        axes[position] = axes[position] if is_unit else axis
    return replace(view, axes=tuple(axes))


def stretched(scope: Scope, view: View, shape: Sequence[SymInt]) -> View:
    """The view, broadcast by NumPy's rule, which is what writes and index arrays follow."""
    added = len(shape) - len(view.axes)
    return replace(view, axes=(*map(Axis, shape[:added]), *map(scope.stretched, view.axes, shape[added:], strict=True)))
