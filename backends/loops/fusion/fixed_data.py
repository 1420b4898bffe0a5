"""Plan a region for the present contents of its shared data, as if those had been constants."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, AllocEmpty
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from ofg.backends.loops.fusion.preparation import arrange_work
from ofg.backends.loops.fusion.region import Region
from ofg.backends.loops.ir.op_traits import CHEAP, WITH_GRAPH
from ofg.backends.loops.ir.plan import Assumptions, Plan
from ofg.backends.loops.ir.tuning import Tuning
from ofg.backends.loops.lowering.fusible import inner_graphs, is_view
from ofg.backends.loops.planning.planner import plan_region
from ofg.backends.loops.rewriting.literals import simplify
from ofg.backends.loops.rewriting.rows import by_contents, by_selections, choose
from ofg.graph.body import Body
from ofg.graph.rebuilding import constant_of, copy_node, core_op, placeholder, rebuild_node
from ofg.sealed import sealed_arrays

_MAX_FOLDED = 2**22  # elements, of a result that is larger than its operands
_MAX_SLOW = 2**17  # elements, of one that PyTensor computes in a Python loop


class Prepared(NamedTuple):
    plan: Plan
    fixed: Sequence[int]  # the arguments whose contents it assumes. Of the other data it assumes only the shapes.
    sealed: Mapping[int, np.ndarray]  # the owners of those that cannot change


class _WouldRaise(Exception):
    """The general kernel says why."""


def plan_for_data(
    region: Region, tuning: Tuning, data: Mapping[int, np.ndarray], assumptions: Assumptions
) -> Prepared | None:
    """None if that would spare no work. Unless it is sealed, each fixed array costs a pass, to see if it changed."""
    eligible = {position for position, array in data.items() if _can_be_fixed(array, tuning)}
    if not any(data[position].ndim for position in eligible):
        return None
    owners = sealed_arrays()
    sealed = {i: owners[address] for i in eligible if (address := data[i].ctypes.data) in owners}
    try:
        fixed = {position for position in eligible if position in sealed or not data[position].ndim}
        if fixed != eligible:
            trial = _Folded(region.body, data, eligible, tuning)
            fixed |= trial.worked_on | _rearranged(trial, data, tuning)
        if not any(data[position].ndim for position in fixed):
            return None
        own = {i: np.copy(array) if i in fixed and i not in sealed else array for i, array in data.items()}
        graph = _Folded(region.body, own, fixed, tuning).graph
    except _WouldRaise:
        return None
    arrange_work(graph, tuning)
    return Prepared(
        plan_region(graph.inputs, graph.outputs, tuning, assumptions, in_c_order=True), sorted(fixed), sealed
    )


def _can_be_fixed(array: np.ndarray, tuning: Tuning) -> bool:
    """A single integer is usually a length. Other small arrays are usually parameters, which change."""
    return array.flags.forc and array.size >= tuning.min_fixed if array.ndim else array.dtype.kind == "i"


def _rearranged(trial: _Folded, data: Mapping[int, np.ndarray], tuning: Tuning) -> set[int]:
    """The arrays whose rows are worth moving, which they are not if they are wide and would only be sorted."""
    found = set[int]()
    for space, layout in (pair for way in (by_selections, by_contents) for pair in choose(trial.graph, way, tuning)):
        own = {i for i in data if any(np.may_share_memory(data[i], source.data) for source, _ in space.sources)}
        if layout.counts is not None or sum(data[i].nbytes for i in own) <= tuning.max_verified_row * space.n_rows:
            found |= own
    return found


class _Folded:
    """The body with the data's shapes, and with whatever depends only on the fixed data worked out."""

    def __init__(self, body: Body, data: Mapping[int, np.ndarray], fixed: set[int], tuning: Tuning) -> None:
        self._tuning = tuning
        self._values = dict[Variable, Any]()
        self._roots = dict[Variable, frozenset[int]]()  # the fixed arguments that each value comes from
        self.worked_on = set[int]()
        live = data.keys() - fixed
        inputs = [_shaped(v, data[i].shape) if i in live else placeholder(v) for i, v in enumerate(body.inputs)]
        given = [constant_of(data[i]) if i in fixed else variable for i, variable in enumerate(inputs)]
        self._roots |= {given[position]: frozenset([position]) for position in fixed}
        self.graph = FunctionGraph(inputs, body.bind(given, self._remake), clone=False)
        simplify(self.graph)

    def _value(self, variable: Variable) -> Any:
        return variable.data if isinstance(variable, Constant) else self._values[variable]

    def _is_known(self, variable: Variable) -> bool:
        return isinstance(variable, Constant) or variable in self._values

    def _remake(self, node: Apply, inputs: list[Any]) -> list[Any]:
        op = node.op
        if isinstance(op, Shape | Shape_i):
            shape = np.array(inputs[0].type.shape)[getattr(op, "i", ...)]
            if None not in np.ravel(shape):
                return [constant_of(np.asarray(shape, "int64"))]
        if isinstance(op, CheckAndRaise) and all(self._is_known(v) and self._value(v) for v in inputs[1:]):
            return inputs[:1]
        try:
            # A length that has become a constant has the same type as before, but gives a static shape.
            outputs = (copy_node if inner_graphs(node) else rebuild_node)(node, inputs)
            if _newly_broadcasts(node, outputs[0].owner):
                raise ValueError
            if all(map(self._is_known, inputs)) and _is_worth_folding(outputs[0].owner):
                return self._fold(outputs[0].owner)
        except Exception as error:  # of any kind, as the user's assertions choose theirs
            raise _WouldRaise from error
        has_shape = isinstance(op, SpecifyShape | Reshape) and all(map(self._is_known, inputs[1:]))
        is_same = has_shape and None not in inputs[0].type.shape and outputs[0].type == inputs[0].type
        return inputs[:1] if is_same else outputs

    def _fold(self, node: Apply) -> list[Any]:
        cells: list[Any] = [[None] for _ in node.outputs]
        with np.errstate(all="ignore"):
            node.op.perform(node, list(map(self._value, node.inputs)), cells)
        roots = frozenset[int]().union(*(self._roots.get(variable, ()) for variable in node.inputs))
        # A product with a vector takes one pass over its matrix, as checking that would.
        is_free = is_view(node) or (isinstance(node.op, Dot) and 1 in node.outputs[0].type.shape)
        is_work = not is_free and max(map(_size, node.inputs), default=0) >= self._tuning.min_fixed
        self.worked_on |= roots if is_work else set()
        outputs = []
        for output, (value,) in zip(node.outputs, cells, strict=True):
            if isinstance(node.op, Alloc):  # which a kernel need not store
                self._values[output] = value
            elif hasattr(output.type, "shape"):
                output = constant_of(np.asarray(value, output.type.dtype))
            else:
                output = output.type.make_constant(value)
            self._roots[output] = roots
            outputs.append(output)
        return outputs


