"""Models whose data are in `pm.Data`, under `enable()`."""

import gc

import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ofg
from ofg.distributions import Censored
from tests.support import variants_in

N, N_GROUPS = 600, 4


def sample(seed):
    rng = np.random.default_rng(seed)
    group = rng.integers(N_GROUPS, size=N)
    return {"group": group, "y": rng.normal(rng.normal(0, 3, N_GROUPS)[group])}


def test_a_censored_regression_follows_set_data_with_no_lookup():
    def draw(seed):
        rng = np.random.default_rng(seed)
        return {"x": rng.normal(size=N), "seen": rng.random(N) < 0.6, "y": rng.weibull(2, N)}

    with pm.Model() as model, ofg.enable():
        x, seen, y = (pm.Data(name, values) for name, values in draw(0).items())
        Censored("life", pm.Weibull.dist(2, pt.exp(pm.Flat("slope") * x)), event=seen, observed=y)
        function = model.logp_dlogp_function(ravel_inputs=True, mode="NUMBA")._pytensor_function

    def exact(slope, x, seen, y):
        life = stats.weibull_min(2, scale=np.exp(slope * x))
        return np.where(seen, life.logpdf(y), life.logsf(y)).sum()

    for data in map(draw, (0, 1)):
        pm.set_data(data, model=model)
        value, gradient = function(np.array([0.3]))
        assert_allclose(value, exact(0.3, **data), rtol=1e-12)
        assert_allclose(gradient, (exact(0.3 + 1e-6, **data) - exact(0.3 - 1e-6, **data)) / 2e-6, rtol=1e-6)
        plan = variants_in(function).guard.variant.plan
        assert not any(operand.lookups for nest in plan.nests for operand in nest.operands)


def test_an_unchanged_censored_regression_splits_its_matrix_by_status():
    rng = np.random.default_rng(0)
    X, upper = rng.normal(size=(N, 3)), rng.normal(size=N)
    y, slopes = np.minimum(rng.normal(size=N), upper), np.array([0.3, -0.2, 0.1])
    with pm.Model() as model, ofg.enable():
        latent = pm.Normal.dist(pm.Data("X", X) @ pm.Flat("slopes", shape=3))
        pm.Censored("y", latent, upper=pm.Data("upper", upper), observed=pm.Data("seen", y))
        function = model.logp_dlogp_function(ravel_inputs=True, mode="NUMBA")._pytensor_function
    exact = stats.norm(X @ slopes)
    assert_allclose(function(slopes)[0], np.where(y < upper, exact.logpdf(y), exact.logsf(y)).sum())
    assert not any(
        operand.lookups for nest in variants_in(function).guard.variant.plan.nests for operand in nest.operands
    )


def test_minibatches_differ_from_call_to_call():
    data = sample(0)
    with pm.Model() as model, ofg.enable():
        group, y = pm.Minibatch(*(pm.Data(name, values) for name, values in data.items()), batch_size=300)
        pm.Normal("seen", pm.Flat("mean", shape=N_GROUPS)[group], observed=y, total_size=N)
        slopes = model.compile_fn(model.dlogp(), inputs=model.value_vars, mode="NUMBA", random_seed=0)
    draws = np.array([slopes({"mean": np.zeros(N_GROUPS)}) for _ in range(400)])
    assert len(np.unique(draws[:, 0])) == len(draws)
    assert (abs(draws.mean(0) - np.bincount(data["group"], data["y"])) < 4 * draws.std(0) / 20).all()


@pytest.mark.slow
def test_nutpie_s_copies_are_trusted_and_with_data_is_noticed():
    with pm.Model() as model, ofg.enable():
        group, y = (pm.Data(name, values) for name, values in sample(0).items())
        pm.Normal("seen", pm.Flat("mean", shape=N_GROUPS)[group], observed=y)
        compiled = nutpie.compile_pymc_model(model)
    for seed in (0, 1, 2):
        data = sample(seed)
        # The earlier copies are dropped first, so that the new ones may get their addresses.
        compiled = compiled.with_data(**data)
        gc.collect()
        draws = nutpie.sample(compiled, draws=300, tune=200, chains=2, seed=0, progress_bar=False).posterior["mean"]
        assert_allclose(
            draws.mean(("chain", "draw")), np.bincount(data["group"], data["y"]) / np.bincount(data["group"]), atol=0.03
        )
        assert len(variants_in(compiled.logp_func).guard.variant.sealed) == 2
