"""Log density and gradient of everyday PyMC models, with `ofg.enable()` and without."""

from functools import partial

import numpy as np
import pymc as pm

import ofg
from benchmarks import timing
from benchmarks.ordinary_models import MODELS
from benchmarks.results import row


def _title(name):
    return name.replace("_", " ").capitalize().replace("poisson", "Poisson").replace("gaussian", "Gaussian")


CASES = {_title(model.__name__): model for model in MODELS}


def prepared(define):
    """The model, its starting point, and a raveled point near that."""
    with pm.Model() as model:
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


def warm_up():
    timing.warm_up()
    gradient(prepared(lambda: pm.Laplace("x", 0, 1)))()


def measure(name):
    sizes = {"small": 200, "usual": 30_000, "large": 300_000}
    if name == "Gaussian process":  # whose time is cubic
        sizes = {"small": 20, "usual": 300, "large": 1000}
    inputs = {size: prepared(partial(CASES[name], n)) for size, n in sizes.items()}
    figures = timing.race({"Stock": gradient, "ofg": partial(gradient, switch=ofg.enable)}, inputs, tolerance=1e-10)
    return [row(name, "PyMC, `enable()`", figures, "ofg", ["Stock"])]
