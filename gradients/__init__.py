"""Common functions as ofg ops, each derivative stated once."""

from ofg.gradients import one_buffer, product  # noqa: F401  (these only register a pass and a rule)
