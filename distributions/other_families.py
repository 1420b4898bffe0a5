"""Any family without log-space tails, through PyMC's own `logp`, `logcdf` and `logccdf`.

Those are evaluated on every row, and their slopes may be NaN on rows that do not count. So those rows borrow a
value from one that does, and a gate on each parameter stops what still comes back from them.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.mixture import _BaseMixtureRV
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.abstract import MeasurableElemwise, MeasurableOp
from pymc.logprob.utils import CheckParameterValue
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.type import discrete_dtypes, float_dtypes
from pytensor.tensor.type_other import NoneConst

from ofg.distributions.definitions import FamilyRV
from ofg.gradients.likelihoods.family import Family
from ofg.gradients.likelihoods.slopes import with_finite_slopes
from ofg.graph.rebuilding import placeholder

# Whether PyMC is being asked on our behalf. What the distribution is built from then gets our tails.
is_asking = ContextVar("is_asking", default=False)


class FromPyMC(Family):
    narrow = 1e-5  # the density may have a kink, which quadrature would miss

    def __init__(self, dist: Any, is_wanted: Any) -> None:
        self._dist, self._is_wanted = dist, is_wanted
        self.is_discrete = dist.dtype in discrete_dtypes
        self.is_smooth = not self.is_discrete and _is_plain(dist.owner.op)

    def log_density(self, x: Any, *parameters: Any) -> Any:
        return self._masked(pm.logp, x, -np.inf, -np.inf)

    def log_at_most(self, x: Any, *parameters: Any) -> Any:
        return self._masked(pm.logcdf, x, -np.inf, 0)

    def log_above(self, x: Any, *parameters: Any) -> Any:
        return self._masked(pm.logccdf, x, 0, -np.inf)

    def log_at_least(self, x: Any, *parameters: Any) -> Any:
        if self.is_discrete:  # far out, the count's own mass keeps its digits when one minus the cdf has none
            return with_finite_slopes(_log_sum, self.log_above(pt.ceil(x)), self.log_density(pt.ceil(x)))
        return self.log_above(self._just_below(x))

    def log_below(self, x: Any, *parameters: Any) -> Any:
        return self.log_at_most(pt.ceil(x) - 1 if self.is_discrete else self._just_below(x))

    def _just_below(self, x: Any) -> Any:
        """So as to be on the other side of a point mass at x, such as a hurdle's or an inner limit's."""
        step = pt.maximum(abs(disconnected_grad(x)) * np.finfo(float).eps, np.finfo(float).tiny)
        return x if self.is_smooth else x - pt.switch(pt.isinf(x), 0, step)

    def _masked(self, function: Callable[..., Any], x: Any, far_below: float, far_above: float) -> Any:
        is_used = self._is_wanted & pt.isfinite(x)
        borrowed = disconnected_grad(pt.switch(is_used, x, -np.inf)).max(initial=-np.inf)
        point = pt.switch(is_used, x, pt.switch(pt.isinf(borrowed), 1, borrowed))
        point = pt.floor(point).astype(self._dist.dtype) if self.is_discrete else point
        with is_asking.set(True):
            plain = disconnected_grad(function(self._dist, point))  # or a comparison's zero cotangent would meet NaNs
            # A tail that is exactly 1 has no slope either, but PyMC's formula for it may have a NaN one.
            matters = is_used & (plain > -np.inf) & (plain < (np.inf if function is pm.logp else 0))
            result = function(_gated_dist(self._dist, matters), _gated(point, matters)).astype("float64")
        return pt.switch(pt.isfinite(x), result, pt.switch(x > 0, far_above, pt.switch(x < 0, far_below, np.nan)))


def _log_sum(a: Any, b: Any) -> Any:
    larger, smaller = pt.switch(a > b, a, b), pt.switch(a > b, b, a)
    return pt.switch(smaller > -np.inf, larger + pt.log1p(pt.exp(smaller - larger)), larger)


def _is_plain(op: Any) -> bool:
    """Whether the op is a family in its own right. One that is built from others may have point masses."""
    is_built = isinstance(op, _BaseMixtureRV) or getattr(op, "inline_logprob", False)
    return isinstance(op, RandomVariable | SymbolicRandomVariable) and not is_built


def _layout(node: Apply) -> tuple[dict[Any, int], dict[Any, int]] | None:
    """The parameters and the inner distributions, each with how many axes it has besides the rows'.

    None if they are not known to be taken row by row, as in a user's own `logp`.
    """
    op = node.op
    if isinstance(op, _BaseMixtureRV):
        _, weights, *components = node.inputs
        return {weights: 1}, dict.fromkeys(components, int(len(components) == 1))
    if isinstance(op, MeasurableElemwise):
        inner = {given: 0 for given in node.inputs if isinstance(given.owner_op, MeasurableOp)}
        return {given: 0 for given in node.inputs if given not in inner}, inner
    family: Any = op.base_rv_op if isinstance(op, TruncatedRV) else op
    is_stock = isinstance(family, FamilyRV) or type(family).__module__.startswith(("pymc.", "pytensor."))
    if not is_stock or isinstance(family, CustomDistRV | CustomSymbolicDistRV) or not _is_plain(family):
        return None
    if family.signature is None or any(family.ndims_params):
        return None
    return {given: 0 for given in node.inputs if getattr(given, "dtype", None) in float_dtypes}, {}


def can_be_gated(dist: Any) -> bool:
    layout = _layout(dist.owner)
    return layout is not None and all(map(can_be_gated, layout[1]))


def _gated(variable: Any, matters: Any) -> Any:
    # PyMC reads constants: an infinite bound that it could not see would give a NaN slope.
    if variable.dtype not in float_dtypes or all(isinstance(root, Constant) for root in graph_inputs([variable])):
        return variable
    return pt.switch(matters, variable, disconnected_grad(variable))


def _gated_dist(dist: Any, matters: Any) -> Any:
    """A twin for PyMC to dispatch on, whose parameters get a gradient only from the rows that matter."""
    if (layout := _layout(node := dist.owner)) is None:
        return dist
    gates = {given: _gated(given, pt.shape_padright(matters, n)) for given, n in layout[0].items()}
    gates |= {given: _gated_dist(given, pt.shape_padright(matters, n)) for given, n in layout[1].items()}
    if isinstance(node.op, TruncatedRV):  # it rebuilds its base, whose parameters may now have more rows than its size
        gates[node.op.base_rv_op.size_param(node)] = NoneConst
    twin = Apply(node.op, [gates.get(given, given) for given in node.inputs], list(map(placeholder, node.outputs)))
    return twin.outputs[dist.index]


def parameter_conditions(dist: Any) -> list[Any]:
    """What PyMC checks of the parameters. In a mixture, a failed check would only drop the component."""
    value, given = placeholder(dist), set(ancestors([dist]))
    checks = [
        part.owner
        for part in ancestors([pm.logp(dist, value)], blockers=given)
        if isinstance(part.owner_op, CheckParameterValue) and part not in given
    ]
    conditions = [pt.as_tensor(condition) for check in checks for condition in check.inputs[1:]]
    return [condition for condition in conditions if value not in set(graph_inputs([condition]))]
