"""Gather the tables of lowerings, which register themselves with the builder."""

from ofg.backends.torch import (  # noqa: F401
    arrays,
    blockwise,
    control,
    elementwise,
    indexing,
    lengths,
    linalg,
    reductions,
    scalar_loop,
    scan,
)
from ofg.backends.torch.builder import lower

__all__ = ["lower"]
