"""Under `enable()`, each of PyMC's own terms that needs a tail is right where PyMC's is -inf or NaN."""

import jax
import mpmath as mp
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pymc.sampling.jax import get_jaxified_logp
from pytensor.graph.traversal import ancestors

import ofg
from ofg.distributions import Censored, Gompertz
from tests.distributions.models import logp_and_gradient
from tests.gradients.exact_families import gamma, normal, poisson, weibull
from tests.support import PLAIN

X = np.array([0.5, -0.3, -45.0, 900.0])


def between(law, start, end):
    (_, *first), (_, *last) = ((0, x > 0, x < 0) if mp.isinf(x) else law(mp.mpf(x)) for x in (start, end))
    return last[0] - first[0] if first[0] < 0.5 else first[1] - last[1]


def ordinal(law, b, first, sigma=1):
    edges = [-mp.inf, -first, 1, mp.inf]
    rows = zip(X, [2, 0, 1, 1], strict=True)
    return mp.fprod(between(lambda z, x=x: law(z, b * x, sigma), edges[k], edges[k + 1]) for x, k in rows)


def logistic(x, mu, scale):
    return 0, mp.sigmoid(x - mu), mp.sigmoid(mu - x)


def cutpoints(t):
    return pt.stack([-t[1], 1])


# The model at t = (a, b), and the probability of its data.
MODELS = {
    "censored": (
        lambda t: pm.Censored("y", pm.Weibull.dist(*t), upper=120.0, observed=[2.0, 120.0]),
        lambda a, b: weibull(2, a, b)[0] * weibull(120, a, b)[2],
    ),
    "censored counts": (
        lambda t: pm.Censored("y", pm.Poisson.dist(t[0] / t[1]), upper=60, observed=[12, 60]),
        lambda a, b: poisson(12, a / b)[0] * poisson(59, a / b)[2],
    ),
    "truncated": (
        lambda t: pm.Truncated("y", pm.Gamma.dist(*t), lower=900.0, upper=[901, np.inf], observed=[900.5, 903]),
        lambda a, b: mp.fprod(
            gamma(x, a, 1 / b)[0] / between(lambda z: gamma(z, a, 1 / b), 900, end)
            for x, end in ((900.5, 901), (903, mp.inf))
        ),
    ),
    "truncated normal": (
        lambda t: pm.TruncatedNormal("y", *t, lower=70.0, upper=np.array([np.inf, 73]), observed=[70.5, 72]),
        lambda a, b: mp.fprod(
            normal(x, a, b)[0] / between(lambda z: normal(z, a, b), 70, end) for x, end in ((70.5, mp.inf), (72, 73))
        ),
    ),
    "censored truncated": (
        lambda t: pm.Censored("y", pm.Truncated.dist(pm.Weibull.dist(*t), lower=99), upper=120, observed=[100, 120.0]),
        lambda a, b: weibull(100, a, b)[0] * weibull(120, a, b)[2] / weibull(99, a, b)[2] ** 2,
    ),
    "hurdle": (
        lambda t: pm.HurdlePoisson("y", 0.4, pt.exp(-40 * t[0]) * t[1], observed=[0, 1, 2]),
        lambda a, b: 0.6 * mp.fprod(0.4 * poisson(k, m := mp.exp(-40 * a) * b)[0] / -mp.expm1(-m) for k in (1, 2)),
    ),
    "censored hurdle": (
        lambda t: pm.Censored("y", pm.HurdleGamma.dist(0.4, t[0] / 2, t[1]), upper=900.0, observed=[0, 0.7, 900]),
        lambda a, b: 0.6 * 0.4 * gamma(0.7, a / 2, 1 / b)[0] * 0.4 * gamma(900, a / 2, 1 / b)[2],
    ),
    "censored zero-inflated": (
        lambda t: pm.Censored("y", pm.ZeroInflatedPoisson.dist(0.4, t[0] * t[1]), upper=60, observed=[0, 60]),
        lambda a, b: (0.6 + 0.4 * mp.exp(-a * b)) * 0.4 * poisson(59, a * b)[2],
    ),
    "logcdf and logccdf": (
        lambda t: pm.Potential("y", pm.logcdf(pm.Gamma.dist(*t), 1e-250) + pm.logccdf(pm.Gamma.dist(*t), 900)),
        lambda a, b: gamma(mp.mpf(1e-250), a, 1 / b)[1] * gamma(900, a, 1 / b)[2],
    ),
    "logccdf of a mixture": (
        lambda t: pm.Potential("y", pm.logccdf(pm.Mixture.dist([0.5, 0.5], pm.Weibull.dist(t, 1.0)), 900)),
        lambda a, b: (weibull(mp.mpf(900), a, 1)[2] + weibull(mp.mpf(900), b, 1)[2]) / 2,
    ),
    "logccdf of a censored": (
        lambda t: pm.Potential("y", pm.logccdf(pm.Censored.dist(pm.Normal.dist(*t), lower=0), [-1, 90])),
        lambda a, b: normal(90, a, b)[2],
    ),
    "ordered probit": (
        lambda t: pm.OrderedProbit("y", t[0] * X, cutpoints(t), observed=[2, 0, 1, 1]),
        lambda a, b: ordinal(normal, a, b),
    ),
    "ordered probit with a scale": (
        lambda t: pm.OrderedProbit("y", t[0] * X, cutpoints(t), t[1] * np.ones(4), observed=[2, 0, 1, 1]),
        lambda a, b: ordinal(normal, a, b, b),
    ),
    "ordered logistic": (
        lambda t: pm.OrderedLogistic("y", t[0] * X, cutpoints(t), observed=pm.Data("rows", [2, 0, 1, 1])),
        lambda a, b: ordinal(logistic, a, b),
    ),
    "ordered logistic with cutpoints by row": (
        lambda t: pm.OrderedLogistic("y", 0.0, cutpoints(t) - t[0] * X[:, None], False, observed=[2, 0, 1, 1]),
        lambda a, b: ordinal(logistic, a, b),
    ),
}
POINT = [1.7, 1.2]


