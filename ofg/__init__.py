"""Composite PyTensor ops with exact derivatives, compiled to SIMD loops."""

from ofg.backends import numba as _numba  # noqa: F401  (registers its compiler pass)
from ofg.op_from_graph import OpFromGraph
from ofg.tracing import op

__all__ = ["OpFromGraph", "op"]
