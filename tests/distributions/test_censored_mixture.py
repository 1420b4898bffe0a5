"""The likelihood through `pm.Model`, against mpmath."""

from functools import partial

import mpmath as mp
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import ofg
from ofg.distributions import CensoredMixture, membership
from ofg.gradients.likelihoods.family import Status
from tests.distributions.models import REWRITTEN, logp_and_gradient, rows, with_slopes
from tests.gradients.exact_families import log_probability

# For each family: PyMC's distribution of two numbers, and the parameters that they stand for.
DISTS = {
    "normal": (pm.Normal.dist, lambda a, b: (a, b)),
    "log_normal": (pm.LogNormal.dist, lambda a, b: (a, b)),
    "weibull": (pm.Weibull.dist, lambda a, b: (a, b)),
    "exponential": (lambda a, b: pm.Exponential.dist(a * b), lambda a, b: (1 / (a * b),)),
    "gamma": (pm.Gamma.dist, lambda a, b: (a, 1 / b)),
    "logistic": (pm.Logistic.dist, lambda a, b: (a, b)),
    "student_t": (lambda a, b: pm.StudentT.dist(a, mu=0, sigma=b), lambda a, b: (a, 0, b)),
    "poisson": (lambda a, b: pm.Poisson.dist(a * b), lambda a, b: (a * b,)),
    "negative_binomial": (lambda a, b: pm.NegativeBinomial.dist(mu=a, alpha=b), lambda a, b: (b, mp.log(b / a))),
}
# Two families, (logit, a0, b0, a1, b1), a value at the upper limit and an exact one.
HARD = {
    "ten sigma": (["normal"] * 2, (0.3, 0, 1, 1, 1), 10, 0.5),
    "a weight underflows": (["normal"] * 2, (800, 0, 1, 50, 1), 50, 0.5),
    "past wear-out": (["weibull"] * 2, (0.3, 0.7, 1, 8, 2), 5, 1),
    "both tails underflow": (["weibull", "gamma"], (0.3, 1.5, 1, 5, 20), 100, 1),
    "heavy tails": (["student_t", "log_normal"], (0.3, 4, 1, 1, 1), 1e5, 1),
    "light tails": (["logistic", "exponential"], (0.3, 0, 1, 2, 0.5), 900, 1),
    "top-coded counts": (["poisson", "negative_binomial"], (0.3, 2, 3, 5, 3), 100, 3),
}


def ours(w, components, **data):
    CensoredMixture("y", w, components, **data)


def mixture_of_censored(w, components, observed, upper):
    pm.Mixture("y", w, [pm.Censored.dist(component, upper=upper) for component in components], observed=observed)


def censored_of_mixture(w, components, **data):
    pm.Censored("y", pm.Mixture.dist(w, components), **data)


@mp.workdps(60)
def check(case, spelling=ours, mode=REWRITTEN, data=np.array):
    names, point, limit, exact = HARD[case]

    def add_likelihood(t):
        components = [DISTS[name][0](t[1 + 2 * k], t[2 + 2 * k]) for k, name in enumerate(names)]
        w = pt.special.softmax(pt.stack([t[0], 0]))
        spelling(w, components, observed=data([limit, exact, limit]), upper=limit)

    def expected(logit, *numbers):
        parts = [(mp.sigmoid(logit), names[0], numbers[:2]), (mp.sigmoid(-logit), names[1], numbers[2:])]
        return sum(
            mp.log(
                sum(w * mp.exp(log_probability(name, status, x, None, *DISTS[name][1](*ab))) for w, name, ab in parts)
            )
            for status, x in [(Status.RIGHT, limit), (Status.NONE, exact), (Status.RIGHT, limit)]
        )

    orders = np.eye(6, 5, -1, int).tolist()
    wanted = [float(mp.diff(expected, list(map(mp.mpf, point)), order, h=1e-15)) for order in orders]
    assert_allclose(logp_and_gradient(add_likelihood, point, mode), wanted, rtol=1e-9, atol=1e-12)


@pytest.mark.sampled(7)
@pytest.mark.parametrize("case", HARD)
def test_value_and_gradient_in_the_far_tails(case):
    check(case)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["NUMBA", "JAX", "OFG_TORCH"])
def test_each_backend_with_data_that_can_change(mode):
    check("both tails underflow", mode=mode, data=lambda values: pm.Data("rows", np.array(values, float)))


@pytest.mark.parametrize("mode", ["CVM"])
def test_the_c_backend(mode):
    value = logp_and_gradient(lambda t: ours([1.0], pm.Gamma.dist(t, 1), upper=900, observed=[900]), [1.0], mode)
    assert_allclose(value, [-900, float(mp.diff(lambda a: mp.log(mp.gammainc(a, 900, regularized=True)), 1))])


