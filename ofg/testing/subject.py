"""What is being checked: a traced function at a point, or a derivative of one."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.type import float_dtypes

from ofg.graph.rebuilding import dtype_of
from ofg.testing.backends import Compiled
from ofg.testing.batches import Batch
from ofg.testing.constraints import Constraint
from ofg.testing.findings import CheckFailed, index_text, largest_finite
from ofg.testing.programs import Program
from ofg.testing.tape import Tape


@dataclass(frozen=True)
class Tolerance:
    rtol: float | None = None
    atol: float = 0.0
    noise: float = 0.0  # what the function's own noise explains, relative to an output's largest derivative

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol or 0), ("atol", self.atol)):
            if not (isinstance(value, Real) and 0 <= value < np.inf):
                raise ValueError(f"{name} must be a finite number that is not negative, but is {value!r}.")


@dataclass
class Subject:
    inputs: list[Variable]
    outputs: list[Variable]
    point: list[np.ndarray]
    input_names: list[str]
    output_names: list[str]
    wrt: list[int]  # the inputs to differentiate in
    of: list[int]  # the outputs to differentiate
    constraints: list[Constraint]
    tolerance: Tolerance = Tolerance()
    elementwise_limit: int = 36  # an input this small is moved one element at a time
    tape: Tape = field(default_factory=Tape)
    node: Apply | None = None  # if the subject is one op, so that its methods can be called directly
    where: dict[str, Any] = field(default_factory=dict)  # if it is itself a derivative, how that was taken
    earlier_size: float = 0.0  # and how large the values were that it came from
    wide: Subject | None = None  # the same in float64, where finite differences are much sharper
    places: dict[int, Callable[[int], list[int]]] = field(default_factory=dict)  # of a sparse input's entries
    built: dict[Hashable, Any] = field(default_factory=dict)  # what holds at any point

    def at(self, point: Sequence[np.ndarray]) -> Subject:
        point = [np.asarray(new, old.dtype) for new, old in zip(point, self.point, strict=True)]
        return replace(self, point=point, wide=self.wide and self.wide.at(point))

    def once[T](self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self.built:
            self.built[key] = build()
        return self.built[key]

    @property
    def order(self) -> int:
        """The order of this subject's derivatives."""
        return self.where.get("order", 0) + 1

    @property
    def reference(self) -> Subject:
        """What finite differences are taken of."""
        return self.wide or self

    def narrow(self, wrt: list[int], of: list[int]) -> None:
        for subject in (self, self.reference):
            subject.wrt, subject.of = wrt, of

    @property
    def as_written(self) -> Program:
        return self.tape.program(self.inputs, self.outputs)

    def rewritten(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Compiled:
        """For a graph that needs PyTensor's stabilizing rewrites at some point, as many do."""
        return self.once(self.tape.program(inputs, outputs), lambda: Compiled("python", inputs, outputs))

    @cached_property
    def _evaluated(self) -> tuple[Program | Compiled, list[np.ndarray]]:
        with blaming("value", "computing the outputs"):
            if are_finite(values := self.as_written(self.point)):
                return self.as_written, values
            program = self.rewritten(self.inputs, self.outputs)
            return program, program(self.point)

    @property
    def program(self) -> Program | Compiled:
        return self._evaluated[0]

    @property
    def values(self) -> list[np.ndarray]:
        return self._evaluated[1]

    def values_at(self, moved: dict[int, np.ndarray]) -> np.ndarray:
        """A row for each point, on the first axis of the `moved` inputs, with all the outputs' elements.

        It is NaN outside the constraints, and where the function raises or changes its shapes.
        """
        n_points = len(next(iter(moved.values())))
        rows = np.full((n_points, sum(self.values[j].size for j in self.of)), np.nan)
        moved = {i: points.astype(self.point[i].dtype) for i, points in moved.items()}
        inside = np.flatnonzero(np.all([self.constraints[i].holds(points) for i, points in moved.items()], axis=0))
        program, arguments = self.program, [array[..., None] for array in self.point]
        waiting = [inside[start : start + program.max_width] for start in range(0, len(inside), program.max_width)]
        while waiting:
            chosen = waiting.pop()
            for i, points in moved.items():
                arguments[i] = np.moveaxis(points[chosen], 0, -1).copy()
            try:
                rows[chosen] = self._rows_of(program.batch(arguments, forgiving=True), len(chosen))
            except Exception:  # a large step may leave the domain, or change a shape
                waiting += np.array_split(chosen, 2) if len(chosen) > 1 else []
        return rows

    def _rows_of(self, results: Sequence[Batch], width: int) -> np.ndarray:
        shaped = (np.broadcast_to(results[j], (*self.values[j].shape, width)) for j in self.of)
        return np.concatenate([batch.reshape(-1, width) for batch in shaped]).T

    @cached_property
    def columns(self) -> dict[int, slice]:
        """Of each output, in those rows."""
        ends = np.cumsum([self.values[j].size for j in self.of])
        return {j: slice(end - self.values[j].size, end) for j, end in zip(self.of, ends, strict=True)}

    def element_of(self, i: int, flat_index: int) -> str:
        return str(self.places[i](flat_index)) if i in self.places else index_text(flat_index, self.point[i].shape)

    @cached_property
    def size(self) -> float:
        """A derivative that is truly zero may come out as the rounding error of terms this large."""
        return max(self.earlier_size, *(largest_finite(self.values[j]) for j in self.of))

    @cached_property
    def float_dtypes(self) -> set[str]:
        return {str(dtype_of(v)) for v in [*self.inputs, *self.outputs] if dtype_of(v) in float_dtypes}

    @cached_property
    def eps(self) -> float:
        return max((float(np.finfo(dtype).eps) for dtype in self.float_dtypes), default=0.0)

    @property
    def rounding(self) -> float:
        """How far two correct computations of one derivative may differ, relative to its largest element."""
        return 1e-9 if self.eps < 1e-10 else 3000 * self.eps


def are_finite(arrays: Any) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


@contextmanager
def blaming(check: str, action: str, **where: Any) -> Iterator[None]:
    """Turn an exception from the code under test into a failed check."""
    try:
        yield
    except CheckFailed:
        raise
    except Exception as error:
        summary = str(error).strip().partition("\n")[0]
        raise CheckFailed(check, f"{action} raised {type(error).__name__}: {summary}", **where) from error
