"""Let `pm.logp` see through an op that transforms or draws a random variable."""

from pymc.logprob.rewriting import logprob_rewrites_db
from pymc.logprob.utils import check_potential_measurability
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.tensor.random.type import RandomType

from ofg.composite.op_from_graph import OpFromGraph


@node_rewriter([OpFromGraph])
def open_random_op(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    # An op on parameters or on valued variables stays closed, and so keeps its rules for the gradient.
    draws = any(isinstance(variable.type, RandomType) for variable in node.inputs)
    if not draws and not check_potential_measurability(node.inputs):
        return None
    return node.op.body_for(node.inputs).bind(node.inputs)


# Just before PyMC opens its own symbolic random variables, which a body may hold.
logprob_rewrites_db.register("ofg_open_random_op", in2out(open_random_op), "basic", position=-21)
