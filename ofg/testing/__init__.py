"""Check an op's derivatives in one call."""

from ofg.testing.backends import installed_backends
from ofg.testing.check import CHECKS, check_op
from ofg.testing.findings import CheckFailed, Report, UncheckedWarning

__all__ = ["CHECKS", "CheckFailed", "Report", "UncheckedWarning", "check_op", "installed_backends"]
