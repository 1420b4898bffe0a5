"""The log of a weighted sum over the last axis, right for weights that are zero or that underflow.

A weight is `factor * exp(exponent)`. What is known to be an exponential stays in log space, so it cannot
underflow. The rest stays a factor, so a weight of exactly zero still has its derivative.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad

from ofg.composite.decorator import op

# Only a term of weight zero can stand this far above the rest. Its derivative in that weight stops growing here.
_LARGEST_EXPONENT = 700


def _shares(log_terms: Any, factors: Any) -> tuple[Any, Any]:
    """Each weighted term over the largest, and the log of that largest.

    Every scale is held constant, so the plain derivatives of the result are exact at every order.
    """
    if factors is None:
        peak = disconnected_grad(log_terms.max(-1, keepdims=True))
        return pt.exp(log_terms - pt.switch(pt.isinf(peak), 0, peak)), peak[..., 0]
    is_positive = factors > 0
    scale = disconnected_grad(pt.switch(is_positive, factors, 1))
    scaled = log_terms + pt.log(scale)
    peak = disconnected_grad(
        pt.max(scaled + pt.switch(is_positive, 0, -np.inf).astype(scaled.dtype), -1, keepdims=True)
    )
    gaps = scaled - pt.switch(pt.isinf(peak), 0, peak)
    return factors / scale * pt.exp(pt.switch(gaps > _LARGEST_EXPONENT, _LARGEST_EXPONENT, gaps)), peak[..., 0]


@op(inline=True)
def log_mixture(log_terms: Any, factors: Any) -> Any:
    """log(sum(factors * exp(log_terms))). None stands for factors of one.

    A row that no term explains gives -inf, and a zero gradient.
    """
    shares, peak = _shares(log_terms, factors)
    return peak + pt.log(pt.switch(pt.isinf(peak), 1, shares.sum(-1)))


@op(inline=True)
def responsibilities(log_terms: Any, factors: Any) -> Any:
    """Each term's fraction of that sum."""
    shares, _ = _shares(log_terms, factors)
    return shares / shares.sum(-1, keepdims=True)
