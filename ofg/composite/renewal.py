"""Bring the rules that were set after an op was built to the calls within its body."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.traversal import toposort
from pytensor.tensor.blockwise import Blockwise

from ofg import compat
from ofg.composite.batching import batched_node
from ofg.graph.body import Body, HasBody
from ofg.graph.rebuilding import copy_if_changed, replay


class Renewal:
    """Gives ops, at any depth, the rules that were set after the revision `since`. The others stay as they are."""

    def __init__(self, since: int) -> None:
        self._since = since
        self._done: dict[int, tuple[Op, Op]] = {}  # by identity, as equal ops may come from different functions

    def __call__(self, op: Any) -> Any:
        if id(op) not in self._done:
            self._done[id(op)] = op, self._ours(op) if isinstance(op, HasBody) else self._stock(op)
        return self._done[id(op)][1]

    def _ours(self, op: Any) -> Any:
        if (core := op.batched_from or op.definition.core) is not None:
            return op if self(core) is core else batched_node(self(core), op.body.inputs).op
        definition = op.definition
        if (outputs := self._graph(op.body.nodes, op.body.outputs)) is not None:
            definition = replace(definition, body=Body(op.body.inputs, outputs))
        if op.tracer is not None and op.tracer.function.revision > self._since:
            definition = replace(definition, rules=op.tracer.rules())
        return op if definition is op.definition else op.redefined(definition)

    def _stock(self, op: Any) -> Any:
        if isinstance(op, Blockwise):
            return op if self(op.core_op) is op.core_op else Blockwise(self(op.core_op), op.signature)
        if (inner := compat.inner_graph(op)) is None:
            return op
        fgraph = inner.unfreeze()
        outputs = self._graph(list(toposort(fgraph.outputs)), fgraph.outputs)
        return op if outputs is None else compat.with_inner_graph(op, FunctionGraph(fgraph.inputs, outputs))

    def _graph(self, nodes: Sequence[Apply], outputs: Sequence[Variable]) -> list[Variable] | None:
        def remake(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
            if (op := self(node.op)) is node.op:
                return copy_if_changed(node, inputs)
            results = op.make_node(*inputs).outputs
            return [old.type.filter_variable(new) for old, new in zip(node.outputs, results, strict=True)]

        is_stale = any(self(node.op) is not node.op for node in nodes)
        return replay(nodes, outputs, {}, remake) if is_stale else None
