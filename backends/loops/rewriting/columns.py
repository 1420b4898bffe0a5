"""Tall matrices, such as 10,000 x 4, as lists of columns. A column lies along the long axis, whichever that is."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import Shape_i

from ofg.backends.loops.ir.tuning import Tuning
from ofg.graph.rebuilding import constant_key


def is_tall(rows: int | None, columns: int | None, tuning: Tuning) -> bool:
    """Whether a matrix has a small static width, and a length that is large or unknown."""
    return 0 < (columns or 0) <= tuning.max_columns and (rows is None or rows >= tuning.min_rows)


def short_axis(variable: Variable, tuning: Tuning) -> int | None:
    """The axis of a tall matrix that has a small static length."""
    shape = getattr(variable.type, "shape", ())
    return next((axis for axis in (0, 1) if len(shape) == 2 and is_tall(shape[1 - axis], shape[axis], tuning)), None)


@dataclass(frozen=True)
class Columns:
    axis: int
    parts: Sequence[Any]

    def stacked(self) -> Variable:
        pieces = [pt.expand_dims(part, self.axis) for part in self.parts]
        return pieces[0] if len(pieces) == 1 else pt.concatenate(pieces, self.axis)


class Unrolled:
    """What the variables of a graph have become, in whichever form each reader needs."""

    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self.made: dict[Variable, Columns | Variable] = {}
        self._memo: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def whole(self, variable: Variable) -> Any:
        made = self.made.get(variable, variable)
        if made is variable:
            return variable
        return self.once(
            variable, lambda: variable.type.filter_variable(made.stacked() if isinstance(made, Columns) else made)
        )

    def parts(self, variable: Any, axis: int, count: int) -> Sequence[Any]:
        """The matrix as `count` vectors, one for each position on this axis, which has that length or broadcasts."""
        if count > 1 and variable.type.broadcastable[axis]:
            return [*self.parts(variable, axis, 1)] * count
        made = self.made.get(variable)
        if isinstance(made, Columns) and made.axis == axis:
            return made.parts
        if variable.owner and isinstance(variable.owner.op, DimShuffle):
            order, source = variable.owner.op.new_order, variable.owner.inputs[0]
            if order == (1, 0):
                return self.parts(source, 1 - axis, count)
            if source.type.ndim == 1 and order[1 - axis] == 0:
                return [self.whole(source)]
        return self.once((variable, axis, count), lambda: self._cut(self.whole(variable), axis, count))

    def _cut(self, matrix: Any, axis: int, count: int) -> Sequence[Any]:
        if isinstance(matrix, Constant):
            # A matrix and its transpose share the copy.
            rows = pt.constant(np.ascontiguousarray(np.moveaxis(matrix.data, axis, 0)))
            return self.once(constant_key(rows), lambda: [rows[i] for i in range(count)])
        matrix = with_length(matrix, axis, count)
        return [matrix[:, i] if axis else matrix[i] for i in range(count)]

    def tall(self, variable: Variable) -> Columns:
        axis = short_axis(variable, self._tuning)
        assert axis is not None
        return Columns(axis, self.parts(variable, axis, variable.type.shape[axis]))


def with_length(matrix: Any, axis: int, length: int) -> Any:
    """The matrix, through a view that checks this length if its type does not."""
    if matrix.type.shape[axis] is not None:
        return matrix
    other = matrix.type.shape[1 - axis] or Shape_i(1 - axis)(matrix)
    return pt.alloc(matrix, *((other, length) if axis else (length, other)))
