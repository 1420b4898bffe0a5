"""`cumprod`, with derivatives that hold at zeros. Stock's pullback divides by each entry."""

from typing import Any

import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.type import float_dtypes

from ofg.autodiff.api import jvp, vjp
from ofg.autodiff.patterns import Producer, respells
from ofg.composite.decorator import op
from ofg.graph.rebuilding import dtype_of, substitute


@op(inline=True)
def _cumprod(x: Any, *, axis: int) -> Any:
    return x.cumprod(axis)


@_cumprod.pullback
def _cumprod_pullback(inputs: list[Any], outputs: list[Any], cotangents: list[Any], *, axis: int) -> Any:
    return _pulled_back(inputs[0], cotangents[0], axis=axis)


@op(inline=True)
def _pulled_back(x: Any, cotangent: Any, *, axis: int) -> Any:
    """Entries before the first zero divide out. That zero gets the products without it, and later entries nothing."""

    def from_here_on(terms: Any) -> Any:
        return pt.flip(pt.flip(terms, axis).cumsum(axis), axis)

    is_zero = pt.eq(x, 0)
    n_zeros = is_zero.astype("int64").cumsum(axis)
    is_first, is_before = is_zero & pt.eq(n_zeros, 1), pt.eq(n_zeros, 0)
    terms = cotangent * pt.switch(is_first, 1, x).cumprod(axis)
    before = from_here_on(pt.switch(is_before, terms, 0)) / pt.switch(is_before, x, 1)
    return pt.switch(is_first, pt.switch(is_before, 0, terms).sum(axis, keepdims=True), before)


@_pulled_back.pushforward
def _higher_orders(inputs: list[Any], tangents: list[Any], *, axis: int) -> Any:
    """As a scan the products need no division at any order, but that is slower on most backends."""
    x, cotangent = (given.type() for given in inputs)
    rows = pt.moveaxis(x, axis, 0)
    products = pytensor.scan(pt.mul, [rows], [pt.ones(tuple(rows.shape)[1:], x.dtype)], return_updates=False)
    slope = vjp(pt.moveaxis(products, 0, axis), x, cotangent)
    term = jvp(slope, [x, cotangent], tangents)
    return substitute([term], {x: inputs[0], cotangent: inputs[1]})


@respells(CumOp)
def _from_stock(node: Apply, producer: Producer) -> list[Variable] | None:
    is_product = node.op.mode == "mul" and dtype_of(node.inputs[0]) in float_dtypes
    return [_cumprod(node.inputs[0], axis=node.op.axis)] if is_product else None
