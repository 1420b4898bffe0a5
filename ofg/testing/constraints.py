"""Sets that an input must stay in while it is moved: symmetric matrices, simplexes and so on.

Where the set is flat, the checked function first projects its argument onto it, so each tangent lies along the set
and each cotangent is judged only there. Where it has an edge, steps that would cross it are never taken.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

type Given = Mapping[int, str | Iterable[str]]


@dataclass(frozen=True)
class _Kind:
    n_axes: int  # the last ones, which it speaks of
    needs: str
    project: Callable[[Any], Any] | None = None  # of an array or a variable
    inside: Callable[[np.ndarray], np.ndarray] = np.isfinite  # true throughout, for the points that are


def _symmetrized(x: Any) -> Any:
    return (x + x.mT) / 2


def _eigenvalues(x: np.ndarray) -> np.ndarray:
    return np.linalg.eigvalsh(np.nan_to_num(_symmetrized(x)))


_KINDS = {
    "positive": _Kind(0, "be above zero", inside=lambda x: x > 0),
    "ordered": _Kind(1, "increase along its last axis", inside=lambda x: np.diff(x) > 0),
    "simplex": _Kind(
        1, "sum to 1 along its last axis, with none below 0", lambda x: x / x.sum(-1, keepdims=True), lambda x: x >= 0
    ),
    "symmetric": _Kind(2, "equal its transpose", _symmetrized, lambda x: ~np.isnan(x)),
    "positive_definite": _Kind(2, "be symmetric with eigenvalues above 0", _symmetrized, lambda x: _eigenvalues(x) > 0),
}
CONSTRAINTS = tuple(_KINDS)


@dataclass(frozen=True)
class Constraint:
    """All that one input must satisfy."""

    names: tuple[str, ...] = ()
    least_size: float = 0.0  # for an input whose elements have a natural scale, however near zero they are

    def project(self, x: Any) -> Any:
        for function in dict.fromkeys(_KINDS[name].project for name in self.names):
            x = x if function is None else function(x)
        return x

    def holds(self, points: np.ndarray) -> np.ndarray:
        """For each point on the first axis."""
        result = np.ones(len(points), bool)
        for name in self.names:
            result &= _KINDS[name].inside(points).reshape(len(points), -1).all(axis=1)
        return result

    def sizes(self, point: np.ndarray) -> np.ndarray:
        """How far each element moves in a unit step: in proportion to itself, but not if it is on an edge."""
        sizes = np.maximum(np.where(point == 0, "simplex" not in self.names, abs(point)), self.least_size)
        return np.where(np.isfinite(point), sizes, 0).astype(float)


def satisfies(array: np.ndarray, name: str) -> bool:
    kind = _KINDS[name]
    if array.ndim < kind.n_axes or (kind.n_axes == 2 and array.shape[-1] != array.shape[-2]):
        return False
    with np.errstate(all="ignore"):
        # Data are often rounded, or were stored in float32.
        is_flat = kind.project is None or np.allclose(
            kind.project(array), array, 1e-6, 1e-12 * abs(array).max(initial=0)
        )
        return bool(is_flat and kind.inside(array).all())


def constraints_of(given: Given | None, arrays: Sequence[Any]) -> list[Constraint]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"constraints must map positions to names, as in {{0: 'simplex'}}, not {given!r}.")
    found = [Constraint()] * len(arrays)
    for position, entry in (given or {}).items():
        array = arrays[position] if position in range(len(arrays)) else None
        if not isinstance(array, np.ndarray) or array.dtype.kind != "f":
            raise ValueError(f"A constraint must be on the position of a dense floating-point input, not {position!r}.")
        names = [entry] if isinstance(entry, str) or not isinstance(entry, Iterable) else entry
        found[position] = Constraint(tuple(str(name).lower().replace(" ", "_").replace("-", "_") for name in names))
        for name in found[position].names:
            if name not in _KINDS:
                raise ValueError(f"There is no constraint {name!r}. Choose from {CONSTRAINTS}.")
            if not satisfies(array, name):
                raise ValueError(f"Input {position} is declared {name}, so it must {_KINDS[name].needs}. It does not.")
    return found
