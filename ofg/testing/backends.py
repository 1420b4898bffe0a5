"""Compile graphs for the checks, on any backend."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.mode import Mode, get_mode
from pytensor.graph.basic import Variable

from ofg.testing.quick_linker import QuickLinker

_MODES: dict[str, Any] = {
    "python": Mode("py", "fast_run").excluding("fusion"),
    "c": "CVM",
    "numba": "NUMBA",
    "torch": "OFG_TORCH",
    "jax": "JAX",
}
BACKENDS = tuple(_MODES)
# Rewriting takes most of the time of a check, and could mask a fault.
_UNREWRITTEN = Mode(QuickLinker(), "None")


def installed_backends() -> list[str]:
    """The names of the backends that can run here."""
    present = {"python": True, "c": bool(pytensor.config.cxx)}
    return [name for name in BACKENDS if (present[name] if name in present else find_spec(name))]


class Program:
    """Outputs as a function of arrays. By default it is the graph exactly as written, run by Python."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable], backend: str | None = None) -> None:
        mode = _UNREWRITTEN if backend is None else get_mode(_MODES[backend])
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


def finite_program(inputs: Sequence[Variable], outputs: Sequence[Variable], arrays: Sequence[np.ndarray]) -> Program:
    """The graph as written, unless it needs PyTensor's stabilizing rewrites at this point, as many do."""
    program = Program(inputs, outputs)
    if all(np.isfinite(result).all() for result in program(arrays)):
        return program
    return Program(inputs, outputs, "python")
