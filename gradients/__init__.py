"""Common functions as ofg ops, each derivative stated once."""

from ofg.gradients import one_buffer, product, scattered_sums  # noqa: F401  (these only register passes and a rule)
