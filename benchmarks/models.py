"""Log density and gradient of everyday PyMC models, with `ofg.enable()` and without."""

import ctypes
from functools import partial

import numpy as np
import nutpie
import pymc as pm

import ofg
from benchmarks import timing
from benchmarks.ordinary_models import IN_CONTAINERS, MODELS
from benchmarks.results import row

SIZES = {"small": 200, "usual": 30_000, "large": 300_000}


def title(name):
    return name.replace("_", " ").capitalize().replace("poisson", "Poisson").replace("gaussian", "Gaussian")


CASES = {title(model.__name__): model for model in MODELS}


def prepared(define, in_containers=False):
    """The model, its starting point, and a raveled point near that."""
    with pm.Model() as model, IN_CONTAINERS.set(in_containers):
        define()
    start = model.initial_point(random_seed=0)
    raveled = pm.blocking.DictToArrayBijection.map(start).data
    return model, start, raveled + np.random.default_rng(1).normal(0, 0.1, raveled.shape)


def gradient(case, switch=ofg.disable, mode="NUMBA"):
    """The call that PyMC's NUTS makes."""
    model, start, point = case
    with switch():
        function = model.logp_dlogp_function(ravel_inputs=True, initial_point=start, mode=mode)
    function.set_extra_values({})
    function._pytensor_function.trust_input = True  # as its integrator sets
    return partial(function._pytensor_function, point)


def nutpie_gradient(case, switch=ofg.disable):
    """The call that nutpie makes, through `ctypes`, which adds about half a microsecond."""
    model, _, point = case
    with switch():
        compiled = nutpie.compile_pymc_model(model)
    results = np.zeros(()), np.zeros_like(point)
    native = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(compiled.compiled_logp_func.address)
    words = len(point), *(array.ctypes.data for array in (point, results[1], results[0], compiled.user_data))

    def call(compiled=compiled):  # which owns the data
        assert native(*words) == 0
        return results

    return call


THROUGH = {"PyMC": gradient, "nutpie": nutpie_gradient}


def warm_up():
    timing.warm_up()
    gradient(prepared(lambda: pm.Laplace("x", 0, 1)))()


def against_stock(name, inputs, through, start=gradient):
    figures = timing.race({"Stock": start, "ofg": partial(start, switch=ofg.enable)}, inputs, tolerance=1e-10)
    return row(name, through, figures, "ofg", ["Stock"])


def measure(name):
    sizes = SIZES
    if name == "Gaussian process":  # whose time is cubic
        sizes = {"small": 20, "usual": 300, "large": 1000}
    inputs = {size: prepared(partial(CASES[name], n)) for size, n in sizes.items()}
    return [against_stock(name, inputs, "PyMC, `enable()`")]
