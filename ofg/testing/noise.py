"""Tell a function's own noise, such as an adaptive solver's, from a fault in its rule.

The slope of such a function is off by about its tolerance, by an amount that jumps whenever the solver changes its
steps. A fault is as smooth as the derivative itself. So we follow the gap between the two slopes along a line, and
take what no smooth curve explains for noise. That leaves out a kink that the rule knows of, which is in both slopes.
"""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial.chebyshev import chebvander

from ofg import compat
from ofg.autodiff.rules import Mode
from ofg.graph.rebuilding import core_op
from ofg.testing.derivative import Derivative, random_weights
from ofg.testing.differences import STENCIL, fixed_slope
from ofg.testing.findings import CheckFailed

_N_POINTS, _DEGREE = 40, 12
_SPANS = 0.2, 0.04, 0.008  # of the logarithm of each element. The shorter ones are to stay in a domain.
_FAR = 0.8  # a solver that takes few steps may not change them in any less
_WIDE_STEPS = 3e-3, 5e-2
# A solver's mean error may be many times its scatter, but is not believed to come near 1% for that reason alone.
_BIAS, _MAX_BIAS = 200, 3e-3
_SCATTER = 4  # times the largest that was seen


@dataclass(frozen=True, order=True)
class Noise:
    level: float  # how far a right derivative may be from the function's slope, relative to its size
    step: float = 0.0  # of differences that average the noise out, if that is needed


def may_be_noisy(derivative: Derivative) -> bool:
    """Whether it or its function holds a black box or a loop. Nothing else has noise other than rounding."""
    steps = [*derivative.subject.as_written.steps, *derivative.as_written.steps]
    return any(not step.is_trusted or compat.has_inner_graph(core_op(step.node)) for step in steps)


def noise_of(derivative: Derivative, rng: np.random.Generator) -> Noise:
    fine = derivative.subject.reference.eps ** (1 / 3)
    lines = ((line, line.scatter(fine)) for line in (_Line(derivative, span, rng) for span in _SPANS))
    line, scatter = next((pair for pair in lines if pair[1] is not None), (None, None))
    if line is None or scatter is None:
        return Noise(0.0)
    best, bias = Noise(_SCATTER * scatter.max()), _BIAS * scatter.mean(axis=0).max()
    if bias < _MAX_BIAS and (far := _Line(derivative, _FAR, rng).scatter(fine)) is not None:
        bias = max(bias, _BIAS * np.median(far, axis=0).max())
    for step in _WIDE_STEPS:
        if best.level > _MAX_BIAS and (scatter := line.scatter(step)) is not None:
            best = min(best, Noise(_SCATTER * scatter.max(), step))
    level = float(max(min(bias, _MAX_BIAS), best.level))
    return Noise(level, best.step) if level > line.usual_gap / 4 else Noise(0.0)


class _Line:
    """Points on a line through the subject's own, on which each element grows or shrinks by a factor."""

    def __init__(self, derivative: Derivative, span: float, rng: np.random.Generator) -> None:
        self._derivative, self._subject = derivative, derivative.subject
        self._along, self._points, self._tangents = np.linspace(-1, 1, _N_POINTS), {}, {}
        for i in self._subject.wrt:
            point = self._subject.point[i]
            rates, sizes = (
                random_weights(rng, point.shape),
                np.copysign(self._subject.constraints[i].sizes(point), point),
            )
            growth = np.exp(np.multiply.outer(span * self._along, rates))
            self._points[i] = (point + sizes * (growth - 1)).astype(point.dtype)
            self._tangents[i] = (sizes * growth * rates).astype(point.dtype)
        self.usual_gap = np.inf  # the least that any step has shown
        self._claimed = np.array(list(map(self._claim, range(_N_POINTS))))

    def _claim(self, k: int) -> list[float]:
        """For each output, the weighted sum of its slopes along the line, by the derivative."""
        derivative, subject = self._derivative, self._subject
        point = [self._points[i][k, ...] if i in self._points else array for i, array in enumerate(subject.point)]
        tangents = {i: rows[k] for i, rows in self._tangents.items()}
        if all(subject.constraints[i].holds(point[i][None])[0] for i in tangents):
            try:
                if derivative.mode is Mode.FORWARD:
                    return [term.sum() for term in derivative([tangents], point)[0].values()]
                pulled = derivative([derivative.seeds.trials["only", j] for j in subject.of], point)
                return [sum((terms[i] * tangents[i]).sum() for i in tangents) for terms in pulled]
            except CheckFailed:  # outside the domain
                pass
        return [np.nan] * len(subject.of)

    @np.errstate(all="ignore")
    def scatter(self, step: float) -> np.ndarray | None:
        """Of the gap at each point and for each output, or None if too few points are in the domain."""
        subject, seeds = self._subject, self._derivative.seeds.all
        moved = (
            {i: x + at * step * self._tangents[i].astype(float) for i, x in self._points.items()} for at in STENCIL
        )
        slopes = fixed_slope(step, np.array(list(map(subject.reference.values_at, moved)))).value
        parts = [slopes[:, at] for at in subject.columns.values()]
        weights = [seeds[j].ravel() if self._derivative.mode is Mode.REVERSE else 1 for j in subject.of]
        gaps = np.column_stack([(part * w).sum(axis=1) for part, w in zip(parts, weights, strict=True)]) - self._claimed
        if (found := np.isfinite(gaps).all(axis=1)).sum() < 0.75 * _N_POINTS:
            return None
        sizes = np.column_stack([np.linalg.norm(part[found], axis=1) for part in parts])
        scale, rests = (sizes + np.median(sizes, axis=0)) / 2 + 1e-300, []
        self.usual_gap = min(self.usual_gap, np.median(abs(gaps[found]) / scale, axis=0).max())
        # A smooth curve, plus what a wrong factor would add.
        curves = chebvander(self._along[found], _DEGREE)
        for gap, claimed, unit in zip(gaps[found].T, self._claimed[found].T, scale.T, strict=True):
            basis = np.column_stack([curves, claimed / unit.mean()]) / (unit / unit.mean())[:, None]
            rests.append(abs(gap / unit - basis @ np.linalg.lstsq(basis, gap / unit)[0]))
        return np.column_stack(rests)
