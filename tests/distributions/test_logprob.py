import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ofg
from tests.ofg.routes import each_inline
from tests.support import REWRITTEN, X, loops_of, run_python


@each_inline
def test_logp_sees_through_nested_ops(inline):
    scale = ofg.op(lambda v, by: v * by, inline=inline)
    transform = ofg.op(lambda v: pt.exp(scale(v, 2.0)), inline=inline)
    logp = pm.logp(transform(pm.Normal.dist(shape=3)), X)
    assert_allclose(logp.eval(mode=REWRITTEN), stats.lognorm(2).logpdf(X))


def test_logp_of_an_op_that_draws():
    draw = ofg.op(lambda mu: 1 + pm.Normal.dist(mu, 2))
    assert_allclose(pm.logp(draw(0.5), 0.3).eval(mode=REWRITTEN), stats.norm(1.5, 2).logpdf(0.3))


@each_inline
def test_a_model_keeps_an_op_s_rule_through_its_rewrites(inline):
    @ofg.op(inline=inline)
    def snap(v):
        return pt.round(v)

    snap.pullback(lambda inputs, outputs, cotangents: cotangents)
    with pm.Model() as model:
        mean = ofg.op(lambda v: 2 * snap(v), inline=inline)(pm.Flat("v"))
        pm.Normal("y", mean, 1, observed=X)
    function = model.logp_dlogp_function(ravel_inputs=True, mode=REWRITTEN)
    function.set_extra_values({})
    assert_allclose(function(np.array([1.2]))[1], [2 * (X - 2).sum()])


def test_a_model_that_holds_an_op_gets_loops():
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=ofg.op(lambda b, x: b * x)(pm.Flat("b"), np.linspace(-1, 1, 50)), observed=[1] * 50)
    function = model.compile_dlogp(mode="NUMBA")
    assert loops_of(function.f)
    x = np.linspace(-1, 1, 50)
    assert_allclose(function({"b": 0.7}), [(x / (1 + np.exp(0.7 * x))).sum()])


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["ofg, pymc", "pymc, ofg"])
def test_the_order_of_imports_does_not_matter(imports):
    code = f"""
        import {imports}
        print(pymc.logp(ofg.op(lambda v: v + 1)(pymc.Normal.dist()), 1.0).eval(mode="FAST_COMPILE"))
    """
    assert_allclose(float(run_python(code)), stats.norm.logpdf(0))
