"""`CensoredMixture`, as PyMC sees it."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import (
    DiracDeltaRV,
    Distribution,
    SymbolicRandomVariable,
    _support_point,
    support_point,
)
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.shape_utils import _change_dist_size, change_dist_size, rv_size_is_none
from pymc.logprob.abstract import _logprob
from pymc.pytensorf import convert_observed_data
from pymc.util import check_dist_not_registered
from pytensor import config
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.random.utils import normalize_size_param
from pytensor.tensor.type import discrete_dtypes

from ofg.distributions.censoring import current_value, refuse_missing, status_codes, validate
from ofg.distributions.components import is_distribution
from ofg.distributions.likelihood import Likelihood, is_unlimited
from ofg.graphs import placeholder


class CensoredMixtureRV(SymbolicRandomVariable):
    """Inputs: a plain mixture, the two limits, then each row's status and its interval's end, if those are given."""

    ndim_supp = 0
    _print_name = ("CensoredMixture", "\\operatorname{CensoredMixture}")

    @classmethod
    def rv_op(cls, mixture: Any, lower: Any, upper: Any, *statuses: Any, size: Any = None) -> Any:
        if rv_size_is_none(size := normalize_size_param(size)):
            size = pt.broadcast_shape(mixture, lower, upper, *statuses)
        return cls.around(change_dist_size(mixture, size), lower, upper, *statuses)

    @classmethod
    def around(cls, *outer: Any, like: Any = None) -> Any:
        """For a mixture that has its full size. The result has the type `like`, by default the mixture's."""
        inner, like = [placeholder(variable) for variable in outer], like or outer[0].type
        draws: Any = inner[0]
        for position, clip in ((1, pt.maximum), (2, pt.minimum)):
            draws = draws if is_unlimited(outer[position]) else clip(draws, inner[position])
        draws = pt.specify_shape(draws.astype(like.dtype), like.shape).copy()
        return cls(inputs=inner, outputs=[draws], extended_signature=",".join(["()"] * len(inner)) + "->()")(*outer)

    def update(self, node: Any) -> dict[Variable, Variable]:
        return {}


def _as_data(column: Any) -> Any:
    return column if isinstance(column, Variable) else pt.constant(np.asarray(column, dtype="float64"))


def _components(comp_dists: Any) -> list[Any]:
    is_list = isinstance(comp_dists, list | tuple)
    components = list(comp_dists) if is_list else [comp_dists]
    for dist in components:
        if not is_distribution(dist):
            raise TypeError(f"A component must be a distribution made with `.dist()`, not {type(dist).__name__}.")
        if dist.owner.op.ndim_supp:
            raise ValueError(f"Only univariate components can be censored, and {dist.owner.op} is not.")
        check_dist_not_registered(dist)
    if len({dist.dtype in discrete_dtypes for dist in components if not isinstance(dist.owner.op, DiracDeltaRV)}) > 1:
        raise ValueError("The components must be all discrete or all continuous, apart from any DiracDelta.")
    if len(components) == 1 and not components[0].ndim:
        return [change_dist_size(components[0], (1,))]
    if not components:
        raise ValueError("A mixture needs at least one component.")
    return components


def _row_shapes(w: Any, components: Sequence[Any]) -> dict[str, tuple[int | None, ...]]:
    """The static shape of the weights and of each component, less any axis over the components."""
    if len(components) == 1:
        return {"w": w.type.shape[:-1], "comp_dists": components[0].type.shape[:-1]}
    return {"w": w.type.shape[:-1]} | {f"component {k}": dist.type.shape for k, dist in enumerate(components)}


def _check_weights(w: Any, components: Sequence[Any]) -> None:
    n_components = len(components) if len(components) > 1 else components[0].type.shape[-1]
    if not w.ndim or len({w.type.shape[-1], n_components} - {None}) > 1:
        counted = f"{n_components} in the list" if len(components) > 1 else f"{n_components} on comp_dists' last axis"
        raise ValueError(
            f"The last axis of w must hold a weight for each component ({counted}), but w has shape {w.type.shape}."
        )
    if isinstance(w, Constant) and not (np.all(w.data >= 0) and np.allclose(w.data.sum(-1), 1)):
        raise ValueError(f"The weights must not be negative, and must sum to 1 over their last axis, but are {w.data}.")


def _check_rows(shapes: dict[str, tuple[int | None, ...]]) -> None:
    for (name, shape), (other, wanted) in combinations(shapes.items(), 2):
        if any(len({a, b} - {None, 1}) > 1 for a, b in zip(shape[::-1], wanted[::-1], strict=False)):
            raise ValueError(
                f"The rows of {name} have shape {shape}, and those of {other} have shape {wanted}. "
                "Index whatever differs by group with each row's group, as in w[group]."
            )


def _as_weights(w: Any) -> Any:
    return pt.as_tensor_variable(w if isinstance(w, Variable | list | tuple) else np.asarray(w))


