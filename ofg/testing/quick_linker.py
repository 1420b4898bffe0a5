"""PyTensor's Python linker, with less overhead on the elementwise nodes that a check runs thousands of times."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply
from pytensor.link.basic import PerformLinker
from pytensor.tensor.elemwise import Elemwise

from ofg.graph.rebuilding import is_stock

# Stock applies these in Python, an element at a time. Each takes float64 operands.
_IN_FLOAT64: dict[type, Any] = {
    ps.Add: lambda *terms: reduce(np.add, terms),
    ps.Mul: lambda *factors: reduce(np.multiply, factors),
    ps.Second: lambda like, x: np.broadcast_arrays(like, x)[1],
    ps.Cast: lambda x: x,
    ps.Identity: lambda x: x,
    ps.Softplus: lambda x: np.logaddexp(0, x),
}


class QuickLinker(PerformLinker):
    def make_all(self, *args: Any, **kwargs: Any) -> Any:
        run, inputs, outputs, thunks, order = super().make_all(*args, **kwargs)
        # `run` goes through this very list.
        thunks[:] = [_quick(node, thunk) or thunk for node, thunk in zip(order, thunks, strict=True)]
        return run, inputs, outputs, thunks, order


def _function_of(node: Apply) -> Callable[..., Any] | None:
    """What computes a stock elementwise op on whole arrays, if anything does."""
    op = node.op
    if type(op) is not Elemwise or op.destroy_map or len(node.outputs) > 1 or not is_stock(op.scalar_op):
        return None
    if (function := _IN_FLOAT64.get(type(op.scalar_op))) and node.outputs[0].type.dtype == "float64":
        is_real = not any("complex" in operand.type.dtype for operand in node.inputs)
        return (lambda *operands: function(*(x.astype("float64") for x in operands)).copy()) if is_real else None
    is_plain = isinstance(op.nfunc, np.ufunc) or op.nfunc is np.where
    return op.nfunc if is_plain and op.nfunc_spec[1] == len(node.inputs) and not hasattr(node.tag, "sig") else None


def _quick(node: Apply, thunk: Any) -> Any:
    if (function := _function_of(node)) is None:
        return None
    cells, (result,), dtype, checked = thunk.inputs, thunk.outputs, np.dtype(node.outputs[0].type.dtype), set()

    def run() -> None:
        operands = [cell[0] for cell in cells]
        if (shapes := tuple(operand.shape for operand in operands)) not in checked:
            thunk()  # which refuses shapes that only broadcast at run time
            checked.add(shapes)
        result[0] = np.asarray(function(*operands), dtype)

    run.__dict__.update(thunk.__dict__)
    return run
