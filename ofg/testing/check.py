"""`check_op`: its options, and the checks that it runs on a function as a whole."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pytensor

from ofg.testing import consistency, points
from ofg.testing.backends import BACKENDS, installed_backends
from ofg.testing.checker import CHECKS, Checker
from ofg.testing.constraints import Given, constraints_of
from ofg.testing.derivative import MODE_NAMES
from ofg.testing.findings import CheckFailed, Report, index_text, reporting
from ofg.testing.subject import Subject, Tolerance
from ofg.testing.tracing import Call, as_arguments, entries_of

MAX_ORDER = 4  # the work doubles with each order, and so does the size of each graph


def check_op(
    f: Callable[..., Any],
    *arrays: Any,
    order: int = 2,
    modes: str | Iterable[str] | None = None,
    checks: str | Iterable[str] = CHECKS,
    wrt: int | Iterable[int] | None = None,
    constraints: Given | None = None,
    backends: str | Iterable[str] = (),
    rtol: float | None = None,
    atol: float = 0.0,
    seed: int = 0,
) -> Report:
    """Check the derivatives of an op, or of a function of PyTensor variables, at a point.

    Parameters
    ----------
    f : callable
        Give it any static settings with a `lambda` or `functools.partial`.
    *arrays : array_like or sparse matrix
        The point. If it has zeros, ones or equal entries, which hide faults, one nearby is checked too.
    order : int
        The highest order of derivative, from 1 to 4.
    modes : {"reverse", "forward"} or a list of them, optional
        The modes that `f` must have. By default, whichever it has, with a warning if one is missing.
    checks : str or list of str
        Names from `CHECKS`. For a deliberate surrogate gradient, leave out "finite_differences" and "pattern".
    wrt : int or list of int, optional
        Positions of the inputs to differentiate in. By default, all the floating-point ones.
    constraints : mapping, optional
        For the position of an input, one or more sets that it must stay in: "positive", "ordered", "simplex",
        "symmetric" or "positive_definite". They speak of the last axis, or the last two.
    backends : str or list of str
        Any of "python", "c", "numba", "torch" and "jax". Each compiles the values and derivatives with its
        usual rewrites, and must agree with the unrewritten graph, on which the checks are run.
    rtol : float, optional
        The relative error allowed on top of the finite differences' own. By default 1e-7, or 4e-4 in float32.
        If it is given, an entry below 1% of the largest between its input and output is allowed as much as one of 1%.
    atol : float
        The absolute error allowed in each entry of the Jacobian.
    seed : int
        For the random tangents, cotangents and directions.

    Returns
    -------
    Report
        Each entry of its `unchecked` also gives an `UncheckedWarning`.

    Raises
    ------
    CheckFailed
        At the first fault. It is an `AssertionError`.

    Examples
    --------
    >>> import pytensor.tensor as pt
    >>> from ofg.testing import check_op
    >>> report = check_op(lambda p: (p * pt.log(p)).sum(), [0.2, 0.8], constraints={0: "simplex"})
    >>> report.checked[0]
    'reverse, by grad, pullback and Lop'
    """
    if not callable(f):
        raise TypeError(f"f must be an op or a function of PyTensor variables, not {type(f).__name__}.")
    if not isinstance(order, int) or not 1 <= order <= MAX_ORDER:
        raise ValueError(f"order must be an int from 1 to {MAX_ORDER}, not {order!r}.")
    tolerance, arguments = Tolerance(rtol, atol), as_arguments(arrays)
    chosen, backends = _names(checks, CHECKS, "check"), _names(backends, BACKENDS, "backend")
    if not chosen:
        raise ValueError(f"No check was chosen. The checks are {CHECKS}.")
    if missing := [backend for backend in backends if backend not in installed_backends()]:
        raise ValueError(f"The backend {missing[0]!r} is not installed. These are: {installed_backends()}.")
    named = None if modes is None else _names(modes, tuple(MODE_NAMES.values()), "mode")
    if named == []:
        raise ValueError("No mode was chosen. Give 'reverse', 'forward' or both.")
    positions = _positions(wrt, list(map(entries_of, arguments)))
    call = Call(f, arguments, constraints_of(constraints, arguments), positions)

    with reporting(seed) as report:
        required = [mode for mode, name in MODE_NAMES.items() if name in (named or ())]
        checker = Checker(order, chosen, backends, required, wrt is not None, np.random.default_rng(seed), report)
        subject = call.subject()
        subject.tolerance = tolerance
        # Recording where each variable was made would take a third of the time.
        with pytensor.config.change_flags(traceback__limit=0, cxx=pytensor.config.cxx if "c" in backends else ""):
            _check_call(call, subject, checker)
    return report


def _check_call(call: Call, subject: Subject, checker: Checker) -> None:
    if not subject.of:
        raise ValueError("The function has no floating-point output, so it has no derivative to check.")
    for j in subject.of:
        if (nans := np.isnan(subject.values[j])).any():
            element = index_text(int(nans.argmax()), nans.shape)
            raise CheckFailed("value", "the output is NaN; is the point in the domain?", output=str(j), element=element)
    bare = call.unconstrained() if any(constraint.names for constraint in call.constraints) else subject
    checker.check_execution(bare)
    try:
        checker.check_derivatives(subject)
        _check_nearby(subject, checker)
    except CheckFailed as failure:
        for i in subject.wrt if failure.check == "finite_differences" else ():
            if failure.input == str(i) and (name := points.undeclared(subject, i)):
                failure.hint = f"if input {i} must stay as it is given, pass constraints={{{i}: {name!r}}}"
        raise
    checker.compare_backends(bare)
    if "structure" in checker.checks and (narrow := call.retraced("float32")):
        consistency.check_float32_rules(narrow.outputs)


def _check_nearby(subject: Subject, checker: Checker) -> None:
    gaps = checker.report.unchecked
    for i in range(len(subject.inputs)):
        if i not in subject.wrt and (name := points.undeclared(subject, i)) not in (None, "simplex"):
            gaps.append(
                f"Input {i} is symmetric and is not moved, which would hide a dropped transpose. "
                f"Give another matrix, or pass constraints={{{i}: {name!r}}}."
            )
    if not points.is_special(subject):
        return
    if (moved := points.nearby(subject, checker.rng)) is None:
        gaps.append("The point has zeros, ones or equal entries, which may hide a fault, and those near it give NaN.")
        return
    try:
        checker.check_derivatives(moved, runs_backends=False)
    except CheckFailed as failure:
        failure.point = "near the given one, whose zeros, ones or equal entries hide this fault"
        raise


def _names(given: str | Iterable[str], known: tuple[str, ...], noun: str) -> list[str]:
    names = [str(name).lower() for name in ([given] if isinstance(given, str) else given)]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"There is no {noun} {unknown[0]!r}. Choose from {known}.")
    return names


def _positions(wrt: int | Iterable[int] | None, point: list[np.ndarray]) -> list[int]:
    floats = [i for i, array in enumerate(point) if array.dtype.kind == "f"]
    if not floats:
        raise ValueError(
            "check_op needs floating-point inputs to differentiate in, as in check_op(f, [1.0, 2.0]); "
            f"got {[array.dtype.name for array in point]}."
        )
    positions = floats if wrt is None else sorted(set(wrt) if isinstance(wrt, Iterable) else {wrt})
    if not positions or not set(positions) <= set(floats):
        raise ValueError(f"wrt must name one or more of the floating-point inputs, which are at {floats}; got {wrt!r}.")
    return positions
