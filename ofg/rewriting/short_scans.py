"""The compiler passes that keep a scan from returning more rows than it took steps.

Where only `result[-k:]` is read, a stock rewrite gives the result a buffer of `k` rows, even if fewer get written.
"""

from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.link.jax.linker import JAXLinker
from pytensor.scan.op import Scan
from pytensor.tensor.subtensor import Subtensor

from ofg import compat
from ofg.rewriting import compilation
from ofg.rewriting.positions import register_pass


@node_rewriter([Scan])
def cap_result_rows(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    # JAX needs a constant, and raises if the scan is shorter than that.
    if not compilation.current(fgraph) or isinstance(compat.get_active_mode(fgraph).linker, JAXLinker):
        return None
    n_steps, inputs = node.inputs[0], list(node.inputs)
    for position in node.op.outer_nitsot(range(len(inputs))):
        rows = inputs[position]
        if isinstance(rows, Constant) and not (isinstance(n_steps, Constant) and rows.data <= n_steps.data):
            inputs[position] = pt.minimum(rows, n_steps)
    return None if inputs == node.inputs else node.op.make_node(*inputs).outputs


def _constant_start(node: Apply | None) -> int:
    """`start`, if the node is `x[start:]`, and otherwise 0."""
    is_suffix = node is not None and isinstance(node.op, Subtensor) and node.op.idx_list == (slice(0, None),)
    return int(node.inputs[1].data) if node and is_suffix and isinstance(node.inputs[1], Constant) else 0


@node_rewriter([Subtensor])
def keep_initial_rows_out(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """In `trace[n_initial:][-k:]`, stock counts on all steps having run, which they need not after `until`."""
    dropping = node.inputs[0].owner
    if not compilation.current(fgraph) or dropping is None:
        return None
    last, n_initial = _constant_start(node), _constant_start(dropping)
    trace: Any = dropping.inputs[0] if last < 0 < n_initial else None
    if trace is None or not (isinstance(trace.owner_op, Scan) and trace.owner_op.info.as_while):
        return None
    return [trace[last - n_initial :][n_initial:]]


register_pass("ofg_keep_initial_rows_out", dfs_rewriter(keep_initial_rows_out), "fast_run")
register_pass("ofg_cap_result_rows", dfs_rewriter(cap_result_rows), "fast_run")
