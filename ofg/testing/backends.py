"""Compile graphs for the checks, on any backend."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.mode import Mode, get_mode
from pytensor.graph.basic import Variable

from ofg.testing.batches import Batch

_MODES: dict[str, Any] = {
    "python": Mode("py", "fast_run").excluding("fusion"),
    "c": "CVM",
    "numba": "NUMBA",
    "torch": "OFG_TORCH",
    "jax": "JAX",
}
BACKENDS = tuple(_MODES)


def installed_backends() -> list[str]:
    """Find the backends that can run here.

    Returns
    -------
    list of str
        Names that `check_op(backends=...)` takes.

    Examples
    --------
    >>> from ofg.testing import installed_backends
    >>> "numba" in installed_backends()
    True
    """
    present = {"python": True, "c": bool(pytensor.config.cxx)}
    return [name for name in BACKENDS if (present[name] if name in present else find_spec(name))]


class Compiled:
    """Outputs as a function of arrays, with a backend's usual rewrites. It is called as a tape's `Program` is."""

    max_width = 1

    def __init__(self, backend: str, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        mode = get_mode(_MODES[backend])
        # Even the Python linker would compile C for inner graphs, which takes seconds.
        with pytensor.config.change_flags(cxx=pytensor.config.cxx if backend == "c" else ""):
            self._function = pytensor.function(list(inputs), list(outputs), mode=mode, on_unused_input="ignore")
        self._function.trust_input = True

    def call_in_place(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run on these very arrays, and return the very results."""
        with np.errstate(all="ignore"):
            return [np.asarray(result) for result in self._function(*arrays)]

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run on copies, so that an op that misuses memory cannot spoil another check."""
        return [result.copy() for result in self.call_in_place([np.array(array) for array in arrays])]

    def batch(self, arguments: Sequence[Batch], forgiving: bool = False) -> list[Batch]:
        return [result[..., None] for result in self([argument[..., 0] for argument in arguments])]
