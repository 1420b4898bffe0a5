"""Rules hold wherever PyMC takes an op, and unchanged models get ours."""

import jax
import mpmath as mp
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pymc.sampling.jax import get_jaxified_logp
from pytensor.gradient import NullTypeGradError, grad
from scipy import stats

import ofg
from ofg.distributions import Censored, CensoredMixture
from tests.support import REWRITTEN, X, evaluate

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
a, b = pt.dscalars("ab")


@ofg.op
def on_grid(z, shift, scale):
    """Its rule ignores the rounding."""
    return z * pt.round(scale) + pt.round(shift)


@on_grid.pullback
def _(inputs, outputs, cotangents):
    return [cotangents[0] * inputs[2], cotangents[0], cotangents[0] * inputs[0]]


@pytest.mark.parametrize(
    ("ask", "exact"),
    [
        (pm.logp, lambda a, b: mp.log(mp.npdf(0.3, a, b))),
        (pm.logcdf, lambda a, b: mp.log(mp.ncdf(0.3, a, b))),
    ],
)
def test_a_density_through_an_op_has_the_slopes_of_its_rule(ask, exact):
    term = ask(on_grid(pm.Normal.dist(), a, b), 0.3)
    got = evaluate([term, *grad(term, [a, b])], {a: 1.0, b: 2.0})
    assert_allclose(got, [float(mp.diff(exact, (1, 2), order)) for order in [(0, 0), (1, 0), (0, 1)]])


def test_the_parameters_of_the_variable_inside_keep_their_slopes():
    term = pm.logp(on_grid(pm.Normal.dist(a, shape=3), 1.0, 2.0), X).sum()
    assert_allclose(evaluate(grad(term, a), {a: 0.2}), ((X - 1) / 2 - 0.2).sum())


def test_a_rule_that_a_density_cannot_honour_gives_a_null():
    draws = ofg.op(lambda mu: pm.Normal.dist(pt.round(mu)))
    draws.pullback(lambda inputs, outputs, cotangents: cotangents)
    term = pm.logp(draws(a), 0.3)
    assert_allclose(evaluate(term, {a: 1.2}), stats.norm(1).logpdf(0.3))
    with pytest.raises(NullTypeGradError, match="hold in a log density only if"):
        grad(term, a)


def value_and_gradient(model, point, mode=REWRITTEN):
    function = model.logp_dlogp_function(ravel_inputs=True, mode=mode)
    function.set_extra_values({})
    return np.hstack(function(np.array(point, float)))


@pytest.mark.parametrize(
    "dist",
    [
        lambda m, size: ofg.op(lambda z, m: 2 * z + m)(pm.Normal.dist(size=size), m),
        lambda m, size: on_grid(pm.Normal.dist(size=size), m, 2.0),
        lambda m, size: ofg.op(lambda m: 2 * pm.Normal.dist(size=size) + m)(m),
    ],
    ids=["plain", "ruled", "draws inside"],
)
def test_a_custom_distribution_of_an_op_has_a_density_and_draws(dist):
    with pm.Model() as model:
        pm.CustomDist("y", pm.Flat("m"), dist=dist, observed=X)
    assert_allclose(value_and_gradient(model, [1.0]), [stats.norm(1, 2).logpdf(X).sum(), (X - 1).sum() / 4])
    draws = pm.draw(pm.CustomDist.dist(1.0, dist=dist, shape=3), 500, random_seed=0, mode=REWRITTEN)
    assert stats.kstest(draws.ravel(), stats.norm(1, 2).cdf).pvalue > 0.001


@pytest.mark.parametrize("inline", [None, False])
def test_an_op_that_draws_gives_new_numbers_in_each_call(inline):
    noisy = ofg.op(lambda mu: pm.Normal.dist(mu, 2), inline=inline)
    draws = pm.draw(noisy(0.5) - noisy(0.5), 1000, random_seed=0, mode=REWRITTEN)
    assert stats.kstest(draws, stats.norm(0, 8**0.5).cdf).pvalue > 0.001


