"""Checks that need no finite differences, and so hold for a deliberate surrogate gradient too."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort

from ofg.autodiff.reverse import node_pullback
from ofg.autodiff.rules import Mode
from ofg.graph.rebuilding import brief, dtype_of, is_stock, term_placeholder
from ofg.testing.derivative import SCALE, Arrays, Derivative, Unavailable
from ofg.testing.findings import CheckFailed, Comparison, index_text, largest_finite
from ofg.testing.subject import Subject


def require_match(found: Comparison, check: str, problem: str, **where: Any) -> None:
    if found.fails:
        expected, actual = (f"{array[found.worst]:.12g}" for array in (found.expected, found.actual))
        details: dict[str, Any] = {"element": str(list(found.worst)), "expected": expected, "actual": actual}
        raise CheckFailed(check, problem, **details, looks_like=found.looks_like(), **where)


def check_dtypes(derivative: Derivative) -> None:
    for target, term in zip(derivative.targets, derivative.terms, strict=True):
        wanted = dtype_of(derivative.target_primals[target])
        # Where precisions are mixed, PyTensor leaves a term in the widest.
        if dtype_of(term) not in {wanted, max(derivative.subject.float_dtypes)}:
            where = derivative.where | derivative.name_of(target)
            raise CheckFailed(
                "structure", "the derivative has the wrong dtype", **where, expected=wanted, actual=dtype_of(term)
            )


def check_float32_rules(outputs: Sequence[Variable]) -> None:
    """In a float32 graph, the pullback of each op that is not PyTensor's own stays in float32."""
    for node in toposort(outputs):
        if is_stock(node.op) or "float64" in map(dtype_of, [*node.inputs, *node.outputs]):
            continue
        if not getattr(node.op, "is_plain", False):
            for position, term in enumerate(node_pullback(node, list(map(term_placeholder, node.outputs)))):
                if dtype_of(node.inputs[position]) == "float32" and dtype_of(term) == "float64":
                    problem = f"when its inputs are float32, the derivative of {brief(node.op)} has the wrong dtype"
                    where: dict[str, Any] = {"mode": "reverse", "order": 1, "input": str(position)}
                    raise CheckFailed("structure", problem, **where, expected="float32", actual="float64")


def check_structure(derivative: Derivative, trial: Hashable = "all", check: str = "structure") -> None:
    """Each term has the shape of its primal, and is finite."""
    subject = derivative.subject
    primals = derivative.mode.sides(subject.point, subject.values)[1]
    for target, term in derivative[trial].items():
        primal, where = primals[target], derivative.where | derivative.name_of(target)
        if term.shape != primal.shape:
            problem = "the derivative has the wrong shape"
            raise CheckFailed(check, problem, **where, expected=primal.shape, actual=term.shape)
        bad = ~np.isfinite(term) & (np.isfinite(primal) if derivative.mode is Mode.FORWARD else True)
        if bad.any():
            element, actual = index_text(int(bad.argmax()), term.shape), term[bad][0]
            hint = "0 * inf or 0 / 0, as from a branch that is not taken" if np.isnan(actual) else "an infinite slope"
            details: dict[str, Any] = {
                "element": element,
                "expected": "a finite number",
                "actual": actual,
                "looks_like": hint,
            }
            raise CheckFailed(check, "the derivative is not finite", **where, **details)


def _compare(subject: Subject, expected: np.ndarray, actual: np.ndarray, largest: float) -> Comparison:
    """Two computations of one derivative, in which terms may have been as large as `largest`."""
    tolerance = subject.tolerance
    relative = max(subject.rounding, tolerance.rtol or 0) + tolerance.noise
    allowed = max(relative * largest, 1e3 * subject.eps * subject.size) + tolerance.atol
    return Comparison(expected.astype(float), actual.astype(float), np.broadcast_to(allowed, expected.shape))


def _require_same(derivative: Derivative, expected: Arrays, actual: Arrays, check: str, problem: str) -> None:
    for target in derivative.targets if expected is not actual else ():
        if not np.array_equal(expected[target], actual[target]):
            found = _compare(derivative.subject, expected[target], actual[target], largest_finite(expected[target]))
            require_match(found, check, problem, **derivative.where, **derivative.name_of(target))


def check_consistency(derivatives: Sequence[Derivative]) -> None:
    """Each route is linear in its seeds and agrees with the others of its mode, and the modes are transposes."""
    first: dict[Mode, Derivative] = {}
    for derivative in derivatives:
        results, reference = derivative["all"], first.setdefault(derivative.mode, derivative)
        problem = f"the derivative is not linear in its seed: {SCALE} times that did not give {SCALE} times the result"
        scaled = {target: SCALE * result for target, result in results.items()}
        _require_same(derivative, scaled, derivative["scaled"], "consistency", problem)
        problem = f"the derivative differs from that of the route {reference.route.name!r}"
        _require_same(derivative, reference["all"], results, "consistency", problem)
    if len(first) == len(Mode):
        _check_dot_products(first[Mode.REVERSE], first[Mode.FORWARD])


def _check_dot_products(reverse: Derivative, forward: Derivative) -> None:
    subject, cotangents, tangents = reverse.subject, reverse.seeds.all, forward.seeds.all
    for i in subject.wrt:
        for j in subject.of:
            pulled, pushed = reverse["only", j][i], np.where(cotangents[j] == 0, 0, forward["only", i][j])
            sides = pulled * tangents[i], pushed * cotangents[j]
            left, right = (np.asarray(side.sum()) for side in sides)
            found = _compare(subject, left, right, sum(abs(side).sum() for side in sides))
            problem = "the modes are not transposes: <pullback(c), t> differs from <c, pushforward(t)>"
            names = {"input": subject.input_names[i], "output": subject.output_names[j]}
            require_match(found, "consistency", problem, **forward.where, **names)


def check_left_out(derivative: Derivative) -> None:
    """Leaving out one seed is the same as making it zero."""
    subject, mode = derivative.subject, derivative.mode
    sides = ("tangent of input", subject.input_names), ("cotangent of output", subject.output_names)
    term, names = mode.sides(*sides)[0]
    for position in derivative.placeholders if len(derivative.placeholders) > 1 else ():
        try:
            partial, trial = Derivative(subject, derivative.route, derivative.seeds, position), ("without", position)
            check_structure(partial, trial, "left_out")
            problem = "the derivative differs from the one with zeros in its place"
            _require_same(partial, derivative[trial], partial[trial], "left_out", problem)
        except Unavailable:
            continue
        except CheckFailed as failure:
            failure.check, failure.problem = "left_out", f"without the {term} {names[position]}, {failure.problem}"
            setattr(failure, mode.other.target_noun, names[position])
            raise