class CensoredMixture(Distribution):
    """A mixture whose rows may be known only to lie below, above or between values.

    `w` and `comp_dists` are as in `pm.Mixture`. `lower` and `upper` are the instrument's limits: they clip draws,
    and without `censoring` a row at a limit is censored there. `censoring` gives each row's status as "none",
    "left", "right" or "interval", or as 0, -1, 1 or 2. An interval runs from the value to `interval_end`.
    """

    rv_type = CensoredMixtureRV
    rv_op = CensoredMixtureRV.rv_op

    def __new__(cls, name: str, w: Any, comp_dists: Any, *, observed: Any = None, **kwargs: Any) -> Any:
        if observed is not None:
            if not isinstance(observed, Variable):
                refuse_missing(observed := convert_observed_data(observed))
            if kwargs.get("censoring") is not None:
                kwargs["censoring"] = status_codes(kwargs["censoring"])
            names = ("lower", "upper", "censoring", "interval_end")
            columns = [None if kwargs.get(key) is None else _as_data(kwargs[key]) for key in names]
            components, weights, values = _components(comp_dists), _as_weights(w), _as_data(observed)
            _check_weights(weights, components)
            _check_rows(_row_shapes(weights, components) | {"observed": values.type.shape})
            _validate(values, components, *columns)
        rv = super().__new__(cls, name, w, comp_dists, observed=observed, **kwargs)
        rv.owner.op.is_observed = observed is not None
        return rv

    @classmethod
    def dist(
        cls,
        w: Any,
        comp_dists: Any,
        *,
        lower: Any = None,
        upper: Any = None,
        censoring: Any = None,
        interval_end: Any = None,
        **kwargs: Any,
    ) -> Any:
        components, w = _components(comp_dists), _as_weights(w)
        _check_weights(w, components)
        _check_rows(_row_shapes(w, components))
        if interval_end is not None and censoring is None:
            raise ValueError("interval_end needs censoring, to say which rows are intervals.")
        limits = [
            _as_data(default if limit is None else limit) for limit, default in ((lower, -np.inf), (upper, np.inf))
        ]
        statuses = [] if censoring is None else [status_codes(censoring)]
        statuses += [] if interval_end is None else [_as_data(interval_end)]
        return super().dist([MixtureRV.rv_op(w, *components), *limits, *statuses], **kwargs)


def _validate(
    observed: Any, components: Sequence[Any], lower: Any, upper: Any, codes: Any = None, end: Any = None
) -> None:
    if (values := current_value(observed)) is not None:
        is_discrete = any(component.dtype in discrete_dtypes for component in components)
        validate(values, is_discrete, lower=lower, upper=upper, censoring=codes, interval_end=end)


def _likelihood(value: Any, mixture: Any, lower: Any, upper: Any, codes: Any = None, end: Any = None) -> Likelihood:
    _, weights, *components = mixture.owner.inputs
    return Likelihood(value, weights, components, lower, upper, codes, end)


@_logprob.register(CensoredMixtureRV)
def _logp(op: CensoredMixtureRV, values: Sequence[Any], mixture: Any, *columns: Any, **kwargs: Any) -> Any:
    (value,) = values
    if getattr(op, "is_observed", False):  # `set_data` may have changed anything
        _validate(value, mixture.owner.inputs[2:], *columns)
    return _likelihood(value, mixture, *columns).logp().astype(config.floatX)


@_change_dist_size.register(CensoredMixtureRV)
def _resized(op: CensoredMixtureRV, dist: Any, new_size: Any, expand: bool = False) -> Any:
    return op.rv_op(*dist.owner.inputs, size=(*new_size, *dist.shape) if expand else new_size)


@_support_point.register(CensoredMixtureRV)
def _typical_value(op: CensoredMixtureRV, rv: Any, mixture: Any, lower: Any, upper: Any, *statuses: Any) -> Any:
    return pt.clip(support_point(mixture), lower, upper).astype(rv.dtype)


def _inputs_of(rv: Any) -> list[Any]:
    if not isinstance(getattr(rv, "owner_op", None), CensoredMixtureRV):
        raise TypeError(f"Expected a CensoredMixture variable, not {rv!r}.")
    return rv.owner.inputs


def membership(rv: Any, model: Any = None) -> Any:
    """The probability that each observed row of `rv` came from each component, on a new last axis."""
    inputs, model = _inputs_of(rv), pm.modelcontext(model)
    if rv not in model.observed_RVs:
        raise ValueError(f"{rv} is not observed in this model, so it has no rows to assign.")
    return _likelihood(model.rvs_to_values[rv], *inputs).membership()


def uncensored(name: str, rv: Any, model: Any = None, **kwargs: Any) -> Any:
    """Add to the model a variable that draws from the mixture behind `rv`, before any limit is applied.

    It has the dims of `rv`. Add it after sampling, and name it in `sample_posterior_predictive`.
    """
    mixture, model = _inputs_of(rv)[0], pm.modelcontext(model)
    kwargs.setdefault("dims", model.named_vars_to_dims.get(rv.name))
    fresh = change_dist_size(mixture, tuple(mixture.shape))
    return model.register_rv(fresh, name, **kwargs)
