"""What can be derived from a censored variable, whether it is ours or in PyMC's spelling."""

from collections.abc import Sequence
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size, convert_dims
from pymc.logprob.abstract import MeasurableOp
from pymc.pytensorf import resolve_shapes
from pytensor.tensor import TensorLike, TensorVariable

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


def membership(rv: TensorVariable, model: pm.Model | None = None) -> TensorVariable:
    """The probability that each row of a mixture came from each component.

    Parameters
    ----------
    rv : TensorVariable
        A mixture, censored or not. If it is observed, the rows are its data, and otherwise its own value.
    model : pymc.Model, optional
        By default, that of the `with` statement.

    Returns
    -------
    TensorVariable
        With the components on a new last axis. Name it with `pm.Deterministic`.

    Examples
    --------
    >>> import pymc as pm
    >>> from ofg.distributions import CensoredMixture, membership
    >>> with pm.Model():
    ...     y = CensoredMixture("y", [0.5, 0.5], pm.Normal.dist([-1.0, 1.0]), upper=9.0, observed=[0.0, 9.0])
    ...     membership(y).eval().round(3).tolist()
    [[0.5, 0.5], [0.0, 1.0]]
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


def survival(rv: TensorVariable, times: TensorLike) -> TensorVariable:
    """The survival curve, P(X > t).

    Parameters
    ----------
    rv : TensorVariable
        A univariate variable. X is that before any limit or `truncation`.
    times : array_like

    Returns
    -------
    TensorVariable
        A curve for each row, with the times on a new last axis. Rows follow the parameters, as after `pm.set_data`.

    Examples
    --------
    >>> import pymc as pm
    >>> from ofg.distributions import survival
    >>> survival(pm.Exponential.dist([1.0, 2.0]), [0.0, 1.0]).eval().round(3).tolist()
    [[1.0, 0.368], [1.0, 0.135]]
    """
    return pt.exp(*_curves(rv, times, Window.ABOVE))


def hazard(rv: TensorVariable, times: TensorLike) -> TensorVariable:
    """The hazard curve: the density at t over P(X >= t).

    Parameters
    ----------
    rv : TensorVariable
        A univariate variable. X is that before any limit or `truncation`.
    times : array_like

    Returns
    -------
    TensorVariable
        A curve for each row, with the times on a new last axis. Rows follow the parameters, as after `pm.set_data`.

    Examples
    --------
    >>> import pymc as pm
    >>> from ofg.distributions import hazard
    >>> hazard(pm.Weibull.dist(2.0, 1.0), [1.0, 100.0]).eval().round(3).tolist()
    [2.0, 200.0]
    """
    return pt.exp(pt.sub(*_curves(rv, times, Status.NONE, Status.RIGHT)))


def uncensored(
    name: str, rv: TensorVariable, model: pm.Model | None = None, *, dims: str | Sequence[str] | None = None
) -> TensorVariable:
    """Add to the model a draw from the distribution behind a censored variable, before any limit or `truncation`.

    Parameters
    ----------
    name : str
        It is drawn only when a predictive sampler's `var_names` holds this.
    rv : TensorVariable
        A `Censored`, a `CensoredMixture` or a `pm.Censored`.
    model : pymc.Model, optional
        By default, that of the `with` statement.
    dims : str or sequence of str, optional
        By default, those of `rv`.

    Returns
    -------
    TensorVariable

    Examples
    --------
    >>> import pymc as pm
    >>> from ofg.distributions import Censored, uncensored
    >>> with pm.Model():
    ...     reading = Censored("reading", pm.Normal.dist(100.0, 1.0), upper=5.0)
    ...     truth = uncensored("truth", reading)
    >>> bool(pm.draw(truth, random_seed=0) > 5)
    True
    """
    node, model = _node_of(rv), pm.modelcontext(model)
    if not (isinstance(node.op, CensoredMixtureRV) or is_clip(node.op)):
        raise TypeError(f"Expected a Censored, a CensoredMixture or a pm.Censored, not {rv!r}.")
    fresh = change_dist_size(node.inputs[0], resolve_shapes(tuple(node.inputs[0].shape)))
    fresh.name = model.name_for(name)
    # As a free variable, it would be missing from the posterior for everything that reads one.
    model.add_named_variable(fresh, convert_dims(dims) or model.named_vars_to_dims.get(rv.name))
    return fresh
