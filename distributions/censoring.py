"""Read a `censoring` column, and refuse data that cannot be, naming the first bad row."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.type import RandomType

from ofg.distributions.rows import is_at
from ofg.gradients.families import Status

_NAMES = {status.name.lower(): int(status) for status in Status}
_CHOICES = "'none', 'left', 'right' or 'interval', or their codes 0, -1, 1 or 2"
_AMBIGUOUS = (
    "censoring holds bools, which are ambiguous: True may mean an event, or a censored row. "
    "Say which, as in np.where(event, 'none', 'right')."
)


def _code(entry: Any) -> float:
    if isinstance(entry, bytes):
        entry = entry.decode(errors="replace")
    if isinstance(entry, str):
        return _NAMES.get(entry.strip().lower(), np.nan)
    if isinstance(entry, bool | np.bool_):
        raise TypeError(_AMBIGUOUS)
    return float(entry) if isinstance(entry, int | float | np.number) and entry in _NAMES.values() else np.nan


def status_codes(censoring: Any) -> Variable:
    if isinstance(censoring, Variable):
        if censoring.type.dtype == "bool":
            raise TypeError(_AMBIGUOUS)
        return censoring
    entries = np.asarray(censoring, dtype=object)
    codes = np.array([_code(entry) for entry in entries.flat], float).reshape(entries.shape)
    _refuse(np.isnan(codes), f"has the unknown status {{!r}}. Use {_CHOICES}.", entries)
    return pt.constant(codes.astype("int8"))


def current_value(variable: Any) -> np.ndarray | None:
    """The value of data, which may be in `pm.Data`. None for what depends on a random variable."""
    roots = list(graph_inputs([variable]))
    if not all(isinstance(root, Constant | SharedVariable) and not isinstance(root.type, RandomType) for root in roots):
        return None
    return np.asarray(variable.eval(mode="FAST_COMPILE"))


def _refuse(is_bad: Any, problem: str, *columns: Any) -> None:
    if np.any(is_bad):
        row = tuple(np.argwhere(is_bad)[0].tolist())
        entries = (np.asarray(np.broadcast_to(column, np.shape(is_bad))[row]).item() for column in columns)
        raise ValueError(f"Row {row if len(row) > 1 else sum(row)} {problem.format(*entries)}")


def refuse_missing(observed: Any) -> None:
    is_missing = np.ma.getmaskarray(observed) | np.isnan(np.ma.getdata(observed).astype(float))
    _refuse(is_missing, "of observed is missing. CensoredMixture does not impute: drop that row.")


def validate(observed: np.ndarray, is_discrete: bool, **variables: Any) -> None:
    """Check whichever of `lower`, `upper`, `censoring` and `interval_end` are given and are data."""
    refuse_missing(observed)
    observed, given = observed.astype(float), {name: v for name, v in variables.items() if v is not None}
    data = {name: column for name, variable in given.items() if (column := current_value(variable)) is not None}
    for name, column in data.items():
        lengths = zip(column.shape[::-1], observed.shape[::-1], given[name].type.broadcastable[::-1], strict=False)
        if column.ndim > observed.ndim or any(own != wanted and not spreads for own, wanted, spreads in lengths):
            row = min(*(shape[0] if shape else 0 for shape in (column.shape, observed.shape)))
            where = f", so row {row} is the first that one of them lacks" * (column.ndim == observed.ndim == 1)
            raise ValueError(
                f"The lengths differ: {name} has shape {column.shape} and observed has shape {observed.shape}{where}."
            )
        data[name] = np.broadcast_to(column.astype(float), observed.shape)

    if "lower" in data and "upper" in data:
        _refuse(
            data["lower"] >= data["upper"],
            "has a lower limit of {}, not below its upper limit {}.",
            data["lower"],
            data["upper"],
        )
    for name, side, is_beyond in (("lower", "below", np.less), ("upper", "above", np.greater)):
        if (limit := data.get(name)) is not None:
            _refuse(np.isnan(limit), f"has no {name} limit, but NaN. Write an infinite limit instead.")
            with np.errstate(over="ignore"):
                is_bad = is_beyond(observed, limit) & ~is_at(observed, limit, is_discrete)
            _refuse(is_bad, f"has the value {{}}, {side} its {name} limit {{}}.", observed, limit)
    if (codes := data.get("censoring")) is None:
        return
    _refuse(~np.isin(codes, list(Status)), f"has the unknown status {{!r}}. Use {_CHOICES}.", codes)
    is_interval = codes == Status.INTERVAL
    if "interval_end" not in given:
        _refuse(is_interval, "is an interval, but no interval_end is given.")
    elif (end := data.get("interval_end")) is not None:
        _refuse(is_interval & np.isnan(end), "is an interval, but its interval_end is missing.")
        _refuse(is_interval & (end <= observed), "is a reversed or empty interval, from {} to {}.", observed, end)
