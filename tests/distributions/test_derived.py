"""`membership`, `uncensored`, and a mixture that is not observed."""

import numpy as np
import pymc as pm
import pytensor
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import integrate, stats

from ofg.distributions import CensoredMixture, membership, uncensored
from tests.distributions.models import REWRITTEN

POSTERIOR = xr.Dataset({"mu": (("chain", "draw", "k"), [[[-1.0, 1.0]]])}, {"chain": [0], "draw": [0]})
QUIET = {"progressbar": False, "compile_kwargs": {"mode": REWRITTEN}}
FIRST, SECOND = np.array([-2.0, 0.5, 3.0]), np.array([3.0, 1.0, -0.5])


def two_sources(**arguments):
    return CensoredMixture("y", [0.3, 0.7], pm.Normal.dist(pm.Normal("mu", shape=2)), upper=3.0, **arguments)


def terms(y):
    law, y = stats.norm([-1, 1]), y[:, None]
    return [0.3, 0.7] * np.where(y == 3, law.sf(y), law.pdf(y))


def shares(y):
    return terms(y) / terms(y).sum(-1, keepdims=True)


def computed(model):
    return pm.compute_deterministics(POSTERIOR, model=model, **QUIET)["source"][0, 0]


@pytest.fixture
def model():
    with pm.Model() as model:
        pm.Deterministic("source", membership(two_sources(observed=pm.Data("rows", FIRST))))
    return model


@pytest.mark.parametrize("column", [np.array, pytensor.shared])
def test_membership_follows_observe_and_leaves_the_first_model_alone(model, column):
    assert_allclose(computed(copy := pm.observe(model, {"y": column(SECOND)})), shares(SECOND))
    (as_sampled,) = copy.replace_rvs_by_values([copy["source"]])
    assert_allclose(as_sampled.eval({copy.value_vars[0]: [-1, 1]}, mode=REWRITTEN), shares(SECOND))
    with copy:
        assert_allclose(model["source"].eval({model["mu"]: [-1, 1]}, mode=REWRITTEN), shares(FIRST))


def test_membership_in_a_copy_follows_set_data_once_compiled(model):
    with model.copy() as copy:
        function = copy.compile_fn(copy["source"], inputs=[copy["mu"]], mode=REWRITTEN)
        pm.set_data({"rows": SECOND[:2]})
    assert_allclose(function({"mu": [-1, 1]}), shares(SECOND[:2]))


def test_membership_in_a_copy_needs_that_copy_s_context(model):
    copy = pm.observe(model, {"y": SECOND})
    with pytest.raises(ValueError, match="inside a `with` block of that copy"):
        copy["source"].eval({copy["mu"]: [-1, 1]}, mode=REWRITTEN)


def test_membership_makes_no_draws():
    with pm.Model() as model:
        mu = pm.Normal("mu", shape=2)
        only_logp = pm.CustomDist.dist(mu[0], logp=lambda x, mu: pm.logp(pm.Normal.dist(mu), x))
        y = CensoredMixture("y", [0.3, 0.7], [only_logp, pm.Normal.dist(mu[1])], observed=FIRST[:2])
        pm.Deterministic("source", membership(y))
    assert_allclose(computed(model), shares(FIRST[:2]))


def test_total_size_scales_the_likelihood_and_leaves_membership_and_draws():
    with pm.Model() as model:
        y = two_sources(observed=FIRST, total_size=30)
        pm.Deterministic("source", membership(y))
        assert pm.draw(uncensored("u", y), mode=REWRITTEN).shape == (3,)
    assert_allclose(computed(model), shares(FIRST))
    assert_allclose(model.compile_logp(y, mode=REWRITTEN)({"mu": [-1, 1]}), 10 * np.log(terms(FIRST).sum(-1)).sum())


def test_membership_of_a_minibatch_is_that_batch_s():
    with pm.Model() as model:
        batch = pm.Minibatch(FIRST, batch_size=2)
        source = membership(two_sources(observed=batch, total_size=3))
    function = model.compile_fn([batch, source], inputs=[model["mu"]], mode=REWRITTEN, random_seed=0)
    results = [function({"mu": [-1, 1]}) for _ in range(4)]
    assert len({tuple(rows) for rows, _ in results}) > 1
    assert_allclose([got for _, got in results], [shares(rows) for rows, _ in results])


def test_uncensored_is_drawn_on_request_and_disturbs_nothing_else(model):
    trace = xr.DataTree.from_dict({"posterior": POSTERIOR})
    with model:
        uncensored("u", model["y"])
        assert_allclose(
            pm.compute_log_likelihood(trace, **QUIET).log_likelihood["y"][0, 0], np.log(terms(FIRST).sum(-1))
        )
        draws = pm.sample_posterior_predictive([{"mu": [9.0, 9.0]}], var_names=["y", "u"], random_seed=0, **QUIET)
    assert draws.posterior_predictive["y"].max() == 3 < draws.posterior_predictive["u"].min()
    assert model.free_RVs == [model["mu"]]
    assert_allclose(computed(model), shares(FIRST))


def latent(components, **arguments):
    """The sampler's name for the variable, and a function from what it moves to the value and the density."""
    with pm.Model() as model:
        z = CensoredMixture("z", [0.4, 0.6], components, **arguments)
    function = model.compile_fn([*model.replace_rvs_by_values([z]), model.logp()], mode=REWRITTEN, point_fn=False)
    assert np.isfinite(function(*model.initial_point(random_seed=0).values())[1])
    return model.value_vars[0].name, function


@pytest.mark.parametrize(
    ("components", "arguments", "name", "law"),
    [
        (pm.Weibull.dist([2.0, 2.0], 1), {}, "z_log__", stats.weibull_min(2)),
        (
            pm.Weibull.dist([2.0, 2.0], 1),
            {"transform": pm.distributions.transforms.log},
            "z_log__",
            stats.weibull_min(2),
        ),
        (pm.Uniform.dist(-1, 2, shape=2), {}, "z_interval__", stats.uniform(-1, 3)),
        (pm.Weibull.dist([2.0, 2.0], 1), {"lower": 0.5, "upper": 1.25}, "z_log__", stats.weibull_min(2)),
        (pm.Normal.dist([1.0, 1.0]), {"lower": 0.5, "upper": 1.25}, "z_uncensored__", stats.norm(1)),
    ],
)
def test_a_latent_mixture_is_sampled_on_its_support_with_the_mass_at_its_limits(components, arguments, name, law):
    got, function = latent(components, **arguments)
    grid = np.linspace(-9, 9, 181)
    values, log_density = np.transpose([function(x) for x in grid])
    assert got == name
    assert_allclose(integrate.trapezoid(np.exp(log_density), grid), 1, atol=1e-3)
    limits = arguments.get("lower", -np.inf), arguments.get("upper", np.inf)
    mean = law.expect(lambda x: np.clip(x, *limits))
    assert_allclose(integrate.trapezoid(values * np.exp(log_density), grid), mean, atol=2e-3)


@pytest.mark.parametrize(
    ("components", "arguments", "message"),
    [
        ([pm.Normal.dist(), pm.DiracDelta.dist(0.0)], {}, "never land on its point masses"),
        (pm.Poisson.dist([1.0, 2.0]), {"upper": 2.5}, "never land on its point masses"),
        (pm.Normal.dist([0.0, 1.0]), {"event": [1, 0]}, "describe observed rows"),
    ],
)
def test_a_latent_mixture_that_no_sampler_would_get_right_is_refused(components, arguments, message):
    with pytest.raises(ValueError, match=message):
        latent(components, **arguments)