@pytest.mark.sampled(4)
@pytest.mark.parametrize("spelling", [mixture_of_censored, censored_of_mixture])
@pytest.mark.parametrize("case", ["past wear-out", "top-coded counts"])
def test_enable_repairs_an_unchanged_model(case, spelling):
    with ofg.enable():
        check(case, spelling)


def test_without_enable_stock_s_models_are_left_alone():
    with pytest.raises(AssertionError, match="nan"), np.errstate(all="ignore"):
        check("past wear-out", mixture_of_censored)


def test_a_weight_of_exactly_zero_has_its_gradient():
    def add(t):
        ours(pt.stack([t[0], 1 - t[0]]), pm.Normal.dist([0.0, 1.0]), upper=1.0, observed=[1.0, 1.0])

    assert_allclose(logp_and_gradient(add, [0.0]), [2 * np.log(0.5), float(4 * mp.ncdf(-1) - 2)])


def test_sigmoid_weights_do_not_underflow():
    def add(t):
        ours([pm.math.sigmoid(t[0]), 1 - pm.math.sigmoid(t[0])], pm.Normal.dist([0.0, 60.0]), observed=[60.0])

    assert_allclose(logp_and_gradient(add, [900.0]), [stats.norm.logpdf(0) - 900, -1])


def test_a_float32_reading_at_a_float64_limit_is_censored():
    def add(t):
        ours([0.5, 0.5], pm.Normal.dist(t), lower=0.1, observed=np.float32([0.1, 0.1]))

    assert_allclose(logp_and_gradient(add, [2.0, 2.0])[0], 2 * stats.norm.logcdf(-1.9))


@pytest.mark.parametrize(
    "impossible", [pm.LogNormal.dist, lambda a: pm.Wald.dist(pt.exp(a), 1.0), lambda a: pm.HalfNormal.dist(pt.exp(a))]
)
def test_a_component_that_cannot_explain_a_row_adds_exactly_zero(impossible):
    def add(t):
        ours([0.5, 0.5], [pm.Normal.dist(t[0]), impossible(t[1])], censoring=["left", "none"], observed=[-0.5, -2.0])

    value, _, slope = logp_and_gradient(add, [0.0, 0.3])
    assert_allclose(value, 2 * np.log(0.5) + stats.norm.logcdf(-0.5) + stats.norm.logpdf(-2))
    assert slope == 0


@pytest.mark.slow
def test_an_interval_that_reaches_an_end_of_the_support_is_a_tail():
    def add(t, **data):
        ours([0.4, 0.6], [pm.Weibull.dist(t[0], t[1]), pm.LogNormal.dist(t[2])], **data)

    intervals = partial(add, censoring=["interval"] * 2, observed=[0, 2.0], interval_end=[1.5, np.inf])
    tails = partial(add, censoring=["left", "right"], observed=[1.5, 2.0])
    assert_allclose(logp_and_gradient(intervals, [1.3, 2, 0.1]), logp_and_gradient(tails, [1.3, 2, 0.1]))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "nested",
    [
        lambda t: pm.Censored.dist(pm.Normal.dist(t), upper=50),
        lambda t: pm.Mixture.dist([0.5, 0.5], pm.Normal.dist([t, t])),
    ],
    ids=["censored", "mixture"],
)
def test_a_component_may_be_built_from_another_distribution(nested):
    def add(t):
        ours([0.5, 0.5], [nested(t[0]), pm.Normal.dist(t[0])], censoring=["none", "right"], observed=[1.0, 0.0])

    expected = [stats.norm.logpdf(1) + np.log(0.5), 1 + 2 * stats.norm.pdf(0)]
    assert_allclose(logp_and_gradient(add, [0.0]), expected)


