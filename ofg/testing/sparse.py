"""A sparse matrix is checked as the vector of its stored entries. These two ops convert, and are transposes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.sparse.type import SparseTensorType

from ofg.graph.rebuilding import is_sparse


class Pattern:
    """Where a matrix stores entries."""

    def __init__(self, matrix: Any) -> None:
        self.format = "csc" if matrix.format == "csc" else "csr"
        self.matrix = SparseTensorType.format_cls[self.format](matrix, copy=True)
        self.matrix.sum_duplicates()
        self.rows, self.columns = self.matrix.tocoo().coords

    def place_of(self, entry: int) -> list[int]:
        return [int(self.rows[entry]), int(self.columns[entry])]


class _Linear(Op):
    __props__ = ("pattern",)

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern

    def pushforward(self, inputs: Any, outputs: Any, tangents: Sequence[Variable]) -> list[Variable]:
        return self.make_node(*tangents).outputs


class Pack(_Linear):
    def make_node(self, *inputs: Any) -> Apply:
        return Apply(self, inputs, [SparseTensorType(self.pattern.format, inputs[0].dtype)()])  # type: ignore[arg-type]

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: list[Any]) -> None:
        matrix = output_storage[0][0] = self.pattern.matrix.copy()
        matrix.data = np.array(inputs[0])

    def pullback(self, inputs: Any, outputs: Any, cotangents: Sequence[Variable]) -> list[Variable]:
        return Unpack(self.pattern).make_node(*cotangents).outputs


class Unpack(_Linear):
    def make_node(self, *inputs: Any) -> Apply:
        return Apply(self, inputs, [pt.tensor(dtype=inputs[0].dtype, shape=(len(self.pattern.rows),))])

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: list[Any]) -> None:
        (matrix,), pattern = inputs, self.pattern
        if matrix.shape != pattern.matrix.shape:
            raise ValueError(f"Expected a matrix of shape {pattern.matrix.shape}, but got {matrix.shape}.")
        entries = matrix[pattern.rows, pattern.columns] if len(pattern.rows) else []
        output_storage[0][0] = np.array(entries, node.outputs[0].type.dtype).ravel().copy()

    def pullback(self, inputs: Any, outputs: Any, cotangents: Sequence[Variable]) -> list[Variable]:
        term: Any = Pack(self.pattern)(*cotangents)
        return [term if is_sparse(inputs[0]) else term.toarray()]  # a sparse operand's cotangent may be dense
