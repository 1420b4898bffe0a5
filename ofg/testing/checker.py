"""Which checks run on a subject's derivatives, and in which order."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ofg.autodiff.links import Table, mask_of
from ofg.autodiff.reverse import graph_table
from ofg.autodiff.rules import Mode
from ofg.testing import consistency, execution
from ofg.testing.derivative import MODE_NAMES, Derivative, Seeds, Unavailable
from ofg.testing.findings import CheckFailed, Report
from ofg.testing.noise import Noise, may_be_noisy, noise_of
from ofg.testing.numerical import NumericalJacobian
from ofg.testing.routes import routes_for
from ofg.testing.subject import Subject, blaming

CHECKS = ("finite_differences", "pattern", "consistency", "left_out", "structure", "infer_shape", "memory")
_NOTABLE_NOISE = 5e-3  # from which a fault of 1% could pass
_MAX_NOISE = 0.05
_ROUGH = "the gap is irregular; if a solver makes the function noisy, tighten its tolerance, or give rtol"


@dataclass
class Checker:
    order: int
    checks: list[str]
    backends: list[str]
    required_modes: list[Mode]  # or none, for whichever the function has
    wrt_is_explicit: bool
    rng: np.random.Generator
    report: Report

    def check_derivatives(self, subject: Subject, runs_backends: bool = True) -> None:
        table = self._drop_nulls(subject)
        if not subject.wrt or not subject.of:
            return
        derivatives = self._build(subject)
        for derivative in derivatives:
            # Nothing can be compared unless the shapes are right.
            consistency.check_structure(derivative)
            if "structure" in self.checks and derivative.route.keeps_dtypes:
                consistency.check_dtypes(derivative)
        firsts = {derivative.mode: derivative for derivative in reversed(derivatives)}
        leading = [firsts[mode] for mode in Mode if mode in firsts]
        is_needed = subject.order == 1 or subject.order < self.order or self.backends
        next_subjects = [derivative.as_subject() for derivative in leading if is_needed]
        for new in next_subjects if subject.order == 1 and runs_backends else ():
            self.check_execution(new)

        self._compare_despite_noise(subject, table, derivatives, leading)
        self.report.checked += [f"{d.where['mode']}, by {d.route.name}" for d in derivatives]
        for new in next_subjects:
            new.tolerance = subject.tolerance
            if runs_backends:
                self.compare_backends(new)
        for new in next_subjects if subject.order < self.order else ():
            self.check_derivatives(new, runs_backends)

    def _compare_despite_noise(
        self, subject: Subject, table: Table, derivatives: list[Derivative], leading: list[Derivative]
    ) -> None:
        is_numerical = derivatives and not {"finite_differences", "pattern"}.isdisjoint(self.checks)
        jacobian = NumericalJacobian(subject, self.rng) if is_numerical else None
        try:
            self._compare(table, derivatives, leading, jacobian)
            return
        except CheckFailed as failure:
            found = max(noise_of(d, self.rng) if may_be_noisy(d) else Noise(0.0) for d in leading)
            if not max(subject.tolerance.noise, 10 * subject.rounding) < found.level < _MAX_NOISE:
                failure.hint = _ROUGH if found.level >= _MAX_NOISE else None
                raise
        subject.tolerance = replace(subject.tolerance, noise=found.level)
        try:
            self._compare(table, derivatives, leading, jacobian)
        except CheckFailed as failure:
            failure.hint = _ROUGH
            if not (found.step and jacobian):
                raise
            self._compare(table, derivatives, leading, NumericalJacobian(subject, self.rng, found.step))
        self.report.noise = max(self.report.noise, found.level)
        if found.level > _NOTABLE_NOISE:
            gap = f"At order {subject.order}, the function's noise could hide a fault of up to {found.level:.1%}."
            self.report.unchecked.append(gap)

    def _compare(
        self, table: Table, derivatives: list[Derivative], leading: list[Derivative], jacobian: NumericalJacobian | None
    ) -> None:
        # Stock's default forward route leaves cotangents out, and would take the blame for a fault there.
        self._check_left_out(derivatives, Mode.REVERSE)
        if jacobian is not None and "pattern" in self.checks and jacobian.subject.order == 1:
            jacobian.check_pattern(table)
        unconfirmed = []
        if jacobian is not None and "finite_differences" in self.checks:
            order = jacobian.subject.order
            # Above first order it is enough, and much quicker, that the other routes agree with these.
            measured = leading if order > 1 and "consistency" in self.checks else derivatives
            graphs = [derivative.as_written for derivative in measured]
            for position in sorted(set(map(graphs.index, graphs))):
                jacobian.check(measured[position])
            gap = f"At order {order}, finite differences are too noisy to confirm the link from"
            unconfirmed = [f"{gap} {link}." for link in jacobian.unconfirmed(leading[-1])]
        if "consistency" in self.checks:
            consistency.check_consistency(derivatives)
        self._check_left_out(derivatives, Mode.FORWARD)
        self.report.unchecked += unconfirmed

    def _check_left_out(self, derivatives: list[Derivative], mode: Mode) -> None:
        for derivative in derivatives if "left_out" in self.checks else ():
            if derivative.mode is mode and derivative.subject.order == 1:
                consistency.check_left_out(derivative)

    def _drop_nulls(self, subject: Subject) -> Table:
        """Narrow the subject to its links that are not null, and report the rest."""
        with blaming("structure", "building the derivative", order=subject.order):
            table = subject.once("table", lambda: graph_table(subject.inputs, subject.outputs))
        asked, reason = mask_of(i in subject.wrt for i in range(len(subject.inputs))), None
        links: dict[str, list[str]] = {}
        for j in subject.of:
            for i in subject.wrt:
                if (why := table[j].reason(i)) is not None:
                    names: dict[str, Any] = {"input": subject.input_names[i], "output": subject.output_names[j]}
                    reason = CheckFailed("structure", f"the derivative is null. {why}", order=subject.order, **names)
                    if self.wrt_is_explicit and subject.order == 1:
                        raise reason
                    links.setdefault(why, []).append(f"input {names['input']} to output {names['output']}")
        for why, (first, *others) in links.items():
            more = f", and so are {len(others)} more" if len(others) > 1 else ", and so is another" * len(others)
            self.report.unchecked.append(f"At order {subject.order}, the link from {first} is null{more}. {why}")
        of = [j for j in subject.of if table[j].live_mask & asked or not table[j].null_mask & asked]
        subject.narrow([i for i in subject.wrt if all(table[j].reason(i) is None for j in of)], of)
        if reason is not None and subject.order == 1 and not (subject.wrt and subject.of):
            raise reason
        return table

    def _build(self, subject: Subject) -> list[Derivative]:
        derivatives, routes, gaps = list[Derivative](), routes_for(subject), []
        for mode in self.required_modes or Mode:
            seeds, missing = Seeds(subject, mode, self.rng), {}
            for route in (route for route in routes if route.mode is mode):
                try:
                    derivatives.append(Derivative(subject, route, seeds))
                except Unavailable as why:
                    missing[route] = str(why)
            if not derivatives or derivatives[-1].mode is not mode:
                gaps.append(f"there is no {MODE_NAMES[mode]} mode. {next(iter(missing.values()))}")
                continue
            for route, reason in missing.items():
                notes = self.report.unavailable if route.optional else self.report.unchecked
                notes.append(f"At order {subject.order}, {route.name} gave no derivative. {reason}")
        if gaps and subject.order == 1 and (self.required_modes or not derivatives):
            raise CheckFailed("structure", gaps[0], order=1)
        self.report.unchecked += [f"At order {subject.order}, {gap}" for gap in gaps]
        return derivatives

    def check_execution(self, subject: Subject) -> None:
        if "structure" in self.checks:
            execution.check_declared_types(subject)
        if "infer_shape" in self.checks:
            execution.check_infer_shape(subject)
        if "memory" in self.checks:
            execution.check_memory(subject, subject.program)

    def compare_backends(self, subject: Subject) -> None:
        for backend in self.backends:
            execution.check_backend(subject, backend, memory="memory" in self.checks and subject.order <= 2)
