"""Which nodes a region can hold, and why it cannot hold the others."""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.basic import Alloc, Join, Split
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import All, Max, Min, Prod, Sum
from pytensor.tensor.math import Any as AnyOf
from pytensor.tensor.shape import Reshape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    unflatten_index_variables,
)
from pytensor.tensor.type import DenseTensorType, discrete_dtypes, float_dtypes

from ofg.backends.loops.ir.op_traits import dtypes_of, has_hidden_state, has_vector_form
from ofg.backends.loops.ir.plan import Combine
from ofg.backends.loops.ir.tuning import Tuning
from ofg.gradients.rewriting import inc_views
from ofg.gradients.rewriting.inc_views import IncViews, Index, Scatter, operands_by_write
from ofg.graph.rebuilding import core_op, dtype_of

REDUCTIONS: dict[type, Combine] = {Sum: "add", Prod: "multiply", Max: "max", Min: "min", AnyOf: "max", All: "min"}
_VIEWS = (DimShuffle, Subtensor, Split, Alloc, SpecifyShape, Shape_i)
LOOKUPS = (AdvancedSubtensor, AdvancedIncSubtensor)
WRITES = (IncSubtensor, AdvancedIncSubtensor, IncViews)

_DTYPES = {*discrete_dtypes, "float32", "float64"}
# Each array that a kernel reads or keeps for later takes room on its stack, which must stay under 64 KB.
MAX_LIVE = 200


def is_view(node: Apply) -> bool:
    """A view touches no element. Each region that needs one has its own copy, and none is a region's result."""
    return isinstance(node.op, _VIEWS) or (isinstance(node.op, Reshape) and node.inputs[0].type.ndim == 1)


def is_literal(variable: Variable) -> bool:
    """Whether it is a constant with one value throughout, which a loop need not load."""
    if not isinstance(variable, Constant) or is_uniform(variable):
        return isinstance(variable, Constant)
    bits = variable.data.view(f"u{variable.data.itemsize}")
    return bits.size > 0 and bool((bits == bits.flat[0]).all())


def is_uniform(variable: Variable) -> bool:
    return all(getattr(variable.type, "broadcastable", ()))


def n_live(variables: Iterable[Variable]) -> float:
    """How much these count toward `MAX_LIVE`: half for a single number, and more for the strides of a third axis."""
    return sum(max(getattr(v.type, "ndim", 0) / 2, 0.5 if is_uniform(v) else 1) for v in variables)


def refusal(node: Apply, tuning: Tuning) -> str | None:
    """Why no region can hold this node, whatever is around it."""
    if (rule := _RULES.get(type(node.op))) is None:
        return "it is not elementwise work, a reduction, a join or an indexing"
    if node.op.destroy_map:
        return "it works in place"
    if n_live([*node.inputs, *node.outputs]) > MAX_LIVE:
        return "it has too many inputs or outputs for one loop"
    if has_hidden_state(core_op(node)):
        return "its scalar op has settings that `==` ignores"
    numbers = number_inputs(node)
    if any(dtype_of(variable) == "uint64" and not isinstance(variable, Constant) for variable in numbers):
        return "an index is a uint64"
    for variable in [*node.inputs, *node.outputs]:
        if variable not in numbers and not (
            isinstance(variable.type, DenseTensorType) and dtype_of(variable) in _DTYPES
        ):
            return f"loops do not hold {dtype_of(variable) or variable.type}"
    reason = rule(node)
    if not reason and isinstance(node.op, Reshape) and not is_view(node):
        return "it flattens a large array" if prod(node.inputs[0].type.shape) > tuning.max_flattened else None
    return reason


