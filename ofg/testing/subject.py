"""What is being checked: a traced function at a point, or a derivative of one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.tensor.type import DenseTensorType, float_dtypes

from ofg.composite.decorator import TracedOp
from ofg.graph.python_values import guard
from ofg.graph.rebuilding import dtype_of
from ofg.graph.trees import flatten
from ofg.testing.backends import Program, finite_program
from ofg.testing.findings import CheckFailed, largest_finite


@dataclass
class Subject:
    inputs: list[Variable]
    outputs: list[Variable]
    point: list[np.ndarray]
    input_names: list[str]
    output_names: list[str]
    wrt: list[int]  # the inputs to differentiate in
    of: list[int]  # the outputs to differentiate
    node: Apply | None = None  # if the subject is one op, so that its methods can be called directly
    earlier_modes: tuple[str, ...] = ()  # if it is itself a derivative, how that was taken
    earlier_size: float = 0.0  # and how large the values were that it came from
    wide: Subject | None = None  # the same in float64, where finite differences are much sharper

    @property
    def order(self) -> int:
        """The order of this subject's derivatives."""
        return len(self.earlier_modes) + 1

    @cached_property
    def program(self) -> Program:
        return finite_program(self.inputs, self.outputs, self.point)

    @cached_property
    def values(self) -> list[np.ndarray]:
        with blaming("value", "computing the outputs"):
            return self.program(self.point)

    @cached_property
    def size(self) -> float:
        """A derivative that is truly zero may come out as the rounding error of terms this large."""
        return max(self.earlier_size, *(largest_finite(self.values[j]) for j in self.of))

    @cached_property
    def float_dtypes(self) -> set[str]:
        return {str(dtype_of(v)) for v in [*self.inputs, *self.outputs] if dtype_of(v) in float_dtypes}

    @property
    def eps(self) -> float:
        return max((float(np.finfo(dtype).eps) for dtype in self.float_dtypes), default=0.0)

    @property
    def rounding(self) -> float:
        """How far two correct computations of one derivative may differ, relative to its largest element."""
        return 1e-9 if self.eps < 1e-10 else 3000 * self.eps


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


def as_arrays(given: Sequence[Any]) -> list[np.ndarray]:
    arrays = [np.array(array) for array in given]
    for position, array in enumerate(arrays):
        if array.dtype.kind not in "biuf":
            raise TypeError(
                f"Input {position} must be a dense array of real numbers or bools, "
                f"not a {type(given[position]).__name__} of dtype {array.dtype}."
            )
    return arrays


def trace(function: Callable[..., Any], arrays: list[np.ndarray], wrt: list[int]) -> Subject:
    subject = _trace(function, arrays, wrt)
    if subject.float_dtypes - {"float64"}:
        wide = retraced(function, subject, "float64")
        subject.wide = wide if wide is not None and wide.float_dtypes == {"float64"} else None
    return subject


def retraced(function: Callable[..., Any], subject: Subject, dtype: str) -> Subject | None:
    """The subject with all its float inputs of another dtype, if the function takes that."""
    with np.errstate(all="ignore"):
        arrays = [array.astype(dtype) if array.dtype.kind == "f" else array for array in subject.point]
    try:
        return _trace(function, arrays, subject.wrt)
    except TypeError, ValueError, NotImplementedError, AssertionError:
        return None


def _input(array: np.ndarray, shape: tuple[int | None, ...]) -> Variable:
    variable = pt.tensor(dtype=array.dtype, shape=shape)
    # Were `n == 2` simply false, another branch would be checked than the one that the caller means.
    refusal = "check_op makes each argument a variable, which Python cannot compare. Give a setting with a lambda."
    return variable if array.ndim or array.dtype.kind == "f" else guard(variable, refusal)


def _trace(function: Callable[..., Any], arrays: list[np.ndarray], wrt: list[int]) -> Subject:
    # Unknown lengths make the op work out its shapes at run time. Some ops insist on known ones.
    try:
        inputs = [_input(array, tuple(1 if n == 1 else None for n in array.shape)) for array in arrays]
        result = function(*inputs)
    except TypeError, ValueError:
        inputs = [_input(array, array.shape) for array in arrays]
        result = function(*inputs)
    results = flatten(result)[0]
    if not results or not all(isinstance(output, Variable) for output in results):
        raise TypeError(f"The function must return a PyTensor variable or containers of them, not {result!r}.")
    # The position of an output that is not a tensor, such as a generator, is kept by a constant.
    outputs = [v if isinstance(v.type, DenseTensorType) else pt.constant(0) for v in results]
    if any(str(dtype_of(output)).startswith("complex") for output in outputs):
        raise TypeError("Complex outputs cannot be checked. Return their real and imaginary parts.")

    node = results[0].owner if isinstance(function, Op | TracedOp) else None
    if node is not None and (list(node.inputs) != inputs or list(node.outputs) != results):
        node = None
    of = [j for j, output in enumerate(outputs) if dtype_of(output) in float_dtypes]
    input_names, output_names = ([str(i) for i in range(len(group))] for group in (inputs, outputs))
    return Subject(list(inputs), outputs, arrays, input_names, output_names, wrt, of, node)
