"""What can be derived from a censored variable, whether it is ours or in PyMC's spelling."""

from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size, convert_dims
from pymc.logprob.abstract import MeasurableOp
from pymc.pytensorf import resolve_shapes

from ofg.distributions.censored_rv import CensoredMixtureRV, unscaled
from ofg.distributions.censoring import Clipping
from ofg.distributions.columns import as_numbers
from ofg.distributions.components import Group, is_clip, limits_of, mixture_of, shared_limits
from ofg.distributions.likelihood import Likelihood
from ofg.distributions.marginal import Marginal, log_probability, spread
from ofg.distributions.mixtures import Mixture
from ofg.distributions.observations import ObservedData
from ofg.distributions.study import Study
from ofg.gradients.likelihoods.family import Event, Status, Window


def _node_of(rv: Any) -> Any:
    op = getattr(unscaled(rv), "owner_op", None)
    if not isinstance(op, MeasurableOp) or getattr(op, "ndim_supp", None) != 0:
        raise TypeError(f"Expected a univariate random variable, such as a Censored or a CensoredMixture, not {rv!r}.")
    return unscaled(rv).owner


def _read(rv: Any) -> tuple[Mixture, Study]:
    node = _node_of(rv)
    if isinstance(node.op, CensoredMixtureRV):
        return node.op.study(*node.inputs)
    if is_clip(node.op):
        return mixture_of(node.inputs[0]), Study(Clipping(*limits_of(*node.inputs)))
    if found := shared_limits(mixture := mixture_of(unscaled(rv))):
        return found[0], Study(Clipping(*found[1]))
    return mixture, Study()


def membership(rv: Any, model: Any = None) -> Any:
    """The probability that each row of `rv` came from each component, on a new last axis.

    `rv` is a mixture, censored or not. If it is observed, the rows are its data, and otherwise its own value.
    """
    (mixture, study), model, node = _read(rv), pm.modelcontext(model), _node_of(rv)
    if mixture.is_single and not isinstance(node.op, CensoredMixtureRV):
        raise TypeError(f"Expected a mixture, such as a CensoredMixture, not {rv!r}.")
    if rv not in model.basic_RVs:
        raise ValueError(f"{rv} is not a variable of this model, so it has no rows to assign.")
    value = ObservedData(rv)(rv, model.rvs_to_values[rv]) if rv in model.observed_RVs else rv
    return mixture.checking_lengths(Likelihood(value, mixture, study).membership())


def _curves(rv: Any, times: Any, *events: Event) -> list[Any]:
    """The log probability of each event, for each row and time."""
    (mixture, _), times = _read(rv), as_numbers("times", times)
    rows = mixture.rows()
    # Times go in front, where they meet no parameter's axis.
    points, whole = pt.shape_padright(times, max(row.ndim for row in rows)), Group(Marginal(mixture), [])
    curves = (mixture.checking_lengths(spread(log_probability(whole, event, points), rows)) for event in events)
    return [pt.moveaxis(curve, range(times.ndim), range(-times.ndim, 0)) for curve in curves]


def survival(rv: Any, times: Any) -> Any:
    """P(X > t) for each row of `rv`, with the times on a new last axis.

    X is the variable before any limit or `truncation`. Rows follow the parameters, as after `pm.set_data`.
    """
    return pt.exp(*_curves(rv, times, Window.ABOVE))


def hazard(rv: Any, times: Any) -> Any:
    """The density at t over P(X >= t), laid out as `survival` is."""
    return pt.exp(pt.sub(*_curves(rv, times, Status.NONE, Status.RIGHT)))


def uncensored(name: str, rv: Any, model: Any = None, *, dims: Any = None) -> Any:
    """Name in the model a draw from the distribution behind `rv`, before any limit or `truncation`.

    By default it has the dims of `rv`. It is drawn only when a predictive sampler's `var_names` holds its name.
    """
    node, model = _node_of(rv), pm.modelcontext(model)
    if not (isinstance(node.op, CensoredMixtureRV) or is_clip(node.op)):
        raise TypeError(f"Expected a Censored, a CensoredMixture or a pm.Censored, not {rv!r}.")
    fresh = change_dist_size(node.inputs[0], resolve_shapes(tuple(node.inputs[0].shape)))
    fresh.name = model.name_for(name)
    # As a free variable, it would be missing from the posterior for everything that reads one.
    model.add_named_variable(fresh, convert_dims(dims) or model.named_vars_to_dims.get(rv.name))
    return fresh
