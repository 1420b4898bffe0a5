"""Check an op's derivatives, or a model's gradient, in one call."""

from ofg.testing.backends import installed_backends
from ofg.testing.check import check_op
from ofg.testing.checker import CHECKS
from ofg.testing.findings import CheckFailed, Report, UncheckedWarning
from ofg.testing.model import check_model

__all__ = ["CHECKS", "CheckFailed", "Report", "UncheckedWarning", "check_model", "check_op", "installed_backends"]
