"""The compiler pass that keeps a function's arguments apart from the arrays that it overwrites.

PyTensor takes it that no argument shares memory with a shared variable. Its own rewrites mostly read an argument
before an update lands. Ours fuse and reorder reads and writes, so they need the assumption to be true.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.tensor.type import DenseTensorType

from ofg.graph.rebuilding import placeholder
from ofg.rewriting import compilation
from ofg.rewriting.positions import register_pass


class Unalias(Op):
    """The first input, or a copy if it may share memory with the second."""

    __props__ = ()
    view_map = {0: [0]}  # noqa: RUF012

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [placeholder(inputs[0])])

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: list[Any]) -> None:
        output_storage[0][0] = inputs[0].copy() if np.may_share_memory(*inputs) else inputs[0]


class SeparateArguments(GraphRewriter):
    def apply(self, fgraph: Any) -> None:
        if not compilation.is_outermost(fgraph) or not hasattr(fgraph, "destroyers"):
            return
        if not any(type(node.op).__module__.startswith("ofg.") for node in fgraph.apply_nodes):
            return
        arrays = [variable for variable in fgraph.inputs if isinstance(variable.type, DenseTensorType)]
        overwritten = [array for array in arrays if fgraph.has_destroyers([array])]
        for array in arrays if overwritten else ():
            if array not in overwritten:
                _redirect_readers(fgraph, array, reduce(Unalias(), overwritten, array))


def _redirect_readers(fgraph: FunctionGraph, old: Variable, new: Any) -> None:
    for client, position in list(fgraph.clients[old]):
        fgraph.change_node_input(client, position, new, reason="ofg_unalias")


register_pass("ofg_unalias", SeparateArguments(), "minimum_compile")
