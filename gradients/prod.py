"""A pullback for `prod` that is linear in its cotangent, so that it can be transposed.

Stock's tests whether the cotangent is zero, to save work, which leaves it without a forward mode. Nor
has it a second derivative.
"""

from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.math import Prod, ProdWithoutZeros
from pytensor.tensor.type import float_dtypes

from ofg.autodiff.patterns import Producer, respells
from ofg.composite.decorator import op


@op(inline=True)
def _prod(x: Any, *, stock: Prod) -> Any:
    return stock(x)


@_prod.pullback
def _prod_pullback(inputs: list[Any], outputs: list[Any], cotangents: list[Any], *, stock: Prod) -> Any:
    (x,) = inputs
    if stock.no_zeros_in_input or not x.ndim or stock.axis == () or x.dtype not in float_dtypes:
        (others,) = stock.pullback(inputs, outputs, [pt.ones_like(cotangents[0])])
    else:
        others = _product_of_others(x, stock=stock)
    return others * pt.expand_dims(cotangents[0], stock.axis or ())


@op(inline=True)
def _product_of_others(x: Any, *, stock: Prod) -> Any:
    product: Any = stock(x)
    return stock.pullback([x], [product], [pt.ones_like(product)])[0]


@_product_of_others.pushforward
def _hessian_product(inputs: list[Any], tangents: list[Any], *, stock: Prod) -> Any:
    """A term survives only if it leaves out every zero. `ProdWithoutZeros` keeps the third derivative null."""
    (x,), (tangent,), axes = inputs, tangents, stock.axis or tuple(range(inputs[0].ndim))
    is_zero = pt.eq(x, 0)
    nonzero, n_other_zeros = pt.switch(is_zero, 1, x), is_zero.sum(axes, keepdims=True) - is_zero
    without_zeros = _sum_of_others(tangent / nonzero, axes)
    with_one_zero = pt.switch(pt.eq(n_other_zeros, 1), _sum_of_others(pt.switch(is_zero, tangent, 0), axes), 0)
    others = pt.expand_dims(ProdWithoutZeros(axes)(nonzero), axes) / nonzero
    return others * pt.switch(pt.eq(n_other_zeros, 0), without_zeros, with_one_zero)


def _sum_of_others(x: Any, axes: tuple[int, ...]) -> Any:
    """From the sums before and after each element: taking it from the total would cancel."""
    rows = pt.moveaxis(x, axes[0], 0)
    total = pt.zeros_like(rows)[1:].inc(rows[:-1].cumsum(0))[:-1].inc(rows[:0:-1].cumsum(0)[::-1])
    total = pt.moveaxis(total, 0, axes[0])
    return total + _sum_of_others(x.sum(axes[0], keepdims=True), axes[1:]) if axes[1:] else total


@respells(Prod)
def _from_stock(node: Apply, producer: Producer) -> list[Variable]:
    return [_prod(node.inputs[0], stock=node.op)]
