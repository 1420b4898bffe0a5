"""Make a PyMC distribution of a family with log-space tails."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions import transforms
from pymc.distributions.dist_math import check_icdf_parameters, check_icdf_value, check_parameters
from pymc.distributions.distribution import Distribution, SymbolicRandomVariable, _support_point
from pymc.distributions.shape_utils import implicit_size_from_params, maybe_resize, rv_size_is_none
from pymc.logprob.abstract import _icdf, _logccdf, _logcdf, _logprob
from pymc.pytensorf import normalize_rng_param
from pytensor import config
from pytensor.tensor.random.utils import normalize_size_param

from ofg.gradients.likelihoods.family import Event, Family, Status, Window
from ofg.gradients.likelihoods.quantiles import bisected, quantile
from ofg.graph.rebuilding import placeholder

type Formula = Callable[..., Any]


@dataclass(frozen=True)
class Definition:
    name: str
    family: Family
    support: tuple[float, float]
    requirements: str  # of the parameters, in words
    icdf: Formula | None = None
    draw: Formula | None = None  # from `rng, size, *parameters`, the next generator and the draws

    def quantile(self, probability: Any, parameters: Sequence[Any], solve: Formula = bisected) -> Any:
        probability, *parameters = (part.astype("float64") for part in (probability, *parameters))
        if self.icdf:
            return self.icdf(probability, *parameters)
        return solve(self.family, pt.broadcast_arrays(probability, *parameters)[0], *parameters)

    def rv_op(self, *parameters: Any, size: Any = None, rng: Any = None) -> Any:
        parameters, size = tuple(map(pt.as_tensor_variable, parameters)), normalize_size_param(size)
        if rv_size_is_none(size):
            size = implicit_size_from_params(*parameters, ndims_params=[0] * len(parameters))
        outer = [normalize_rng_param(rng), size, *parameters]
        rng, size, *own = inner = list(map(placeholder, outer))
        if self.draw:
            next_rng, draws = self.draw(rng, size, *own)
        else:
            next_rng, uniform = pt.random.uniform(size=size, rng=rng, return_next_rng=True)
            draws = self.quantile(uniform, own)
        draws = draws.astype("int64" if self.family.is_discrete else config.floatX)
        draws = pt.specify_shape(draws, pt.empty(outer[1]).type.shape)
        signature = f"[rng],[size],{','.join(['()'] * len(own))}->[rng],()"
        op = FamilyRV(inputs=inner, outputs=[next_rng, draws], extended_signature=signature)
        op.definition, op._print_name = self, (self.name, f"\\operatorname{{{self.name}}}")
        return op(*outer)


class FamilyRV(SymbolicRandomVariable):
    name = "family"
    ndim_supp = 0
    definition: Definition

    def rebuild_rv(self, *parameters: Any, **kwargs: Any) -> Any:
        return self.definition.rv_op(*parameters, **kwargs)


def _log_probability(event: Event, op: FamilyRV, value: Any, rng: Any, size: Any, *given: Any, **kwargs: Any) -> Any:
    value = pt.as_tensor(value[0] if isinstance(value, Sequence) else value)
    parameters = [parameter.astype("float64") for parameter in given]
    return maybe_resize(checked_term(op.definition.family, parameters, event, value, op.definition.requirements), size)


def checked_term(family: Family, parameters: Sequence[Any], event: Event, value: Any, requirements: str) -> Any:
    """The event's log probability as PyMC wants it: checked, and in its dtype."""
    x = value.astype("float64")
    result = family.log_probability(event, x, x, *parameters)
    return check_parameters(result, *family.conditions(*parameters), msg=requirements).astype(log_dtype(value))


def log_dtype(value: Any) -> str:
    return "float64" if value.dtype == "float64" else config.floatX


for _dispatch, _event in ((_logprob, Status.NONE), (_logcdf, Status.LEFT), (_logccdf, Window.ABOVE)):
    _dispatch.register(FamilyRV, partial(_log_probability, _event))


@_icdf.register(FamilyRV)
def _quantile(op: FamilyRV, value: Any, rng: Any, size: Any, *parameters: Any) -> Any:
    root = check_icdf_value(op.definition.quantile(value, parameters, quantile), value).astype(log_dtype(value))
    conditions = op.definition.family.conditions(*parameters)
    return maybe_resize(check_icdf_parameters(root, *conditions, msg=op.definition.requirements), size)


@_support_point.register(FamilyRV)
def _median(op: FamilyRV, rv: Any, rng: Any, size: Any, *parameters: Any) -> Any:
    return maybe_resize(op.definition.quantile(pt.constant(0.5), parameters), size).astype(rv.dtype)


@transforms._default_transform.register(FamilyRV)
def _transform(op: FamilyRV, rv: Any) -> Any:
    support = op.definition.support
    if op.definition.family.is_discrete or np.isinf(support).all():
        return None
    named: dict[tuple[float, float], Any] = {(0, np.inf): transforms.log, (0, 1): transforms.logodds}
    return named.get(support) or transforms.Interval(*(None if np.isinf(end) else end for end in support))


class FamilyDistribution(Distribution):
    """A subclass names its `definition`, and gives `dist` the names of the parameters."""

    definition: Definition

    def __init_subclass__(cls) -> None:
        cls.rv_op, cls.rv_type = cls.definition.rv_op, FamilyRV
