"""The compiler pass that splits a sum with more terms than the Python linker takes, as a gradient's may have."""

from itertools import batched

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.link.basic import JITLinker

from ofg.rewriting import compilation
from ofg.rewriting.positions import register_pass

_MAX_TERMS = 31  # NumPy's ufuncs take 32 operands, with the result


@node_rewriter([pt.add])
def split_wide_sum(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    state = compilation.current(fgraph)
    if len(node.inputs) <= _MAX_TERMS or state is None or isinstance(state.mode.linker, JITLinker):
        return None
    terms: list[Variable] = [pt.cast(term, node.out.type.dtype) for term in node.inputs]
    while len(terms) > 1:
        terms = [pt.add(*group) for group in batched(terms, _MAX_TERMS, strict=False)]
    return terms


register_pass("ofg_wide_sums", dfs_rewriter(split_wide_sum), "fast_run")
