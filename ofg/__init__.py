"""Composite PyTensor ops with exact derivatives, compiled to SIMD loops."""

from ofg import inlining, outlining, testing  # noqa: F401  (each registers a compiler pass)
from ofg.backends import numba as _numba  # noqa: F401  (likewise)
from ofg.gradients import product as _product  # noqa: F401  (registers its rule)
from ofg.gradients.softmax import log_softmax, logaddexp, logsumexp, softmax
from ofg.import_hook import import_after as _import_after
from ofg.op_from_graph import OpFromGraph
from ofg.products import jvp, vjp
from ofg.report import connections
from ofg.reverse import RuleError
from ofg.tracing import op

__all__ = [
    "OpFromGraph",
    "RuleError",
    "connections",
    "jvp",
    "log_softmax",
    "logaddexp",
    "logsumexp",
    "op",
    "softmax",
    "testing",
    "vjp",
]

_import_after("pymc.logprob", "ofg.distributions.logprob")
