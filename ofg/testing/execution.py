"""Checks on how a graph runs: its declared types and shapes, its use of memory, and other backends."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph as StockOpFromGraph
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.exceptions import ShapeError
from pytensor.tensor.shape import shape_tuple
from pytensor.tensor.type import DenseTensorType, TensorType

from ofg.graph.rebuilding import brief, shapes_conflict
from ofg.testing.backends import Compiled
from ofg.testing.batches import detached
from ofg.testing.consistency import require_match
from ofg.testing.findings import CheckFailed, compare_results, largest_finite
from ofg.testing.programs import Program
from ofg.testing.subject import Subject, blaming


def check_declared_types(subject: Subject) -> None:
    for output, result, name in zip(subject.outputs, subject.values, subject.output_names, strict=True):
        if result.dtype != output.type.dtype or shapes_conflict(output.type.shape, result.shape):
            details = {"expected": output.type, "actual": f"{result.dtype} of shape {result.shape}"}
            problem = "a result is not of its declared type"
            raise CheckFailed("structure", problem, **subject.where, output=name, **details)


def check_infer_shape(subject: Subject) -> None:
    """Every op in the graph, and in its calls, predicts the shapes that it goes on to produce."""
    tape, program, claims = subject.tape, subject.as_written, []
    nodes: list[Any] = [(step.node, step.operands, step.results) for step in program.steps if step.direct is None]
    # A call's shapes are those of its body, unless its class says otherwise.
    for call in toposort(subject.outputs):
        if isinstance(call.op, StockOpFromGraph) and type(call.op).infer_shape is not StockOpFromGraph.infer_shape:
            nodes.append((call, *(list(map(tape.number, side)) for side in (call.inputs, call.outputs))))
    for original, operands, results in nodes:
        scope = dict(zip((node := detached(original)).inputs, operands, strict=True))
        claims += [(node, j, results[j], tape.number(claim, scope)) for j, claim in _shape_claims(node, subject)]
    wanted = tape.program_of(program.inputs, tuple(value for claim in claims for value in claim[2:]))
    values = wanted.evaluated(subject.point)
    for node, position, result, shape in claims:
        actual, inferred = values[result], values[shape]
        if isinstance(actual, Exception):  # in a branch that is not taken
            continue
        found = inferred if isinstance(inferred, Exception) else tuple(inferred[:, 0].tolist())
        if actual.shape[:-1] != found:
            details: dict[str, Any] = {"output": str(position), "expected": actual.shape[:-1], "actual": found}
            raise CheckFailed("infer_shape", f"{brief(node.op)}.infer_shape is wrong", **subject.where, **details)


def _shape_claims(node: Any, subject: Subject) -> list[tuple[int, Variable]]:
    if not hasattr(node.op, "infer_shape") or type(node.op) is Elemwise:
        return []
    shapes = [tuple(shape_tuple(v)) if isinstance(v.type, TensorType) else None for v in node.inputs]
    with blaming("infer_shape", f"{brief(node.op)}.infer_shape", **subject.where):
        try:
            inferred = node.op.infer_shape(node, shapes)
        except ShapeError, NotImplementedError:
            return []
        return [
            (output.index, pt.as_tensor([pt.cast(length, "int64") for length in shape], dtype="int64"))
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


def check_memory(subject: Subject, program: Program | Compiled) -> None:
    """Whatever the layout of the inputs: no write to them, no alias, and the same results."""
    earlier: list[np.ndarray] = []
    for layout, arrange in _LAYOUTS.items():
        arguments = list(map(arrange, subject.point))
        with blaming("memory", f"running on {layout} inputs", **subject.where):
            results = program.call_in_place(arguments)
        for before, after, name in zip(subject.point, arguments, subject.input_names, strict=True):
            require_match(
                compare_results(before, after, 0), "memory", "an input was written to", **subject.where, input=name
            )
        _require_no_alias(subject, arguments, results, earlier)
        require_results(subject, results, "memory", f"the result is different on {layout} inputs")
        earlier = results


def _require_no_alias(
    subject: Subject, arguments: Sequence[np.ndarray], results: Sequence[np.ndarray], earlier: Sequence[np.ndarray]
) -> None:
    # PyTensor copies any output that an op declares to be a view, so an alias here is an undeclared one.
    # JAX's results are read-only, and may share what they like.
    named = [pair for pair in zip(results, subject.output_names, strict=True) if pair[0].flags.writeable]
    for result, output in named:
        for argument, name in zip(arguments, subject.input_names, strict=True):
            if np.shares_memory(result, argument):
                problem = "an output is a view of an input, which `view_map` does not declare"
                raise CheckFailed("memory", problem, **subject.where, input=name, output=output)
        if any(np.shares_memory(result, old) for old in earlier):
            raise CheckFailed(
                "memory", "an output shares memory with an earlier call's", **subject.where, output=output
            )
    for (first, first_name), (second, output) in combinations(named, 2):
        if np.shares_memory(first, second):
            raise CheckFailed(
                "memory", f"an output shares memory with output {first_name}", **subject.where, output=output
            )


def require_results(subject: Subject, results: Sequence[np.ndarray], check: str, problem: str) -> None:
    scale = max((largest_finite(array) for array in subject.point if array.dtype.kind == "f"), default=0)
    for expected, actual, name in zip(subject.values, results, subject.output_names, strict=True):
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            types = [f"{array.dtype} of shape {array.shape}" for array in (expected, actual)]
            raise CheckFailed(check, problem, **subject.where, output=name, expected=types[0], actual=types[1])
        tolerance = subject.rounding if expected.dtype.kind == "f" else 0
        found = compare_results(expected, actual, tolerance, scale * 1e-3 if subject.where else 0)
        require_match(found, check, problem, **subject.where, output=name)


def check_backend(subject: Subject, backend: str, memory: bool) -> None:
    try:
        with blaming("backend", "compiling or running", **subject.where):
            program = Compiled(backend, subject.inputs, subject.outputs)
            results = program(subject.point)
        require_results(subject, results, "backend", "the result differs from that of the unrewritten graph in Python")
        if memory:
            check_memory(subject, program)
    except CheckFailed as failure:
        failure.backend = backend
        raise
