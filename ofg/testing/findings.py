"""What a check has to say: a failure and what it looks like, or a report of what was and was not checked."""

from dataclasses import dataclass, field

import numpy as np


class UncheckedWarning(UserWarning):
    """Some derivative could not be checked."""


@dataclass
class Report:
    seed: int
    checked: list[str] = field(default_factory=list)  # each route that was checked, at each order
    unavailable: list[str] = field(default_factory=list)  # routes that PyTensor does not offer for this graph
    unchecked: list[str] = field(default_factory=list)  # derivatives that are null, or too noisy to confirm


class CheckFailed(AssertionError):
    """The attributes say where the fault is. Those that do not apply are None."""

    def __init__(
        self,
        check: str,
        problem: str,
        *,
        mode: str | None = None,
        route: str | None = None,
        order: int | None = None,
        input: str | None = None,
        output: str | None = None,
        element: str | None = None,
        expected: object = None,
        actual: object = None,
        looks_like: str | None = None,
    ) -> None:
        super().__init__(check, problem)
        self.check, self.problem, self.mode, self.route, self.order = check, problem, mode, route, order
        self.input, self.output, self.element = input, output, element
        self.expected, self.actual, self.looks_like = expected, actual, looks_like
        self.backend: str | None = None
        self.seed: int | None = None

    def __str__(self) -> str:
        names = [
            "backend",
            "mode",
            "route",
            "order",
            "input",
            "output",
            "element",
            "expected",
            "actual",
            "looks_like",
            "seed",
        ]
        details = [(name.replace("_", " "), getattr(self, name)) for name in names]
        lines = [f"  {name + ':':12}{value}" for name, value in details if value is not None]
        return "\n".join([f"The {self.check!r} check failed: {self.problem}", *lines])


@dataclass(frozen=True)
class Comparison:
    """Arrays of one shape: two results, and how far apart they may be."""

    expected: np.ndarray
    actual: np.ndarray
    allowed: np.ndarray

    @property
    def excess(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            same = (self.actual == self.expected) | (np.isnan(self.actual) & np.isnan(self.expected))
            ratio = np.nan_to_num(abs(self.actual - self.expected) / self.allowed, nan=np.inf)
        return np.where(same | np.isinf(self.allowed), 0, ratio)

    @property
    def fails(self) -> bool:
        return bool((self.excess > 1).any())

    @property
    def worst(self) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(self.excess.argmax(), self.excess.shape)))

    def looks_like(self) -> str:
        wrong = self.excess > 1
        if not np.isfinite(self.actual[wrong]).all():
            return "a NaN or an infinity"
        if not self.actual[wrong].any():
            where = "everywhere" if not self.actual.any() else "in some elements"
            return f"a missing term: the result is zero {where}"
        if (abs(self.expected) <= self.allowed)[wrong].all():
            return "a term that should not be there: the true result is zero"
        factor = self.actual[self.worst] / (self.expected[self.worst] or np.nan)
        scaled = Comparison(self.expected * factor, self.actual, self.allowed * (1 + abs(factor)) * 2)
        if np.isfinite(factor) and not scaled.fails:
            if not Comparison(-self.expected, self.actual, self.allowed).fails:
                return "a wrong sign"
            if wrong.sum() > 1:
                return f"a constant factor of {factor:.7g}"
        return f"a missing or wrong term, in {wrong.sum()} of {wrong.size} value(s) compared"


def largest_finite(array: np.ndarray) -> float:
    return float(abs(array[np.isfinite(array)].astype(float)).max(initial=0))


def compare_results(expected: np.ndarray, actual: np.ndarray, tolerance: float, scale: float = 0) -> Comparison:
    """Compare two computations of one array, which differ by rounding in terms as large as its largest."""
    expected, actual = expected.astype(float), actual.astype(float)
    largest = max(scale, largest_finite(expected))
    return Comparison(expected, actual, np.full(expected.shape, tolerance * largest))


def index_text(flat_index: int, shape: tuple[int, ...]) -> str:
    return str([int(i) for i in np.unravel_index(flat_index, shape)])