@pytest.mark.parametrize("inline", [None, False])
def test_a_rule_that_draws_gives_new_numbers_in_each_call(inline):
    op = ofg.op(lambda v: v + 0, inline=inline)
    op.pullback(lambda inputs, outputs, cotangents: [cotangents[0] * pm.Normal.dist(1, 2)])
    function = pm.compile([a], grad(op(a), a), random_seed=0, mode=REWRITTEN, on_unused_input="ignore")
    assert stats.kstest([function(1.0) for _ in range(1000)], stats.norm(1, 2).cdf).pvalue > 0.001


@pytest.mark.parametrize("has_rule", [False, True])
def test_an_op_takes_named_dimensions_in_any_order(has_rule):
    def curve(x, gain):
        return pmd.math.tanh(x * gain)

    op = ofg.op(curve)
    if has_rule:
        op.pullback(lambda inputs, outputs, cotangents: [None, cotangents[0] * (1 - outputs[0] ** 2) * inputs[0]])

    def gradient(function):
        with pm.Model(coords={"c": range(2), "t": range(3)}) as model:
            x = pmd.Data("x", np.arange(6.0).reshape(2, 3), dims=("c", "t"))
            mean = function(x, pmd.Normal("gain", dims="c")).sum("c")
            pmd.Normal("y", mean, 1, observed=pmd.as_xtensor(X, dims="t"), dims="t")
        return value_and_gradient(model, [0.2, -0.4])

    assert_allclose(gradient(op), gradient(curve))


def zero_spend(a, b):
    pm.Normal("y", (a * np.array([0.0, 4.0])) ** b, 1, observed=[0.1, 2.2])


def chain_of_states(a, b):
    moves = pt.log(pt.stack([[b, 1 - b], [0, 1]]))
    start = pt.as_tensor([0, -np.inf])
    states = pytensor.scan(
        lambda s, moves: pt.logsumexp(s[:, None] + moves, 0), None, [start], [moves], n_steps=2, return_updates=False
    )
    pm.Potential("y", a * states[-1, 0])


def open_ended(a, b):
    limits = pm.Data("limits", [np.inf, 2.0]), np.array([1.0, -np.inf])
    pm.Potential("y", sum(pt.erf((limit - a) / b).sum() for limit in limits))


def ties_and_zeros(a, b):
    pm.Potential("y", (a + np.zeros(3)).max() + pt.stack([a, b - 0.6, a]).cumprod().sum())


UNCHANGED = {
    zero_spend: lambda a, b: mp.log(mp.npdf(0.1) * mp.npdf(2.2 - (4 * a) ** b)),
    chain_of_states: lambda a, b: a * mp.log(b * b),
    open_ended: lambda a, b: mp.erf((2 - a) / b) + mp.erf((1 - a) / b),
    ties_and_zeros: lambda a, b: 2 * a + a * (b - 0.6) * (1 + a),
}


