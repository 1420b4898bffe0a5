"""Refuse data that cannot be, naming the first bad row."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor.tensor as pt

from ofg.distributions.censoring import is_at
from ofg.distributions.columns import current_value, minibatches, refuse, refuse_unknown_events, refuse_unknown_statuses
from ofg.distributions.study import HIGH, LOW, Study
from ofg.gradients.likelihoods.family import Status

type Data = dict[str, np.ndarray]


def are_bounds(names: Any) -> bool:
    """Whether, with these arguments, `observed` and `interval_end` are pairs of bounds."""
    return "interval_end" in names and "censoring" not in names


def validate(value: Any | None, columns: Mapping[str, Any], of_counts: bool) -> None:
    """Check those of the columns that are data, by the names of their arguments, and then each row against them."""
    data = {name: known for name, column in columns.items() if (known := current_value(column)) is not None}
    observed = None if value is None else current_value(value)
    if observed is not None and len(minibatches(value, *(columns[name] for name in data))) > 1:
        raise ValueError(
            "The columns come from separate calls of pm.Minibatch, which pick different rows. Use one call."
        )
    if observed is not None:
        if not are_bounds(columns):
            refuse(np.isnan(observed), "of observed is missing. A censored variable does not impute: drop that row.")
        for name, column in data.items():
            _check_length(name, column.shape, columns[name].type.broadcastable, observed.shape)
    _check_columns(data if observed is None else {n: np.broadcast_to(c, observed.shape) for n, c in data.items()})
    if "censoring" in data and "interval_end" not in columns:
        refuse(data["censoring"] == Status.INTERVAL, "is an interval, but no interval_end is given.")
    if observed is None or (are_bounds(columns) and "interval_end" not in data):
        return
    if are_bounds(columns):
        refuse(~(observed > -np.inf) & ~(data["interval_end"] < np.inf), "has neither bound: both are missing.")
    study = Study.of({name: pt.constant(column) for name, column in data.items()}, of_counts)
    with np.errstate(over="ignore", invalid="ignore"):
        _check_within_limits(_value(study.censoring.reading(pt.constant(observed))), data)
        deciding = columns.keys() & {"event", "censoring", "interval_end"} or {"lower", "upper"}
        if deciding <= data.keys():
            _check_statuses(observed, study, of_counts)


def _value(variable: Any) -> Any:
    """Of a graph of constants, which always has one."""
    return current_value(variable)


def _check_length(name: str, shape: tuple[int, ...], spreads: tuple[bool, ...], wanted: tuple[int, ...]) -> None:
    lengths = zip(shape[::-1], wanted[::-1], spreads[::-1], strict=False)
    if len(shape) > len(wanted) or any(own != theirs and not may_spread for own, theirs, may_spread in lengths):
        is_flat = len(shape) == len(wanted) == 1
        where = f", so row {min(*shape, *wanted)} is the first that one of them lacks" if is_flat else ""
        raise ValueError(f"The lengths differ: {name} has shape {shape} and observed has shape {wanted}{where}.")


def _check_columns(data: Data) -> None:
    for name, what in {"lower": "lower limit", "upper": "upper limit", LOW: LOW, HIGH: HIGH}.items():
        if name in data:
            refuse(np.isnan(data[name]), f"has no {what}, but a missing value. Write an infinite limit instead.")
    for names, problem in (
        (("lower", "upper"), "has a lower limit of {}, not below its upper limit {}."),
        ((LOW, HIGH), "has a truncation from {} to {}, which is reversed or empty."),
    ):
        if len(limits := [data[name] for name in names if name in data]) == 2:
            refuse(np.greater_equal(*limits), problem, *limits)
    if "event" in data:
        refuse_unknown_events(data["event"], data["event"])
    if "censoring" in data:
        refuse_unknown_statuses(data["censoring"], data["censoring"])
    if (counts := data.get("counts")) is not None:
        problem = "of counts is {}. A count cannot be negative, infinite or missing."
        refuse(~((counts >= 0) & (counts < np.inf)), problem, counts)


def _check_within_limits(observed: np.ndarray, data: Data) -> None:
    for name, side, is_beyond in (("lower", "below", np.less), ("upper", "above", np.greater)):
        if (limit := data.get(name)) is not None:
            problem = f"has the value {{}}, {side} its {name} limit {{}}."
            refuse(is_beyond(observed, limit) & ~is_at(observed, limit), problem, observed, limit)


def _check_statuses(observed: np.ndarray, study: Study, of_counts: bool) -> None:
    truncation = study.truncation
    splits = {split.event: split for split in study.censoring.split(pt.constant(observed))}

    def rows(mask: Any) -> np.ndarray:
        return np.broadcast_to(_value(mask), observed.shape)

    if intervals := splits.get(Status.INTERVAL):
        _check_intervals(observed, rows(intervals.mask), _value(intervals.end), of_counts)
    if of_counts:
        problem = "has the value {}, which is not censored and is not a whole number, but the components are discrete."
        refuse(rows(splits[Status.NONE].mask) & (observed != np.floor(observed)), problem, observed)
    if truncation.columns:
        low = -np.inf if truncation.low is None else truncation.low.data
        high = np.inf if truncation.high is None else truncation.high.data
        is_outside = np.any([rows(truncation.excludes(split)) for split in splits.values()], 0)
        if not of_counts and (right := splits.get(Status.RIGHT)):  # nothing is left between such a row and the end
            is_outside |= rows(right.mask) & (observed >= high) & (high < np.inf)
        reading = _value(study.censoring.reading(pt.constant(observed)))
        refuse(is_outside, "has the value {}, outside its truncation, which needs {} < X <= {}.", reading, low, high)


def _check_intervals(start: np.ndarray, is_interval: np.ndarray, end: np.ndarray, of_counts: bool) -> None:
    refuse(is_interval & np.isnan(end), "is an interval, but its interval_end is missing.")
    is_empty = np.floor(end) <= np.floor(start) if of_counts else end <= start
    refuse(is_interval & is_empty, "is a reversed or empty interval, from {} to {}.", start, end)
