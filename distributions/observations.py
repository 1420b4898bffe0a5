"""An observed variable's data, as the model that compiles the graph has it.

`pm.observe` makes a copy of a model with other data, and leaves any graph that holds the old data as it is.
Samplers put the data in place of the variable, but `pm.compute_deterministics` would draw the variable anew.
"""

from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.abstract import MeasurableOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.random.type import RandomType

from ofg.rewriting.positions import register_pass


def _generators(rv: Any) -> set[Any]:
    """The storage of the variable's generators. Compiling keeps it, and each copy of a model has its own."""
    roots = graph_inputs([rv])
    return {root.container for root in roots if isinstance(root, SharedVariable) and isinstance(root.type, RandomType)}


class ObservedData(Op):
    """Inputs: the variable, and its data in the model that this was made in."""

    def __init__(self, rv: Any) -> None:
        self.rv_name, self.generators = rv.name, _generators(rv)

    def make_node(self, *inputs: Variable) -> Apply:
        rv, data = map(pt.as_tensor, inputs)
        shape = [1 if given == 1 else length for length, given in zip(rv.type.shape, data.type.shape, strict=True)]
        return Apply(self, inputs, [pt.tensor(dtype=rv.dtype, shape=tuple(shape))])

    def perform(self, node: Apply, inputs: Any, output_storage: Any) -> None:
        raise NotImplementedError("ObservedData is replaced when a function is compiled.")

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        return False

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False], [False]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        return [disconnected_type(), disconnected_type()]


def _data(fgraph: FunctionGraph, op: ObservedData, rv: Any, first_data: Any) -> Any:
    if not isinstance(rv.owner_op, MeasurableOp):  # PyMC has put the data in
        return rv
    if (generators := _generators(rv)) <= op.generators:
        return first_data
    model = pm.Model.get_context(error_if_none=False)
    own = None if model is None else model.root.named_vars.get(op.rv_name)
    if own is None or not generators <= _generators(own):
        raise ValueError(
            f"This graph reads the data of {op.rv_name} in a copy of its model, such as pm.observe makes. "
            "Compile or evaluate it inside a `with` block of that copy."
        )
    data = model.rvs_to_values[own]
    inputs = {given.container: given for given in fgraph.inputs if isinstance(given, SharedVariable)}
    roots: Any = {root: inputs.get(root.container) for root in graph_inputs([data]) if isinstance(root, SharedVariable)}
    # A rewrite cannot add an input to the function.
    return pt.constant(data.eval(mode="FAST_COMPILE")) if None in roots.values() else clone_replace(data, roots)


class ReadObservedData(GraphRewriter):
    def apply(self, fgraph: Any) -> None:
        drawn = set[Variable]()
        for node in [node for node in fgraph.toposort() if isinstance(node.op, ObservedData)]:
            drawn.update(ancestors(node.inputs[:1]))
            fgraph.replace(node.outputs[0], _data(fgraph, node.op, *node.inputs), reason="ofg_observed_data")
        if not drawn:
            return
        # PyMC asked to advance the generators behind the variable, which would make draws that nothing reads.
        updates = {i: fgraph.inputs[j] for i, j in (fgraph.update_mapping or {}).items()}
        updates = {i: rng for i, rng in updates.items() if rng in drawn and isinstance(rng.type, RandomType)}
        needed = set(ancestors(output for i, output in enumerate(fgraph.outputs) if i not in updates))
        for i, rng in updates.items():
            if rng not in needed:
                fgraph.change_node_input(fgraph.get_output_client(i)[0], 0, rng, reason="ofg_observed_data")


register_pass("ofg_observed_data", ReadObservedData(), "minimum_compile")