@pytest.mark.parametrize("route", ["nuts", "numba", "dlogp", "hessian", "jax"])
@pytest.mark.parametrize("define", UNCHANGED, ids=lambda define: define.__name__)
def test_an_unchanged_model_gets_our_rules(define, route):
    point, orders = {"a": np.array(1.3), "b": np.array(0.6)}, [(1, 0), (0, 1)]
    with pm.Model() as model, ofg.enable():
        define(pm.Flat("a"), pm.Flat("b"))
        if route == "jax":
            got = jax.grad(get_jaxified_logp(model))(list(point.values()))
        elif route == "dlogp":
            got = model.compile_dlogp(mode=REWRITTEN)(point)
        elif route == "hessian":
            got = model.compile_d2logp(mode=REWRITTEN, negate_output=False)(point).ravel()
            orders = [(2, 0), (1, 1), (1, 1), (0, 2)]
        else:
            got = value_and_gradient(model, [1.3, 0.6], "NUMBA" if route == "numba" else REWRITTEN)[1:]
    assert_allclose(got, [float(mp.diff(UNCHANGED[define], (1.3, 0.6), order)) for order in orders], atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("n_draws", [None, 3])
def test_variational_inference_gets_our_rules(n_draws):
    with pm.Model(), ofg.enable():
        pm.Normal("y", (pm.HalfNormal("gain", 5) * np.array([0.0, 1.0])) ** 0.5, 0.1, observed=[0.0, 2.0])
        fitted = pm.fit(
            2000, obj_n_mc=n_draws, obj_optimizer=pm.adam(learning_rate=0.01), random_seed=0, progressbar=False
        )
    assert_allclose(np.exp(fitted.mean.eval()), 4, rtol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "last_status"),
    [
        (lambda m: pm.Gamma.dist(m, [1, 2]), 2),
        (lambda m: pm.StudentT.dist(m + 2, mu=[0, 2], sigma=m), 0),  # an interval has four more copies of its loop
        (lambda m: pm.Poisson.dist(m * np.array([1, 3])), 2),
    ],
    ids=["Gamma", "StudentT", "Poisson"],
)
def test_jax_differentiates_a_censored_mixture_of_any_status(family, last_status, monkeypatch):
    monkeypatch.setattr("ofg.backends.jax.derivatives.MIN_KERNEL_WORK", np.inf)  # as on a GPU
    with pm.Model() as model:
        codes, ends = np.array([0, 1, -1, last_status]), None
        if last_status == 2:
            codes, ends = pm.Data("codes", codes), [np.nan, np.nan, np.nan, 5.0]
        parts = family(pm.LogNormal("m"))
        CensoredMixture("y", [0.4, 0.6], parts, censoring=codes, interval_end=ends, observed=[1.0, 2, 3, 2])
    got = jax.grad(get_jaxified_logp(model))([np.array(0.3)])
    assert_allclose(got, value_and_gradient(model, [0.3])[1:], rtol=1e-10)


def test_jax_gets_a_kernel_that_lets_a_sampler_step_where_a_parameter_is_not_valid():
    times = np.linspace(1, 3, 5000)
    with pm.Model() as model:
        Censored("y", pm.Exponential.dist(scale=pm.Flat("scale")), event=times < 2, observed=times)
    gradient = jax.jit(jax.grad(get_jaxified_logp(model))).lower([np.array(2.0)]).compile()
    assert "ofg_kernel" in gradient.as_text()
    assert_allclose(gradient([np.array(2.0)]), [-2500 / 2 + times.sum() / 4])
    assert np.shape(jax.block_until_ready(gradient([np.array(-2.0)]))) == (1,)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampler",
    [
        {"nuts_sampler": "numpyro"},
        {"nuts_sampler": "nutpie"},
        {"nuts_sampler": "nutpie", "compile_kwargs": {"mode": "JAX", "gradient_backend": "jax"}},
    ],
    ids=["numpyro", "nutpie", "nutpie on JAX"],
)
def test_a_sampler_follows_a_rule_where_the_body_is_flat(sampler):
    fine_grid = ofg.op(lambda v: pt.round(v * 1e9) / 1e9)
    fine_grid.pullback(lambda inputs, outputs, cotangents: cotangents)
    with pm.Model(), ofg.enable():
        pm.Normal("y", (fine_grid(pm.Flat("m")) * np.array([0.0, 1.0])) ** 0.5, 0.05, observed=[0.0, 2.0])
        trace = pm.sample(400, tune=400, chains=1, initvals={"m": 3.0}, random_seed=0, progressbar=False, **sampler)
    assert trace.sample_stats["n_steps"].mean() < 8
    assert_allclose([trace.posterior["m"].mean(), trace.posterior["m"].std()], [4, 0.2], atol=0.05)
