"""Small operations on PyTensor graphs that the rest of the core shares."""

import functools
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from hashlib import blake2b
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import pytensor
from pytensor.compile.builders import OpFromGraph as StockOpFromGraph
from pytensor.compile.builders import SymbolicOp
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.basic import Second
from pytensor.tensor.basic import Alloc
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.type import DenseTensorType, TensorType, discrete_dtypes

type Remake = Callable[[Apply, list[Variable]], Sequence[Variable]]

_PACKAGE = Path(__file__).parents[1]
# In a checkout without symlinks, the library's ops are imported from beside the package.
_LIBRARY_FOLDERS = (Path(pytensor.__file__).parent, _PACKAGE, _PACKAGE.with_name("gradients"))


def dtype_of(variable: Variable) -> str | None:
    return getattr(variable.type, "dtype", None)


def is_sparse(variable: Variable) -> bool:
    return isinstance(variable.type, TensorType) and not isinstance(variable.type, DenseTensorType)


def core_op(node: Apply) -> Any:
    """The op that the node applies to each element or block, or else its own."""
    if isinstance(node.op, Elemwise):
        return node.op.scalar_op
    return node.op.core_op if isinstance(node.op, Blockwise) else node.op


def is_stock(op: Any) -> bool:
    return type(op).__module__.startswith("pytensor.")


def brief(op: Any) -> str:
    """The op's name for a message. Some ops print their whole inner graph."""
    text = str(op).strip()
    return text if len(text) <= 40 and "\n" not in text else re.split(r"[{(\n]", text)[0][:60]


def is_elementwise_op(op: Any) -> bool:
    if isinstance(op, StockOpFromGraph):
        nodes = op.body.nodes if hasattr(op, "body") else op.fgraph.apply_nodes
        return all(map(is_elementwise_op, {node.op for node in nodes}))
    return isinstance(op, Elemwise | ViewOp | CheckAndRaise) or (
        isinstance(op, DimShuffle) and bool(op.is_left_expand_dims)
    )


def op_key(op: Any) -> Hashable:
    """Tells ops apart by their derivatives too. `grad_clip` and `grad_scale` leave their settings out of `==`."""
    return (op, repr(vars(op))) if isinstance(op, ViewOp) else op


def placeholder(variable: Variable) -> Variable:
    """A new root of the same type. Unlike `variable.type()`, this records no stack trace."""
    return variable.type.variable_type(variable.type, None)


def term_dtype(primal: Variable) -> str | None:
    """The dtype of a tangent or cotangent of `primal`."""
    dtype = dtype_of(primal)
    return pytensor.config.floatX if dtype in discrete_dtypes else dtype


def term_placeholder(primal: Variable) -> Variable:
    dtype = term_dtype(primal)
    return placeholder(primal) if dtype == dtype_of(primal) else primal.type.clone(dtype=dtype)()


def cast_term(term: Any, primal: Variable) -> Variable:
    dtype = term_dtype(primal)
    return term if dtype_of(term) in (None, dtype) else term.astype(dtype)


def zero_term(primal: Any) -> Any:
    return cast_term(primal.zeros_like(), primal)


def fill_value(variable: Variable) -> Any:
    """The constant's data, if the variable is spelled as a broadcast constant, and otherwise None."""
    while (node := variable.owner) is not None:
        if (kind := type(core_op(node))) is Second:
            variable = node.inputs[1]
        elif kind is DimShuffle or kind is Alloc:
            variable = node.inputs[0]
        else:
            return None
    data = getattr(variable, "data", None) if isinstance(variable, Constant) else None
    return data if isinstance(data, np.ndarray | np.number) else None


def is_zeros(variable: Variable, or_negative: bool = True) -> bool:
    """Whether the variable is spelled as a broadcast constant zero. -0.0 counts unless `or_negative` is false."""
    data = fill_value(variable)
    return data is not None and not data.any() and (or_negative or not has_negative_zero(data))


def has_negative_zero(data: Any) -> bool:
    return data.dtype.kind == "f" and bool(np.signbit(data[data == 0]).any())


def shapes_conflict(first: Sequence[int | None], second: Sequence[int | None]) -> bool:
    return len(first) != len(second) or any(len({a, b} - {None}) > 1 for a, b in zip(first, second, strict=True))


def constant_of(data: np.ndarray) -> Any:
    """Unlike `pt.constant`, this does not copy."""
    type_ = TensorType(data.dtype.name, data.shape)
    return type_.constant_type(type_, data)


def constant_key(constant: Constant) -> Hashable:
    """Identify a constant by its bits. PyTensor's own signature takes -0.0 for 0.0."""
    if isinstance(constant.data, np.ndarray | np.generic):
        return constant.type, constant.data.shape, blake2b(constant.data.tobytes()).digest()
    return constant.signature()


