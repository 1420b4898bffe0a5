"""`check_model` for PyMC: the points, and the sampler's compiled function as an op for the checks of `check_op`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.initial_point import convert_str_to_rv_dict, make_initial_point_fn
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op

from ofg.autodiff.rules import Mode
from ofg.distributions.diagnosis import Diagnosis
from ofg.distributions.samplers import LogpAndGradient, Point, chosen_sampler, compile_for
from ofg.testing.checker import Checker
from ofg.testing.constraints import Constraint
from ofg.testing.findings import KINK, CheckFailed, Report
from ofg.testing.model import checker_for
from ofg.testing.subject import Subject, Tolerance
from ofg.testing.tracing import Call

_START = "the initial point"
# How far each value variable may move. PyMC starts its chains within 1.
_JITTERED, _FAR_OUT = (1, 1, 1), (4, 4, 10, 10)
_FAR_RTOL = 0.3  # there, formulas such as 1 - sigmoid(x) lose most of their digits
_HOPELESS = 1e6  # times the initial log density. No chain goes there, and much overflows.


class _LogDensity(Op):
    """Its other outputs are the gradients."""

    def __init__(self, function: LogpAndGradient) -> None:
        self.function = function

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [pt.scalar(dtype=inputs[0].type.dtype), *(variable.type() for variable in inputs)])

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: list[Any]) -> None:
        logp, gradient = self.function(inputs)
        parts = np.split(np.asarray(gradient), np.cumsum([array.size for array in inputs])[:-1])
        results = [logp, *(part.reshape(array.shape) for part, array in zip(parts, inputs, strict=True))]
        for cell, result, output in zip(output_storage, results, node.outputs, strict=True):
            cell[0] = np.array(result, output.type.dtype)

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        return [cotangents[0] * gradient for gradient in outputs[1:]]


class _ModelCheck:
    def __init__(self, model: pm.Model, initvals: Any, sampler: str | None, tolerance: Tolerance, report: Report):
        if not model.continuous_value_vars:
            raise ValueError("The model has no continuous free variable, so no sampler calls its gradient.")
        self._model, self._tolerance, self._report = model, tolerance, report
        self._sampler, self._rng = chosen_sampler(model, sampler), np.random.default_rng(report.seed)
        self._start: Point = _initial_point(model, initvals, report.seed)
        self._names = [variable.name for variable in model.continuous_value_vars]
        self._centre = [np.array(self._start[name]) for name in self._names]

    def run(self) -> None:
        try:
            function = compile_for(self._sampler, self._model, self._start)
        except (NullTypeGradError, NotImplementedError) as error:
            if (failure := self._diagnosis(self._centre).missing_gradient()) is None:
                raise
            raise failure from error
        if np.isfinite(logp := float(function(self._centre)[0])) and logp != function(self._centre)[0]:
            raise ValueError(
                "The log density is random, as with a minibatch or a simulator, so it has no slope to check."
            )
        op, positions = _LogDensity(function), list(range(len(self._names)))
        constraints = [Constraint(least_size=1)] * len(positions)
        subject = Call(lambda *xs: op.make_node(*xs).outputs[0], [*self._centre], constraints, positions).subject()
        subject = replace(subject, tolerance=self._tolerance, input_names=self._names, elementwise_limit=2)
        for title, arrays in [(_START, self._centre), *self._points(function, logp)]:
            try:
                # What is built from here on would only have this call's line.
                with pytensor.config.change_flags(traceback__limit=0):
                    self._check_at(subject.at(arrays), function, title)
            except CheckFailed as failure:
                failure.route, failure.point = f"the function that {self._sampler} calls", title
                failure.values = {**self._start, **dict(zip(self._names, arrays, strict=True))}
                if not (failure.check == "value" and title.startswith("far-out")):
                    raise
                self._report.unchecked.append(f"A sampler would turn back at this point. {failure}")

    def _points(self, function: LogpAndGradient, start_logp: float) -> Iterator[tuple[str, list[np.ndarray]]]:
        """Each is drawn back toward the start until it has a density."""
        for noun, scales in (("jittered", _JITTERED), ("far-out", _FAR_OUT)) if np.isfinite(start_logp) else ():
            for number, scale in enumerate(scales, 1):
                moves = [scale * self._rng.uniform(-1, 1, array.shape) for array in self._centre]
                for shrink in 0.5 ** np.arange(12):
                    arrays = [
                        np.asarray(x + shrink * move, x.dtype) for x, move in zip(self._centre, moves, strict=True)
                    ]
                    if not function(arrays)[0] < -_HOPELESS * (1 + abs(start_logp)):
                        yield f"{noun} point {number}", arrays
                        break
                else:
                    self._report.unchecked.append(
                        f"The model has no density at {noun} point {number}, or on the way there."
                    )

    def _check_at(self, subject: Subject, function: LogpAndGradient, title: str) -> None:
        logp, gradient = function(subject.point)
        if not np.isfinite(logp):
            raise self._diagnosis(subject.point).bad_value(float(logp))
        if not np.isfinite(gradient).all():
            raise self._diagnosis(subject.point).non_finite_gradient(np.asarray(gradient))
        try:
            found = self._compare(subject)
        except CheckFailed as failure:
            # The initial point is often on a kink, as at the mode of a Laplace prior. Either slope serves there.
            if failure.looks_like == KINK and title == _START:
                return
            blamed = self._diagnosis(subject.point).wrong_gradient(failure, subject.tolerance, self._rng)
            if blamed.op is not None or not title.startswith("far-out"):
                raise blamed from None
            try:
                found = self._compare(replace(subject, tolerance=replace(self._tolerance, rtol=_FAR_RTOL)))
            except CheckFailed:
                raise blamed from None
        self._report.checked.append(title)
        if not title.startswith("far-out"):  # where a weak term is often lost in the rounding of a strong one
            self._report.noise = max(self._report.noise, found.noise)
            self._report.unchecked += found.unchecked

    def _compare(self, subject: Subject) -> Report:
        found = Report(self._report.seed)
        Checker(1, ["finite_differences"], [], [Mode.REVERSE], True, self._rng, found).check_derivatives(subject)
        return found

    def _diagnosis(self, arrays: Sequence[np.ndarray]) -> Diagnosis:
        return Diagnosis(self._model, {**self._start, **dict(zip(self._names, arrays, strict=True))})


def _initial_point(model: pm.Model, initvals: Any, seed: int) -> Point:
    known = [variable.name for variable in (*model.free_RVs, *model.value_vars)]
    if unknown := [key for key in initvals or {} if getattr(key, "name", key) not in known]:
        raise ValueError(f"initvals has {unknown[0]!r}, which is no free variable. These are: {sorted(set(known))}.")
    # It runs once, so compiling it would take far longer than it saves.
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        function = make_initial_point_fn(model=model, overrides=convert_str_to_rv_dict(model, dict(initvals or {})))
        return function(seed)


checker_for.register(pm.Model, lambda model: lambda *arguments: _ModelCheck(*arguments).run())
