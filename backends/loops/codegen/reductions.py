"""The reductions: how a store combines with what is there already."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ofg.backends.loops.ir.plan import Combine
from ofg.backends.loops.simd.vectors import Vector, maximum, minimum, where

COMBINE: dict[Combine, Callable[[Vector, Vector], Vector]] = {
    "set": lambda old, new: new,
    "add": operator.add,
    "multiply": operator.mul,
    "max": maximum,
    "min": minimum,
}


def identity(combine: Combine, dtype: np.dtype) -> Any:
    if combine not in ("max", "min"):
        return int(combine == "multiply")
    if dtype.kind in "iu":
        return getattr(np.iinfo(dtype), "min" if combine == "max" else "max")
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else (False, True)
    return low if combine == "max" else high


def across_lanes(combine: Combine, vector: Vector, width: int = 1) -> Vector:
    """Combine the lanes down to this many, always in the same order, so that sums repeat exactly."""
    while vector.lanes.width > width:
        vector = COMBINE[combine](*vector.halves())
    return vector


def plus_products(total: Vector, a: Vector, b: Vector) -> Vector:
    """The factors may be wider than the total."""
    if a.lanes.width == total.lanes.width:
        return a.multiply_add(b, total)
    for halves in zip(a.halves(), b.halves(), strict=True):
        total = plus_products(total, *halves)
    return total


def compensated_sum(total: Vector, term: Vector) -> tuple[Vector, Vector]:
    """The rounded sum, and what rounding lost (Knuth's two-sum). An infinite sum loses nothing."""
    after = total + term
    landed = after - total
    lost = (total - (after - landed)) + (term - landed)
    return after, where(lost.equals(lost), lost, 0)