def copy_node(node: Apply, inputs: list[Variable]) -> list[Variable]:
    """Apply the node's op to other inputs, inferring types anew only if theirs differ."""
    for old, new in zip(node.inputs, inputs, strict=True):
        if old.type is not new.type and old.type != new.type:
            return rebuild_node(node, inputs)
    outputs = Apply(node.op, inputs, [placeholder(output) for output in node.outputs]).outputs
    return _with_source_lines(outputs, node)


def rebuild_node(node: Apply, inputs: list[Variable], op: Any = None) -> list[Variable]:
    """Apply `op`, by default the node's own, to other inputs and infer the output types anew."""
    op = node.op if op is None else op
    # Only calling a SymbolicOp, such as softmax, makes it follow the types of its arguments.
    outputs = op(*inputs, return_list=True) if isinstance(op, SymbolicOp) else op.make_node(*inputs).outputs
    return _with_source_lines(cast(list[Variable], outputs), node)


def _with_source_lines(outputs: list[Variable], original: Apply) -> list[Variable]:
    for old, new in zip(original.outputs, outputs, strict=True):
        vars(new.tag).update(vars(old.tag))
    return outputs


def replay(
    nodes: Iterable[Apply],
    outputs: Sequence[Variable],
    replacements: Mapping[Variable, Variable],
    remake: Remake = copy_node,
) -> list[Variable]:
    """Remake each of the sorted `nodes` on replaced inputs, and return what `outputs` became."""
    new = dict(replacements)
    for node in nodes:
        remade = remake(node, [new.get(variable, variable) for variable in node.inputs])
        for old, variable in zip(node.outputs, remade, strict=True):
            new.setdefault(old, variable)
    return [new.get(output, output) for output in outputs]


def copy_if_changed(node: Apply, inputs: list[Variable]) -> list[Variable]:
    return node.outputs if inputs == list(node.inputs) else copy_node(node, inputs)


def substitute(
    outputs: Sequence[Variable], replacements: Mapping[Variable, Variable], stop: Iterable[Variable] = ()
) -> list[Variable]:
    """Replace variables, sharing every unaffected node and looking no further up than `stop`."""
    return replay(toposort(outputs, [*replacements, *stop]), outputs, replacements, copy_if_changed)


def merged_into(outputs: Sequence[Variable], originals: Sequence[Variable]) -> list[Variable]:
    """The outputs, using the nodes below `originals` wherever they would compute the same again."""

    def key(node: Apply, inputs: Sequence[Variable]) -> Hashable:
        return op_key(node.op), *(constant_key(v) if isinstance(v, Constant) else v for v in inputs)

    known = {key(node, node.inputs): node.outputs for node in toposort(originals)}
    return replay(
        toposort(outputs, [variable for own in known.values() for variable in own]),
        outputs,
        {},
        lambda node, inputs: known.get(key(node, inputs)) or copy_if_changed(node, inputs),
    )


def replace_outputs(fgraph: FunctionGraph, outputs: Sequence[Variable], reason: str) -> None:
    """Swap in a rebuilt graph. Replacing node by node is quadratic, as each replacement walks it all."""
    for position, output in enumerate(outputs):
        if output is fgraph.outputs[position]:
            continue
        output = fgraph.outputs[position].type.filter_variable(output)
        fgraph.change_node_input(*fgraph.get_output_client(position), output, reason=reason)


def captured_variables(
    inputs: Sequence[Variable], outputs: Sequence[Variable], is_own: Callable[[Apply], bool] = lambda _: False
) -> list[Variable]:
    """The variables that `outputs` take from outside: not constant, nor computed from `inputs` or by an own node."""
    nodes = list(toposort(outputs, inputs))
    inside, constant = set(inputs), set[Variable]()

    def is_constant(variable: Variable) -> bool:
        return variable in constant or isinstance(variable, Constant)

    for node in nodes:
        if inside.isdisjoint(node.inputs) and all(map(is_constant, node.inputs)):
            constant.update(node.outputs)
        elif not inside.isdisjoint(node.inputs) or is_own(node):
            inside.update(node.outputs)
    used = [variable for node in nodes if node.outputs[0] in inside for variable in node.inputs]
    return list(dict.fromkeys(v for v in [*used, *outputs] if v not in inside and not is_constant(v)))


def source_line(variable: Variable) -> str | None:
    """Where the user's code made this variable, as `file:line`."""
    return next(source_lines(variable), None)


def source_lines(variable: Variable) -> Iterator[str]:
    """A rewrite leaves those of all the variables that it merged."""
    for stack in getattr(variable.tag, "trace", ()):
        yield from islice((f"{file}:{line}" for file, line, *_ in reversed(stack) if not _is_library(file)), 1)


@functools.cache
def _is_library(filename: str) -> bool:
    is_python_s = Path(filename).parent == Path(functools.__file__).parent  # such as `singledispatch`
    # Torch's frames lie between a user's call of a `to_torch` function and its trace.
    torch = list(map(Path, sys.modules["torch"].__path__)) if "torch" in sys.modules else []
    return is_python_s or any(Path(filename).is_relative_to(folder) for folder in [*_LIBRARY_FOLDERS, *torch])
