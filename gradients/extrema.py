"""`max` and `min`, whose tied entries share the derivative. Stock gives all of it to each."""

from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.math import Max, Min
from pytensor.tensor.type import float_dtypes

from ofg.autodiff.patterns import Producer, respells
from ofg.composite.decorator import op
from ofg.graph.rebuilding import dtype_of


@op(inline=True)
def _extremum(x: Any, *, stock: Any) -> Any:
    return stock(x)


@_extremum.pullback
def _extremum_pullback(inputs: list[Any], outputs: list[Any], cotangents: list[Any], *, stock: Any) -> Any:
    (x,), axes = inputs, tuple(range(inputs[0].ndim)) if stock.axis is None else stock.axis
    is_hit = pt.eq(x, pt.expand_dims(outputs[0], axes))
    return pt.switch(is_hit, pt.expand_dims(cotangents[0] / is_hit.astype(x.dtype).sum(axes), axes), 0)


@respells(Max, Min)
def _from_stock(node: Apply, producer: Producer) -> list[Variable] | None:
    return [_extremum(node.inputs[0], stock=node.op)] if dtype_of(node.inputs[0]) in float_dtypes else None
