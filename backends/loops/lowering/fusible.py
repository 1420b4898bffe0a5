"""Which nodes a region can hold, and why it cannot hold the others."""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any

import pytensor.scalar as ps
from pytensor.compile.ops import DeepCopyOp, ViewOp
from pytensor.conditional.op import IfElse, LazyIfElse
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import ScalarOp, ScalarType
from pytensor.scan.op import Scan
from pytensor.tensor.basic import (
    Alloc,
    AllocDiag,
    AllocEmpty,
    ARange,
    ExtractDiag,
    Eye,
    Join,
    MakeVector,
    Nonzero,
    ScalarFromTensor,
    Split,
    TensorFromScalar,
)
from pytensor.tensor.blas import BatchedDot
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.decomposition.lu import LUFactor, PivotToPermutations
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.linalg.summary import Det, SLogDet
from pytensor.tensor.math import All, Argmax, Dot, Max, Min, Prod, Sum
from pytensor.tensor.math import Any as AnyOf
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    unflatten_index_variables,
)
from pytensor.tensor.type import DenseTensorType, discrete_dtypes, float_dtypes
from pytensor.tensor.type_other import NoneTypeT

from ofg import compat
from ofg.autodiff.checkpoints import After
from ofg.backends.loops.ir.op_traits import dtypes_of, has_hidden_state, has_vector_form
from ofg.backends.loops.ir.plan import Combine
from ofg.gradients.rewriting.inc_views import IncViews, Scatter, operands_by_write
from ofg.graph.rebuilding import core_op, dtype_of

REDUCTIONS: dict[type, Combine] = {Sum: "add", Prod: "multiply", Max: "max", Min: "min", AnyOf: "max", All: "min"}
_SHAPED = (Subtensor, Split, Alloc, SpecifyShape, Reshape)  # the views whose other inputs are numbers
_VIEWS = (*_SHAPED, DimShuffle, ExtractDiag, Shape, Shape_i, ScalarFromTensor, TensorFromScalar, ViewOp)
LOOKUPS = (AdvancedSubtensor, AdvancedIncSubtensor)
WRITES = (IncSubtensor, AdvancedIncSubtensor, IncViews)
_FAMILIES = (ScalarOp, CheckAndRaise, compat.FinalizedOpFromGraph)  # whose subclasses are read alike

_DTYPES = {*discrete_dtypes, "float32", "float64"}
# Each array that a kernel reads or keeps for later takes room on its stack, which must stay under 64 KB.
MAX_LIVE = 200
FOLDS = (ps.Add, ps.Mul)  # which may have any number of operands, and are taken a few at a time
MAX_CALL = 5000  # operands
MAX_NUMBERS = 8  # elements of an integer array that may be a shape, and so is computed as separate integers


def kind_of(op: Any) -> type:
    """The class by which an op is known. A subclass of any other may compute something else."""
    return next((family for family in _FAMILIES if isinstance(op, family)), type(op))


def is_view(node: Apply) -> bool:
    """A view touches no element. Each region that needs one has its own copy."""
    return isinstance(node.op, _VIEWS)


def may_be_numbers(variable: Any) -> bool:
    shape = getattr(variable.type, "shape", ())
    return dtype_of(variable) in discrete_dtypes and None not in shape and prod(shape) <= MAX_NUMBERS


def inner_graphs(node: Apply) -> list[Any]:
    """Those that a kernel would run for this node."""
    if isinstance(op := core_op(node), LazyIfElse):
        return [op.true_branch.fgraph, op.false_branch.fgraph]
    return [op.fgraph] if kind_of(op) in (Scan, compat.FinalizedOpFromGraph) else []


def is_literal(variable: Variable) -> bool:
    """Whether it is a constant with one value throughout, which a loop need not load."""
    if not isinstance(variable, Constant) or is_uniform(variable):
        return isinstance(variable, Constant)
    bits = variable.data.view(f"u{variable.data.itemsize}")
    return bits.size > 0 and bool((bits == bits.flat[0]).all())


def is_uniform(variable: Variable) -> bool:
    return all(getattr(variable.type, "broadcastable", ()))


def rank_of(variable: Any) -> int:
    """Without the axes that broadcast."""
    return int(variable.type.broadcastable.count(False))


def live_weight(shape: Sequence[Any]) -> float:
    """How much an array counts toward `MAX_LIVE`: half for a single number, and more for a third axis."""
    return max(len(shape) / 2, 0.5 if all(length == 1 for length in shape) else 1)


def expanded_size(nodes: Iterable[Apply]) -> int:
    """In operands, with each inner graph written out wherever it is used."""
    sizes: dict[Any, int] = {}

    def size(node: Apply) -> int:
        for graph in (graph for graph in inner_graphs(node) if graph not in sizes):
            sizes[graph] = sum(map(size, graph.apply_nodes))
        return len(node.inputs) + sum(map(sizes.__getitem__, inner_graphs(node)))

    return sum(map(size, nodes))


