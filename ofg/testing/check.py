"""`check_op`: which checks run, on what, and in which order."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor

from ofg.autodiff.links import Table, mask_of
from ofg.autodiff.reverse import graph_table
from ofg.autodiff.rules import Mode
from ofg.testing import consistency, execution
from ofg.testing.backends import BACKENDS, finite_program, installed_backends
from ofg.testing.findings import CheckFailed, Report, UncheckedWarning, index_text
from ofg.testing.numerical import NumericalJacobian, random_weights
from ofg.testing.routes import Derivative, Unavailable, routes_for
from ofg.testing.subject import Subject, as_arrays, blaming, retraced, trace

type Seeds = dict[Mode, dict[int, np.ndarray]]

CHECKS = ("finite_differences", "pattern", "consistency", "left_out", "structure", "infer_shape", "memory")
MAX_ORDER = 4  # the work doubles with each order, and so does the size of each graph


def check_op(
    f: Callable[..., Any],
    *arrays: Any,
    order: int = 2,
    checks: str | Iterable[str] = CHECKS,
    wrt: int | Iterable[int] | None = None,
    backends: str | Iterable[str] = (),
    rtol: float | None = None,
    seed: int = 0,
) -> Report:
    """Check the derivatives of an op, or of a function of PyTensor variables, at the point `arrays`.

    Raises `CheckFailed`, an `AssertionError`, at the first fault. Warns of any derivative that it could not
    check, and returns a `Report`.

    Parameters
    ----------
    order
        The highest order of derivative, from 1 to 4.
    checks
        Names from `CHECKS`. For a deliberate surrogate gradient, leave out "finite_differences" and "pattern".
    wrt
        Positions of the inputs to differentiate in. By default, all the floating-point ones.
    backends
        Any of "python", "c", "numba", "torch" and "jax". Each compiles the values and derivatives with its
        usual rewrites, and must agree with the unrewritten graph, on which the checks are run.
    rtol
        The relative error allowed on top of the finite differences' own. By default 1e-7, or 4e-4 in float32.
    seed
        For the random tangents, cotangents and directions.
    """
    if not callable(f):
        raise TypeError(f"f must be an op or a function of PyTensor variables, not {type(f).__name__}.")
    if not isinstance(order, int) or not 1 <= order <= MAX_ORDER:
        raise ValueError(f"order must be an int from 1 to {MAX_ORDER}, not {order!r}.")
    if rtol is not None and not rtol >= 0:
        raise ValueError(f"rtol must not be negative, but is {rtol!r}.")
    point, chosen, backends = as_arrays(arrays), _names(checks, CHECKS, "check"), _names(backends, BACKENDS, "backend")
    if not chosen:
        raise ValueError(f"No check was chosen. The checks are {CHECKS}.")
    if missing := [backend for backend in backends if backend not in installed_backends()]:
        raise ValueError(f"The backend {missing[0]!r} is not installed. These are: {installed_backends()}.")
    positions = _positions(wrt, point)

    run = _Run(order, chosen, backends, rtol, wrt is not None, np.random.default_rng(seed), Report(seed))
    # Recording where each variable was made would take a third of the time.
    with pytensor.config.change_flags(traceback__limit=0):
        try:
            with pytensor.config.change_flags(traceback__limit=8):
                subject = trace(f, point, positions)
            run.check_function(f, subject)
        except CheckFailed as failure:
            failure.seed = seed
            raise
    for gap in run.report.unchecked:
        warnings.warn(gap, UncheckedWarning, stacklevel=2)
    return run.report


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


@dataclass
class _Run:
    order: int
    checks: list[str]
    backends: list[str]
    rtol: float | None
    wrt_is_explicit: bool
    rng: np.random.Generator
    report: Report

    def check_function(self, function: Callable[..., Any], subject: Subject) -> None:
        if not subject.of:
            raise ValueError("The function has no floating-point output, so it has no derivative to check.")
        for j in subject.of:
            if (nans := np.isnan(subject.values[j])).any():
                element = index_text(int(nans.argmax()), nans.shape)
                raise CheckFailed(
                    "value", "the output is NaN; is the point in the domain?", output=str(j), element=element
                )
        job = self._job(subject, {})
        self._check_execution(job)
        self._check_derivatives(subject)
        self._compare_backends(job)
        if "structure" in self.checks and (narrow := retraced(function, subject, "float32")):
            consistency.check_float32_rules(narrow.outputs)

    def _check_derivatives(self, subject: Subject) -> None:
        table = self._drop_nulls(subject)
        if not subject.wrt or not subject.of:
            return
        seeds = self._seeds(subject)
        derivatives = self._build(subject)
        for derivative in derivatives:
            # Nothing can be compared unless the shapes are right.
            consistency.check_structure(derivative, seeds[derivative.mode])
            if "structure" in self.checks and derivative.route.keeps_dtypes:
                consistency.check_dtypes(derivative)
        leading = [
            next(d for d in derivatives if d.mode is mode) for mode in Mode if any(d.mode is mode for d in derivatives)
        ]
        next_subjects = [derivative.as_subject(seeds[derivative.mode]) for derivative in leading]
        jobs = [self._job(new, derivative.where) for new, derivative in zip(next_subjects, leading, strict=True)]
        for job in jobs if subject.order == 1 else ():
            self._check_execution(job)

        # Stock's default forward route leaves cotangents out, and would take the blame for a fault there.
        self._check_left_out(derivatives, Mode.REVERSE, seeds)
        # Above first order it is enough, and much quicker, that the other routes agree with these.
        measured = leading if subject.order > 1 and "consistency" in self.checks else derivatives
        self._check_numerically(subject, table, measured, seeds[Mode.REVERSE])
        if "consistency" in self.checks:
            consistency.check_consistency(derivatives, seeds)
        self._check_left_out(derivatives, Mode.FORWARD, seeds)
        for job in jobs:
            self._compare_backends(job)
        self.report.checked += [f"{d.where['mode']}, by {d.route.name}" for d in derivatives]
        for new in next_subjects if subject.order < self.order else ():
            self._check_derivatives(new)

    def _check_left_out(self, derivatives: list[Derivative], mode: Mode, seeds: Seeds) -> None:
        for derivative in derivatives if "left_out" in self.checks else ():
            if derivative.mode is mode and derivative.subject.order == 1:
                consistency.check_left_out(derivative, seeds[mode])

    def _drop_nulls(self, subject: Subject) -> Table:
        """Narrow the subject to its links that are not null, and report the rest."""
        with blaming("structure", "building the derivative", order=subject.order):
            table = graph_table(subject.inputs, subject.outputs)
        asked, reason = mask_of(i in subject.wrt for i in range(len(subject.inputs))), None
        for j in subject.of:
            for i in subject.wrt:
                if (why := table[j].reason(i)) is not None:
                    names = {"input": subject.input_names[i], "output": subject.output_names[j]}
                    reason = CheckFailed("structure", f"the derivative is null. {why}", order=subject.order, **names)
                    if self.wrt_is_explicit and subject.order == 1:
                        raise reason
                    link = f"input {names['input']} to output {names['output']}"
                    self.report.unchecked.append(f"At order {subject.order}, the link from {link} is null. {why}")
        subject.of = [j for j in subject.of if table[j].live_mask & asked or not table[j].null_mask & asked]
        subject.wrt = [i for i in subject.wrt if all(table[j].reason(i) is None for j in subject.of)]
        if reason is not None and subject.order == 1 and not (subject.wrt and subject.of):
            raise reason
        return table

    def _seeds(self, subject: Subject) -> Seeds:
        seeds = {}
        for mode in Mode:
            positions, primals = mode.sides((subject.wrt, subject.point), (subject.of, subject.values))[0]
            seeds[mode] = {
                i: np.asarray(random_weights(self.rng, primals[i].shape) * np.isfinite(primals[i]), primals[i].dtype)
                for i in positions
            }
        return seeds

    def _build(self, subject: Subject) -> list[Derivative]:
        derivatives = []
        for route in routes_for(subject):
            try:
                derivatives.append(Derivative(subject, route))
            except Unavailable as why:
                notes = self.report.unavailable if route.optional else self.report.unchecked
                notes.append(f"At order {subject.order}, {route.name} gave no derivative. {why}")
        return derivatives

    def _check_numerically(
        self, subject: Subject, table: Table, derivatives: list[Derivative], cotangents: dict[int, np.ndarray]
    ) -> None:
        if {"finite_differences", "pattern"}.isdisjoint(self.checks):
            return
        jacobian = NumericalJacobian(subject, self.rng, self.rtol)
        if "pattern" in self.checks and subject.order == 1:
            jacobian.check_pattern(table)
        if "finite_differences" in self.checks:
            for derivative in derivatives:
                jacobian.check(derivative, cotangents)
            for derivative in [d for d in derivatives if d.mode is Mode.FORWARD][:1]:
                self.report.unchecked += [
                    f"At order {subject.order}, finite differences are too noisy to confirm the link from {link}."
                    for link in jacobian.unconfirmed(derivative)
                ]

    def _job(self, subject: Subject, where: dict[str, Any]) -> execution.Job:
        graph, names = (subject.inputs, subject.outputs), (subject.input_names, subject.output_names)
        return execution.Job(*graph, subject.point, subject.values, *names, subject.rounding, where)

    def _check_execution(self, job: execution.Job) -> None:
        if "structure" in self.checks:
            execution.check_declared_types(job)
        if "infer_shape" in self.checks:
            execution.check_infer_shape(job)
        if "memory" in self.checks:
            execution.check_memory(job, finite_program(job.inputs, job.outputs, job.arguments))

    def _compare_backends(self, job: execution.Job) -> None:
        for backend in self.backends:
            execution.check_backend(job, backend, memory="memory" in self.checks and job.where.get("order", 1) == 1)