@pytest.mark.parametrize(
    ("other", "oracle"),
    [
        (lambda t: pm.TruncatedNormal.dist(t, 1, lower=0), lambda t: stats.truncnorm(-t, np.inf, t)),
        (lambda t: pm.Pareto.dist(t, 0.1), lambda t: stats.pareto(t, scale=0.1)),
    ],
    ids=["an infinite bound", "NaN outside the support"],
)
def test_masking_another_family_leaves_its_slope_finite(other, oracle):
    y = np.array([1.0, -1.0])

    def add(t):
        ours([0.5, 0.5], [other(t[0]), pm.Normal.dist()], observed=y)

    below, above = (np.log(oracle(0.7 + step).pdf(y) + stats.norm.pdf(y)).sum() for step in (-1e-5, 1e-5))
    assert_allclose(logp_and_gradient(add, [0.7])[1], (above - below) / 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("bounds", [(0, np.inf), (-np.inf, 2)])
def test_a_truncated_normal_has_a_finite_slope_in_both_tails(bounds):
    statuses, y = ["none", "left", "right"] * 3, np.repeat([-1.0, 1.0, 3.0], 3)

    def add(t):
        truncated = pm.TruncatedNormal.dist(t[0], t[1], lower=bounds[0], upper=bounds[1])
        ours([0.5, 0.5], [truncated, pm.Normal.dist()], censoring=statuses, observed=y)

    def exact(mu, sigma):
        dists = stats.truncnorm(*((bound - mu) / sigma for bound in bounds), mu, sigma), stats.norm()
        terms = [[d.pdf(y), d.cdf(y), d.sf(y)] for d in dists]
        return np.log(np.mean(terms, 0)[np.arange(9) % 3, np.arange(9)]).sum()

    assert_allclose(logp_and_gradient(add, [0.7, 1.3]), with_slopes(exact, [0.7, 1.3]))


def probabilities(dist, status, y, end):
    at_least = dist.sf(y - 1) if hasattr(dist, "pmf") else dist.sf(y)
    density = dist.pmf(y) if hasattr(dist, "pmf") else dist.pdf(y)
    return np.select([status == code for code in Status], [density, dist.cdf(y), at_least, dist.cdf(end) - dist.cdf(y)])


@pytest.mark.sampled(4)
@pytest.mark.parametrize("shape", [(8,), (4, 2)])
@pytest.mark.parametrize("kind", ["batched", "list", "other batched", "counts"])
def test_weights_and_parameters_by_row_with_every_status(kind, shape):
    rng = np.random.default_rng(0)
    w, mu = rng.dirichlet(np.ones(3), shape), rng.uniform(1, 3, (*shape, 3))
    y, status = rng.integers(1, 5, shape), np.resize(list(Status), shape)
    end = np.where(status == Status.INTERVAL, y + 2, np.nan)
    a, b, c = np.moveaxis(mu, -1, 0)
    components, oracles = {
        "batched": lambda: (pm.Normal.dist(mu, 2), [stats.norm(m, 2) for m in (a, b, c)]),
        "list": lambda: (
            [pm.Normal.dist(a), pm.Normal.dist(1), pm.Gumbel.dist(c, 2)],
            [stats.norm(a), stats.norm(1), stats.gumbel_r(c, 2)],
        ),
        "other batched": lambda: (pm.Laplace.dist(mu, 1), [stats.laplace(m) for m in (a, b, c)]),
        "counts": lambda: (
            [pm.Poisson.dist(a), pm.Geometric.dist(1 / b), pm.DiracDelta.dist(2)],
            [stats.poisson(a), stats.geom(1 / b), stats.randint(2, 3)],
        ),
    }[kind]()
    parts = w * np.stack([probabilities(oracle, status, y, end) for oracle in oracles], -1)
    with pm.Model():
        rv = CensoredMixture("y", w, components, censoring=status, interval_end=end, observed=y)
        assert_allclose(pm.logp(rv, y).eval(mode=REWRITTEN), np.log(parts.sum(-1)), strict=True)
        assert_allclose(membership(rv).eval(mode=REWRITTEN), parts / parts.sum(-1, keepdims=True), atol=1e-15)


def test_a_cure_model_reaches_the_reference_likelihood():
    from examples.defective_circuits import load_circuits

    hours, failed = load_circuits()

    def add(t):
        components = [pm.Weibull.dist(t[1], t[2]), pm.DiracDelta.dist(np.inf)]
        ours([t[0], 1 - t[0]], components, event=failed, observed=hours)

    assert_allclose(logp_and_gradient(add, [0.0067445, 0.49598, 28.367])[0], -293.03289, atol=1e-5, rtol=0)
    assert np.isfinite(logp_and_gradient(add, [0.0067, 2, 30])).all()


def test_rows_compute_only_their_own_term_and_a_shared_limit_once():
    y = np.random.default_rng(0).normal(size=200).clip(None, 0.5)
    with pm.Model() as model:
        ours([0.5, 0.5], pm.Normal.dist(pm.Flat("mu", shape=2)), upper=0.5, observed=y)
    nodes = model.compile_fn(model.logp(), mode=REWRITTEN).f.maker.fgraph.apply_nodes
    assert [node.outputs[0].type.shape for node in nodes if "Erfcx" in str(node.op)] == [(1, 2)]


@pytest.mark.slow
def test_covariates_are_split_by_status_once_and_nothing_is_gathered_or_scattered():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 2)), rng.normal(size=30).clip(None, 0.5)

    def add(t, X=X):
        slopes = t.reshape((2, 2))
        ours(
            pt.special.softmax(X @ slopes, -1),
            [pm.Normal.dist(X @ slopes[0]), pm.Normal.dist((X @ slopes)[:, 1] + 1)],
            upper=0.5,
            observed=y,
        )

    point = [0.3, -0.2, 0.5, 1.0]
    assert_allclose(logp_and_gradient(add, point), logp_and_gradient(lambda t: add(t, pm.Data("X", X)), point))
    with pm.Model() as model:
        ours(
            pt.special.softmax(X @ pm.Flat("t", shape=(2, 2)), -1),
            pm.Normal.dist(X * model["t"][0]),
            upper=0.5,
            observed=y,
        )
    nodes = model.compile_fn([model.logp(), model.dlogp()], mode=REWRITTEN).f.maker.fgraph.apply_nodes
    assert not [node for node in nodes if "Advanced" in str(node.op)]


