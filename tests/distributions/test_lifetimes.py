"""Each family as PyMC spells it, the new ones, and a user's own."""

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from ofg.distributions import Censored, GeneralizedGamma, Gompertz, LogLogistic, define_family
from ofg.distributions.components import group_of
from tests.distributions.models import logp_and_gradient, rows, with_slopes
from tests.support import AWKWARD_NAME, PLAIN

Lomax = define_family(
    "Lomax",
    logp=lambda x, alpha, scale=1.0: pt.log(alpha / scale) - (alpha + 1) * pt.log1p(x / scale),
    logccdf=lambda x, alpha, scale: -alpha * pt.log1p(x / scale),
    support=(0, None),
    positive=["alpha", "scale"],
)
Waiting = define_family(
    AWKWARD_NAME.replace("\0", ""),
    logp=lambda k, rate: pt.log1mexp(-rate) - rate * k,
    logccdf=lambda k, rate: -rate * (k + 1),
    support=(0, None),
    positive="rate",
    discrete=True,
)
NEW = {
    "LogLogistic": (lambda **size: LogLogistic.dist(alpha=1.5, scale=3.0, **size), stats.fisk(1.5, scale=3)),
    "Gompertz": (lambda **size: Gompertz.dist(eta=0.2, scale=3.0, **size), stats.gompertz(0.2, scale=3)),
    "GeneralizedGamma": (lambda **size: GeneralizedGamma.dist(1.5, 2, 3, **size), stats.gengamma(1.5, 2, scale=3)),
    "a negative power": (lambda **size: GeneralizedGamma.dist(0.4, -2, **size), stats.gengamma(0.4, -2)),
    "Lomax": (lambda **size: Lomax.dist(2.5, **size), stats.lomax(2.5)),
    "Waiting": (lambda **size: Waiting.dist(rate=0.3, **size), stats.planck(0.3)),
}
STOCK = {
    "Gumbel": (lambda: pm.Gumbel.dist(1, 2), stats.gumbel_r(1, 2)),
    "Wald": (lambda: pm.Wald.dist(2, 3, alpha=0.1), stats.invgauss(2 / 3, 0.1, 3)),
    "HalfNormal": (lambda: pm.HalfNormal.dist(2), stats.halfnorm(scale=2)),
    "InverseGamma": (lambda: pm.InverseGamma.dist(3, 2), stats.invgamma(3, scale=2)),
    "Beta": (lambda: pm.Beta.dist(2, 6), stats.beta(2, 6)),
    "Binomial": (lambda: pm.Binomial.dist(20, logit_p=-1), stats.binom(20, 1 / (1 + np.e))),
    "Geometric": (lambda: pm.Geometric.dist(0.2), stats.geom(0.2)),
    "TruncatedNormal": (lambda: pm.TruncatedNormal.dist(1, 2, lower=0, upper=7), stats.truncnorm(-0.5, 3, 1, 2)),
    "Truncated": (lambda: pm.Truncated.dist(pm.Exponential.dist(1), upper=3), stats.truncexpon(3)),
}
each_new_family = pytest.mark.parametrize(("make", "law"), NEW.values(), ids=NEW)


def log_density(law, x):
    return law.logpmf(x) if hasattr(law, "pmf") else law.logpdf(x)


@pytest.mark.parametrize(("make", "law"), (NEW | STOCK).values(), ids=NEW | STOCK)
def test_a_family_is_read_with_pymc_s_parameters(make, law):
    dist, (a, b, c) = make(), law.ppf([0.3, 0.6, 0.9])
    assert group_of(dist.owner.op, dist.owner.inputs)
    got = rows(lambda: Censored("y", dist, observed=[b, None, c, a], interval_end=[b, a, None, c]))
    tails = [law.cdf(a), law.sf(c - hasattr(law, "pmf")), law.cdf(c) - law.cdf(a)]
    assert_allclose(got, [log_density(law, b), *np.log(tails)])


