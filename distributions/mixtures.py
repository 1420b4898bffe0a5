"""The weights and components of a mixture: read from a user's arguments, or back from PyMC's variable."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import DiracDeltaRV, SymbolicRandomVariable
from pymc.pytensorf import resolve_shapes
from pymc.util import check_dist_not_registered
from pytensor.graph.basic import Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.type import discrete_dtypes

from ofg.distributions.columns import as_numbers, current_value
from ofg.graph.rebuilding import brief

type Shape = tuple[int | None, ...]

_ONE_WEIGHT_EACH = "The last axis of w must hold a weight for each component"


@dataclass(frozen=True)
class Mixture:
    """If it is batched, `components` holds one distribution, whose last axis runs over them."""

    weights: Any
    components: Sequence[Any]
    is_batched: bool
    is_hurdle: bool = False  # if so, a zero comes only from the first component

    @classmethod
    def of(cls, inputs: Sequence[Any]) -> Mixture:
        """From the inputs of a `pm.Mixture`."""
        _, weights, *components = inputs
        return cls(weights, components, len(components) == 1)

    @classmethod
    def from_arguments(cls, w: Any, comp_dists: Any) -> Mixture:
        is_list = isinstance(comp_dists, list | tuple)
        components = list(comp_dists) if is_list else [comp_dists]
        check_components(components)
        mixture = cls(_as_weights(w), components, not is_list and components[0].ndim > 0)
        mixture.check_weights()
        for first, second in combinations(mixture._row_shapes().items(), 2):
            _check_broadcast(*first, *second, may_spread=True)
        return mixture

    @property
    def is_single(self) -> bool:
        """Whether it is one component, with a weight that is known to be 1."""
        is_one = isinstance(self.weights, Constant) and np.array_equal(self.weights.data, [1])
        return is_one and len(self.components) == 1 and not self.is_batched

    @property
    def has_point_mass(self) -> bool:
        return any(map(_is_point_mass, self.components))

    @property
    def is_discrete(self) -> bool:
        """A point mass may be a float among counts, as infinity is, or an integer among floats."""
        spread = [dist for dist in self.components if not _is_point_mass(dist)]
        return bool(spread) and all(dist.dtype in discrete_dtypes for dist in spread)

    def rows(self) -> list[Any]:
        """For the weights and for each component, something in the shape of its rows."""
        shapes = [tuple(dist.shape)[: dist.ndim - self.is_batched] for dist in self.components]
        return [self.weights[..., 0], *(pt.zeros(resolve_shapes(shape)) for shape in shapes if shape)]

    def _lengths(self) -> tuple[Any, ...]:
        """How many weights there are, and how many components."""
        n_components = self.components[0].shape[-1] if self.is_batched else pt.constant(len(self.components))
        return resolve_shapes([self.weights.shape[-1], n_components])

    def checking_lengths(self, variable: Any) -> Any:
        """The variable, behind a check at run time if the lengths can change."""
        lengths = self._lengths()
        if all(isinstance(length, Constant) for length in lengths):
            return variable
        return CheckAndRaise(ValueError, f"{_ONE_WEIGHT_EACH}.")(variable, pt.eq(*lengths))

    def check_weights(self) -> None:
        if not (w := self.weights).ndim:
            raise ValueError(f"{_ONE_WEIGHT_EACH}, but w is a scalar.")
        n_weights, n_components = map(current_value, self._lengths())
        if n_weights is not None and n_components is not None and n_weights != n_components:
            where = "on comp_dists' last axis" if self.is_batched else "in the list"
            raise ValueError(
                f"{_ONE_WEIGHT_EACH} ({n_components} {where}), but has length {n_weights}. "
                "Each entry of a list is one component, and a distribution outside a list has them on its last axis."
            )
        if isinstance(w, Constant) and not (np.all(w.data >= 0) and np.allclose(w.data.sum(-1), 1)):
            raise ValueError(
                f"The weights must not be negative, and must sum to 1 over their last axis, but are {w.data}."
            )

    def check_rows(self, observed: Shape) -> None:
        for name, shape in self._row_shapes().items():
            # A column of shape (n, 1) would be spread against n rows. Only a single value may be.
            _check_broadcast(name, shape, "observed", observed, may_spread=set(observed) <= {1})

    def _row_shapes(self) -> dict[str, Shape]:
        shapes = {"w": self.weights.type.shape[:-1]}
        if self.is_batched:
            return shapes | {"comp_dists": self.components[0].type.shape[:-1]}
        return shapes | {f"component {k}": dist.type.shape for k, dist in enumerate(self.components)}


def _is_point_mass(dist: Any) -> bool:
    return isinstance(dist.owner.op, DiracDeltaRV)


def _as_weights(w: Any) -> Any:
    def holds_variables(entry: Any) -> bool:
        return any(map(holds_variables, entry)) if isinstance(entry, list | tuple) else isinstance(entry, Variable)

    return pt.as_tensor_variable(w) if holds_variables(w) else as_numbers("w", w)


def check_components(components: Sequence[Any]) -> None:
    if not components:
        raise ValueError("A mixture needs at least one component.")
    for dist in components:
        if not isinstance(getattr(dist, "owner_op", None), RandomVariable | SymbolicRandomVariable):
            raise TypeError(f"A component must be a distribution made with `.dist()`, not {type(dist).__name__}.")
        if dist.owner.op.ndim_supp:
            raise ValueError(f"Only univariate components can be censored, and {brief(dist.owner.op)} is not.")
        check_dist_not_registered(dist)
    if len({dist.dtype in discrete_dtypes for dist in components if not _is_point_mass(dist)}) > 1:
        raise ValueError("The components must be all discrete or all continuous, apart from any DiracDelta.")


def _check_broadcast(name: str, shape: Shape, other: str, wanted: Shape, *, may_spread: bool) -> None:
    for own, theirs in zip(shape[::-1], wanted[::-1], strict=False):
        if own not in (None, 1) and theirs not in (None, own) and not (may_spread and theirs == 1):
            raise ValueError(
                f"The rows of {name} have shape {shape}, and those of {other} have shape {wanted}. "
                "Index whatever differs by group with each row's group, as in w[group]."
            )
