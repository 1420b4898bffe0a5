"""Special functions that Torch lacks, or computes less accurately than SciPy, in terms of those that it has."""

import math
from typing import Any

import torch
from torch import Tensor, special

from ofg.backends.torch.iteration import iterate


def log1mexp(x: Any) -> Any:
    return torch.where(x < -math.log(2), torch.log1p(-torch.exp(x)), torch.log(-torch.expm1(x)))


def gamma(x: Any) -> Any:
    floor = torch.floor(x)
    size = torch.exp(torch.lgamma(x))
    signed = torch.where((x < 0) & (torch.remainder(floor, 2) == 1), -size, size)
    return torch.where(x == 0, torch.reciprocal(x), signed.masked_fill((x < 0) & (x == floor), math.nan))


def trigamma(x: Any) -> Any:
    """Torch's own cuts its series short, at nine digits."""
    return special.zeta(2.0, x)


def polygamma(n: Any, x: Any) -> Any:
    """(-1)^(n+1) n! zeta(n+1, x), for an order that need not be a constant."""
    scale = (2 * torch.remainder(n, 2) - 1) * torch.exp(torch.lgamma(n + 1))
    return torch.where(n == 0, torch.digamma(x), scale * special.zeta(n + 1, x))


def betainc(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """The regularized incomplete beta function, by its continued fraction.

    I = x^a (1-x)^b / (a B(a, b)) / (1 + d_1 / (1 + d_2 / ...)). It converges fast for x below (a+1) / (a+b+2),
    and I_x(a, b) = 1 - I_(1-x)(b, a) covers the rest.
    """
    dtype = x.dtype
    a, b, x = torch.broadcast_tensors(a.double(), b.double(), x.double())
    is_valid = (a > 0) & (b > 0) & (x >= 0) & (x <= 1)
    log_front = a * torch.log(x) + b * torch.log1p(-x) + torch.lgamma(a + b) - torch.lgamma(a) - torch.lgamma(b)
    mirrored = x > (a + 1) / (a + b + 2)
    a, b, x = torch.where(mirrored, b, a), torch.where(mirrored, a, b), torch.where(mirrored, 1 - x, x)

    d = 1 / _nonzero(1 - (a + b) * x / (a + 1))
    ones = torch.ones_like(x)
    fraction, *_, converged = iterate(_lentz_step, is_valid * 100_000, [d, ones, d, ones], [a, b, x], until=True)
    tail = torch.exp(log_front) * fraction / a
    return torch.where(mirrored, 1 - tail, tail).masked_fill(~converged, math.nan).to(dtype)


def _nonzero(x: Tensor) -> Tensor:
    return x.masked_fill(x == 0, 1e-300)


def _lentz_step(total: Tensor, c: Tensor, d: Tensor, m: Tensor, a: Tensor, b: Tensor, x: Tensor) -> list[Tensor]:
    """Take in the terms d_2m and d_(2m+1). `c` and `d` are the ratios of successive numerators and denominators."""
    middle = a + 2 * m
    for term in (m * (b - m) * x / ((middle - 1) * middle), -(a + m) * (a + b + m) * x / (middle * (middle + 1))):
        c, d = _nonzero(1 + term / c), 1 / _nonzero(1 + term * d)
        total = total * c * d
    return [total, c, d, m + 1, ~(abs(c * d - 1) > 4e-16)]
