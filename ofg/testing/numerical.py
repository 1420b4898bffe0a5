"""Check derivatives, and the connection pattern, against finite differences."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ofg.autodiff.links import Table
from ofg.autodiff.rules import Mode
from ofg.testing.derivative import Derivative, random_weights
from ofg.testing.differences import STENCIL, Estimate, fixed_slope, ladders, slope
from ofg.testing.findings import KINK, CheckFailed, Comparison, index_of, index_text
from ofg.testing.subject import Subject

_MAX_ELEMENTS = 2**13  # of the directions or the results that are taken at once, for each step
_SMALL = 0.01  # of a link's largest entry, below which a given `rtol` is relative to that


@dataclass(frozen=True)
class _Probes:
    """Directions in which one input moves, and a row for each of how all the outputs' elements follow."""

    input: int
    directions: np.ndarray
    estimate: Estimate


class NumericalJacobian:
    def __init__(self, subject: Subject, rng: np.random.Generator, step: float = 0.0) -> None:
        """Given a `step`, it takes that in place of a ladder of them."""
        self.subject, self._step = subject, step
        directions = {i: list(self._directions(i, rng)) for i in subject.wrt}
        self.probes = {i: self.probe(i, np.array(rows)) for i, rows in directions.items() if rows}
        self._tangents: dict[Any, dict[int, np.ndarray]] = {}

    def _directions(self, i: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
        sizes = self.subject.constraints[i].sizes(self.subject.point[i])
        movable, limit = np.flatnonzero(sizes), self.subject.elementwise_limit
        if len(movable) > limit:
            for _ in range(2):
                yield sizes * random_weights(rng, sizes.shape)
            movable = rng.choice(movable, limit // 6, replace=False)
        for element in movable:
            yield _only(sizes, [element])

    def probe(self, i: int, directions: np.ndarray) -> _Probes:
        # Rounded as the tangent that the derivative will be given.
        directions = directions.astype(self.subject.point[i].dtype).astype(float)
        size = max(directions[0].size, sum(self.subject.values[j].size for j in self.subject.of))
        count = max(1, _MAX_ELEMENTS // size)
        estimates = [self._estimate(i, directions[k : k + count]) for k in range(0, len(directions), count)]
        parts = (np.concatenate([getattr(e, part) for e in estimates]) for part in ("value", "error", "kinked"))
        return _Probes(i, directions, Estimate(*parts))

    def _estimate(self, i: int, directions: np.ndarray) -> Estimate:
        reference, point = self.subject.reference, self.subject.reference.point[i]
        if self._step:
            results = [reference.values_at({i: point + at * self._step * directions}) for at in STENCIL]
            return fixed_slope(self._step, np.array(results))
        centre = np.concatenate([reference.values[j].ravel() for j in reference.of]).astype(float)
        steps = ladders(list(map(_typical, directions)), reference.eps)
        rungs, columns = np.nonzero(~np.isnan(steps))
        above, below = sides = np.full((2, *steps.shape, centre.size), np.nan)
        count = max(1, _MAX_ELEMENTS * 8 // point.size)
        for chosen in (slice(k, k + count) for k in range(0, len(rungs), count)):
            moves = steps[rungs, columns][chosen].reshape(-1, *(1,) * point.ndim) * directions[columns[chosen]]
            found = reference.values_at({i: point + np.concatenate([moves, -moves])})
            sides[:, rungs[chosen], columns[chosen]] = found.reshape(2, len(moves), centre.size)
        return slope(steps[..., None], centre, above, below, reference.eps, reference.earlier_size)

    def _noise(self, j: int, norm: float) -> float:
        """What noise may add to an output's slopes, taken in this norm. So small ones are judged against large."""
        if not self.subject.tolerance.noise:
            return 0.0
        estimates = [probes.estimate for probes in self.probes.values()]
        slopes = np.concatenate(
            [np.where(np.isfinite(e.error), e.value, 0)[:, self.subject.columns[j]] for e in estimates]
        )
        return self.subject.tolerance.noise * np.linalg.norm(slopes, norm, axis=1).max()

    def _allowed(self, probes: _Probes, j: int) -> np.ndarray:
        """The estimates' error, the rounding that a correct formula may have, and what the tolerance adds."""
        subject, at, tolerance = self.subject, self.subject.columns[j], self.subject.tolerance
        sizes, error = abs(probes.estimate.value[:, at]), probes.estimate.error[:, at]
        largest = sizes.max(axis=1, initial=0, where=np.isfinite(error), keepdims=True)
        lengths, values = abs(probes.directions).reshape(len(sizes), -1), abs(subject.values[j].ravel())
        # A formula such as 1 - tanh(x)**2 is only as accurate as the value that it is made from.
        through_value = np.where(np.isfinite(values), values, 0) * lengths.max(axis=1, initial=1, keepdims=True)
        allowed = error + subject.eps * (100 * largest + 10 * through_value + 10 * subject.earlier_size)
        if tolerance.rtol is None:
            allowed += (1e-7 if subject.eps < 1e-10 else subject.rounding) * sizes
        else:
            allowed += tolerance.rtol * np.maximum(sizes, _SMALL * largest.max())
        return allowed + tolerance.atol * lengths.sum(axis=1, keepdims=True)

    def check_pattern(self, table: Table) -> None:
        for i in self.probes:
            for j in self.subject.of:
                if not table[j].mask >> i & 1:
                    self._require(
                        None, i, j, "pattern", "the link is declared disconnected, but the input changes the output"
                    )

    def check(self, derivative: Derivative) -> None:
        problem = "the derivative disagrees with finite differences"
        for i, probes in self.probes.items():
            for j, at in self.subject.columns.items():
                self._require(derivative, i, j, "finite_differences", problem)
                # Under a random cotangent the slopes may cancel, and a fault would drown in the noise.
                if self.subject.tolerance.noise and derivative.mode is Mode.REVERSE:
                    slopes = max(np.nan_to_num(probes.estimate.value[:, at]), key=np.linalg.norm)
                    self._require(derivative, i, j, "finite_differences", problem, np.sign(slopes))

    def unconfirmed(self, derivative: Derivative) -> Iterator[str]:
        """The links whose nonzero derivative the estimates were too blunt to put to any real test."""
        for i, probes in self.probes.items():
            for j in self.subject.of:
                found = self.compare(derivative, probes, j)
                claimed = abs(found.actual)
                notable = claimed.max(initial=0) > 100 * self.subject.eps * self.subject.size
                if notable and not (found.allowed < 0.05 * claimed).any():
                    yield f"input {self.subject.input_names[i]} to output {self.subject.output_names[j]}"

    def compare(self, derivative: Derivative | None, probes: _Probes, j: int, weights: Any = None) -> Comparison:
        """A row for each probe: over the output's elements or, in reverse mode, their one sum under a cotangent."""
        expected, allowed = probes.estimate.value[:, self.subject.columns[j]], self._allowed(probes, j)
        if derivative is None or derivative.mode is Mode.FORWARD:
            actual = np.zeros_like(expected) if derivative is None else self._pushed(derivative, probes)[j]
            return Comparison(expected, actual, allowed + self._noise(j, np.inf))
        if weights is None:
            weights, terms = derivative.seeds.all[j].ravel(), derivative["only", j]
        else:
            (terms,) = derivative([{j: weights.reshape(self.subject.values[j].shape)}])
        actual = probes.directions.reshape(len(expected), -1) @ terms[probes.input].ravel()
        allowed = np.where(weights == 0, 0, allowed) @ abs(weights)
        allowed += max(self._noise(j, 2), self.subject.tolerance.noise * abs(expected @ weights).max())
        return Comparison((expected @ weights)[:, None], actual[:, None], allowed[:, None])

    def first_wrong_element(self, derivative: Derivative, i: int, j: int) -> tuple[int, ...]:
        """Of an output whose pullback is wrong."""
        seed = derivative.seeds.all[j]

        def fails_up_to(last: int) -> bool:
            return self.compare(derivative, self.probes[i], j, seed.ravel() * (np.arange(seed.size) <= last)).fails

        return index_of(bisect_left(range(seed.size - 1), True, key=fails_up_to), seed.shape)

    def _pushed(self, derivative: Derivative, probes: _Probes) -> Any:
        if (key := (derivative.as_written, probes.input, probes.directions.tobytes())) not in self._tangents:
            results = derivative([{probes.input: direction} for direction in probes.directions])
            self._tangents[key] = {j: np.array([r[j].ravel() for r in results], float) for j in self.subject.of}
        return self._tangents[key]

    def _require(
        self, derivative: Derivative | None, i: int, j: int, check: str, problem: str, weights: Any = None
    ) -> None:
        probes = self.probes[i]
        overall = found = self.compare(derivative, probes, j, weights)
        if not overall.fails:
            return
        # Halve the direction for as long as the fault shows, to find an element that has it.
        while len(support := np.flatnonzero(direction := probes.directions[found.worst[0]])) > 1:
            halves = self.probe(i, np.array([_only(direction, half) for half in np.array_split(support, 2)]))
            if not (compared := self.compare(derivative, halves, j, weights)).fails:
                break
            probes, found = halves, compared

        subject, reverse = self.subject, derivative is not None and derivative.mode is Mode.REVERSE
        unit = direction.flat[support[0]] if len(support) == 1 else 1
        source = subject.element_of(i, support[0]) if len(support) == 1 else "along a random direction"
        target = "times a random cotangent" if reverse else index_text(found.worst[1], subject.values[j].shape)
        kinks = probes.estimate.kinked[found.worst[0], subject.columns[j]]
        raise CheckFailed(
            check,
            problem,
            **(derivative.where if derivative else {"order": subject.order}),
            input=subject.input_names[i],
            output=subject.output_names[j],
            element=f"input {source}, output {target}",
            expected=f"{found.expected[found.worst] / unit:.12g} +- {found.allowed[found.worst] / abs(unit):.1g}",
            actual=f"{found.actual[found.worst] / unit:.12g}",
            looks_like=KINK if (kinks.any() if reverse else kinks[found.worst[1]]) else overall.looks_like(),
        )


def _typical(direction: np.ndarray) -> float:
    sizes = abs(direction[direction != 0])
    return float(sizes[0] if len(sizes) == 1 else np.median(sizes))


def _only(direction: np.ndarray, elements: object) -> np.ndarray:
    result = np.zeros(np.shape(direction))
    result.flat[elements] = direction.flat[elements]  # type: ignore[index, call-overload]
    return result
