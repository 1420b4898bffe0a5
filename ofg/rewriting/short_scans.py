"""The compiler pass that keeps a scan from returning more rows than it took steps.

Where only `result[-k:]` is read, a stock rewrite gives the result a buffer of `k` rows, even if fewer get written.
"""

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.link.jax.linker import JAXLinker
from pytensor.scan.op import Scan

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


register_pass("ofg_cap_result_rows", dfs_rewriter(cap_result_rows), "fast_run")