@mp.workdps(60)
def exact_results(probability):
    orders = [(0, 0), (1, 0), (0, 1)]
    return [float(mp.diff(lambda *t: mp.log(probability(*t)), list(map(mp.mpf, POINT)), order)) for order in orders]


@pytest.mark.parametrize(("add", "probability"), MODELS.values(), ids=MODELS)
def test_a_term_and_its_gradient_are_right_far_in_a_tail(add, probability):
    with ofg.enable():
        assert_allclose(logp_and_gradient(add, POINT), exact_results(probability), rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["censored truncated", "censored hurdle", "ordered probit", "ordered logistic"])
def test_jax_differentiates_a_term(name):
    add, probability = MODELS[name]
    with pm.Model() as model, ofg.enable():
        add(pm.Flat("t", shape=2))
        value, (gradient,) = jax.value_and_grad(get_jaxified_logp(model))([np.array(POINT)])
    assert_allclose([value, *gradient], exact_results(probability), rtol=1e-9)


@pytest.mark.parametrize("add", [add for add, _ in MODELS.values()], ids=MODELS)
def test_without_the_switch_a_term_is_pymc_s_own(add):
    with pm.Model() as model:
        add(pm.Flat("t", shape=2))
    assert not any(isinstance(part.owner_op, ofg.OpFromGraph) for part in ancestors([model.logp()]))


@pytest.mark.parametrize("family", [pm.OrderedLogistic, pm.OrderedProbit])
@pytest.mark.parametrize(
    ("eta", "cuts", "shape"),
    [(0.3, [0.0], None), (0.3, [-1.0, 1], (3,)), ([[0.3], [1]], [[-1.0, 1], [0, 2], [1, 3]], None)],
)
def test_an_ordinal_variable_keeps_its_shape_and_support(family, eta, cuts, shape):
    dist, y = family.dist(np.array(eta), np.array(cuts), shape=shape), np.array([-1, 1, 3])
    with ofg.enable():
        ours = pm.logp(dist, y)
    assert any(isinstance(part.owner_op, ofg.OpFromGraph) for part in ancestors([ours]))
    assert_allclose(ours.eval(mode=PLAIN), pm.logp(dist, y).eval(mode=PLAIN), strict=True)


def test_any_other_categorical_is_left_to_pymc():
    logits = -pt.exp(pt.tanh(pt.dot(np.ones((2, 3)), np.eye(3, 4))) + np.arange(4.0))
    with ofg.enable():
        term = pm.logp(pm.Categorical.dist(logit_p=logits), [0, 3])
    assert not any(isinstance(part.owner_op, ofg.OpFromGraph) for part in ancestors([term]))


def test_cutpoints_out_of_order_are_refused():
    with ofg.enable(), pytest.raises(pm.logprob.utils.ParameterValueError, match="ordered cutpoints"):
        pm.logp(pm.OrderedLogistic.dist(0.0, np.array([1.0, -1, 2])), 0).eval(mode=PLAIN)


@pytest.mark.slow
def test_advi_fits_a_censored_weibull_from_a_poor_start():
    rng = np.random.default_rng(0)
    with pm.Model(), ofg.enable():
        life = pm.Weibull.dist(pm.LogNormal("shape", 0.5, 0.3), pm.LogNormal("scale", 0.5, 1))
        batch = pm.Minibatch(np.minimum(9 * rng.weibull(1.5, 2000), 12), batch_size=200)
        pm.Censored("y", life, upper=12.0, observed=batch, total_size=2000)
        fit = pm.fit(4000, obj_optimizer=pm.adagrad_window(learning_rate=0.02), random_seed=0, progressbar=False)
    assert_allclose(np.exp(fit.mean.eval()), [1.5, 9], rtol=0.1)


@pytest.mark.parametrize("dist", [pm.Gamma.dist(1, 1), Gompertz.dist(1), Censored.dist(pm.Gamma.dist(1, 1))])
def test_pymc_may_ask_for_a_tail_at_a_plain_number(dist):
    with ofg.enable():
        assert_allclose(pm.logprob.abstract._logcdf_helper(dist, 0).eval(mode=PLAIN), -np.inf)
