"""What can be derived from a `CensoredMixture` in a model."""

from typing import Any

import pymc as pm
from pymc.distributions.shape_utils import change_dist_size, convert_dims
from pymc.pytensorf import resolve_shapes

from ofg.distributions.censored_mixture import CensoredMixtureRV, censoring_of, unscaled
from ofg.distributions.likelihood import Likelihood
from ofg.distributions.observations import ObservedData


def _node_of(rv: Any) -> Any:
    if not isinstance(getattr(unscaled(rv), "owner_op", None), CensoredMixtureRV):
        raise TypeError(f"Expected a CensoredMixture variable, not {rv!r}.")
    return unscaled(rv).owner


def membership(rv: Any, model: Any = None) -> Any:
    """The probability that each observed row of `rv` came from each component, on a new last axis."""
    node, model = _node_of(rv), pm.modelcontext(model)
    if rv not in model.observed_RVs:
        raise ValueError(f"{rv} is not observed in this model, so it has no rows to assign.")
    mixture, columns = node.op.read(*node.inputs)
    data = ObservedData(rv)(rv, model.rvs_to_values[rv])
    return mixture.checking_lengths(Likelihood(data, mixture, censoring_of(mixture, columns)).membership())


def uncensored(name: str, rv: Any, model: Any = None, *, dims: Any = None) -> Any:
    """Name in the model a draw from the mixture behind `rv`, before any limit is applied.

    By default it has the dims of `rv`. It is drawn only when a predictive sampler's `var_names` holds its name.
    """
    whole, model = _node_of(rv).inputs[0], pm.modelcontext(model)
    fresh = change_dist_size(whole, resolve_shapes(tuple(whole.shape)))
    fresh.name = model.name_for(name)
    # As a free variable, it would be missing from the posterior for everything that reads one.
    model.add_named_variable(fresh, convert_dims(dims) or model.named_vars_to_dims.get(rv.name))
    return fresh
