"""`CensoredMixture`, as PyMC sees it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import Distribution, SymbolicRandomVariable, _support_point, support_point
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.shape_utils import _change_dist_size, change_dist_size, rv_size_is_none
from pymc.logprob.abstract import _logprob
from pymc.logprob.transforms import IntervalTransform, LogOddsTransform, LogTransform
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor import config
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.random.utils import normalize_size_param
from pytensor.tensor.type import discrete_dtypes, float_dtypes

from ofg.distributions.censoring import Censoring, Events, is_at
from ofg.distributions.columns import as_events, as_numbers, as_statuses, current_value, is_data, read_numbers
from ofg.distributions.components import Other, read_components
from ofg.distributions.likelihood import Likelihood
from ofg.distributions.mixtures import Mixture
from ofg.distributions.other_families import parameter_conditions
from ofg.distributions.rows import known_value
from ofg.distributions.validation import validate
from ofg.graph.rebuilding import placeholder

_NO_LIMITS = {"lower": -np.inf, "upper": np.inf}


class CensoredMixtureRV(SymbolicRandomVariable):
    """Inputs: the distribution before any limit, and then a column for each of `names`.

    That distribution is a plain mixture. With a `weight` column, it is the only component instead.
    """

    ndim_supp = 0
    _print_name = ("CensoredMixture", "\\operatorname{CensoredMixture}")
    names: tuple[str, ...] = ("lower", "upper", "censoring", "interval_end")
    is_observed: bool | None = None  # when it joined a model; None for a `.dist`

    @classmethod
    def rv_op(cls, whole: Any, *columns: Any, names: Sequence[str], dtype: str, size: Any = None) -> Any:
        if rv_size_is_none(size := normalize_size_param(size)):
            size = pt.broadcast_shape(whole, *columns)
        outer = [whole := change_dist_size(whole, size), *columns]
        inner: list[Any] = [placeholder(variable) for variable in outer]
        draws = inner[0]
        for position, name, clip in ((1, "lower", pt.maximum), (2, "upper", pt.minimum)):
            draws = draws if _limit(name, outer[position]) is None else clip(draws, inner[position])
        draws = pt.specify_shape(draws.astype(dtype), whole.type.shape).copy()
        op = cls(inputs=inner, outputs=[draws], extended_signature=",".join(["()"] * len(inner)) + "->()")
        op.names = tuple(names[: len(columns)])
        return op(*outer)

    def update(self, node: Any) -> dict[Variable, Variable]:
        return {}

    def read(self, whole: Any, *columns: Any) -> tuple[Mixture, dict[str, Any]]:
        """The node's inputs as the arguments that they came from."""
        named = dict(zip(self.names, columns, strict=False))
        if "weight" in named:
            return Mixture(named.pop("weight")[..., None], [whole], is_batched=False), named
        return Mixture.of(whole.owner.inputs), named


def _limit(name: str, column: Any) -> Any | None:
    known = known_value(column)
    return None if known is not None and (known == _NO_LIMITS[name]).all() else column


def censoring_of(mixture: Mixture, columns: dict[str, Any]) -> Censoring:
    lower, upper = (_limit(name, columns[name]) for name in _NO_LIMITS)
    if "event" in columns:
        return Events(lower, upper, columns["event"], of_counts=mixture.is_discrete)
    return Censoring(lower, upper, columns.get("censoring"), columns.get("interval_end"), mixture.is_discrete)


def unscaled(rv: Any) -> Any:
    """Past the mark that `total_size` puts on a variable."""
    return rv.owner.inputs[0] if isinstance(getattr(rv, "owner_op", None), MinibatchRandomVariable) else rv


def _read_columns(lower: Any, upper: Any, censoring: Any, event: Any, interval_end: Any) -> dict[str, Any]:
    if censoring is not None and event is not None:
        raise ValueError("Give censoring or event, not both: each says which rows are censored.")
    if interval_end is not None and censoring is None:
        raise ValueError("interval_end needs censoring, to say which rows are intervals.")
    limits = zip(_NO_LIMITS.items(), (lower, upper), strict=True)
    columns = {name: as_numbers(name, default if limit is None else limit) for (name, default), limit in limits}
    if censoring is not None:
        columns["censoring"] = as_statuses(censoring)
    if event is not None:
        columns["event"] = as_events(event)
    if interval_end is not None:
        columns["interval_end"] = as_numbers("interval_end", interval_end)
    return columns


def _onto_limits(readings: np.ndarray, arguments: dict[str, Any]) -> np.ndarray:
    """Float32 readings, with each that is at a limit set to it. Once they are widened, not all of those can be told."""
    widened = readings.astype("float64")
    for name in _NO_LIMITS:
        limit = None if arguments.get(name) is None else current_value(as_numbers(name, arguments[name]))
        if limit is not None and limit.shape == readings.shape[readings.ndim - limit.ndim :]:
            widened = np.where(is_at(readings, limit), limit, widened)
    return widened


def _is_whole(values: np.ndarray | None) -> bool:
    return values is None or bool((values == np.floor(values)).all())


