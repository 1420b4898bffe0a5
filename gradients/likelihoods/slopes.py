"""Elementwise formulas whose derivatives are always finite, so that a zero weight on one adds exactly zero.

Each slope is taken in forward mode, where `switch` drops the untaken branch whole, and is then a plain factor
in either mode. Where it is NaN or infinite, as at the edge of a support, it counts as zero.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt

from ofg.autodiff.api import jvp
from ofg.composite.decorator import op


def with_finite_slopes(formula: Callable[..., Any], *args: Any) -> Any:
    """`formula(*args)`, of float64 arguments."""
    return _partial(*args, formula=formula, directions=())


@op(inline=True)
def _partial(*args: Any, formula: Callable[..., Any], directions: tuple[int, ...]) -> Any:
    result = formula(*args)
    for position in directions:
        result = jvp(result, args[position], pt.ones_like(args[position]))
    return pt.switch((result < np.inf) & (result > -np.inf), result, 0) if directions else result


def differentiate_by_directions(function: Any) -> None:
    """Give a rule to an op whose keyword `directions` lists the arguments that it is already a derivative in."""

    @function.pushforward
    def _(inputs: list[Any], tangents: list[Any], *, directions: tuple[int, ...], **static: Any) -> Any:
        slopes = (function(*inputs, directions=tuple(sorted((*directions, i))), **static) for i in range(len(inputs)))
        return pt.add(*(slope * tangent for slope, tangent in zip(slopes, tangents, strict=True)))


differentiate_by_directions(_partial)
