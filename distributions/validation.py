"""Refuse data that cannot be, naming the first bad row."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ofg.distributions.censoring import is_at
from ofg.distributions.columns import current_value, minibatches, refuse, refuse_unknown_events, refuse_unknown_statuses
from ofg.gradients.likelihoods.families import Status

type Data = dict[str, np.ndarray]


def validate(value: Any | None, columns: Mapping[str, Any], of_counts: bool) -> None:
    """Check those of the columns that are data, by the names of their arguments, and then each row against them."""
    data = {name: known for name, column in columns.items() if (known := current_value(column)) is not None}
    observed = None if value is None else current_value(value)
    if observed is not None and len(minibatches(value, *(columns[name] for name in data))) > 1:
        raise ValueError(
            "The columns come from separate calls of pm.Minibatch, which pick different rows. Use one call."
        )
    if observed is not None:
        refuse(np.isnan(observed), "of observed is missing. CensoredMixture does not impute: drop that row.")
        for name, column in data.items():
            _check_length(name, column.shape, columns[name].type.broadcastable, observed.shape)
            data[name] = np.broadcast_to(column, observed.shape)
    _check_limits(data)
    if "event" in data:
        refuse_unknown_events(data["event"], data["event"])
    if "censoring" in data:
        refuse_unknown_statuses(data["censoring"], data["censoring"])
        if "interval_end" not in columns:
            refuse(data["censoring"] == Status.INTERVAL, "is an interval, but no interval_end is given.")
    if observed is None:
        return
    with np.errstate(over="ignore", invalid="ignore"):
        at_a_limit = _check_within_limits(observed, data)
    if "censoring" in data and "interval_end" in data:
        _check_intervals(observed, data["censoring"] == Status.INTERVAL, data["interval_end"], of_counts)
    if of_counts and data.keys() == columns.keys():
        is_exact = data["censoring"] == Status.NONE if "censoring" in data else data.get("event", ~at_a_limit) == 1
        problem = "has the value {}, which is not censored and is not a whole number, but the components are discrete."
        refuse(is_exact & (observed != np.floor(observed)), problem, observed)


def _check_length(name: str, shape: tuple[int, ...], spreads: tuple[bool, ...], wanted: tuple[int, ...]) -> None:
    lengths = zip(shape[::-1], wanted[::-1], spreads[::-1], strict=False)
    if len(shape) > len(wanted) or any(own != theirs and not may_spread for own, theirs, may_spread in lengths):
        is_flat = len(shape) == len(wanted) == 1
        where = f", so row {min(*shape, *wanted)} is the first that one of them lacks" if is_flat else ""
        raise ValueError(f"The lengths differ: {name} has shape {shape} and observed has shape {wanted}{where}.")


def _check_limits(data: Data) -> None:
    for name in ("lower", "upper"):
        if name in data:
            refuse(np.isnan(data[name]), f"has no {name} limit, but a missing value. Write an infinite limit instead.")
    if "lower" in data and "upper" in data:
        limits = data["lower"], data["upper"]
        refuse(np.greater_equal(*limits), "has a lower limit of {}, not below its upper limit {}.", *limits)


def _check_within_limits(observed: np.ndarray, data: Data) -> np.ndarray:
    """Returns which rows are at a limit."""
    at_a_limit = np.zeros(observed.shape, bool)
    for name, side, is_beyond in (("lower", "below", np.less), ("upper", "above", np.greater)):
        if (limit := data.get(name)) is not None:
            at_limit = is_at(observed, limit)
            problem = f"has the value {{}}, {side} its {name} limit {{}}."
            refuse(is_beyond(observed, limit) & ~at_limit, problem, observed, limit)
            at_a_limit |= at_limit
    return at_a_limit


def _check_intervals(start: np.ndarray, is_interval: np.ndarray, end: np.ndarray, of_counts: bool) -> None:
    refuse(is_interval & np.isnan(end), "is an interval, but its interval_end is missing.")
    is_empty = np.floor(end) <= np.floor(start) if of_counts else end <= start
    refuse(is_interval & is_empty, "is a reversed or empty interval, from {} to {}.", start, end)