def test_a_softmax_across_rows_sees_the_rows_of_every_status():
    x = np.array([[0.0, 1.0], [2.0, -1.0], [0.5, 0.0]])

    def add(t):
        ours([0.5, 0.5], pm.Normal.dist(pt.special.Softmax(axis=-2)(x * t[0])), event=[1, 0, 1], observed=[0.0, 1, 2])

    def exact(slope):
        law, y = stats.norm(special.softmax(x * slope, 0)), np.c_[0:3]
        return np.log(np.where([[1], [0], [1]], law.pdf(y), law.sf(y)).mean(1)).sum()

    assert_allclose(logp_and_gradient(add, [0.7]), with_slopes(exact, [0.7]))


def test_the_hessian_in_a_gamma_shape():
    with pm.Model() as model:
        ours([0.5, 0.5], pm.Gamma.dist(pm.Flat("shape"), [1.0, 1.0]), upper=3.0, observed=[3.0, 3.0])
    expected = 2 * mp.diff(lambda a: mp.log(mp.gammainc(a, 3, regularized=True)), 2, 2)
    assert_allclose(
        model.compile_fn(model.d2logp(negate_output=False), mode=REWRITTEN)({"shape": 2.0}), float(expected)
    )


def test_a_dist_broadcasts_its_value_and_gives_no_mass_beyond_its_limits():
    dist = CensoredMixture.dist([0.5, 0.5], pm.Normal.dist([[0.0, 0.0], [1.0, 1.0]]), lower=[-1, 0], upper=2)
    assert dist.type.shape == (2,)
    assert_allclose(pm.logp(dist, -1.0).eval(mode=REWRITTEN), [stats.norm.logcdf(-1), -np.inf])


@pytest.mark.parametrize("point", [(1.5, 1.0), (0.5, -1.0)])
def test_invalid_weights_or_scales_have_no_density(point):
    def add(t):
        ours([t[0], 1 - t[0]], pm.Normal.dist([0.0, 1.0], t[1]), observed=[0.0, 1.0])

    with np.errstate(all="ignore"):
        assert logp_and_gradient(add, point)[0] == -np.inf


@pytest.mark.slow
@pytest.mark.parametrize(
    ("invalid", "point"),
    [(lambda t: pm.Gumbel.dist(0, t), -1.0), (lambda t: pm.TruncatedNormal.dist(lower=t, upper=1), 2.0)],
)
def test_an_invalid_component_is_not_just_dropped(invalid, point):
    def add(t):
        ours([0.5, 0.5], [invalid(t[0]), pm.Normal.dist()], event=[1, 0], observed=[0.7, 0.8])

    with np.errstate(all="ignore"):
        assert logp_and_gradient(add, [point])[0] == -np.inf
    assert np.isfinite(logp_and_gradient(add, [0.5])).all()


@pytest.mark.parametrize(
    ("family", "oracle"),
    [(partial(pm.Weibull.dist, 1.5), partial(stats.weibull_min, 1.5)), (pm.HalfNormal.dist, stats.halfnorm)],
)
def test_a_list_of_one_is_one_component_whose_parameters_differ_by_row(family, oracle):
    x, times = np.array([0.0, 1, -1]), np.array([1.0, 2, 0.5])

    def add(t):
        rv = CensoredMixture("y", [1.0], [family(pt.exp(t[0] * pm.Data("x", x)))], event=[1, 0, 0], observed=times)
        assert rv.eval({t: [0.4]}, mode=REWRITTEN).shape == (3,)
        assert_allclose(membership(rv).eval({t: [0.4]}, mode=REWRITTEN), np.ones((3, 1)))

    def exact(slope):
        life = oracle(scale=np.exp(slope * x))
        return np.where([1, 0, 0], life.logpdf(times), life.logsf(times)).sum()

    assert_allclose(logp_and_gradient(add, [0.4]), with_slopes(exact, [0.4]))


