"""Multiply a matrix by a masked outer product in quadratic time, as the gradient of `cholesky(K) @ z` needs.

PyTensor does so without the mask. But it moves a cotangent's mask outside the product, which hides the two factors.
"""

from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.tensor.math import Dot

from ofg.graph.rebuilding import is_zeros


def _parts(matrix: Any) -> tuple[Any, list[Any]] | None:
    """Where it is zero, and its factors elsewhere, if each of those is a row or a column."""
    if matrix.owner_op != pt.switch:
        return None
    condition, if_true, if_false = matrix.owner.inputs
    is_zero, product = (condition, if_false) if is_zeros(if_true) else (pt.eq(condition, 0), if_true)
    if not (is_zeros(if_true) or is_zeros(if_false)) or product.owner_op != pt.mul:
        return None
    factors = product.owner.inputs
    is_outer = all(any(v.type.broadcastable) for v in [is_zero, *factors]) and not any(product.type.broadcastable)
    return (is_zero, factors) if is_outer else None


@node_rewriter([Dot])
def _factor_by_factor(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    for side, axis in (1, 0), (0, 1):
        if (parts := _parts(node.inputs[side])) is None:
            continue
        is_zero, factors = parts
        inner = pt.mul(*(v for v in factors if not v.type.broadcastable[axis])).astype(node.inputs[side].type.dtype)
        if not is_zero.type.broadcastable[axis]:
            inner, is_zero = pt.switch(is_zero, 0, inner), is_zero.all(keepdims=True)
        vector = node.op(*((node.inputs[0], inner) if side else (inner, node.inputs[1])))
        result = pt.switch(is_zero, 0, pt.mul(vector, *(v for v in factors if v.type.broadcastable[axis])))
        return [result] if result.dtype == node.outputs[0].type.dtype else None
    return None


def split_outer_products(fgraph: FunctionGraph) -> None:
    in2out(_factor_by_factor).rewrite(fgraph)
