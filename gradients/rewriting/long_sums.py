"""The compiler pass that writes a long chain of sums of indexings' gradients as one sum.

Stock moves each write to the outside of each sum in turn, which takes time cubic in the length of such a chain.
"""

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.tensor.subtensor import AdvancedIncSubtensor, IncSubtensor

from ofg.graph.rebuilding import copy_if_changed, replace_outputs
from ofg.rewriting import compilation
from ofg.rewriting.positions import register_pass

_MANY_WRITES = 8


@graph_rewriter
def flatten_long_sums(fgraph: FunctionGraph) -> None:
    writes = {node for node in fgraph.apply_nodes if isinstance(node.op, IncSubtensor | AdvancedIncSubtensor)}
    if not compilation.current(fgraph) or len(writes) < _MANY_WRITES:
        return
    terms: dict[Apply | None, list[Variable]] = {}
    for node in (node for node in fgraph.toposort() if node.op == pt.add):
        found: list[Variable] = []
        for term in node.inputs:
            is_inner = term.owner in terms and len(fgraph.clients[term]) == 1 and term.type == node.outputs[0].type
            own = terms.pop(term.owner) if is_inner else [term]
            own[:0], found = found, own
        terms[node] = found
    new: dict[Variable, Variable] = {}
    for node in fgraph.toposort():
        if sum(term.owner in writes for term in terms.get(node, ())) >= _MANY_WRITES:
            outputs = [node.outputs[0].type.filter_variable(pt.add(*(new.get(term, term) for term in terms[node])))]
        else:
            outputs = copy_if_changed(node, [new.get(variable, variable) for variable in node.inputs])
        new |= zip(node.outputs, outputs, strict=True)
    replace_outputs(fgraph, [new.get(output, output) for output in fgraph.outputs], reason="ofg_long_sums")


register_pass("ofg_long_sums", flatten_long_sums, "fast_run")
