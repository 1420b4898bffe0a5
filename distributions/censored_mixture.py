"""`Censored` and `CensoredMixture`, and how they read their arguments."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import Distribution
from pymc.distributions.mixture import MixtureRV
from pymc.logprob.transforms import IntervalTransform, LogOddsTransform, LogTransform
from pytensor import config
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.type import discrete_dtypes, float_dtypes

from ofg.distributions.censored_rv import CensoredMixtureRV, CensoredRV, unscaled
from ofg.distributions.censoring import is_at
from ofg.distributions.columns import as_events, as_numbers, as_statuses, current_value, read_numbers
from ofg.distributions.components import mixture_of
from ofg.distributions.mixtures import Mixture, check_components
from ofg.distributions.study import HIGH, LOW, NO_LIMITS
from ofg.distributions.validation import are_bounds, validate

_LIMITS = ("lower", "upper")


def _read_columns(
    lower: Any, upper: Any, censoring: Any, event: Any, interval_end: Any, truncation: Any, counts: Any
) -> dict[str, Any]:
    if censoring is not None and event is not None:
        raise ValueError("Give censoring or event, not both: each says which rows are censored.")
    if interval_end is not None and event is not None:
        raise ValueError("interval_end needs censoring in place of event, or neither if the rows are pairs of bounds.")
    if not (truncation is None or (isinstance(truncation, tuple | list) and len(truncation) == 2)):
        raise TypeError("truncation must be a pair (low, high), of which either may be None, as in (entry, None).")
    low, high = truncation or (None, None)
    limits = zip(_LIMITS, (lower, upper), strict=True)
    columns = {name: as_numbers(name, NO_LIMITS[name] if limit is None else limit) for name, limit in limits}
    if censoring is not None:
        columns["censoring"] = as_statuses(censoring)
    if event is not None:
        columns["event"] = as_events(event)
    numbers = {"interval_end": interval_end, LOW: low, HIGH: high, "counts": counts}
    return columns | {name: as_numbers(name, column) for name, column in numbers.items() if column is not None}


def _onto_limits(readings: np.ndarray, arguments: dict[str, Any]) -> np.ndarray:
    """Float32 readings, each set to any limit or bound that it is at. Once widened, not all of those can be told."""
    widened = readings.astype("float64")
    for name in (*_LIMITS, "interval_end"):
        limit = None if arguments.get(name) is None else current_value(as_numbers(name, arguments[name]))
        if limit is not None and limit.shape == readings.shape[readings.ndim - limit.ndim :]:
            widened = np.where(is_at(readings, limit), limit, widened)
    return widened


def _is_whole(values: np.ndarray | None) -> bool:
    return values is None or bool((values == np.floor(values)).all())


def _dtype(whole: Any, columns: dict[str, Any], observed: Any) -> str:
    """Counts are typed as floats if a row may be censored at a fraction: PyMC casts values to this dtype."""
    if observed is None:
        values_are_whole = columns.keys().isdisjoint({"censoring", "event", "interval_end"})
    else:
        values_are_whole = observed.dtype in discrete_dtypes or (
            isinstance(observed, Constant) and _is_whole(observed.data) and bool(np.isfinite(observed.data).all())
        )
    limits_are_whole = all(_is_whole(current_value(columns[name])) for name in _LIMITS)
    return whole.dtype if whole.dtype in float_dtypes or (values_are_whole and limits_are_whole) else config.floatX


class _Censored(Distribution):
    def __new__(cls, name: str, *args: Any, observed: Any = None, **kwargs: Any) -> pt.TensorVariable:  # type: ignore[misc]
        if not (observed is None or isinstance(observed, Variable)):
            observed = read_numbers("observed", observed)
            observed = _onto_limits(observed, kwargs) if observed.dtype == "float32" else observed
            if are_bounds([name for name, column in kwargs.items() if column is not None]):
                observed = np.where(np.isnan(observed), -np.inf, observed)  # or PyMC would impute it
        if isinstance(kwargs.get("transform"), LogTransform | LogOddsTransform | IntervalTransform):
            kwargs.setdefault("default_transform", None)  # PyMC would chain the two, and so shrink the support
        # `dist` checks the rows before PyMC casts them, or imputes what is missing.
        rows = None if observed is None else as_numbers("observed", observed)
        rv = super().__new__(cls, name, *args, observed=observed, _observed=rows, **kwargs)
        unscaled(rv).owner.op.is_observed = observed is not None
        return rv

    @classmethod
    def _of(cls, whole: Any, mixture: Mixture, columns: dict[str, Any], _observed: Any = None, **kwargs: Any) -> Any:
        if _observed is not None:
            mixture.check_rows(_observed.type.shape)
        validate(_observed, {name: column for name, column in columns.items() if name != "weight"}, mixture.is_discrete)
        if (dtype := _dtype(whole, columns, _observed)) in discrete_dtypes:
            # Should a limit become a fraction later, the first count beyond it stands for that limit.
            for name, outward in (("lower", pt.floor), ("upper", pt.ceil)):
                columns[name] = columns[name] if isinstance(columns[name], Constant) else outward(columns[name])
        return super().dist([whole, *columns.values()], names=tuple(columns), dtype=dtype, **kwargs)


class Censored(_Censored):
    """A variable whose rows may be known only to lie below, above or between values.

    Parameters
    ----------
    dist
        A univariate distribution, made with `.dist()`.
    lower, upper
        The instrument's limits. They clip draws. If nothing else gives the statuses, a row at a limit is censored.
    event
        1 or True for a failure that was seen, and 0 or False for a right-censored row.
    censoring
        In place of `event`, each row's status: "none", "left", "right" or "interval", or 0, -1, 1 or 2.
    interval_end
        Where each interval ends. It starts at the row's value. Without `censoring`, the two are bounds: equal ones
        are an exact value, and one that is missing or infinite leaves that side open.
    truncation
        A pair `(low, high)`: a row was recorded only if `low < X <= high`. Either may be None, or differ by row.
    counts
        How many times each row occurred.

    Examples
    --------
    >>> import pymc as pm
    >>> from ofg.distributions import Censored
    >>> with pm.Model() as model:
    ...     life = pm.Exponential.dist(pm.HalfNormal("rate"))
    ...     hours = Censored("hours", life, event=[1, 0], observed=[2.0, 3.0])
    >>> model.compile_logp(hours, sum=False)({"rate_log__": 0.0})[0].tolist()
    [-2.0, -3.0]
    """

    rv_type = CensoredRV
    rv_op = CensoredRV.rv_op

    @classmethod
    def dist(
        cls,
        dist: Any,
        *,
        lower: Any = None,
        upper: Any = None,
        censoring: Any = None,
        event: Any = None,
        interval_end: Any = None,
        truncation: Any = None,
        counts: Any = None,
        **kwargs: Any,
    ) -> Any:
        check_components([dist])
        columns = _read_columns(lower, upper, censoring, event, interval_end, truncation, counts)
        return cls._of(dist, mixture_of(dist), columns, **kwargs)


class CensoredMixture(_Censored):
    """A mixture whose rows may be known only to lie below, above or between values.

    Parameters
    ----------
    w
        The weights, on the last axis.
    comp_dists
        A list with one distribution for each component, or one distribution whose last axis runs over them.
    lower, upper, event, censoring, interval_end, truncation, counts
        As for `Censored`. Truncation conditions the whole mixture.

    Examples
    --------
    >>> import pymc as pm
    >>> from ofg.distributions import CensoredMixture
    >>> never, sometime = pm.DiracDelta.dist(float("inf")), pm.Exponential.dist(1.0)
    >>> life = CensoredMixture.dist([0.25, 0.75], [never, sometime], upper=100.0)
    >>> pm.math.exp(pm.logp(life, 100.0)).eval().round(6).item()
    0.25
    """

    rv_type = CensoredMixtureRV
    rv_op = CensoredMixtureRV.rv_op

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
        truncation: Any = None,
        counts: Any = None,
        **kwargs: Any,
    ) -> Any:
        mixture = Mixture.from_arguments(w, comp_dists)
        columns = _read_columns(lower, upper, censoring, event, interval_end, truncation, counts)
        # Draws would spread a single weight over any number of components.
        weights, components = mixture.weights, mixture.components
        is_single = len(components) == 1 and not mixture.is_batched
        weights = mixture.checking_lengths(weights) if is_single or weights.type.broadcastable[-1] else weights
        if is_single:
            return cls._of(components[0], mixture, columns | {"weight": weights[..., 0]}, **kwargs)
        return cls._of(MixtureRV.rv_op(weights, *components), mixture, columns, **kwargs)