def number_inputs(node: Apply) -> Sequence[Variable]:
    """The inputs that are lengths or positions, which must be known before any loop starts."""
    op, inputs = node.op, node.inputs
    if isinstance(op, IncViews):
        writes = operands_by_write(op.paths, inputs[1:])
        return [v for _, views in writes for view, operands in views if isinstance(view, Index) for v in operands]
    if isinstance(op, LOOKUPS):
        slices = [entry for entry in index_entries(node) if isinstance(entry, slice)]
        return [part for entry in slices for part in (entry.start, entry.stop, entry.step) if part is not None]
    return inputs[1:] if isinstance(op, (*_VIEWS, Reshape)) else inputs[2:] if isinstance(op, IncSubtensor) else ()


def index_entries(node: Apply) -> Sequence[Any]:
    return unflatten_index_variables(node.inputs[1 + isinstance(node.op, WRITES) :], node.op.idx_list)


def _elementwise(node: Apply) -> str | None:
    if len(node.outputs) > 1 and not has_vector_form(node.op.scalar_op, *dtypes_of(node)):
        return "it has several outputs and no vector form"
    return None


def _reduction(node: Apply) -> str | None:
    dtypes = [node.inputs[0].type.dtype, accumulator_of(node), node.outputs[0].type.dtype]
    if dtypes[1] not in _DTYPES or (dtypes[1] == "bool" and isinstance(node.op, Sum | Prod)):
        return f"it accumulates in {dtypes[1]}"
    truncates = dtypes[1] != "bool" and dtypes[0] in float_dtypes and dtypes[1] not in float_dtypes
    return "it truncates its terms" if truncates else None


def accumulator_of(node: Apply) -> str:
    return str(node.op.acc_dtype if isinstance(node.op, Sum | Prod) else node.outputs[0].type.dtype)


def _reshape(node: Apply) -> str | None:
    shapes = node.inputs[0].type.shape, node.outputs[0].type.shape
    if None in shapes[0] + shapes[1] or 1 not in map(len, shapes) or prod(shapes[0]) != prod(shapes[1]):
        return "it does not reshape to or from a vector of static length"
    return None


def _slices(entries: Sequence[Any]) -> str | None:
    steps = [entry.step for entry in entries if isinstance(entry, slice) and entry.step is not None]
    if all(isinstance(step, Constant) and 0 < abs(int(step.data)) < 2**31 for step in steps):
        return None
    return "the step of a slice is not a small constant"


def _index_arrays(entries: Sequence[Any]) -> str | None:
    indices = [entry for entry in entries if not isinstance(entry, slice)]
    if any(dtype_of(index) == "bool" for index in indices):
        return "the length of a masked selection depends on the data"
    if all(map(is_uniform, indices)):
        return "it looks up a single position"
    return _slices(entries)


def _write(node: Apply) -> str | None:
    op, (base, value, *_) = node.op, node.inputs
    if value.type.dtype != base.type.dtype or base.type.dtype == "bool":
        return "it converts what it writes"
    if isinstance(op, IncSubtensor):
        return _slices(index_entries(node))
    if op.set_instead_of_inc or op.ignore_duplicates:
        return "only the last of a repeated index may land"
    return _index_arrays(index_entries(node))


def _view_writes(node: Apply) -> str | None:
    for _, views in operands_by_write(node.op.paths, node.inputs[1:]):
        for view, operands in views:
            if isinstance(view, inc_views.Reshape):
                return "it writes through a reshape"
            if isinstance(view, Scatter) and (reason := _index_arrays(operands)):
                return reason
            if isinstance(view, Index) and (reason := _slices(unflatten_index_variables(operands, view.idx_list))):
                return reason
    return None


_RULES: dict[type, Callable[[Apply], str | None]] = {
    **dict.fromkeys([*_VIEWS, Join], lambda node: None),
    **dict.fromkeys(REDUCTIONS, _reduction),
    Elemwise: _elementwise,
    Reshape: _reshape,
    Subtensor: lambda node: _slices(index_entries(node)),
    AdvancedSubtensor: lambda node: _index_arrays(index_entries(node)),
    IncSubtensor: _write,
    AdvancedIncSubtensor: _write,
    IncViews: _view_writes,
}