def _dtype(whole: Any, columns: dict[str, Any], observed: Any) -> str:
    """Counts are typed as floats if a row may be censored at a fraction: PyMC casts values to this dtype."""
    if observed is None:
        values_are_whole = columns.keys() == _NO_LIMITS.keys()
    else:
        values_are_whole = (
            _is_whole(observed.data) if isinstance(observed, Constant) else observed.dtype in discrete_dtypes
        )
    limits_are_whole = all(_is_whole(current_value(columns[name])) for name in _NO_LIMITS)
    return whole.dtype if whole.dtype in float_dtypes or (values_are_whole and limits_are_whole) else config.floatX


class CensoredMixture(Distribution):
    """A mixture whose rows may be known only to lie below, above or between values.

    Parameters
    ----------
    w
        The weights, on the last axis.
    comp_dists
        A list with one distribution for each component, or one distribution whose last axis runs over them.
    lower, upper
        The instrument's limits. They clip draws, and without `censoring` or `event` a row at a limit is censored there.
    event
        1 or True for a failure that was seen, and 0 or False for a right-censored row.
    censoring
        In place of `event`, each row's status: "none", "left", "right" or "interval", or 0, -1, 1 or 2.
    interval_end
        Where each interval ends. It starts at the row's value.
    """

    rv_type = CensoredMixtureRV
    rv_op = CensoredMixtureRV.rv_op

    def __new__(cls, name: str, *args: Any, observed: Any = None, **kwargs: Any) -> Any:
        if not (observed is None or isinstance(observed, Variable)):
            observed = read_numbers("observed", observed)
            observed = _onto_limits(observed, kwargs) if observed.dtype == "float32" else observed
        if isinstance(kwargs.get("transform"), LogTransform | LogOddsTransform | IntervalTransform):
            kwargs.setdefault("default_transform", None)  # PyMC would chain the two, and so shrink the support
        # `dist` checks the rows before PyMC casts them, or imputes what is missing.
        rows = None if observed is None else as_numbers("observed", observed)
        rv = super().__new__(cls, name, *args, observed=observed, _observed=rows, **kwargs)
        unscaled(rv).owner.op.is_observed = observed is not None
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
        event: Any = None,
        interval_end: Any = None,
        _observed: Any = None,
        **kwargs: Any,
    ) -> Any:
        mixture = Mixture.from_arguments(w, comp_dists)
        columns = _read_columns(lower, upper, censoring, event, interval_end)
        if _observed is not None:
            mixture.check_rows(_observed.type.shape)
        validate(_observed, columns, mixture.is_discrete)

        # Draws would spread a single weight over any number of components.
        weights, components = mixture.weights, mixture.components
        is_single = len(components) == 1 and not mixture.is_batched
        weights = mixture.checking_lengths(weights) if is_single or weights.type.broadcastable[-1] else weights
        whole = components[0] if is_single else MixtureRV.rv_op(weights, *components)
        if (dtype := _dtype(whole, columns, _observed)) in discrete_dtypes:
            # Should a limit become a fraction later, the first count beyond it stands for that limit.
            for name, outward in (("lower", pt.floor), ("upper", pt.ceil)):
                columns[name] = columns[name] if isinstance(columns[name], Constant) else outward(columns[name])
        columns |= {"weight": weights[..., 0]} if is_single else {}
        return super().dist([whole, *columns.values()], names=tuple(columns), dtype=dtype, **kwargs)


@_logprob.register(CensoredMixtureRV)
def _logp(op: CensoredMixtureRV, values: Sequence[Any], *inputs: Any, **kwargs: Any) -> Any:
    (value,), (mixture, columns) = values, op.read(*inputs)
    censoring = censoring_of(mixture, columns)
    # Only a model passes `use_jacobian`. It may have been given new data by `set_data` or `observe`.
    if op.is_observed or (op.is_observed is False and "use_jacobian" in kwargs):
        mixture.check_weights()
        validate(value, columns, mixture.is_discrete)
        if not op.is_observed and not is_data(value):
            _check_can_be_sampled(mixture, censoring, value)
    others = [group.dist for group in read_components(mixture) if isinstance(group, Other)]
    conditions = [condition for dist in others for condition in parameter_conditions(dist)]
    return Likelihood(value, mixture, censoring).logp(mixture.checking_lengths(pt.constant(np.True_)), *conditions)


def _check_can_be_sampled(mixture: Mixture, censoring: Censoring, value: Any) -> None:
    if censoring.codes is not None:
        raise ValueError(f"censoring and event describe observed rows, but {value} is not observed.")
    if value.dtype in float_dtypes and (mixture.is_discrete or mixture.has_point_mass):
        raise ValueError(
            f"{value} is not observed, and a sampler would never land on its point masses: "
            "it has a DiracDelta among floats, or counts with a fractional limit."
        )


@_change_dist_size.register(CensoredMixtureRV)
def _resized(op: CensoredMixtureRV, dist: Any, new_size: Any, expand: bool = False) -> Any:
    size = (*new_size, *dist.shape) if expand else new_size
    return op.rv_op(*dist.owner.inputs, names=op.names, dtype=dist.dtype, size=size)


@_support_point.register(CensoredMixtureRV)
def _typical_value(op: CensoredMixtureRV, rv: Any, whole: Any, lower: Any, upper: Any, *columns: Any) -> Any:
    return pt.clip(support_point(whole), lower, upper).astype(rv.dtype)
