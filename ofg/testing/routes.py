"""Every way of asking PyTensor or ofg for a derivative, and each one's compiled result."""

import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from operator import add
from pathlib import Path
from typing import Any

import numpy as np
import pytensor
from pytensor import gradient
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort

from ofg.autodiff.api import jvp, vjp
from ofg.autodiff.forward import propagate
from ofg.autodiff.links import disconnected, is_disconnected, is_null, why_null
from ofg.autodiff.reverse import exact_table
from ofg.autodiff.rules import Mode
from ofg.graph.rebuilding import is_stock, term_placeholder, zero_term
from ofg.testing.backends import Program, finite_program
from ofg.testing.subject import Subject, blaming

type Seeds = Mapping[int, Variable]
MODE_NAMES = {Mode.REVERSE: "reverse", Mode.FORWARD: "forward"}
_PYTENSOR = Path(pytensor.__file__).parent


def _pick(variables: Sequence[Any], positions: Any) -> list[Any]:
    return [variables[position] for position in positions]


def _by_grad(subject: Subject, seeds: Seeds) -> Any:
    # Through one cost, because stock's `known_grads` loses terms when one output depends on another.
    cost = sum((subject.outputs[j] * seed).sum() for j, seed in seeds.items())  # type: ignore[operator]
    return gradient.grad(cost, _pick(subject.inputs, subject.wrt), disconnected_inputs="ignore")  # type: ignore[call-overload]


def _by_vjp(subject: Subject, seeds: Seeds) -> Any:
    return vjp(_pick(subject.outputs, seeds), _pick(subject.inputs, subject.wrt), list(seeds.values()))


def _by_pushforward(subject: Subject, seeds: Seeds, direct: bool) -> Any:
    # The default goes one input at a time, because it loses a term when two inputs get the same cotangent.
    groups = [seeds] if direct else [{i: seed} for i, seed in seeds.items()]
    pushforward: Any = partial(gradient.pushforward, disconnected_outputs="ignore", use_op_pushforward=direct)
    return [
        reduce(add, (pushforward(output, _pick(subject.inputs, group), list(group.values())) for group in groups))
        for output in _pick(subject.outputs, subject.of)
    ]


def _by_jvp(subject: Subject, seeds: Seeds) -> Any:
    return jvp(_pick(subject.outputs, subject.of), _pick(subject.inputs, seeds), list(seeds.values()))


def _by_forward_rules(subject: Subject, seeds: Seeds) -> Any:
    pairs = [(subject.inputs[i], seed) for i, seed in seeds.items()]
    return propagate(pairs, _pick(subject.outputs, subject.of), prefer_own_rules=True)


def _by_l_op(subject: Subject, seeds: Seeds) -> Any:
    node: Any = subject.node
    cotangents = [seeds.get(j, disconnected()) for j in range(len(node.outputs))]
    return _pick(node.op.L_op(node.inputs, node.outputs, cotangents), subject.wrt)


def _by_r_op(subject: Subject, seeds: Seeds) -> Any:
    node: Any = subject.node
    return _pick(node.op.R_op(node.inputs, [seeds.get(i) for i in range(len(node.inputs))]), subject.of)


@dataclass(frozen=True)
class Route:
    name: str
    mode: Mode
    build: Callable[[Subject, Seeds], Any]
    # Many stock ops lack what this route needs, so its absence is no fault.
    optional: bool = False
    keeps_dtypes: bool = True  # stock's default pushforward works in floatX whatever the graph's dtype


def routes_for(subject: Subject) -> list[Route]:
    """The first route of each mode is always available."""
    routes = [
        Route("grad, pullback and Lop", Mode.REVERSE, _by_grad),
        Route("ofg.vjp", Mode.REVERSE, _by_vjp),
        Route("ofg.jvp", Mode.FORWARD, _by_jvp),
        Route(
            "pushforward and Rop",
            Mode.FORWARD,
            partial(_by_pushforward, direct=False),
            optional=True,
            keeps_dtypes=False,
        ),
    ]
    if any(not is_stock(node.op) and exact_table(node) is None for node in toposort(subject.outputs)):
        routes.insert(2, Route("each op's own forward rule", Mode.FORWARD, _by_forward_rules))
    # On a derivative's graph, this one would report the faults of whichever stock ops that graph holds.
    if subject.order == 1:
        direct = partial(_by_pushforward, direct=True)
        routes.append(Route("pushforward(use_op_pushforward=True)", Mode.FORWARD, direct, optional=True))
    if subject.node is not None:
        routes += [Route("L_op", Mode.REVERSE, _by_l_op), Route("R_op", Mode.FORWARD, _by_r_op, optional=True)]
    return routes


