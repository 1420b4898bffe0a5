"""`Censored`, and pairs of bounds, truncation and counts on both distributions."""

import arviz as az
import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

from ofg.distributions import Censored, CensoredMixture, membership, uncensored
from tests.distributions.models import REWRITTEN, compile_rows, logp_and_gradient, rows, with_slopes
from tests.support import PLAIN

LIFE = stats.weibull_min(1.5, scale=2)
QUIET = {"progressbar": False, "compile_kwargs": {"mode": REWRITTEN}}


def weibull(**arguments):
    return Censored("y", pm.Weibull.dist(1.5, 2), **arguments)


def as_data(**columns):
    return {name: pm.Data(name, np.array(column)) for name, column in columns.items()}


@pytest.mark.parametrize("missing", [np.nan, None, pd.NA, np.inf])
def test_statuses_are_read_from_pairs_of_bounds(missing):
    before = -np.inf if missing is np.inf else missing
    left, right = pd.Series([1, 2, before, 1, 0], dtype=object), pd.Series([1, missing, 0.5, 4, 2], dtype=object)
    expected = [LIFE.pdf(1), LIFE.sf(2), LIFE.cdf(0.5), LIFE.cdf(4) - LIFE.cdf(1), LIFE.cdf(2)]
    assert_allclose(rows(lambda: weibull(observed=left, interval_end=right)), np.log(expected))


@pytest.mark.parametrize("dtypes", [("float32", "float64"), ("float64", "float32"), ("float32", "float32")])
def test_equal_bounds_are_an_exact_value_in_any_precision(dtypes):
    left, right = (np.array([0.1, 0.7, 2], dtype) for dtype in dtypes)
    assert_allclose(rows(lambda: weibull(observed=left, interval_end=right)), LIFE.logpdf([0.1, 0.7, 2]), rtol=1e-6)


def test_a_float32_value_may_be_at_its_truncation():
    y, expected = np.float32([0.1, 0.7]), [LIFE.logpdf(0.1) - LIFE.logcdf(0.1), 0]
    got = rows(lambda: weibull(observed=y, event=[1, 0], truncation=([0, 0.7], [0.1, np.inf])))
    assert_allclose(got, expected, atol=1e-6)


def test_counts_may_have_bounds():
    law, left, right = stats.poisson(3), [2, np.nan, 4, 1], [2, 1, np.nan, 3]
    got = rows(lambda: Censored("y", pm.Poisson.dist(3.0), observed=left, interval_end=right))
    assert_allclose(got, np.log([law.pmf(2), law.cdf(1), law.sf(3), law.pmf([2, 3]).sum()]))


def enumerated(masses, status, x, end, low, high):
    """The conditional probability of a row, as a sum over counts."""
    k = np.arange(len(masses))
    event, window = {0: k == x, -1: k <= x, 1: k >= x, 2: (k > x) & (k <= end)}[status], (k > low) & (k <= high)
    return masses[event & window].sum() / masses[window].sum()


@pytest.fixture(scope="module", params=["low", "high", "both"])
def truncated_counts(request):
    """Compiled once, for any rows."""
    inputs = x, end, low, high = pytensor.tensor.dvectors(4)
    window = {"low": (low, None), "high": (None, high), "both": (low, high)}[request.param]
    codes, parts = pytensor.tensor.lvector(), [pm.DiracDelta.dist(0), pm.Poisson.dist(3.0), pm.Geometric.dist(0.4)]
    dist = CensoredMixture.dist([0.2, 0.5, 0.3], parts, censoring=codes, interval_end=end, truncation=window)
    return request.param, pytensor.function([codes, *inputs], pm.logp(dist, x), PLAIN, on_unused_input="ignore")


@settings(max_examples=25)
@given(st.sampled_from([0, -1, 1, 2]), st.integers(0, 12), *[st.integers(0, 8)] * 3)
def test_a_truncated_count_has_its_conditional_probability(truncated_counts, status, x, down, width, up):
    (kind, function), k = truncated_counts, np.arange(200)
    x = x / 2 if status else x // 2
    end, low, high = np.floor(x) + 1 + width, x - down / 2, np.floor(x) + 1 + up / 2
    low = low - 1 if status in (0, -1) else low
    masses = 0.2 * (k == 0) + 0.5 * stats.poisson.pmf(k, 3) + 0.3 * stats.geom.pmf(k, 0.4)
    expected = enumerated(masses, status, x, end, -1 if kind == "high" else low, np.inf if kind == "low" else high)
    assert_allclose(np.exp(function([status], [x], [end], [low], [high])), [expected], rtol=1e-10)


