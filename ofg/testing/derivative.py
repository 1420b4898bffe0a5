"""One route's derivative of a subject: its graph, and its results for the seeds that the checks try."""

import traceback
import warnings
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np
import pytensor
from pytensor.gradient import NullTypeGradError

from ofg.autodiff.links import is_disconnected, is_null, why_null
from ofg.autodiff.rules import Mode
from ofg.graph.rebuilding import term_placeholder, zero_term
from ofg.testing import routes
from ofg.testing.backends import Compiled
from ofg.testing.batches import widened
from ofg.testing.constraints import Constraint
from ofg.testing.programs import Program
from ofg.testing.routes import Route
from ofg.testing.subject import Subject, are_finite, blaming

type Arrays = Mapping[int, np.ndarray]

MODE_NAMES = {Mode.REVERSE: "reverse", Mode.FORWARD: "forward"}
SCALE = -4  # a power of two, so that a linear map gives exactly this multiple
_MAX_REASON = 400  # characters, as stock's may print an inner graph
_PYTENSOR = Path(pytensor.__file__).parent


def random_weights(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Of either sign, and never so small as to hide an element."""
    draws = rng.uniform(-1, 1, shape)
    return np.asarray(draws + np.copysign(0.5, draws))


class Seeds:
    """Random seeds for one mode, by the position of their primal, and the variations on them that are tried."""

    def __init__(self, subject: Subject, mode: Mode, rng: np.random.Generator) -> None:
        positions, primals = mode.sides((subject.wrt, subject.point), (subject.of, subject.values))[0]
        self.all = {
            i: np.asarray(random_weights(rng, primals[i].shape) * np.isfinite(primals[i]), primals[i].dtype)
            for i in positions
        }
        self.trials: dict[Hashable, Arrays] = {"all": self.all, "scaled": {i: SCALE * x for i, x in self.all.items()}}
        for i, seed in self.all.items():
            self.trials["only", i] = {i: seed}
            if subject.order == 1:
                self.trials["without", i] = {k: other for k, other in self.all.items() if k != i}
        self.results: dict[Program, Any] = {}  # so that routes with one graph are evaluated once


class Unavailable(Exception):
    """The route does not exist for this graph."""


class Derivative:
    """Its seeds and its results are keyed by the position of their primal."""

    def __init__(self, subject: Subject, route: Route, seeds: Seeds, left_out: int | None = None) -> None:
        self.subject, self.route, self.mode, self.seeds, self._left_out = subject, route, route.mode, seeds, left_out
        self.targets = self.mode.sides(subject.wrt, subject.of)[1]
        seed_primals, self.target_primals = self.mode.sides(subject.inputs, subject.outputs)
        shared = subject.once(self.mode, lambda: {i: term_placeholder(seed_primals[i]) for i in seeds.all})
        self.placeholders = {i: variable for i, variable in shared.items() if i != left_out}
        self.inputs = [*subject.inputs, *self.placeholders.values()]
        self.where: dict[str, Any] = {
            "mode": " over ".join(filter(None, [MODE_NAMES[self.mode], subject.where.get("mode")])),
            "route": route.name,
            "order": subject.order,
        }
        self.terms = subject.once((route.name, left_out), self._build)
        if isinstance(self.terms, str):
            raise Unavailable(self.terms)

    def _build(self) -> Any:
        """The terms, or why there are none."""
        try:
            with warnings.catch_warnings(action="ignore"):
                terms = self.route.build(self.subject, self.placeholders)
        except Exception as error:
            if isinstance(error, NotImplementedError | NullTypeGradError) or (
                self.route.optional and _is_stock_s(error)
            ):
                return shorten(f"{type(error).__name__}: {error}", _MAX_REASON, placeholder=" ...")
            with blaming(
                "structure" if self._left_out is None else "left_out", "building the derivative", **self.where
            ):
                raise
        if nulls := [term for term in terms if term is not None and is_null(term)]:
            return why_null(nulls[0])
        primals = [self.target_primals[target] for target in self.targets]
        return [zero_term(p) if t is None or is_disconnected(t) else t for t, p in zip(terms, primals, strict=True)]

    @property
    def as_written(self) -> Program:
        return self.subject.tape.program(self.inputs, self.terms)

    @cached_property
    def _tried(self) -> tuple[Program | Compiled, dict[Hashable, Arrays]]:
        names = list(self.seeds.trials) if self._left_out is None else [("without", self._left_out)]
        trials = [self.seeds.trials[name] for name in names]
        with blaming("structure", "computing the derivative", **self.where):
            if (written := self.as_written) not in self.seeds.results:
                program: Any = written
                if not are_finite((results := self._run(program, trials))[0].values()):
                    results = self._run(program := self.subject.rewritten(self.inputs, self.terms), trials)
                self.seeds.results[written] = program, dict(zip(names, results, strict=True))
        return self.seeds.results[written]

    def __getitem__(self, trial: Hashable) -> Arrays:
        return self._tried[1][trial]

    def __call__(self, trials: Sequence[Arrays], point: Sequence[np.ndarray] | None = None) -> list[Arrays]:
        """The results for other seeds, with zeros for those that are not given."""
        with blaming("structure", "computing the derivative", **self.where):
            return self._run(self._tried[0], trials, point)

    def _run(self, program: Any, trials: Sequence[Arrays], point: Sequence[np.ndarray] | None = None) -> list[Arrays]:
        results: list[Arrays] = []
        while chosen := trials[len(results) : len(results) + program.max_width]:
            arguments = [array[..., None] for array in (point or self.subject.point)]
            for i, variable in self.placeholders.items():
                arguments.append(np.zeros((*self.seeds.all[i].shape, len(chosen)), variable.type.dtype))
                for column, trial in enumerate(chosen):
                    arguments[-1][..., column] = trial.get(i, 0)
            terms = [widened(term, len(chosen)) for term in program.batch(arguments)]
            results += [{t: x[..., k] for t, x in zip(self.targets, terms, strict=True)} for k in range(len(chosen))]
        return results

    def name_of(self, target: int) -> dict[str, Any]:
        """The target, as a failure's `input` or `output`."""
        names = self.mode.sides(self.subject.input_names, self.subject.output_names)[1]
        return {self.mode.target_noun: names[target]}

    def as_subject(self) -> Subject:
        """This derivative as a function of the point and of its seeds, to be differentiated in turn."""
        old, seed_noun, noun = self.subject, self.mode.other.target_noun, self.mode.target_noun
        term = "cotangent" if self.mode is Mode.REVERSE else "tangent"
        seed_names, target_names = self.mode.sides(old.input_names, old.output_names)
        new = Subject(
            self.inputs,
            self.terms,
            [*old.point, *(self.seeds.all[i].astype(v.type.dtype) for i, v in self.placeholders.items())],
            [*old.input_names, *(f"the {term} of {seed_noun} {seed_names[i]}" for i in self.placeholders)],
            [f"the {term} of {noun} {target_names[target]}" for target in self.targets],
            wrt=[*old.wrt, *range(len(old.inputs), len(self.inputs))],
            of=list(range(len(self.terms))),
            constraints=[*old.constraints, *(Constraint() for _ in self.placeholders)],
            tolerance=old.tolerance,
            elementwise_limit=6,
            tape=old.tape,
            where=self.where,
            earlier_size=old.size,
            places=old.places,
            built=old.once((self.route.name, "derivatives"), dict),
        )
        if old.wide is not None:
            new.wide = Derivative(old.reference, self.route, self.seeds).as_subject()
        return new


def _is_stock_s(error: Exception) -> bool:
    """Whether stock's own code gave way, without reaching the user's."""
    files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    return all(file.is_relative_to(_PYTENSOR) for file in files if str(file) not in (__file__, routes.__file__))
