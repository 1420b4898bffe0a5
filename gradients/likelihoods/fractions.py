"""The terms of the continued fractions of the incomplete gamma and beta functions, for k = 1, 2, ...

They use only arithmetic, so the log-space tails evaluate them on jets, and the Torch backend on tensors.
"""

from typing import Any

type Ratio = tuple[Any, Any]  # a numerator and a denominator


def gamma_series_ratio(k: Any, a: Any, x: Any) -> Ratio:
    """Of each term to the one before, in 1 + x / (a + 1) + x**2 / ((a + 1) (a + 2)) + ..., for the lower tail."""
    return x, a + k


def gamma_fraction_level(k: Any, a: Any, x: Any) -> tuple[Any, Any, Any]:
    """`p[k], q[k - 1], q[k]` in Legendre's 1 / (q[0] + p[1] / (q[1] + ...)), for the upper tail."""
    middle = x - a + (k + k)
    return (a - k) * k, middle - 1, middle + 1


def beta_fraction_levels(k: Any, a: Any, b: Any, x: Any) -> tuple[Ratio, Ratio]:
    """`d[2k - 1], d[2k]` in 1 / (1 + d[1] / (1 + d[2] / ...)), which converges fast for x < (a + 1) / (a + b + 2)."""
    m, middle = k - 1, a + (k + k - 1)
    return (-(a + m) * (a + b + m) * x, (a + (m + m)) * middle), ((b - k) * x * k, middle * (middle + 1))
