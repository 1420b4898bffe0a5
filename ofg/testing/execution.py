"""Checks on how a graph runs: its declared types and shapes, its use of memory, and other backends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.exceptions import ShapeError
from pytensor.tensor.shape import shape_tuple
from pytensor.tensor.type import DenseTensorType

from ofg.graph.rebuilding import shapes_conflict
from ofg.testing.backends import Program
from ofg.testing.consistency import require_match
from ofg.testing.findings import CheckFailed, compare_results, largest_finite
from ofg.testing.subject import blaming


@dataclass(frozen=True)
class Job:
    """A graph, its arguments, and the results that have passed the other checks."""

    inputs: list[Variable]
    outputs: list[Variable]
    arguments: list[np.ndarray]
    results: list[np.ndarray]
    input_names: list[str]
    output_names: list[str]
    tolerance: float
    where: dict[str, Any]


def check_declared_types(job: Job) -> None:
    for output, result, name in zip(job.outputs, job.results, job.output_names, strict=True):
        if result.dtype != output.type.dtype or shapes_conflict(output.type.shape, result.shape):
            details = {"expected": output.type, "actual": f"{result.dtype} of shape {result.shape}"}
            raise CheckFailed("structure", "a result is not of its declared type", **job.where, output=name, **details)


def check_infer_shape(job: Job) -> None:
    """Every op in the graph predicts the shapes that it goes on to produce."""
    claims = [claim for node in toposort(job.outputs) for claim in _shape_claims(node, job)]
    with blaming("infer_shape", "computing the inferred shapes", **job.where):
        results = Program(job.inputs, [variable for claim in claims for variable in claim])(job.arguments)
    for (output, _), actual, inferred in zip(claims, results[::2], results[1::2], strict=True):
        if actual.shape != tuple(inferred):
            problem = f"{output.owner_op}.infer_shape is wrong"
            details: dict[str, Any] = {"expected": actual.shape, "actual": tuple(inferred.tolist())}
            raise CheckFailed("infer_shape", problem, **job.where, output=str(output.index), **details)


def _shape_claims(node: Any, job: Job) -> list[tuple[Variable, Variable]]:
    if not hasattr(node.op, "infer_shape") or type(node.op) in (Elemwise, DimShuffle):
        return []
    shapes = [tuple(shape_tuple(v)) if isinstance(v.type, DenseTensorType) else None for v in node.inputs]
    with blaming("infer_shape", f"{node.op}.infer_shape", **job.where):
        try:
            inferred = node.op.infer_shape(node, shapes)
        except ShapeError, NotImplementedError:
            return []
        return [
            (output, pt.as_tensor([pt.cast(length, "int64") for length in shape], dtype="int64"))
            for output, shape in zip(node.outputs, inferred, strict=True)
            if isinstance(output.type, DenseTensorType) and shape is not None and None not in list(shape)
        ]


def _read_only(array: np.ndarray) -> np.ndarray:
    array = array.copy()
    array.flags.writeable = False
    return array


def _strided(array: np.ndarray) -> np.ndarray:
    """Transposed in memory, and with gaps. Strides stay positive, because Torch has no others."""
    if not array.ndim:
        return array.copy()
    room = np.zeros([2 * length for length in array.shape], array.dtype, order="F")
    view = room[(slice(None, None, 2),) * array.ndim]
    view[...] = array
    return view


_LAYOUTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "ordinary": np.copy,
    "read-only": _read_only,
    "strided": _strided,
}


def check_memory(job: Job, program: Program) -> None:
    """Whatever the layout of the inputs: no write to them, no alias, and the same results."""
    earlier: list[np.ndarray] = []
    for layout, arrange in _LAYOUTS.items():
        arguments = list(map(arrange, job.arguments))
        with blaming("memory", f"running on {layout} inputs", **job.where):
            results = program.call_in_place(arguments)
        for before, after, name in zip(job.arguments, arguments, job.input_names, strict=True):
            require_match(
                compare_results(before, after, 0), "memory", "an input was written to", **job.where, input=name
            )
        _require_no_alias(job, arguments, results, earlier)
        require_results(job, results, "memory", f"the result is different on {layout} inputs")
        earlier = results


def _require_no_alias(
    job: Job, arguments: Sequence[np.ndarray], results: Sequence[np.ndarray], earlier: Sequence[np.ndarray]
) -> None:
    # PyTensor copies any output that an op declares to be a view, so an alias here is an undeclared one.
    # JAX's results are read-only, and may share what they like.
    named = [pair for pair in zip(results, job.output_names, strict=True) if pair[0].flags.writeable]
    for result, output in named:
        for argument, name in zip(arguments, job.input_names, strict=True):
            if np.shares_memory(result, argument):
                problem = "an output is a view of an input, which `view_map` does not declare"
                raise CheckFailed("memory", problem, **job.where, input=name, output=output)
        if any(np.shares_memory(result, old) for old in earlier):
            raise CheckFailed("memory", "an output shares memory with an earlier call's", **job.where, output=output)
    for (first, first_name), (second, output) in combinations(named, 2):
        if np.shares_memory(first, second):
            raise CheckFailed("memory", f"an output shares memory with output {first_name}", **job.where, output=output)


def require_results(job: Job, results: Sequence[np.ndarray], check: str, problem: str) -> None:
    scale = max((largest_finite(array) for array in job.arguments if array.dtype.kind == "f"), default=0)
    for expected, actual, name in zip(job.results, results, job.output_names, strict=True):
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            types = [f"{array.dtype} of shape {array.shape}" for array in (expected, actual)]
            raise CheckFailed(check, problem, **job.where, output=name, expected=types[0], actual=types[1])
        tolerance = job.tolerance if expected.dtype.kind == "f" else 0
        found = compare_results(expected, actual, tolerance, scale * 1e-3 if job.where else 0)
        require_match(found, check, problem, **job.where, output=name)


def check_backend(job: Job, backend: str, memory: bool) -> None:
    try:
        with blaming("backend", "compiling or running", **job.where):
            program = Program(job.inputs, job.outputs, backend)
            results = program(job.arguments)
        require_results(job, results, "backend", "the result differs from that of the unrewritten graph in Python")
        if memory:
            check_memory(job, program)
    except CheckFailed as failure:
        failure.backend = backend
        raise