def refusal(node: Apply) -> str | None:
    """Why no region can hold this node, whatever is around it."""
    if (rule := _RULES.get(kind_of(node.op))) is None:
        return "no kernel has a form for it"
    is_one_step = isinstance(node.op, Elemwise) and type(node.op.scalar_op) not in FOLDS
    if is_one_step and sum(live_weight(v.type.shape) for v in [*node.inputs, *node.outputs]) > MAX_LIVE:
        return "it has too many inputs or outputs for one loop"
    if isinstance(node.op, compat.FinalizedOpFromGraph) and expanded_size([node]) > MAX_CALL:
        return "it is a call whose body is too large to write out at each use"
    if any(dtype_of(variable) == "uint64" and not isinstance(variable, Constant) for variable in number_inputs(node)):
        return "an index is a uint64"
    for variable in [*node.inputs, *node.outputs]:
        is_dense = isinstance(variable.type, DenseTensorType | ScalarType)
        if not isinstance(variable.type, NoneTypeT) and not (is_dense and dtype_of(variable) in _DTYPES):
            return f"loops do not hold {dtype_of(variable) if is_dense else type(variable.type).__name__}"
    for inner in (inner for graph in inner_graphs(node) for inner in graph.toposort()):
        if reason := refusal(inner):
            return f"it holds {type(core_op(inner)).__name__}, and {reason}"
    is_destructive = node.op.destroy_map and not isinstance(node.op, compat.FinalizedOpFromGraph | IncViews)
    return rule(node) or ("it works in place" if is_destructive else None)


def number_inputs(node: Apply) -> Sequence[Variable]:
    """The inputs that are lengths, positions or conditions, which must be known before the node's loops start."""
    op, inputs = node.op, node.inputs
    if isinstance(op, IncViews):
        writes = operands_by_write(op.paths, inputs[1:])
        return [v for _, path in writes for view, operands in path if not isinstance(view, Scatter) for v in operands]
    if isinstance(op, LOOKUPS):
        slices = [entry for entry in index_entries(node) if isinstance(entry, slice)]
        return [part for entry in slices for part in (entry.start, entry.stop, entry.step) if part is not None]
    if isinstance(op, Scan):
        return [inputs[0], *op.outer_nitsot(inputs)]
    if isinstance(op, IfElse | LazyIfElse):
        return inputs[:1]
    if isinstance(op, AllocEmpty | ARange | Eye):
        return inputs
    return inputs[1:] if isinstance(op, _SHAPED) else inputs[2:] if isinstance(op, IncSubtensor) else ()


def index_entries(node: Apply) -> Sequence[Any]:
    return unflatten_index_variables(node.inputs[1 + isinstance(node.op, WRITES) :], node.op.idx_list)


def _elementwise(node: Apply) -> str | None:
    if has_hidden_state(core_op(node)):
        return "its scalar op has settings that `==` ignores"
    if len(node.outputs) > 1 and not has_vector_form(core_op(node), *dtypes_of(node)):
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


def _gather(node: Apply) -> str | None:
    if any(dtype_of(index) == "bool" for index in index_entries(node) if not isinstance(index, slice)):
        return "the length of a masked selection depends on the data"
    return None


def _write(node: Apply) -> str | None:
    adds_truths = dtype_of(node.inputs[0]) == "bool" and not node.op.set_instead_of_inc
    truncates = dtype_of(node.inputs[1]) in float_dtypes and dtype_of(node.inputs[0]) not in float_dtypes
    return "it converts what it writes" if adds_truths or truncates else None


def _scatter(node: Apply) -> str | None:
    ranks = (index.type.ndim for index in index_entries(node) if not isinstance(index, slice))
    if (node.op.set_instead_of_inc or node.op.ignore_duplicates) and max(ranks) > 1:
        return "only the last of a repeated index may land, and its indices have several axes"
    return _gather(node) or _write(node)


def _on_floats(node: Apply) -> str | None:
    if getattr(node.op, "assume_a", "gen") not in ("gen", "pos", "sym", "her"):
        return f"it assumes a {node.op.assume_a} matrix"
    if isinstance(node.op, LUFactor) and len(set(node.inputs[0].type.shape) - {None}) > 1:
        return "its matrix is not square"
    return None if dtype_of(node.outputs[0]) in float_dtypes else "its factors would be integers"


def _assertion(node: Apply) -> str | None:
    return None if type(node.op).perform is CheckAndRaise.perform else "it is a check with code of its own"


_PLAIN = (
    Join,
    MakeVector,
    AllocEmpty,
    AllocDiag,
    ARange,
    Eye,
    DeepCopyOp,
    After,
    Argmax,
    CumOp,
    Dot,
    BatchedDot,
    PivotToPermutations,
    IncViews,
)
_LINEAR_ALGEBRA = (Cholesky, SolveTriangular, CholeskySolve, Solve, LUFactor, MatrixInverse, Det, SLogDet)
_RULES: dict[type, Callable[[Apply], str | None]] = {
    **dict.fromkeys([*_VIEWS, *_PLAIN, Scan, IfElse, LazyIfElse, compat.FinalizedOpFromGraph], lambda node: None),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(_LINEAR_ALGEBRA, _on_floats),
    Nonzero: lambda node: None if node.inputs[0].type.ndim == 1 else "it finds positions on several axes",
    Elemwise: _elementwise,
    ScalarOp: _elementwise,
    AdvancedSubtensor: _gather,
    IncSubtensor: _write,
    AdvancedIncSubtensor: _scatter,
    CheckAndRaise: _assertion,
    Blockwise: lambda node: refusal(compat.core_node(node)),
}
