"""The log density and gradient that each of PyMC's samplers compiles."""

from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import pymc as pm
from pytensor.compile.mode import get_mode

type Point = Mapping[str, np.ndarray]
# From the continuous value variables to the log density, and the gradients in all of them as one vector.
type LogpAndGradient = Callable[[Sequence[np.ndarray]], Sequence[Any]]


def _joined(arrays: Sequence[Any]) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays])


def _of_pymc(model: pm.Model, start: Point) -> LogpAndGradient:
    with model:  # which says whether to check bounds
        function = model.logp_dlogp_function(ravel_inputs=True, initial_point=dict(start))
    return lambda arrays: function(_joined(arrays))


def _of_nutpie(model: pm.Model, start: Point) -> LogpAndGradient:
    # Its public function would spend several more seconds on wrappers around this one.
    from nutpie.compile_pymc import _make_functions

    options: dict[str, Any] = {"mode": "NUMBA", "compute_grad": True, "join_expanded": True, "var_names": []}
    function = _make_functions(model, pymc_initial_point_fn=lambda seed: dict(start), **options)[2]
    return lambda arrays: function(_joined(arrays).astype(float))


def _of_jax(model: pm.Model, start: Point) -> LogpAndGradient:
    import jax
    from pymc.sampling.jax import get_jaxified_logp

    function = jax.jit(jax.value_and_grad(get_jaxified_logp(model)))

    def run(arrays: Sequence[np.ndarray]) -> Sequence[Any]:
        logp, gradients = function(list(arrays))
        return logp, _joined(gradients)

    return run


_SAMPLERS = {"pymc": _of_pymc, "nutpie": _of_nutpie, "numpyro": _of_jax, "blackjax": _of_jax}


def chosen_sampler(model: pm.Model, name: str | None) -> str:
    if name is None:
        is_on_numba = type(get_mode(None).linker).__name__ == "NumbaLinker"
        return "nutpie" if find_spec("nutpie") and is_on_numba and not model.discrete_value_vars else "pymc"
    if (name := str(name).lower()) not in _SAMPLERS:
        raise ValueError(f"There is no nuts_sampler {name!r}. Choose from {tuple(_SAMPLERS)}.")
    if name != "pymc" and model.discrete_value_vars:
        raise ValueError(f"{name} cannot sample the discrete variable {model.discrete_value_vars[0].name!r}.")
    return name


def compile_for(sampler: str, model: pm.Model, start: Point) -> LogpAndGradient:
    return _SAMPLERS[sampler](model, start)