@each_new_family
def test_a_new_family_is_a_whole_distribution(make, law):
    dist, x = make(shape=(2, 4)), np.array([-1, 1, 2, 7])
    for function, exact in ((pm.logp, log_density(law, x)), (pm.logcdf, law.logcdf(x)), (pm.logccdf, law.logsf(x))):
        assert_allclose(function(dist, x).eval(mode=PLAIN), [exact] * 2, strict=True)
    q = np.array([0.01, 0.4, 0.9, 0.999])
    assert_allclose(pm.icdf(dist, q).eval(mode=PLAIN)[0], law.ppf(q))
    assert dist.type.shape == (2, 4)
    assert_allclose(pm.distributions.distribution.support_point(dist).eval(mode=PLAIN), np.full((2, 4), law.median()))


@pytest.mark.slow
@each_new_family
def test_a_new_family_draws_from_its_law(make, law):
    draws = pm.draw(cloudpickle.loads(cloudpickle.dumps(make(size=10_000))), draws=2, random_seed=0)
    points = law.ppf([0.05, 0.3, 0.6, 0.95])
    assert (draws[0] != draws[1]).any()
    assert_allclose((draws.reshape(-1, 1) <= points).mean(0), law.cdf(points), atol=0.012)


def test_a_new_family_is_a_prior_with_a_transform_and_a_name():
    with pm.Model() as model:
        Gompertz("x", 0.2, 3, shape=2)
    assert "x ~ Gompertz(0.2, 3)" in model.str_repr()
    assert_allclose(model.compile_logp(mode=PLAIN)({"x_log__": [0, 0]}), 2 * stats.gompertz.logpdf(1, 0.2, scale=3))


def test_the_log_logistic_s_far_tail_keeps_digits_that_scipy_s_loses():
    assert_allclose(pm.logccdf(LogLogistic.dist(1.5, 3), 1e9).eval(mode=PLAIN), -np.log1p((1e9 / 3) ** 1.5), 1e-14)


@pytest.mark.parametrize("dist", [LogLogistic.dist(-1.0), GeneralizedGamma.dist(1, 0), Lomax.dist(1, scale=0)])
def test_invalid_parameters_are_named(dist):
    with pytest.raises(pm.logprob.utils.ParameterValueError, match="scale > 0"):
        pm.logp(dist, 1.0).eval(mode=PLAIN)


@pytest.mark.parametrize("spelling", ["ours", "stock"])
def test_a_user_s_family_is_censored_and_truncated_in_compiled_loops(spelling):
    def add(t):
        if spelling == "ours":
            Censored("y", Lomax.dist(*t), upper=9.0, truncation=(0.5, None), observed=[1.0, 9.0])
        else:
            pm.Censored("y", pm.Truncated.dist(Lomax.dist(*t), lower=0.5), upper=9.0, observed=[1.0, 9.0])

    def exact(alpha, scale):
        law = stats.lomax(alpha, scale=scale)
        return law.logpdf(1) + law.logsf(9) - 2 * law.logsf(0.5)

    assert_allclose(logp_and_gradient(add, [2.0, 3.0], "NUMBA"), with_slopes(exact, [2.0, 3.0]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logccdf": None}, "needs a tail"),
        ({"logp": lambda x: -x}, "one or more parameters"),
        ({"logp": lambda x, *rates: -x}, "each by its name"),
        ({"positive": ["scale"]}, r"positive names 'scale', but the parameters of Own are \['rate'\]"),
        ({"support": (1, 0)}, "reversed or empty"),
        ({"logccdf": lambda x, rate: -x * rate.sum()}, "The logccdf of Own must be elementwise"),
        ({"logccdf": lambda x, rate: 0.0}, "must return a tensor"),
    ],
)
def test_a_bad_definition_is_refused(change, message):
    formulas = {"logp": lambda x, rate: pt.log(rate) - rate * x, "logccdf": lambda x, rate: -rate * x}
    with pytest.raises((TypeError, ValueError), match=message):
        define_family("Own", **formulas | change)
