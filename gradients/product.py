"""A pullback for `prod` that is linear in its cotangent, so that it can be transposed.

Stock's tests whether the cotangent is zero, to save work, which leaves it without a forward mode.
"""

from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.math import Prod

from ofg.respelling import Producer, respells
from ofg.tracing import op


@op(inline=True)
def _prod(x: Any, *, stock: Prod) -> Any:
    return stock(x)


@_prod.pullback
def _prod_pullback(inputs: list[Any], outputs: list[Any], cotangents: list[Any], *, stock: Prod) -> Any:
    (others,) = stock.pullback(inputs, outputs, [pt.ones_like(cotangents[0])])
    return others * pt.expand_dims(cotangents[0], stock.axis or ())


@respells(Prod)
def _from_stock(node: Apply, producer: Producer) -> list[Variable]:
    return [_prod(node.inputs[0], stock=node.op)]