def _shaped(variable: Any, shape: Sequence[int]) -> Variable:
    """A length of 1 stays unknown, or it would broadcast."""
    known = [own if length == 1 else length for own, length in zip(variable.type.shape, shape, strict=True)]
    return variable.type.clone(shape=known)()


def _newly_broadcasts(old: Apply, new: Apply) -> bool:
    """Whether an operand has turned out to have length 1 where its type did not allow for that."""
    if not isinstance(old.op, Elemwise | Alloc):
        return False
    pairs = zip(old.inputs, new.inputs[: 1 if isinstance(old.op, Alloc) else None], strict=False)
    shapes = ((v.type.shape[::-1] for v in (*pair, new.outputs[0])) for pair in pairs)
    return any(before != 1 == after != length for own in shapes for before, after, length in zip(*own, strict=False))


def _is_worth_folding(node: Apply) -> bool:
    """Not if it would loop in Python, or make a large array that a kernel would not."""
    op = core_op(node)
    has_ufunc = not isinstance(node.op, Elemwise) or hasattr(op, "nfunc_spec") or type(op) in CHEAP
    is_slow = type(op) in WITH_GRAPH or (not has_ufunc and _size(node.outputs[0]) > _MAX_SLOW)
    largest = max([_MAX_FOLDED, *map(_size, node.inputs)])
    return not (is_slow or inner_graphs(node) or isinstance(op, AllocEmpty)) and _size(node.outputs[0]) <= 4 * largest


def _size(variable: Variable) -> int:
    return prod(length or 1 for length in getattr(variable.type, "shape", ()))
