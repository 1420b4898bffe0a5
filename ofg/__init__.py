"""Composite PyTensor ops with exact derivatives, compiled to SIMD loops."""

from pathlib import Path as _Path

# Importing only a submodule would not wait for a thread that is in the middle of importing PyTensor.
import pytensor as _pytensor  # noqa: F401

# In a checkout, this folder holds links to the other layers. Git on Windows writes each link as a plain file.
if _Path(__file__).with_name("backends").is_file():
    __path__.append(str(_Path(__file__).parents[1]))

from ofg import migration, moved, testing  # noqa: F401  (`moved` lets old pickles load)
from ofg.autodiff import scans  # noqa: F401  (registers a derivative)
from ofg.autodiff.api import jvp, vjp
from ofg.autodiff.reverse import RuleError
from ofg.backends import jax as _jax  # noqa: F401  (registers a pass)
from ofg.backends import torch as _torch  # noqa: F401  (registers a mode)
from ofg.backends.numba.explain import explain
from ofg.composite import stock_calls  # noqa: F401  (registers derivatives)
from ofg.composite.connections import connections
from ofg.composite.decorator import TracedOp, op
from ofg.composite.op_from_graph import OpFromGraph
from ofg.gradients.implicit import implicit
from ofg.gradients.indexing import inc_subtensor, set_subtensor
from ofg.gradients.piecewise import piecewise
from ofg.gradients.softmax import log_softmax, logaddexp, logsumexp, softmax
from ofg.gradients.split import split
from ofg.import_hook import import_after as _import_after
from ofg.rewriting import aliasing, inlining, outlining, plain_masks, short_scans, wide_sums  # noqa: F401  (passes)
from ofg.rewriting.enabling import disable, enable

__all__ = [
    "OpFromGraph",
    "RuleError",
    "TracedOp",
    "connections",
    "disable",
    "enable",
    "explain",
    "implicit",
    "inc_subtensor",
    "jvp",
    "log_softmax",
    "logaddexp",
    "logsumexp",
    "migration",
    "op",
    "piecewise",
    "set_subtensor",
    "softmax",
    "split",
    "testing",
    "vjp",
]

_import_after("pymc", "ofg.distributions")
