"""A mixture's PyMC components as families with their parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import pytensor.tensor as pt
from pymc.distributions.continuous import TruncatedNormalRV, WeibullBetaRV
from pymc.distributions.distribution import DiracDeltaRV
from pytensor.tensor.random import basic as stock

from ofg.distributions.mixtures import Mixture
from ofg.distributions.weights import logit_of
from ofg.gradients.likelihoods import families
from ofg.gradients.likelihoods.families import Family

_FAMILIES: dict[type, Family] = {
    stock.NormalRV: families.NORMAL,
    TruncatedNormalRV: families.TRUNCATED_NORMAL,
    stock.LogNormalRV: families.LOG_NORMAL,
    WeibullBetaRV: families.WEIBULL,
    stock.ExponentialRV: families.EXPONENTIAL,
    stock.GammaRV: families.GAMMA,
    stock.LogisticRV: families.LOGISTIC,
    stock.StudentTRV: families.STUDENT_T,
    stock.PoissonRV: families.POISSON,
    stock.NegBinomialRV: families.NEGATIVE_BINOMIAL,
    DiracDeltaRV: families.POINT_MASS,
}


@dataclass(frozen=True)
class Group:
    """Neighbouring components of one family. The last axis of each parameter runs over them, or broadcasts."""

    family: Family
    parameters: list[Any]

    @property
    def conditions(self) -> list[Any]:
        conditions = [self.parameters[position] > 0 for position in self.family.positive]
        if self.family.is_discrete:  # a mean of zero is allowed, and a probability outside [0, 1] has a NaN logit
            last = self.parameters[-1]
            conditions.append(last >= 0 if self.family is families.POISSON else pt.eq(last, last))
        if self.family is families.TRUNCATED_NORMAL:
            conditions.append(pt.le(*self.parameters[-2:]))
        return conditions


@dataclass(frozen=True)
class Other:
    """Any other distribution. It is evaluated whole, as it may have parameters that cannot be taken by row."""

    dist: Any
    is_batched: bool


def read_components(mixture: Mixture) -> list[Group | Other]:
    is_batched, found = mixture.is_batched, list[Group | Other]()
    for family, dists in groupby(mixture.components, key=lambda dist: _FAMILIES.get(type(dist.owner.op))):
        if family is None:
            found += [Other(dist, is_batched) for dist in dists]
            continue
        columns = [_parameters(family, dist) for dist in dists]
        parameters = columns[0] if is_batched else [_side_by_side(same) for same in zip(*columns, strict=True)]
        found.append(Group(family, parameters))
    return found


def _parameters(family: Family, dist: Any) -> list[Any]:
    parameters = list(dist.owner.op.dist_params(dist.owner))
    if family is families.NEGATIVE_BINOMIAL:
        parameters[1] = logit_of(parameters[1])
    if family is families.GAMMA and parameters[1].dtype == "float32":
        # PyMC made this scale from a rate such as 3, and gets that rate back by dividing in float32 again.
        parameters[1] = 1 / pt.reciprocal(parameters[1]).astype("float64")
    return [pt.atleast_Nd(parameter.astype("float64"), n=dist.ndim) for parameter in parameters]


def _side_by_side(parameters: Sequence[Any]) -> Any:
    return pt.stack(pt.broadcast_arrays(*parameters), axis=-1)
