"""PyMC's distributions as families with their parameters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.continuous import TruncatedNormalRV, WaldRV, WeibullBetaRV
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.mixture import MixtureRV, _HurdleRV
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.censoring import MeasurableClip
from pytensor.graph.basic import equal_computations
from pytensor.scalar import clip
from pytensor.tensor.random import basic as stock

from ofg.distributions.definitions import FamilyRV
from ofg.distributions.mixtures import Mixture
from ofg.distributions.other_families import parameter_conditions
from ofg.distributions.rows import as_limit, is_known_as
from ofg.distributions.weights import is_softmax, logit_of
from ofg.gradients.likelihoods import families
from ofg.gradients.likelihoods.family import Family
from ofg.gradients.likelihoods.restricted import Clipped, PastHurdle, Truncated, WithoutZero

FAMILIES: dict[type, Family] = {
    stock.NormalRV: families.NORMAL,
    stock.HalfNormalRV: families.HALF_NORMAL,
    stock.LogNormalRV: families.LOG_NORMAL,
    WeibullBetaRV: families.WEIBULL,
    stock.ExponentialRV: families.EXPONENTIAL,
    stock.GammaRV: families.GAMMA,
    stock.InvGammaRV: families.INVERSE_GAMMA,
    stock.LogisticRV: families.LOGISTIC,
    stock.GumbelRV: families.GUMBEL,
    WaldRV: families.WALD,
    stock.StudentTRV: families.STUDENT_T,
    stock.BetaRV: families.BETA,
    stock.PoissonRV: families.POISSON,
    stock.NegBinomialRV: families.NEGATIVE_BINOMIAL,
    stock.BinomialRV: families.BINOMIAL,
    stock.GeometricRV: families.GEOMETRIC,
}
_BY_LOGIT = (families.NEGATIVE_BINOMIAL, families.BINOMIAL, families.GEOMETRIC)
_FROM_ZERO = (families.POISSON, families.NEGATIVE_BINOMIAL, families.BINOMIAL)


@dataclass(frozen=True)
class Group:
    """A family and its parameters. In a mixture it stands for neighbouring components, which are on the last axis."""

    family: Family
    parameters: list[Any]

    @property
    def conditions(self) -> list[Any]:
        return self.family.conditions(*self.parameters)

    def between(self, restriction: Any, lower: Any | None, upper: Any | None) -> Group:
        """`Truncated` or `Clipped`."""
        ends = [pt.constant(-np.inf) if lower is None else lower, pt.constant(np.inf) if upper is None else upper]
        family = restriction(self.family, lower is not None, upper is not None)
        return Group(family, [*self.parameters, *(end.astype("float64") for end in ends)])


@dataclass(frozen=True)
class Other:
    """Any other distribution. It is evaluated whole, as it may have parameters that cannot be taken by row."""

    dist: Any
    is_batched: bool

    @property
    def conditions(self) -> list[Any]:
        return parameter_conditions(self.dist)


def _bounds(lower: Any, upper: Any) -> list[Any]:
    return [as_limit(lower, -np.inf), as_limit(upper, np.inf)]


def is_clip(op: Any) -> bool:
    return isinstance(op, CensoredRV | MeasurableClip)


def limits_of(base: Any, lower: Any, upper: Any) -> list[Any]:
    """From the inputs of a clip, with None for no limit."""
    return _bounds(*(None if limit is base else limit for limit in (lower, upper)))


def group_of(op: Any, inputs: Sequence[Any]) -> Group | None:
    """None if the family has no log-space tails."""
    if is_clip(op):
        base = group_of(inputs[0].owner.op, inputs[0].owner.inputs)
        return base and base.between(Clipped, *limits_of(*inputs))
    if type(op) in (TruncatedRV, TruncatedNormalRV):
        base = group_of(getattr(op, "base_rv_op", stock.normal), inputs[:-2])
        if base is None or not base.family.is_smooth:
            return None
        lower, upper = _bounds(*inputs[-2:])
        drops_zero = base.family in _FROM_ZERO and upper is None and is_known_as(inputs[-2], 1)
        return base.between(WithoutZero if drops_zero else Truncated, lower, upper)
    if type(op) is DiracDeltaRV:
        return Group(families.POINT_MASS, [inputs[-1].astype("float64")])
    if (family := op.definition.family if isinstance(op, FamilyRV) else FAMILIES.get(type(op))) is None:
        return None
    _, _, *parameters = inputs
    if family in _BY_LOGIT:
        parameters[-1] = logit_of(parameters[-1])
    if family is families.GAMMA and parameters[1].dtype == "float32":
        # PyMC made this scale from a rate such as 3, and gets that rate back by dividing in float32 again.
        parameters[1] = 1 / pt.reciprocal(parameters[1]).astype("float64")
    return Group(family, [parameter.astype("float64") for parameter in parameters])


def mixture_from(op: Any, inputs: Sequence[Any]) -> Mixture | None:
    """None unless this is a univariate mixture, or a hurdle before a family with log-space tails."""
    is_hurdle = isinstance(op, _HurdleRV) and group_of(inputs[-1].owner.op, inputs[-1].owner.inputs) is not None
    return replace(Mixture.of(inputs), is_hurdle=is_hurdle) if _is_mixture(op) or is_hurdle else None


def _is_mixture(op: Any) -> bool:
    return isinstance(op, MixtureRV) and not op.ndim_supp


def mixture_of(dist: Any) -> Mixture:
    """Anything that is no mixture is its own only component."""
    return mixture_from(dist.owner.op, dist.owner.inputs) or Mixture(pt.constant([1.0]), [dist], is_batched=False)


def shared_limits(clips: Mixture) -> tuple[Mixture, list[Any]] | None:
    """If the components are all censored at the same limits: the mixture before those, and the limits."""
    if not all(is_clip(dist.owner.op) for dist in clips.components):
        return None
    first, *rest = (limits_of(*dist.owner.inputs) for dist in clips.components)
    whole = replace(clips, components=[dist.owner.inputs[0] for dist in clips.components])
    if clips.is_batched:
        is_shared = all(limit is None or all(limit.type.broadcastable[-1:]) for limit in first)
        first = [limit[..., 0] if limit is not None and limit.ndim else limit for limit in first]
    else:
        pairs = (pair for limits in rest for pair in zip(first, limits, strict=True))
        is_shared = all(a is b or (None not in (a, b) and equal_computations([a], [b])) for a, b in pairs)
    return (whole, first) if is_shared else None


def read_components(mixture: Mixture) -> list[Group | Other]:
    is_batched, found = mixture.is_batched, list[Group | Other]()
    read = [(dist, group_of(dist.owner.op, dist.owner.inputs)) for dist in mixture.components]
    for family, pairs in groupby(read, key=lambda pair: pair[1] and pair[1].family):
        if family is None:
            found += [Other(_measurable(dist), is_batched) for dist, _ in pairs]
            continue
        columns = [[pt.atleast_Nd(part, n=dist.ndim) for part in own.parameters] for dist, own in pairs if own]
        parameters = columns[0] if is_batched else [_side_by_side(same) for same in zip(*columns, strict=True)]
        is_past_hurdle = mixture.is_hurdle and family.is_smooth and not family.is_discrete
        found.append(Group(PastHurdle(family) if is_past_hurdle else family, parameters))
    return found


def conditions_of(mixture: Mixture, groups: Sequence[Group | Other]) -> list[Any]:
    """What the weights and parameters must meet."""
    conditions = [condition for group in groups for condition in group.conditions]
    if not is_softmax(weights := mixture.weights):
        conditions += [weights >= 0, weights <= 1, pt.isclose(weights.sum(-1), 1)]
    return conditions


def _measurable(dist: Any) -> Any:
    """PyMC would find the log density of a `pm.Censored` in a copy of its graph, with copies of a model's variables."""
    if not isinstance(dist.owner.op, CensoredRV):
        return dist
    base = _measurable(dist.owner.inputs[0])
    return MeasurableClip(clip)(base, *(base if limit is None else limit for limit in limits_of(*dist.owner.inputs)))


def _side_by_side(parameters: Sequence[Any]) -> Any:
    return pt.stack(pt.broadcast_arrays(*parameters), axis=-1)