@pytest.mark.parametrize("container", [dict, as_data], ids=["constants", "pm.Data"])
def test_late_entry_and_counts_condition_the_whole_mixture(container):
    y, end, entry, high = np.array([[2, 3, 4, 0.5, 2], [2, np.inf, 5, 3, np.inf], [0, 1, 2.5, 1, 2], [9, 8, 4.5, 7, 9]])
    high[1], counts = np.inf, np.array([3, 4000, 0.5, 1, 2])

    def add(t):
        parts, columns = (
            [pm.Weibull.dist(t[1], t[2]), pm.DiracDelta.dist(np.inf)],
            container(observed=y, interval_end=end, counts=counts, entry=entry, high=high),
        )
        CensoredMixture("y", [t[0], 1 - t[0]], parts, truncation=(columns.pop("entry"), columns.pop("high")), **columns)

    def exact(p, shape, scale):
        life = stats.weibull_min(shape, scale=scale)

        def between(start, stop):
            return p * (life.sf(start) - life.sf(stop)) + (1 - p) * np.isinf(stop)

        own = np.where(y == end, p * life.pdf(y), between(np.maximum(y, entry), np.minimum(end, high)))
        return counts @ np.log(own / between(entry, high))

    assert_allclose(logp_and_gradient(add, [0.7, 0.8, 5.0], "NUMBA"), with_slopes(exact, [0.7, 0.8, 5.0]), rtol=1e-7)


def test_entry_far_in_the_tail_keeps_its_gradient():
    def add(t):
        Censored("y", pm.Exponential.dist(t[0]), event=[1, 0], truncation=(5000, None), observed=[5001, 5003])

    assert_allclose(logp_and_gradient(add, [2.0]), [np.log(2) - 8, 0.5 - 4])


def test_a_family_of_pymc_s_own_is_truncated_too():
    def add(t):
        Censored("y", pm.Laplace.dist(*t), event=[1, 0], truncation=([-np.inf, 0], 4), observed=[1, 2])

    def exact(mu, b):
        cdf = stats.laplace(mu, b).cdf
        return np.log(stats.laplace(mu, b).pdf(1) / cdf(4) * (cdf(4) - cdf(2)) / (cdf(4) - cdf(0)))

    assert_allclose(logp_and_gradient(add, [0.3, 1.2]), with_slopes(exact, [0.3, 1.2]))


def test_a_hurdle_is_censored_and_truncated_with_its_zeros():
    def hurdle(**arguments):
        return rows(lambda: Censored("y", pm.HurdleGamma.dist(psi=0.4, alpha=0.8, beta=1.0), **arguments))

    law = stats.gamma(0.8)
    assert_allclose(hurdle(observed=[0, 2, 0], event=[1, 1, 0]), np.log([0.6, 0.4 * law.pdf(2), 1]), atol=1e-14)
    got = hurdle(observed=[2, 0], event=[1, 0], truncation=(0, None))
    assert_allclose(got, [law.logpdf(2), 0], atol=1e-14)


def test_a_row_that_never_occurred_adds_nothing_even_if_it_is_impossible():
    def add(t):
        Censored("y", pm.Exponential.dist(t[0]), counts=[2, 0], observed=[1.0, -1.0])

    assert_allclose(logp_and_gradient(add, [2.0]), [2 * (np.log(2) - 2), 2 * (0.5 - 1)])


def test_new_rows_are_checked_and_a_compiled_function_gives_them_no_probability():
    with pm.Model() as model:
        columns = as_data(observed=[1.0, 2.0], counts=[1.0, 2.0], entry=[0.0, 1.0])
        weibull(truncation=(columns.pop("entry"), None), **columns)
        function = compile_rows(model)
        pm.set_data({"observed": [1.0, 2, 3, 4], "counts": [3.0, 1, -1, 1], "entry": [0.5, 2, 0, np.nan]})
    assert_allclose(function(), [3 * (LIFE.logpdf(1) - LIFE.logsf(0.5)), -np.inf, -np.inf, -np.inf])
    with pytest.raises(ValueError, match="Row 3 has no truncation"):
        model.logp()


def test_a_minibatch_keeps_each_row_with_its_entry_and_count():
    y, entry, counts = np.arange(1.0, 9), np.arange(8) / 2, np.arange(8.0) + 2
    with pm.Model() as model:
        batch = pm.Minibatch(y, entry, counts, batch_size=4)
        weibull(observed=batch[0], truncation=(batch[1], None), counts=batch[2], total_size=8)
    terms, drawn = model.compile_fn([model.logp(sum=False)[0], batch[0]], inputs=[], mode=REWRITTEN)({})
    assert_allclose(terms, 2 * (counts * (LIFE.logpdf(y) - LIFE.logsf(entry)))[drawn.astype(int) - 1])


def test_columns_follow_dims_into_the_pointwise_log_likelihood():
    y, entry, scales = np.array([[1.0, 2, 3], [2, 3, 4]]), np.array([0, 1, 0.5]), np.linspace(1.5, 2.5, 200)
    with pm.Model(coords={"site": list("ab"), "unit": list("uvw")}):
        life, counts = pm.Weibull.dist(1.5, pm.HalfNormal("scale")), np.array([[1], [2]])
        Censored("y", life, truncation=(entry, None), counts=counts, observed=y, dims=("site", "unit"))
        trace = az.from_dict({"posterior": {"scale": scales.reshape(2, -1)}})
        found = pm.compute_log_likelihood(trace, **QUIET).log_likelihood["y"]
    law = stats.weibull_min(1.5, scale=scales.reshape(2, -1, 1, 1))
    assert found.dims[2:] == ("site", "unit")
    assert_allclose(found, counts * (law.logpdf(y) - law.logsf(entry)))


