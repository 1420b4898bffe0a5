"""Run an op that Torch has no form for by its own `perform`, on NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
import torch
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors
from pytensor.graph.utils import MethodNotDefined
from pytensor.scalar import ScalarType
from pytensor.tensor.exceptions import ShapeError
from pytensor.tensor.type import DenseTensorType
from torch import Tensor

from ofg.backends.torch.fx.builder import Builder, lowers, unsupported
from ofg.backends.torch.fx.opaque_ops import Opaque, call_opaque
from ofg.graph.rebuilding import brief, placeholder


@lowers(Op)
def black_box(builder: Builder, node: Apply, *operands: Variable) -> list[Any]:
    def has_tensor(variable: Variable) -> bool:
        return isinstance(variable.type, DenseTensorType | ScalarType)

    given = [x for x in operands if has_tensor(x) or not builder.is_on_host(x)]  # all but such constants as None
    if not all(map(has_tensor, [*given, *node.outputs])):
        raise unsupported(f"the op {brief(node.op)} ({type(node.op).__name__})")
    fixed = {x: builder.value(x) for x in operands if x not in given}
    likes = [builder.like(output.type.dtype) for output in node.outputs]
    shapes = [] if builder.eager else _shapes(builder, node)
    node.op.prepare_node(node, None, None, "py")

    def run(tensors: Sequence[Tensor], _: Sequence[int]) -> list[Tensor]:
        # Copies both ways, since nothing stops the op from writing to an argument, or from keeping a result.
        values = fixed | {x: _as_value(x, tensor) for x, tensor in zip(given, tensors, strict=True)}
        cells: list[list[Any]] = [[None] for _ in node.outputs]
        try:
            node.op.perform(node, [values[x] for x in operands], cells)
        except MethodNotDefined as error:
            raise unsupported(f"the op {brief(node.op)} ({type(node.op).__name__})") from error
        results = (x.type.filter(cell[0], allow_downcast=True) for x, cell in zip(node.outputs, cells, strict=True))
        return [torch.from_numpy(np.array(x, order="C")).to(**like) for x, like in zip(results, likes, strict=True)]

    def sketch(_: Sequence[Tensor], integers: Sequence[int]) -> list[Tensor]:
        known, unknown = iter(integers), torch.library.get_ctx().new_dynamic_size
        own = ([unknown() if length is None else next(known) for length in shape] for shape in shapes)
        return [torch.empty(shape, **like) for shape, like in zip(own, likes, strict=True)]

    lengths = [length for shape in shapes for length in shape]
    builder.has_data_dependent_shapes |= any(length is None for length in lengths)
    integers = [length for length in lengths if length is not None]
    return call_opaque(builder, Opaque(run, sketch), list(map(builder.tensor, given)), integers, len(node.outputs))


def _as_value(variable: Variable, tensor: Tensor) -> Any:
    array = tensor.detach().to("cpu", copy=True).numpy(force=True).astype(variable.type.dtype, copy=False)
    return array[()] if isinstance(variable.type, ScalarType) else array


def _shapes(builder: Builder, node: Apply) -> list[list[Any]]:
    """Those of the results, with None for each length that only running the op would tell."""
    shapes = [list(getattr(output.type, "shape", ())) for output in node.outputs]
    inputs: list[Any] = [x if builder.constant(x) is not None else placeholder(x) for x in node.inputs]
    try:
        twin = node.clone_with_new_inputs(inputs)
        inferred = twin.op.infer_shape(twin, list(map(_symbolic_shape, inputs)))
    except AttributeError, NotImplementedError, ShapeError:
        return shapes
    lengths = [pt.as_tensor(length).astype("int64") for shape in inferred for length in shape or ()]
    if not set(twin.outputs).isdisjoint(ancestors(lengths)):
        return shapes
    values = iter(builder.inline(inputs, lengths, list(map(builder.value, node.inputs))))
    return [
        [found.item() if isinstance(found, np.ndarray) else static for static, found in zip(own, values, strict=False)]
        for own in shapes
    ]


def _symbolic_shape(x: Any) -> tuple[Any, ...] | None:
    """Static lengths are constants, by which `infer_shape` tells the axes that broadcast."""
    if not isinstance(x.type, DenseTensorType):
        return None
    return tuple(x.shape[axis] if n is None else pt.constant(n, dtype="int64") for axis, n in enumerate(x.type.shape))
