"""Rewrites of whole scans."""

from dataclasses import replace
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise

from ofg.backends.loops.ir.op_traits import CHEAP
from ofg.backends.loops.lowering.fusible import rank_of
from ofg.graph.body import Body
from ofg.graph.ragged import raggedness
from ofg.graph.rebuilding import core_op, rebuild_node, substitute
from ofg.graph.vectorizing import BatchShape, batch_rank, vectorize_body, with_static_lengths


def _with_step(op: Any, inputs: list[Any], outputs: list[Any], info: Any = None) -> Scan:
    return Scan(inputs, outputs, info or op.info, mode=op.mode, truncate_gradient=op.truncate_gradient, name=op.name)


def merge_batches(fgraph: FunctionGraph) -> None:
    dfs_rewriter(_merge_batch).rewrite(fgraph)


@node_rewriter([Blockwise])
def _merge_batch(fgraph: FunctionGraph, node: Any) -> list[Variable] | None:
    """Turn a batch of independent scans into one scan over batches, whose step then runs across the lanes."""
    if not isinstance(core_op(node), Scan):
        return None
    op, rank = core_op(node), node.op.batch_ndim(node)
    given: list[Any] = node.inputs
    is_shared = [all(variable.type.broadcastable[:rank]) for variable in given]
    if op.info.as_while or not all([is_shared[0], *op.outer_nitsot(is_shared)]):  # they would stop apart
        return None
    batch_axes, cores = tuple(range(rank)), [pt.tensor(dtype=v.dtype, shape=v.type.shape[rank:]) for v in given]
    batch = BatchShape(given, cores)
    n_sequences, n_traces = op.info.n_seqs, len(op.info.tap_array)

    def outer(position: int) -> Any:
        is_state = n_sequences < position <= n_sequences + n_traces + op.info.n_untraced_sit_sot
        if is_shared[position] and not is_state:
            return given[position].squeeze(batch_axes)
        variable = batch.spread(given[position], cores[position]) if is_state else given[position]
        return pt.moveaxis(variable, rank, 0) if position <= n_sequences + n_traces else variable

    # The step may know lengths that the batches' types have lost.
    n_taps = [len(taps) for taps in op.info.tap_array]
    first_taps = [n_sequences + sum(n_taps[:trace]) for trace in range(n_traces)]
    known = [variable.type.shape for variable in op.fgraph.inputs]
    shapes = [(), *known[:n_sequences], *(known[i] for i in first_taps), *op.inner_untraced_sit_sot(known)]
    shapes += [*[()] * op.info.n_nit_sot, *op.inner_non_seqs(known)]
    inputs = [with_static_lengths(outer(position), shape) for position, shape in enumerate(shapes)]
    buffers = inputs[1 + n_sequences : 1 + n_sequences + n_traces]
    rows = [*op.outer_seqs(inputs), *(b for b, taps in zip(buffers, op.info.tap_array, strict=True) for _ in taps)]
    whole = [*op.outer_untraced_sit_sot(inputs), *op.outer_non_seqs(inputs)]
    inner = [*(pt.tensor(dtype=v.dtype, shape=v.type.shape[1:]) for v in rows), *(v.type() for v in whole)]
    step = op.fgraph.unfreeze()
    body = Body(step.inputs, step.outputs)
    if raggedness(body, [batch_rank(*pair) > 0 for pair in zip(inner, body.inputs, strict=True)]).needs_loop:
        return None
    spread = BatchShape(inner, body.inputs).spread
    outputs = list(map(spread, vectorize_body(body, inner), body.outputs, strict=True))
    n_stacked = n_traces + op.info.n_nit_sot
    results: list[Any] = rebuild_node(node, inputs, _with_step(op, inner, outputs))
    return [pt.moveaxis(result, 0, rank) if i < n_stacked else result for i, result in enumerate(results)]


def take_back_outer_products(node: Apply, step: FunctionGraph) -> tuple[Apply, FunctionGraph]:
    """PyTensor moves an outer sum or product out of a step, which takes a matrix of memory for each step.

    Gives a scan that does the same as this node would with this step, and its own step.
    """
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
            and all(rank_of(v) < rank_of(outer) or v.type.broadcastable[0] for v in source.inputs)
            and rank_of(outer) > 2
        ):
            computed[inner] = inner.type.filter_variable(source.op(*map(inside, source.inputs)))
        else:
            rows[inner] = outer
    if not computed:
        return node, step
    inputs, outputs = [*rows, *step.inputs[op.info.n_seqs :], *fixed], substitute(step.outputs, computed)
    info = replace(op.info, n_seqs=len(rows), n_non_seqs=op.info.n_non_seqs + len(fixed))
    given = [node.inputs[0], *rows.values(), *node.inputs[1 + op.info.n_seqs :], *fixed.values()]
    return rebuild_node(node, given, _with_step(op, inputs, outputs, info))[0].owner, FunctionGraph(inputs, outputs)
