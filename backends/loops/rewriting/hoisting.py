"""Move work that does not depend on a scan's state out of its step, where it runs on all steps at once.

PyTensor does so for elementwise ops of the sequences. This adds products, reductions, slices and lookups, and so the
elementwise work that follows them. It also takes back an outer sum or product, which would keep a matrix for each step.
"""

from dataclasses import replace
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.basic import ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from ofg import compat
from ofg.backends.loops.ir.op_traits import CHEAP, ELEMENTARY
from ofg.backends.loops.lowering.fusible import REDUCTIONS
from ofg.backends.loops.rewriting.batched_scans import with_step
from ofg.graph.rebuilding import copy_node, core_op, placeholder, rebuild_node, substitute


def _rank(variable: Any) -> int:
    return variable.type.broadcastable.count(False)


def _on_all_steps(node: Apply, inputs: list[Any], varies: list[bool]) -> list[Any] | None:
    """The node's outputs with a leading axis of steps, which the inputs that vary have already."""
    op = node.op
    if isinstance(op, Dot) and not all(varies):
        left, right = inputs
        if varies[0] and node.inputs[0].type.broadcastable[0]:
            return [pt.expand_dims(Dot()(left.squeeze(1), right), 1)]
        if varies[1] and node.inputs[1].type.broadcastable[1]:
            return [pt.expand_dims(Dot()(right.squeeze(2), left.T), 2)]
    elif isinstance(op, ScalarFromTensor):
        return inputs
    elif isinstance(op, AdvancedSubtensor | Subtensor) and op.idx_list == (0,) and varies == [False, True]:
        return [inputs[0][inputs[1]]]
    elif isinstance(op, Elemwise | DimShuffle | Subtensor) or type(op) in REDUCTIONS:
        # A matrix for each step would cost more in memory than it saves.
        if _rank(node.outputs[0]) <= 1 and not (isinstance(op, Subtensor) and any(varies[1:])):
            batched = compat.vectorize_node(op, node, *inputs)
            return list(batched.outputs if isinstance(batched, Apply) else batched)
    return None


def take_back_outer_products(node: Apply, step: FunctionGraph) -> tuple[Apply, FunctionGraph]:
    """A scan that does the same as this node would with this step, and its own step."""
    op: Any = node.op
    rows, fixed, computed = dict[Variable, Variable](), dict[Variable, Variable](), dict[Variable, Variable]()

    def inside(outer: Any) -> Variable:
        if outer.type.broadcastable[0]:
            fixed[inner := outer[0].type()] = outer[0]
        else:
            rows[inner := outer[0].type()] = outer
        return inner

    for inner, outer in zip(op.inner_seqs(step.inputs), op.outer_seqs(node.inputs), strict=True):
        source = outer.owner
        is_plain = isinstance(outer.owner_op, Elemwise) and type(core_op(source)) in CHEAP
        if (
            is_plain
            and all(_rank(v) < _rank(outer) or v.type.broadcastable[0] for v in source.inputs)
            and _rank(outer) > 2
        ):
            computed[inner] = inner.type.filter_variable(source.op(*map(inside, source.inputs)))
        else:
            rows[inner] = outer
    if not computed:
        return node, step
    inputs, outputs = [*rows, *step.inputs[op.info.n_seqs :], *fixed], substitute(step.outputs, computed)
    info = replace(op.info, n_seqs=len(rows), n_non_seqs=op.info.n_non_seqs + len(fixed))
    given = [node.inputs[0], *rows.values(), *node.inputs[1 + op.info.n_seqs :], *fixed.values()]
    return rebuild_node(node, given, with_step(op, inputs, outputs, info))[0].owner, FunctionGraph(inputs, outputs)


def hoist_sequence_work(node: Apply, step: FunctionGraph) -> tuple[list[Any], Any]:
    """The inputs and the op of a scan that does the same as this node would with this step."""
    op: Any = node.op
    sequences, n = op.inner_seqs(step.inputs), node.inputs[0]
    fixed = dict(zip(op.inner_non_seqs(step.inputs), op.outer_non_seqs(node.inputs), strict=True))
    stacked = {inner: outer[:n] for inner, outer in zip(sequences, op.outer_seqs(node.inputs), strict=True)}
    # After `until`, the steps that were never to run would cost time, and might raise.
    for inner in () if op.info.as_while else step.toposort():
        if all(v in fixed or v in stacked or isinstance(v, Constant) for v in inner.inputs):
            inputs, varies = (
                [stacked.get(v, fixed.get(v, v)) for v in inner.inputs],
                [v in stacked for v in inner.inputs],
            )
            if not any(varies):
                fixed |= zip(inner.outputs, copy_node(inner, inputs), strict=True)
            elif outputs := _on_all_steps(inner, inputs, varies):
                stacked |= zip(inner.outputs, outputs, strict=True)

    def pays(variable: Variable) -> bool:
        """A step gets plain arithmetic done while it waits for its state."""
        work = [v.owner for v in ancestors([variable]) if v.owner and v in stacked]
        return any(isinstance(n.op, Dot) or type(core_op(n)) in ELEMENTARY for n in work)

    kept = (inner for inner in step.apply_nodes if inner.outputs[0] not in stacked)
    needed = {*step.outputs, *(variable for inner in kept for variable in inner.inputs)}
    moved = {variable: placeholder(variable) for variable in stacked if variable in needed and pays(variable)}
    if not moved:
        return node.inputs, compat.with_inner_graph(op, step)
    outputs = substitute(step.outputs, moved)
    used = {*outputs, *(variable for inner in toposort(outputs) for variable in inner.inputs)}
    rows = {inner: outer for inner, outer in zip(sequences, op.outer_seqs(node.inputs), strict=True) if inner in used}
    rows |= {row: pt.specify_shape(stacked[v], (None, *v.type.shape)) for v, row in moved.items() if row in used}
    scan = with_step(op, [*rows, *step.inputs[len(sequences) :]], outputs, replace(op.info, n_seqs=len(rows)))
    return [n, *rows.values(), *node.inputs[1 + len(sequences) :]], scan
