"""The Numba type of a number or a vector that a region makes and its function returns.

It is an array in all but one respect: assigning it to a whole array of its rank is a plain copy. nutpie stores each log
density and gradient so, and Numba's general assignments take over two seconds to compile.
"""

import operator
from typing import Any

from numba import types
from numba.extending import lower_builtin, lower_cast, models, register_model
from numba.np.arrayobj import setitem_array


class Result(types.Array):
    def __init__(self, dtype: Any, ndim: int) -> None:
        super().__init__(dtype, ndim, "C", name=f"result({dtype}, {ndim}d)")


register_model(Result)(models.ArrayModel)
lower_cast(Result, types.Array)(lambda context, builder, old, new, array: array)


def _copy_number(target: Any, source: Any) -> None:
    target[()] = source[()]


def _copy_vector(target: Any, source: Any) -> None:
    if len(source) != len(target) and len(source) != 1:
        raise ValueError("cannot assign a vector to a slice of another length")
    for i in range(len(target)):
        target[i] = source[i if len(source) > 1 else 0]


@lower_builtin(operator.setitem, types.Array, types.Any, Result)
def _assign(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    target, index, source = signature.args
    if (target.ndim, target.layout) != (source.ndim, "C") or index not in (types.ellipsis, types.Tuple(())):
        return setitem_array(context, builder, signature, values)
    copy = _copy_vector if source.ndim else _copy_number
    return context.compile_internal(builder, copy, types.none(target, source), [values[0], values[2]])