@pytest.mark.parametrize("changed", [{"mu": [0.0, 1.0, 2.0]}, {"w": [0.5, 0.5]}])
def test_the_number_of_weights_is_checked_when_data_changes(changed):
    with pm.Model() as model:
        w = pm.Data("w", [1.0]) if "w" in changed else [1.0]
        components = pm.Normal.dist(pm.Data("mu", [0.0])) if "mu" in changed else [pm.Normal.dist()]
        rv = CensoredMixture("y", w, components, observed=[0.0, 1.0, 2.0])
        logp, draw = model.compile_logp(mode=REWRITTEN), model.compile_fn(rv, mode=REWRITTEN)
        assert_allclose(logp({}), stats.norm.logpdf([0, 1, 2]).sum())
        pm.set_data(changed)
        for use in [partial(logp, {}), *[model.logp, partial(draw, {})] * ("mu" in changed)]:
            with pytest.raises(ValueError, match="a weight for each component"):
                use()


@pytest.mark.sampled(4)
@pytest.mark.parametrize("filler", [np.nan, -1.0, 0.0, np.inf])
def test_other_rows_do_not_reach_the_gradient_of_a_nested_component(filler):
    def add(t):
        hurdle = pm.HurdleLogNormal.dist(0.7, t[0], t[1])
        ours([1.0], [hurdle], censoring=["none", "interval"], interval_end=[filler, 3], observed=[0.0, 1.0])

    def exact(mu, sigma):
        return np.log(0.3 * 0.7 * np.diff(stats.norm(mu, sigma).cdf(np.log([1, 3])))[0])

    assert_allclose(logp_and_gradient(add, [1.5, 3.0]), with_slopes(exact, [1.5, 3.0]))


@pytest.mark.parametrize(
    ("component", "arguments", "probability"),
    [
        (pm.Censored.dist(pm.Normal.dist(), upper=2.0), {"event": 0, "observed": [2.0]}, stats.norm.sf(2)),
        (pm.HurdleGamma.dist(0.7, 2.0, 1.0), {"event": 0, "observed": [0.0]}, 1),
        (pm.Binomial.dist(20, 0.01), {"upper": 20, "observed": [20]}, 1e-40),
        (
            pm.Laplace.dist(0.0, 1.0),
            {"censoring": "interval", "interval_end": 0.008, "observed": [-0.008]},
            -np.expm1(-0.008),
        ),
    ],
    ids=["mass at an inner limit", "mass at zero", "the last count", "an interval around a kink"],
)
def test_another_family_s_probability_is_whole(component, arguments, probability):
    assert_allclose(rows(lambda: ours([1.0], [component], **arguments)), np.log(probability), atol=1e-12, rtol=1e-10)


def test_repeated_values_each_get_their_own_term_from_another_family():
    y = np.array([3.0, 3.0, 1.0, 1.0, 3.0, 1.0])
    dist = CensoredMixture.dist([0.5, 0.5], [pm.Laplace.dist(0, 1), pm.Normal.dist()])
    assert_allclose(pm.logp(dist, y).eval(mode=REWRITTEN), np.log((stats.laplace.pdf(y) + stats.norm.pdf(y)) / 2))


def test_a_whole_number_rate_keeps_its_digits():
    assert_allclose(rows(lambda: ours([1.0], [pm.Gamma.dist(2, 3)], event=0, observed=[9.0])), np.log(28) - 27, 1e-13)


def test_weights_from_an_unsigned_logit():
    share = pt.sigmoid(pt.as_tensor(np.uint8(2)))
    dist = CensoredMixture.dist([share, 1 - share], pm.Normal.dist([0.0, 60.0]))
    assert_allclose(pm.logp(dist, 60.0).eval(mode=REWRITTEN), stats.norm.logpdf(0) + stats.logistic.logsf(2))


def test_an_op_that_was_pickled_without_its_column_names_reads_them_in_order():
    dist = CensoredMixture.dist([0.5, 0.5], pm.Normal.dist([0.0, 0.0]), censoring=[1, 2], interval_end=1.0)
    del dist.owner.op.names
    assert_allclose(pm.logp(dist, [0.0, 0.0]).eval(mode=REWRITTEN), np.log([0.5, stats.norm.cdf(1) - 0.5]))