class Unavailable(Exception):
    """The route does not exist for this graph."""


class Derivative:
    """One route's graph for a subject. Its seeds and its results are keyed by the position of their primal."""

    def __init__(self, subject: Subject, route: Route, left_out: int | None = None) -> None:
        self.subject, self.route, self.mode = subject, route, route.mode
        seed_positions, self.targets = self.mode.sides(subject.wrt, subject.of)
        seed_primals, self.target_primals = self.mode.sides(subject.inputs, subject.outputs)
        self.seeds = {i: term_placeholder(seed_primals[i]) for i in seed_positions if i != left_out}
        self.where: dict[str, Any] = {
            "mode": " over ".join([MODE_NAMES[self.mode], *reversed(subject.earlier_modes)]),
            "route": route.name,
            "order": subject.order,
        }
        self.terms = self._build("structure" if left_out is None else "left_out")

    def _build(self, check: str) -> list[Variable]:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                terms = self.route.build(self.subject, self.seeds)
        except Exception as error:
            if self.route.optional and _is_stock_s_limit(error):
                raise Unavailable(f"{type(error).__name__}: {str(error).strip()}") from error
            with blaming(check, "building the derivative", **self.where):
                raise
        if nulls := [term for term in terms if term is not None and is_null(term)]:
            raise Unavailable(why_null(nulls[0]))
        primals = _pick(self.target_primals, self.targets)
        return [zero_term(p) if t is None or is_disconnected(t) else t for t, p in zip(terms, primals, strict=True)]

    @property
    def inputs(self) -> list[Variable]:
        return [*self.subject.inputs, *self.seeds.values()]

    def arguments(self, seeds: Mapping[int, np.ndarray]) -> list[np.ndarray]:
        """The point and the seeds, with zeros for those that are not given."""
        primals = self.mode.sides(self.subject.point, self.subject.values)[0]
        filled = [seeds.get(i, np.zeros(primals[i].shape)).astype(seed.type.dtype) for i, seed in self.seeds.items()]
        return [*self.subject.point, *filled]

    @cached_property
    def _program(self) -> Program:
        primals = self.mode.sides(self.subject.point, self.subject.values)[0]
        ones = {i: np.isfinite(primals[i]) for i in self.seeds}
        return finite_program(self.inputs, self.terms, self.arguments(ones))

    def __call__(self, seeds: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        with blaming("structure", "computing the derivative", **self.where):
            return dict(zip(self.targets, self._program(self.arguments(seeds)), strict=True))

    def name_of(self, target: int) -> dict[str, Any]:
        """The target, as a failure's `input` or `output`."""
        names = self.mode.sides(self.subject.input_names, self.subject.output_names)[1]
        return {self.mode.target_noun: names[target]}

    def as_subject(self, seeds: Mapping[int, np.ndarray]) -> Subject:
        """This derivative as a function of the point and of its seeds, to be differentiated in turn."""
        old, seed_noun, noun = self.subject, self.mode.other.target_noun, self.mode.target_noun
        term = "cotangent" if self.mode is Mode.REVERSE else "tangent"
        seed_names, target_names = self.mode.sides(old.input_names, old.output_names)
        new = Subject(
            self.inputs,
            self.terms,
            self.arguments(seeds),
            [*old.input_names, *(f"the {term} of {seed_noun} {seed_names[i]}" for i in self.seeds)],
            [f"the {term} of {noun} {target_names[target]}" for target in self.targets],
            wrt=[*old.wrt, *range(len(old.inputs), len(self.inputs))],
            of=list(range(len(self.terms))),
            earlier_size=old.size,
            earlier_modes=(*old.earlier_modes, MODE_NAMES[self.mode]),
        )
        if old.wide is not None:
            old.wide.wrt, old.wide.of = old.wrt, old.of
            narrow_seeds = dict(zip(self.seeds, new.point[len(old.point) :], strict=True))
            new.wide = Derivative(old.wide, self.route).as_subject(narrow_seeds)
        return new


def _is_stock_s_limit(error: Exception) -> bool:
    """Whether a rule is missing, or stock's own code gave way without reaching the user's."""
    if isinstance(error, NotImplementedError | gradient.NullTypeGradError):
        return True
    files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    return all(file.is_relative_to(_PYTENSOR) for file in files if file != Path(__file__))
