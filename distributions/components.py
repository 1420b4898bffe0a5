"""A mixture's PyMC components as families with their parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.continuous import TruncatedNormalRV, WeibullBetaRV
from pymc.distributions.distribution import DiracDeltaRV, SymbolicRandomVariable
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random import basic as stock
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.type import discrete_dtypes, float_dtypes

from ofg.distributions.weights import logit_of
from ofg.gradients import families
from ofg.gradients.families import Family
from ofg.graphs import placeholder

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


def is_distribution(variable: Any) -> bool:
    return isinstance(getattr(variable, "owner_op", None), RandomVariable | SymbolicRandomVariable)


@dataclass(frozen=True)
class Group:
    """Neighbouring components of one family. The last axis of each parameter runs over them, or broadcasts."""

    family: Family
    parameters: list[Any]
    size: int | None  # None for a batched distribution

    @property
    def conditions(self) -> list[Any]:
        conditions = [self.parameters[position] > 0 for position in self.family.positive]
        if self.family.is_discrete:  # a mean of zero is allowed, and a probability outside [0, 1] has a NaN logit
            last = self.parameters[-1]
            conditions.append(last >= 0 if self.family is families.POISSON else pt.eq(last, last))
        return conditions


@dataclass(frozen=True)
class Other:
    """Any other distribution. It is evaluated whole, as it may have parameters that cannot be taken by row."""

    dist: Any
    is_batched: bool


def read_components(components: Sequence[Any]) -> list[Group | Other]:
    is_batched, found = len(components) == 1, list[Group | Other]()
    for family, dists in groupby(components, key=lambda dist: _FAMILIES.get(type(dist.owner.op))):
        if family is None:
            found += [Other(dist, is_batched) for dist in dists]
            continue
        columns = [_parameters(family, dist) for dist in dists]
        if is_batched:
            found.append(Group(family, columns[0], None))
        else:
            found.append(Group(family, [_side_by_side(same) for same in zip(*columns, strict=True)], len(columns)))
    return found


def _parameters(family: Family, dist: Any) -> list[Any]:
    parameters = list(dist.owner.op.dist_params(dist.owner))
    if family is families.NEGATIVE_BINOMIAL:
        parameters[1] = logit_of(parameters[1])
    return [pt.atleast_Nd(parameter.astype("float64"), n=dist.ndim) for parameter in parameters]


def _side_by_side(parameters: Sequence[Any]) -> Any:
    return pt.stack(pt.broadcast_arrays(*parameters), axis=-1)


class FromPyMC(Family):
    """PyMC's own functions, connected to the parameters only where a row is wanted and its result is finite."""

    def __init__(self, dist: Any, is_wanted: Any) -> None:
        self._dist, self._is_wanted = dist, is_wanted
        self.is_discrete = dist.dtype in discrete_dtypes
        self.is_smooth = not self.is_discrete

    def log_density(self, x: Any, *parameters: Any) -> Any:
        return self._masked(pm.logp, x)

    def log_at_most(self, x: Any, *parameters: Any) -> Any:
        return pt.switch(pt.isinf(x), pt.switch(x > 0, 0, -np.inf), self._masked(pm.logcdf, x))

    def log_above(self, x: Any, *parameters: Any) -> Any:
        return pt.switch(pt.isinf(x), pt.switch(x > 0, -np.inf, 0), self._masked(pm.logccdf, x))

    def _masked(self, function: Callable[..., Any], x: Any) -> Any:
        node, op = self._dist.owner, self._dist.owner.op
        if self.is_discrete:
            x = pt.floor(pt.switch(self._is_wanted & ~pt.isinf(x), x, 0)).astype(self._dist.dtype)
        plain = function(self._dist, x)
        if getattr(op, "inline_logprob", False) or getattr(op, "signature", None) is None:
            return plain.astype("float64")
        # A tail that is exactly 1 has no slope either, but PyMC's formula for it may have a NaN one.
        plain = disconnected_grad(plain)  # or a comparison's zero cotangent would meet those NaNs
        matters = self._is_wanted & (plain > -np.inf) & (plain < (np.inf if function is pm.logp else 0))

        def gated(variable: Any, n_core: int = 0) -> Any:
            # PyMC reads constants: an infinite bound that it could not see would give a NaN slope.
            is_constant = all(isinstance(root, Constant) for root in graph_inputs([variable]))
            if is_constant or variable.dtype not in float_dtypes or is_distribution(variable):
                return variable
            return pt.switch(pt.shape_padright(matters, n_core), variable, disconnected_grad(variable))

        gates = {
            given: gated(given, n) for given, n in zip(op.dist_params(node), op.ndims_params, strict=True) if not n
        }
        twin = Apply(op, [gates.get(given, given) for given in node.inputs], list(map(placeholder, node.outputs)))
        return function(twin.outputs[self._dist.index], gated(x)).astype("float64")
