"""Read columns as users have them: lists, arrays, masked arrays, pandas objects and PyTensor variables."""

from collections.abc import Callable
from datetime import date, timedelta
from typing import Any

import numpy as np
import pandas as pd  # type: ignore[import-untyped]
import pytensor.tensor as pt
from pymc.data import MinibatchOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors, explicit_graph_inputs, graph_inputs
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.type import TensorType

from ofg.gradients.likelihoods.family import Status

_CODES = {status.name.lower(): int(status) for status in Status}
_UNKNOWN_STATUS = (
    "has the unknown status {!r}. Use 'none', 'left', 'right' or 'interval', or their codes 0, -1, 1 or 2."
)
_UNKNOWN_EVENT = "has the event {!r}. Use 1 or True for a failure that was seen, and 0 or False for a censored row."
_AMBIGUOUS = (
    "censoring holds {0}, which are ambiguous: {1} may mean an event, or a censored row. "
    "Pass the column as event= if {1} is a failure that was seen, or its negation if {1} is a right-censored row."
)


def refuse(is_bad: Any, problem: str, *columns: Any) -> None:
    """Raise for the first bad row. `problem` is formatted with that row's entry in each column."""
    if np.any(is_bad):
        row = tuple(np.argwhere(is_bad)[0].tolist())
        entries = (np.broadcast_to(column, np.shape(is_bad))[row] for column in columns)
        shown = (entry.item() if isinstance(entry, np.number | np.str_) else entry for entry in entries)
        raise ValueError(f"Row {row if len(row) > 1 else sum(row)} {problem.format(*shown)}")


def is_data(*variables: Any) -> bool:
    """Whether these depend on no input of a function, such as a parameter."""
    return not list(explicit_graph_inputs(variables))


def minibatches(*variables: Any) -> set[Variable]:
    """The calls of `pm.Minibatch` that these depend on, by their generators, which a copy of the graph keeps."""
    return {part.owner.inputs[-1] for part in ancestors(variables) if isinstance(part.owner_op, MinibatchOp)}


def current_value(variable: Any) -> np.ndarray | None:
    """The value of data, which may be in `pm.Data`, and all rows of a minibatch. None for anything else."""
    if isinstance(variable, Constant):
        return np.asarray(variable.data)
    if isinstance(op := variable.owner_op, MinibatchOp):
        return current_value(variable.owner.inputs[variable.index])
    if isinstance(op, Elemwise) and minibatches(variable):
        operands = [current_value(operand) for operand in variable.owner.inputs]
        return None if any(operand is None for operand in operands) else current_value(op(*operands))
    roots = graph_inputs([variable])
    if not all(isinstance(root, Constant | SharedVariable) and not isinstance(root.type, RandomType) for root in roots):
        return None
    return np.asarray(variable.eval(mode="FAST_COMPILE"))


def _tensor(name: str, variable: Variable) -> Variable:
    if not isinstance(variable.type, TensorType):
        raise TypeError(
            f"{name} must be a tensor of plain numbers, with no unit or dates, but has type {variable.type}."
        )
    return variable


def _entries(column: Any) -> np.ndarray:
    """An array of objects, with None for what is missing."""
    entries = np.array(column, dtype=object)
    entries[pd.isna(entries) | (column.mask if np.ma.isMaskedArray(column) else False)] = None
    return entries


def _each(read: Callable[[Any], Any], entries: np.ndarray) -> np.ndarray:
    return np.array([read(entry) for entry in entries.flat]).reshape(entries.shape)


def _number(entry: Any) -> float:
    try:
        return float(entry)
    except TypeError, ValueError:
        return np.nan


def read_numbers(name: str, column: Any) -> np.ndarray:
    """A new array of floats, with NaN for what is missing. Data in float32 stays so."""
    values = np.asarray(column)
    if values.dtype.kind in "biuf":
        values = values.astype("float32" if values.dtype == "float32" else "float64")
        return np.where(column.mask, np.nan, values) if np.ma.isMaskedArray(column) else values
    entries = _entries(column)
    is_time = _each(lambda entry: isinstance(entry, date | timedelta | np.datetime64 | np.timedelta64), entries)
    refuse(
        is_time.astype(bool) | (values.dtype.kind in "mM"),
        f"of {name} is {{}}, a date or timedelta, and the model has no unit of time. "
        "Divide durations by the unit, as in (end - start) / np.timedelta64(1, 'D').",
        entries if values.dtype.kind not in "mM" else values.astype(str),
    )
    numbers = _each(_number, entries).astype("float64")
    refuse(np.isnan(numbers) & ~pd.isna(entries), f"of {name} is {{!r}}, which is not a number.", entries)
    return numbers


def as_numbers(name: str, column: Any) -> Any:
    if isinstance(column, Variable):
        return _tensor(name, column)
    return pt.constant(read_numbers(name, column).astype("float64"))


def _is_number(entry: Any) -> bool:
    return isinstance(entry, int | float | np.bool_ | np.integer | np.floating)


def _code(entry: Any) -> float:
    if isinstance(entry, bytes):
        entry = entry.decode(errors="replace")
    if isinstance(entry, str):
        return _CODES.get(entry.strip().lower(), np.nan)
    return float(entry) if _is_number(entry) else np.nan


def refuse_unknown_statuses(codes: np.ndarray, shown: np.ndarray) -> None:
    refuse(~np.isin(codes, list(Status)), _UNKNOWN_STATUS, shown)


def refuse_unknown_events(events: np.ndarray, shown: np.ndarray) -> None:
    refuse(~np.isin(events, [0, 1]), _UNKNOWN_EVENT, shown)


def as_statuses(censoring: Any) -> Any:
    """Each row's code. A column that could as well be an event indicator, whose 1 means the opposite, is refused."""
    if isinstance(censoring, Variable):
        result, codes, is_named = _tensor("censoring", censoring), current_value(censoring), False
        has_bools = censoring.type.dtype == "bool"
    else:
        entries = _entries(censoring)
        refuse_unknown_statuses(codes := _each(_code, entries), entries)
        result, kinds = pt.constant(codes.astype("int8")), set(map(type, entries.flat))
        is_named = any(issubclass(kind, str | bytes | Status) for kind in kinds)
        has_bools = not kinds.isdisjoint({bool, np.bool_})
    if has_bools:
        raise TypeError(_AMBIGUOUS.format("bools", True))
    if codes is not None and codes.ndim and codes.size and not is_named and np.isin(codes, [0, 1]).all():
        raise ValueError(_AMBIGUOUS.format("only 0s and 1s", 1))
    return result


def as_events(event: Any) -> Any:
    if isinstance(event, Variable):
        return _tensor("event", event)
    entries = _entries(event)
    refuse_unknown_events(events := _each(lambda entry: entry if _is_number(entry) else np.nan, entries), entries)
    return pt.constant(events.astype(bool))
