"""Common functions as ofg ops, each derivative stated once."""

from ofg.gradients import cumprod, extrema, limits, prod  # noqa: F401  (these register rules)
from ofg.gradients.rewriting import long_sums, one_buffer, scattered_sums  # noqa: F401  (these register passes)
