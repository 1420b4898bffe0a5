"""What a check has to say: a failure and what it looks like, or a report of what was and was not checked."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cached_property

import numpy as np

KINK = "a kink at the test point: the slopes on its two sides differ"


class UncheckedWarning(UserWarning):
    """Some derivative could not be checked. The text is also in the report's `unchecked`.

    Examples
    --------
    >>> import warnings
    >>> import pytensor.tensor as pt
    >>> from ofg.testing import UncheckedWarning, check_op
    >>> with warnings.catch_warnings(action="error", category=UncheckedWarning):
    ...     check_op(lambda x: 1e13 + pt.sin(x), [0.5], order=1)
    Traceback (most recent call last):
    ofg.testing.findings.UncheckedWarning: At order 1, finite differences are too noisy...
    """


@dataclass
class Report:
    """What a check that passed did and did not cover.

    Attributes
    ----------
    seed : int
    checked : list of str
        Each route that passed, at each order. For a model, each point.
    unavailable : list of str
        Routes that PyTensor does not offer for this graph.
    unchecked : list of str
        Derivatives that are missing, or too noisy to confirm.
    noise : float
        The relative error that was put down to the function's own noise.

    Examples
    --------
    >>> import pytensor.tensor as pt
    >>> from ofg.testing import check_op
    >>> check_op(pt.sin, [0.5]).unchecked
    []
    """

    seed: int
    checked: list[str] = field(default_factory=list)
    unavailable: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    noise: float = 0.0


@dataclass(eq=False, repr=False)
class CheckFailed(AssertionError):
    """A check found a fault. Each line of the message is also an attribute, and those that do not apply are None.

    Attributes
    ----------
    check, problem : str
        Which check failed, and how.
    backend, point, mode, route, order
        How the derivative was taken.
    input, output, element : str
        Where it is wrong.
    term, parameter, row
        For a model: the variable or potential, what it was differentiated in, and the first bad row of its data.
    op, source, cause : str
        For a model: the op that is to blame, its source line, and where any infinity that it met came from.
    expected, actual, looks_like, hint
        What was found, and what to make of it.
    seed : int
        With it, the failure repeats.
    values : dict
        For a model, its variables at the point. `initvals` takes this.

    Examples
    --------
    >>> import pytensor.tensor as pt
    >>> from ofg.testing import CheckFailed, check_op
    >>> try:
    ...     check_op(lambda x: pt.maximum(x, 0), [0.0])
    ... except CheckFailed as failure:
    ...     print(failure.looks_like)
    a kink at the test point: the slopes on its two sides differ
    """

    check: str
    problem: str
    _: KW_ONLY
    backend: str | None = None
    point: str | None = None
    mode: str | None = None
    route: str | None = None
    order: int | None = None
    input: str | None = None
    output: str | None = None
    term: str | None = None
    parameter: str | None = None
    element: str | None = None
    row: int | tuple[int, ...] | None = None
    op: str | None = None
    source: str | None = None
    cause: str | None = None
    expected: object = None
    actual: object = None
    looks_like: str | None = None
    hint: str | None = None
    seed: int | None = None
    values: dict[str, np.ndarray] | None = None

    def __post_init__(self) -> None:
        super().__init__(self.check, self.problem)

    def __str__(self) -> str:
        details = [(each.name.replace("_", " "), getattr(self, each.name)) for each in fields(self)[2:-1]]
        lines = [f"  {name + ':':12}{value}" for name, value in details if value is not None]
        return "\n".join([f"The {self.check!r} check failed: {self.problem}", *lines])


@contextmanager
def reporting(seed: int) -> Iterator[Report]:
    """A report to fill in, which warns of its gaps at the end."""
    report, was_collecting = Report(seed), gc.isenabled()
    gc.disable()  # a check keeps nearly all the graphs that it builds, so collecting only costs time
    try:
        yield report
    except CheckFailed as failure:
        failure.seed = seed
        raise
    finally:
        if was_collecting:
            gc.enable()
    for notes in (report.checked, report.unavailable, report.unchecked):
        notes[:] = dict.fromkeys(notes)
    for gap in report.unchecked:
        warnings.warn(gap, UncheckedWarning, stacklevel=4)


@dataclass(frozen=True)
class Comparison:
    """Arrays of one shape: two results, and how far apart they may be."""

    expected: np.ndarray
    actual: np.ndarray
    allowed: np.ndarray

    @cached_property
    def excess(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            same = (self.actual == self.expected) | (np.isnan(self.actual) & np.isnan(self.expected))
            ratio = abs(self.actual - self.expected) / self.allowed
        return np.where(same | np.isinf(self.allowed), 0, np.fmin(ratio, np.inf))  # so NaN is the worst

    @property
    def fails(self) -> bool:
        return bool((self.excess > 1).any())

    @property
    def worst(self) -> tuple[int, ...]:
        return index_of(self.excess.argmax(), self.excess.shape)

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
                return f"a constant factor of {factor:.{7 if abs(factor - 1) > 1e-6 else 10}g}"
        return f"a missing or wrong term, in {wrong.sum()} of {wrong.size} value(s) compared"


def largest_finite(array: np.ndarray) -> float:
    return float(abs(array[np.isfinite(array)].astype(float)).max(initial=0))


def compare_results(expected: np.ndarray, actual: np.ndarray, tolerance: float, scale: float = 0) -> Comparison:
    """Compare two computations of one array, which differ by rounding in terms as large as its largest."""
    expected, actual = expected.astype(float), actual.astype(float)
    largest = max(scale, largest_finite(expected))
    return Comparison(expected, actual, np.full(expected.shape, tolerance * largest))


def index_of(flat_index: int | np.integer, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flat_index, shape)))


def index_text(flat_index: int, shape: tuple[int, ...]) -> str:
    return str(list(index_of(flat_index, shape)))
