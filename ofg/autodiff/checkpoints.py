"""Make a pullback compute its forward pass again, and no sooner than its cotangents are there."""

from collections.abc import Sequence
from typing import Any

from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.type import DenseTensorType, float_dtypes

from ofg import compat
from ofg.autodiff.links import disconnected, is_live
from ofg.graph.marks import Mark
from ofg.graph.rebuilding import dtype_of, substitute


class After(Mark):
    """Its first input, once the others are there. Nothing merges or moves across it."""

    __props__ = ()

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[position == 0] for position in range(len(node.inputs))]

    def pullback(self, inputs: Sequence[Variable], outputs: Any, cotangents: Sequence[Variable]) -> list[Variable]:
        return [cotangents[0], *(disconnected() for _ in inputs[1:])]

    def pushforward(self, inputs: Any, outputs: Any, tangents: Sequence[Variable]) -> list[Variable]:
        return [tangents[0]]


def recomputed(terms: Sequence[Variable], inputs: Sequence[Variable], seeds: Sequence[Variable]) -> list[Variable]:
    live = [seed for seed in seeds if is_live(seed)]
    real = (v for v in inputs if isinstance(v.type, DenseTensorType) and dtype_of(v) in float_dtypes)
    return substitute(terms, {variable: After().make_node(variable, *live).out for variable in real})


compat.vectorize_node.register(After, lambda op, node, *inputs: op.make_node(*inputs))
