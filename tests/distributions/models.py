"""Evaluate small models."""

import numpy as np
import pymc as pm

from tests import support

# On the Python linker, stock's fused loops round some results to float32.
REWRITTEN = support.REWRITTEN.excluding("fusion")


def compile_rows(model):
    """A function for each observed row's log probability, in a model without parameters."""
    function = model.compile_fn(model.logp(model.observed_RVs, sum=False)[0], inputs=[], mode=REWRITTEN)
    return lambda: function({})


def rows(add_likelihood):
    with pm.Model() as model:
        add_likelihood()
    return compile_rows(model)()


def logp_and_gradient(add_likelihood, point, mode=REWRITTEN):
    # Stock puts the names of a function's inputs into comments, which cannot hold a NUL.
    with pm.Model(name=support.AWKWARD_NAME.replace("\0", "")) as model:
        add_likelihood(t := pm.Flat("t", shape=len(point)))
    function = model.compile_fn([model.logp(), model.dlogp()], inputs=model.value_vars, mode=mode)
    assert mode != "NUMBA" or support.loops_of(function.f)
    return np.hstack(function({t.name: np.array(point, float)}))


def with_slopes(function, point):
    """The function's value and its central differences."""
    point = np.array(point, float)
    steps = 1e-5 * np.eye(len(point))
    return [function(*point), *((function(*point + step) - function(*point - step)) / 2e-5 for step in steps)]