def draws_of(model, name="y", **posterior):
    trace = xr.Dataset({key: (("chain", "draw"), [values]) for key, values in posterior.items()})
    trace = trace.assign_coords(chain=[0], draw=trace.draw)
    found = pm.sample_posterior_predictive(trace, model, var_names=[name], progressbar=False, random_seed=0)
    return found.posterior_predictive[name].values[0]


@pytest.mark.slow
def test_predictive_draws_are_of_rows_that_would_be_recorded():
    with pm.Model() as model:
        entry, life = pm.Data("entry", [0.0, 1.0]), pm.Weibull.dist(1.5, pm.HalfNormal("scale"))
        y = Censored("y", life, truncation=(entry, None), upper=500.1, observed=[1.0, 2.0], shape=entry.shape)
        uncensored("lifetime", y)
        pm.set_data({"entry": (entries := np.array([0, 3, 300, 500]))})
    model = cloudpickle.loads(cloudpickle.dumps(model))
    draws = draws_of(model, scale=np.full(2000, 2.0))
    for column, entry in zip(draws.T[:3], entries, strict=False):
        assert stats.kstest(LIFE.logsf(entry) - LIFE.logsf(column), "expon").pvalue > 0.001
    assert_allclose(np.mean(draws[:, 3] == 500.1), np.exp(LIFE.logsf(500.1) - LIFE.logsf(500)), atol=0.04)
    assert stats.kstest(draws_of(model, "lifetime", scale=np.full(500, 2.0))[:, 3], LIFE.cdf).pvalue > 0.001


@pytest.mark.slow
def test_truncated_draws_of_a_mixture_reweigh_its_components():
    parts = [pm.Poisson.dist(2.0), pm.DiracDelta.dist(np.inf)]
    draws = pm.draw(CensoredMixture.dist([0.9, 0.1], parts, truncation=(3, None), shape=20_000), random_seed=0)
    masses = np.array([*0.9 * stats.poisson.pmf([4, 5], 2), 0.1]) / (0.1 + 0.9 * stats.poisson.sf(3, 2))
    assert draws.min() == 4
    assert_allclose([np.mean(draws == value) for value in (4, 5, np.inf)], masses, atol=0.012)


@pytest.mark.slow
def test_truncated_draws_of_clipped_counts_leave_out_the_lower_bound():
    counts = pm.Censored.dist(pm.Poisson.dist(3.0), 1, 4)
    draws = pm.draw(Censored.dist(counts, truncation=(2, None), shape=5000), random_seed=0)
    assert np.unique(draws).tolist() == [3, 4]
    assert_allclose(np.mean(draws == 3), stats.poisson.pmf(3, 3) / stats.poisson.sf(2, 3), atol=0.025)


def test_membership_is_conditional_on_being_recorded():
    with pm.Model():
        parts = pm.Normal.dist([0.0, 2.0])
        y = CensoredMixture("y", [0.3, 0.7], parts, censoring="left", truncation=(0, None), counts=5, observed=[1.0])
        got = membership(y).eval(mode=REWRITTEN)
    shares = [0.3, 0.7] * (stats.norm.cdf(1, [0, 2]) - stats.norm.cdf(0, [0, 2]))
    assert_allclose(got, [shares / shares.sum()])


@pytest.mark.parametrize(
    ("window", "limits"),
    [((1.0, 3.0), {"upper": 2.5}), ((-5.0, 3.0), {}), ((1.0, None), {}), ((1.0, None), {"upper": 2.5})],
)
def test_a_truncated_variable_that_is_not_observed_has_a_proper_density(window, limits):
    with pm.Model() as model:
        weibull(truncation=window, **limits)
    ((name, _),), grid = model.initial_point().items(), np.linspace(-25, 25, 201)
    function = model.compile_fn([model.logp(), *model.replace_rvs_by_values([model["y"]])], mode=PLAIN)
    assert np.isfinite(function(model.initial_point())).all()
    logp, values = np.transpose([function({name: z}) for z in grid])
    assert max(window[0], 0) <= values.min() < values.max() <= limits.get("upper", window[1] or np.inf)
    assert_allclose(integrate.trapezoid(np.exp(logp), grid), 1, rtol=1e-6)


def test_counts_need_observed_rows():
    with pm.Model() as model:
        weibull(counts=3)
    with pytest.raises(ValueError, match="counts describe observed rows"):
        model.logp()


def test_the_caller_s_bounds_are_left_as_they_were():
    left = np.array([np.nan, 1.0])
    with pm.Model():
        weibull(observed=left, interval_end=[1.0, 2.0])
    assert_array_equal(left, [np.nan, 1.0])
