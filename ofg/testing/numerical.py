"""Check derivatives, and the connection pattern, against finite differences."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ofg.autodiff.links import Table
from ofg.autodiff.rules import Mode
from ofg.testing.differences import Estimate, slope
from ofg.testing.findings import CheckFailed, Comparison, index_text
from ofg.testing.routes import Derivative
from ofg.testing.subject import Subject

# At first order and above it: an input this small is moved one element at a time.
_ELEMENTWISE_LIMITS = 36, 6


@dataclass(frozen=True)
class _Probe:
    """A direction in which one input moves, and how each output follows."""

    direction: np.ndarray
    estimates: dict[int, Estimate]


class NumericalJacobian:
    def __init__(self, subject: Subject, rng: np.random.Generator, rtol: float | None) -> None:
        self.subject, self.reference = subject, subject.wide or subject
        self.rtol = (1e-7 if subject.eps < 1e-10 else subject.rounding) if rtol is None else rtol
        self.probes = {i: [self._probe(i, direction) for direction in self._directions(i, rng)] for i in subject.wrt}

    def _directions(self, i: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Each element moves in proportion to its size. One that is not finite stays."""
        point = self.subject.point[i]
        sizes = np.where(np.isfinite(point), np.where(point == 0, 1, abs(point)), 0).astype(float)
        movable, limit = np.flatnonzero(sizes), _ELEMENTWISE_LIMITS[self.subject.order > 1]
        if len(movable) > limit:
            for _ in range(2):
                yield sizes * random_weights(rng, point.shape)
            movable = rng.choice(movable, limit // 6, replace=False)
        for element in movable:
            yield _only(sizes, [element])

    def _probe(self, i: int, direction: np.ndarray) -> _Probe:
        reference, outputs = self.reference, self.subject.of
        # Rounded as the tangent that the derivative will be given.
        direction = direction.astype(self.subject.point[i].dtype).astype(float)
        centre = np.concatenate([reference.values[j].ravel() for j in outputs]).astype(float)

        def along(step: float) -> np.ndarray:
            point = list(reference.point)
            point[i] = np.asarray(point[i] + step * direction, point[i].dtype)
            try:
                values = reference.program(point)
                return np.concatenate([values[j].ravel() for j in outputs]).reshape(centre.shape).astype(float)
            except Exception:  # a large step may leave the domain, or change a shape
                return np.full_like(centre, np.nan)

        magnitude = float(np.median(abs(direction[direction != 0])))
        whole = slope(along, magnitude, reference.eps, reference.earlier_size)
        cuts = np.cumsum([reference.values[j].size for j in outputs])[:-1]
        parts = zip(*(np.split(array, cuts) for array in (whole.value, whole.error, whole.kinked)), strict=True)
        return _Probe(direction, {j: Estimate(*part) for j, part in zip(outputs, parts, strict=True)})

    def _allowed(self, probe: _Probe, j: int) -> np.ndarray:
        """The estimate's error, and the rounding that a correct formula may have."""
        estimate, values = probe.estimates[j], self.subject.values[j].ravel()
        largest = abs(estimate.value[np.isfinite(estimate.error)]).max(initial=0)
        # A formula such as 1 - tanh(x)**2 is only as accurate as the value that it is made from.
        through_value = np.nan_to_num(abs(values), posinf=0) * max(1, abs(probe.direction).max())
        floor = self.subject.eps * (100 * largest + 10 * through_value + 10 * self.subject.earlier_size)
        return estimate.error + self.rtol * abs(estimate.value) + floor

    def check_pattern(self, table: Table) -> None:
        for i, probes in self.probes.items():
            for j in self.subject.of:
                if not table[j].mask >> i & 1 and probes:
                    problem = "the link is declared disconnected, but the input changes the output"
                    self._require(None, {}, i, j, probes, "pattern", problem)

    def check(self, derivative: Derivative, cotangents: dict[int, np.ndarray]) -> None:
        for i, probes in self.probes.items():
            for j in self.subject.of if probes else ():
                problem = "the derivative disagrees with finite differences"
                self._require(derivative, cotangents, i, j, probes, "finite_differences", problem)

    def unconfirmed(self, derivative: Derivative) -> Iterator[str]:
        """The links whose nonzero derivative the estimates were too blunt to put to any real test."""
        for i, probes in self.probes.items():
            for j in self.subject.of if probes else ():
                found = self._compare(derivative, {}, i, j, probes)
                claimed = abs(found.actual)
                notable = claimed.max(initial=0) > 100 * self.subject.eps * self.subject.size
                if notable and not (found.allowed < 0.05 * claimed).any():
                    yield f"input {self.subject.input_names[i]} to output {self.subject.output_names[j]}"

    def _compare(
        self, derivative: Derivative | None, cotangents: dict[int, np.ndarray], i: int, j: int, probes: list[_Probe]
    ) -> Comparison:
        """A row for each probe: over the output's elements, or their one weighted sum in reverse mode."""
        expected = np.array([probe.estimates[j].value for probe in probes])
        allowed = np.array([self._allowed(probe, j) for probe in probes])
        if derivative is None:
            return Comparison(expected, np.zeros_like(expected), allowed)
        if derivative.mode is Mode.FORWARD:
            actual = np.array([derivative({i: probe.direction})[j].ravel() for probe in probes], float)
            return Comparison(expected, actual, allowed)
        weights, term = cotangents[j].ravel(), derivative({j: cotangents[j]})[i]
        actual = np.array([(term * probe.direction).sum() for probe in probes])
        allowed = np.where(weights == 0, 0, allowed) @ abs(weights)
        return Comparison((expected @ weights)[:, None], actual[:, None], allowed[:, None])

    def _require(
        self,
        derivative: Derivative | None,
        cotangents: dict[int, np.ndarray],
        i: int,
        j: int,
        probes: list[_Probe],
        check: str,
        problem: str,
    ) -> None:
        overall = self._compare(derivative, cotangents, i, j, probes)
        if not overall.fails:
            return
        # Halve the direction for as long as the fault shows, to find an element that has it.
        probe = probes[overall.worst[0]]
        while len(support := np.flatnonzero(probe.direction)) > 1:
            halves = [self._probe(i, _only(probe.direction, half)) for half in np.array_split(support, 2)]
            if not (found := self._compare(derivative, cotangents, i, j, halves)).fails:
                break
            probe = halves[found.worst[0]]

        subject, found = self.subject, self._compare(derivative, cotangents, i, j, [probe])
        reverse = derivative is not None and derivative.mode is Mode.REVERSE
        unit = probe.direction.flat[support[0]] if len(support) == 1 else 1
        source = index_text(support[0], probe.direction.shape) if len(support) == 1 else "along a random direction"
        target = "times a random cotangent" if reverse else index_text(found.worst[1], subject.values[j].shape)
        kinked = probe.estimates[j].kinked.any() if reverse else probe.estimates[j].kinked[found.worst[1]]
        raise CheckFailed(
            check,
            problem,
            **(derivative.where if derivative else {"order": subject.order}),
            input=subject.input_names[i],
            output=subject.output_names[j],
            element=f"input {source}, output {target}",
            expected=f"{found.expected[found.worst] / unit:.12g} +- {found.allowed[found.worst] / abs(unit):.1g}",
            actual=f"{found.actual[found.worst] / unit:.12g}",
            looks_like="a kink at the test point: the slopes on its two sides differ"
            if kinked
            else overall.looks_like(),
        )


def random_weights(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Of either sign, and never so small as to hide an element."""
    return np.asarray(rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape))


def _only(direction: np.ndarray, elements: object) -> np.ndarray:
    mask = np.zeros(direction.shape, bool)
    mask.flat[elements] = True  # type: ignore[index]
    return np.where(mask, direction, 0)
