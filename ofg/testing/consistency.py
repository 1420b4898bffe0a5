"""Checks that need no finite differences, and so hold for a deliberate surrogate gradient too."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort

from ofg.autodiff.reverse import node_pullback
from ofg.autodiff.rules import Mode
from ofg.graph.rebuilding import dtype_of, is_stock, term_placeholder
from ofg.testing.findings import CheckFailed, Comparison, compare_results, index_text
from ofg.testing.routes import Derivative, Unavailable

type Arrays = Mapping[int, np.ndarray]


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
                    problem = f"when its inputs are float32, the derivative of {node.op} has the wrong dtype"
                    where: dict[str, Any] = {"mode": "reverse", "order": 1, "input": str(position)}
                    raise CheckFailed("structure", problem, **where, expected="float32", actual="float64")


def check_structure(derivative: Derivative, seeds: Arrays, check: str = "structure") -> None:
    """Each term has the shape of its primal, and is finite."""
    subject = derivative.subject
    primals = derivative.mode.sides(subject.point, subject.values)[1]
    for target, term in derivative(seeds).items():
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


def _require_same(
    derivative: Derivative, expected: Arrays, actual: Arrays, scale: float, check: str, problem: str
) -> None:
    for target in derivative.targets:
        found = compare_results(expected[target], actual[target], derivative.subject.rounding, scale)
        require_match(found, check, problem, **derivative.where, **derivative.name_of(target))


def _cancellation_scale(derivative: Derivative) -> float:
    subject = derivative.subject
    return subject.size * 1e3 * subject.eps / subject.rounding


def check_consistency(derivatives: Sequence[Derivative], seeds: Mapping[Mode, Arrays]) -> None:
    """Each route is linear in its seeds and agrees with the others of its mode, and the modes are transposes."""
    first: dict[Mode, Derivative] = {}
    for derivative in derivatives:
        given, scale = seeds[derivative.mode], _cancellation_scale(derivative)
        results, reference = derivative(given), first.setdefault(derivative.mode, derivative)
        scaled = derivative({i: -4 * seed for i, seed in given.items()})
        problem = "the derivative is not linear in its seed: the seed times -4 did not give the result times -4"
        _require_same(derivative, {i: -4 * r for i, r in results.items()}, scaled, scale, "consistency", problem)
        problem = f"the derivative differs from that of the route {reference.route.name!r}"
        _require_same(derivative, reference(given), results, scale, "consistency", problem)
    if len(first) == len(Mode):
        _check_dot_products(first[Mode.REVERSE], first[Mode.FORWARD], seeds)


def _check_dot_products(reverse: Derivative, forward: Derivative, seeds: Mapping[Mode, Arrays]) -> None:
    subject, cotangents, tangents = reverse.subject, seeds[Mode.REVERSE], seeds[Mode.FORWARD]
    pulled = {j: reverse({j: cotangents[j]}) for j in subject.of}
    pushed = {i: forward({i: tangents[i]}) for i in subject.wrt}
    for i in subject.wrt:
        for j in subject.of:
            sides = pulled[j][i] * tangents[i], np.where(cotangents[j] == 0, 0, pushed[i][j]) * cotangents[j]
            scale = sum(abs(side).sum() for side in sides) + _cancellation_scale(reverse)
            found = compare_results(np.asarray(sides[0].sum()), np.asarray(sides[1].sum()), subject.rounding, scale)
            problem = "the modes are not transposes: <pullback(c), t> differs from <c, pushforward(t)>"
            names = {"input": subject.input_names[i], "output": subject.output_names[j]}
            require_match(found, "consistency", problem, **forward.where, **names)


def check_left_out(derivative: Derivative, seeds: Arrays) -> None:
    """Leaving out one seed is the same as making it zero."""
    subject, mode = derivative.subject, derivative.mode
    term, names = mode.sides(("tangent of input", subject.input_names), ("cotangent of output", subject.output_names))[
        0
    ]
    for position in derivative.seeds if len(derivative.seeds) > 1 else ():
        rest = {i: seed for i, seed in seeds.items() if i != position}
        try:
            partial = Derivative(subject, derivative.route, left_out=position)
            check_structure(partial, rest, "left_out")
            problem = "the derivative differs from the one with zeros in its place"
            _require_same(partial, derivative(rest), partial(rest), _cancellation_scale(partial), "left_out", problem)
        except Unavailable:
            continue
        except CheckFailed as failure:
            failure.check, failure.problem = "left_out", f"without the {term} {names[position]}, {failure.problem}"
            setattr(failure, mode.other.target_noun, names[position])
            raise
