"""Under `ofg.enable()`, give our log-space tails to each of PyMC's own terms that needs a tail.

Each function here stands in PyMC's dispatch before its own, which is called while the switch is off, and wherever
ours might differ from it. So PyMC still derives whatever is built on top.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.continuous import TruncatedNormalRV
from pymc.distributions.mixture import MixtureRV, _HurdleRV
from pymc.distributions.shape_utils import maybe_resize
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.abstract import _logccdf, _logcdf, _logprob
from pymc.logprob.censoring import MeasurableClip
from pytensor.tensor.random.basic import CategoricalRV
from pytensor.tensor.type import discrete_dtypes

from ofg.distributions.censoring import Clipping
from ofg.distributions.components import (
    FAMILIES,
    Group,
    Other,
    group_of,
    is_clip,
    limits_of,
    mixture_from,
    mixture_of,
    read_components,
    shared_limits,
)
from ofg.distributions.likelihood import Likelihood
from ofg.distributions.marginal import Marginal, log_probability, spread
from ofg.distributions.mixtures import Mixture
from ofg.distributions.ordinal import ordinal_logp
from ofg.distributions.other_families import can_be_gated, is_asking
from ofg.distributions.study import Study
from ofg.gradients.likelihoods.family import Event, Status, Window
from ofg.gradients.likelihoods.restricted import Clipped
from ofg.rewriting.enabling import is_enabled


def _is_safe(mixture: Mixture, value: Any) -> bool:
    """False where ours might differ from PyMC's, have a NaN slope that PyMC's has not, or add nothing."""
    has_one = mixture.is_single or (mixture.is_batched and mixture.components[0].type.broadcastable[-1])
    if mixture.weights.type.broadcastable[-1] and not has_one:  # PyMC gives that one weight to every component
        return False
    others = [group.dist for group in read_components(mixture) if isinstance(group, Other)]
    is_cast = value.dtype not in discrete_dtypes and any(dist.dtype in discrete_dtypes for dist in others)
    return not is_cast and all(map(can_be_gated, others)) and not (others and mixture.is_single)


def _censored_logp(value: Any, mixture: Mixture, lower: Any, upper: Any) -> Any | None:
    conditions = [] if lower is None or upper is None else [lower <= upper]
    study = Study(Clipping(lower, upper))
    return Likelihood(value, mixture, study).logp(*conditions) if _is_safe(mixture, value) else None


def _clip_logp(op: Any, value: Any, *inputs: Any) -> Any | None:
    return _censored_logp(value, mixture_of(inputs[0]), *limits_of(*inputs))


def _mixture_of_clips_logp(op: Any, value: Any, *inputs: Any) -> Any | None:
    found = (clips := mixture_from(op, inputs)) and shared_limits(clips)
    return _censored_logp(value, found[0], *found[1]) if found else None


def _of_family(event: Event, op: Any, value: Any, *inputs: Any) -> Any | None:
    group = group_of(op, inputs)
    return group and maybe_resize(log_probability(group, event, value), inputs[1])


def _of_mixture(event: Event, op: Any, value: Any, *inputs: Any) -> Any | None:
    mixture = mixture_of(inputs[0]) if is_clip(op) else mixture_from(op, inputs)
    if mixture is None or not _is_safe(mixture, value):
        return None
    group = Group(Marginal(mixture), [])
    group = group.between(Clipped, *limits_of(*inputs)) if is_clip(op) else group
    return spread(log_probability(group, event, value), mixture.rows())


def _stand_before(dispatch: Any, ours: Callable[..., Any | None], *op_types: type) -> None:
    def choose(stock: Callable[..., Any], op: Any, values: Any, *inputs: Any, **kwargs: Any) -> Any:
        value = values[0] if isinstance(values, Sequence) else values
        result = ours(op, pt.as_tensor(value), *inputs) if is_enabled() or is_asking.get() else None
        return stock(op, values, *inputs, **kwargs) if result is None else result

    for op_type in op_types:
        dispatch.register(op_type, partial(choose, dispatch.dispatch(op_type)))


_stand_before(_logprob, _clip_logp, MeasurableClip)
_stand_before(_logprob, _mixture_of_clips_logp, MixtureRV)
_stand_before(_logprob, partial(_of_family, Status.NONE), TruncatedRV, TruncatedNormalRV)
_stand_before(_logprob, ordinal_logp, CategoricalRV)
for _dispatch, _event in ((_logcdf, Status.LEFT), (_logccdf, Window.ABOVE)):
    _stand_before(_dispatch, partial(_of_family, _event), *FAMILIES, TruncatedRV, TruncatedNormalRV)
    _stand_before(_dispatch, partial(_of_mixture, _event), MixtureRV, _HurdleRV, CensoredRV, MeasurableClip)
