"""A mixture as one family, at any points. `likelihood.py` is for observed rows, which it sorts by status."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor.extra_ops import concat_with_broadcast

from ofg.distributions.components import Group, Other, conditions_of, read_components
from ofg.distributions.definitions import checked_term
from ofg.distributions.mixtures import Mixture
from ofg.distributions.other_families import FromPyMC
from ofg.distributions.weights import split_weights
from ofg.gradients.likelihoods.family import Event, Family, Status, Window
from ofg.gradients.likelihoods.mixture import log_mixture

INVALID = "valid parameters, ordered limits, 0 <= weights <= 1, sum(weights) == 1"


class Marginal(Family):
    """It takes no parameters. Points broadcast against the rows of the mixture's own."""

    def __init__(self, mixture: Mixture) -> None:
        self._mixture, self._groups = mixture, read_components(mixture)
        self.is_discrete = mixture.is_discrete

    def conditions(self, *parameters: Any) -> list[Any]:
        return conditions_of(self._mixture, self._groups)

    def as_group(self) -> Group:
        """The only component's own family, if there is one. A clip of counts is a family with no notion of counts."""
        group = self._groups[0]
        if self._mixture.is_single and isinstance(group, Group) and group.family.is_discrete == self.is_discrete:
            return Group(group.family, [parameter[..., 0] for parameter in group.parameters])
        return Group(self, [])

    def _terms(self, group: Group | Other, event: Event, x: Any, end: Any) -> Any:
        if isinstance(group, Group):
            return group.family.log_probability(event, x[..., None], end[..., None], *group.parameters)
        other = FromPyMC(group.dist, pt.constant(np.True_))
        if group.is_batched:
            return other.log_probability(event, x[..., None], end[..., None])
        return other.log_probability(event, x, end)[..., None]

    def log_probability(self, event: Event, x: Any, end: Any, *parameters: Any) -> Any:
        blocks = [self._terms(group, event, x, end) for group in self._groups]
        if self._mixture.is_single:
            return blocks[0][..., 0]
        blocks = [pt.atleast_Nd(block, n=max(other.ndim for other in blocks)) for block in blocks]
        terms = concat_with_broadcast(blocks, axis=-1) if len(blocks) > 1 else blocks[0]
        exponents, factors = split_weights(self._mixture.weights)
        return log_mixture(terms if exponents is None else terms + exponents, factors)

    def log_density(self, x: Any, *parameters: Any) -> Any:
        return self.log_probability(Status.NONE, x, x)

    def log_at_most(self, x: Any, *parameters: Any) -> Any:
        return self.log_probability(Status.LEFT, x, x)

    def log_above(self, x: Any, *parameters: Any) -> Any:
        return self.log_probability(Window.ABOVE, x, x)

    def log_at_least(self, x: Any, *parameters: Any) -> Any:
        return self.log_probability(Status.RIGHT, x, x)

    def log_between(self, x: Any, end: Any, *parameters: Any, is_closed: bool = False) -> Any:
        return self.log_probability(Window.CLOSED if is_closed else Status.INTERVAL, x, end)


def log_probability(group: Group, event: Event, value: Any) -> Any:
    return checked_term(group.family, group.parameters, event, value, INVALID)


def spread(value: Any, others: Sequence[Any]) -> Any:
    """The value, spread along any axis that only something else has. Observed data is left as it is."""
    for other in others:
        value = pt.atleast_Nd(value, n=other.ndim)
        pairs = zip(value.type.broadcastable[::-1], other.type.broadcastable[::-1], strict=False)
        if any(own and not theirs for own, theirs in pairs):
            value = pt.second(other, value)
    return value
