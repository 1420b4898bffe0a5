"""The likelihood through `pm.Model`, against mpmath."""

from functools import partial

import mpmath as mp
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import ofg
from ofg.distributions import CensoredMixture, membership
from ofg.gradients.families import Status
from tests import support
from tests.gradients.exact_families import log_probability
from tests.support import loops_of

# On the Python linker, stock's fused loops round some results to float32.
REWRITTEN = support.REWRITTEN.excluding("fusion")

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


def logp_and_gradient(add_likelihood, point, mode=REWRITTEN):
    # Stock puts the names of a function's inputs into comments, which cannot hold a NUL.
    with pm.Model(name=support.AWKWARD_NAME.replace("\0", "")) as model:
        add_likelihood(t := pm.Flat("t", shape=len(point)))
    function = model.compile_fn([model.logp(), model.dlogp()], inputs=model.value_vars, mode=mode)
    assert mode != "NUMBA" or loops_of(function.f)
    return np.hstack(function({t.name: np.array(point, float)}))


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


@pytest.mark.parametrize("case", HARD)
def test_value_and_gradient_in_the_far_tails(case):
    check(case)


@pytest.mark.parametrize("mode", ["NUMBA", "JAX", "OFG_TORCH"])
def test_each_backend_with_data_that_can_change(mode):
    check("both tails underflow", mode=mode, data=lambda rows: pm.Data("rows", np.array(rows, float)))


@pytest.mark.parametrize("mode", ["CVM"])
def test_the_c_backend(mode):
    value = logp_and_gradient(lambda t: ours([1.0], pm.Gamma.dist(t, 1), upper=900, observed=[900]), [1.0], mode)
    assert_allclose(value, [-900, float(mp.diff(lambda a: mp.log(mp.gammainc(a, 900, regularized=True)), 1))])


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


def test_an_interval_that_reaches_an_end_of_the_support_is_a_tail():
    def add(t, **rows):
        ours([0.4, 0.6], [pm.Weibull.dist(t[0], t[1]), pm.LogNormal.dist(t[2])], **rows)

    intervals = partial(add, censoring=["interval"] * 2, observed=[0, 2.0], interval_end=[1.5, np.inf])
    tails = partial(add, censoring=["left", "right"], observed=[1.5, 2.0])
    assert_allclose(logp_and_gradient(intervals, [1.3, 2, 0.1]), logp_and_gradient(tails, [1.3, 2, 0.1]))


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

    point, steps = np.array([0.7, 1.3]), 1e-5 * np.eye(2)
    slopes = [(exact(*point + step) - exact(*point - step)) / 2e-5 for step in steps]
    assert_allclose(logp_and_gradient(add, point), [exact(*point), *slopes])


def probabilities(dist, status, y, end):
    at_least = dist.sf(y - 1) if hasattr(dist, "pmf") else dist.sf(y)
    density = dist.pmf(y) if hasattr(dist, "pmf") else dist.pdf(y)
    return np.select([status == code for code in Status], [density, dist.cdf(y), at_least, dist.cdf(end) - dist.cdf(y)])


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
        ours([t[0], 1 - t[0]], components, censoring=np.where(failed, "none", "right"), observed=hours)

    assert_allclose(logp_and_gradient(add, [0.0067445, 0.49598, 28.367])[0], -293.03289, atol=1e-5, rtol=0)
    assert np.isfinite(logp_and_gradient(add, [0.0067, 2, 30])).all()


def test_rows_compute_only_their_own_term_and_a_shared_limit_once():
    y = np.random.default_rng(0).normal(size=200).clip(None, 0.5)
    with pm.Model() as model:
        ours([0.5, 0.5], pm.Normal.dist(pm.Flat("mu", shape=2)), upper=0.5, observed=y)
    nodes = model.compile_fn(model.logp(), mode=REWRITTEN).f.maker.fgraph.apply_nodes
    assert [node.outputs[0].type.shape for node in nodes if "Erfcx" in str(node.op)] == [(1, 2)]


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


NAMES = ["None", "LEFT", " right", "interval"]


@pytest.mark.parametrize(
    "column",
    [np.array(NAMES), pd.Series(NAMES, dtype="category"), pd.Series([0, -1, 1, 2], dtype="Int64"), [0.0, -1, 1, 2]],
)
def test_statuses_come_in_any_spelling(column):
    dist = CensoredMixture.dist(
        [1.0], pm.Normal.dist(), censoring=column, interval_end=pd.Series([None, None, None, 1.0])
    )
    assert_array_equal(dist.owner.inputs[3].data, [0, -1, 1, 2])


BAD_DATA = [
    ({"upper": 1.5}, "Row 1 has the value 2.0, above its upper limit 1.5"),
    ({"lower": [0, 0, 4]}, "Row 2 has the value 3.0, below its lower limit 4.0"),
    ({"lower": [0, 9, 0], "upper": 5}, "Row 1 has a lower limit of 9.0, not below"),
    ({"upper": [5, np.nan, 5]}, "Row 1 has no upper limit"),
    ({"upper": [5, 5]}, r"upper has shape \(2,\) and observed has shape \(3,\), so row 2"),
    ({"censoring": ["none", "rihgt", 3]}, "Row 1 has the unknown status 'rihgt'"),
    ({"censoring": [0, 0, None]}, "Row 2 has the unknown status None"),
    ({"censoring": pd.Series([True, False, True])}, "True may mean an event, or a censored row"),
    ({"censoring": [0, 2, 0]}, "Row 1 is an interval, but no interval_end"),
    ({"censoring": [0, 2, 2], "interval_end": [0, 3, 2.5]}, "Row 2 is a reversed or empty interval"),
    ({"censoring": [0, 2, 0], "interval_end": [9, np.nan, 9]}, "Row 1 is an interval, but its interval_end is missing"),
    ({"interval_end": [4, 4, 4]}, "interval_end needs censoring"),
    ({"observed": [1, np.nan, 3]}, "Row 1 of observed is missing"),
    ({"w": [0.2, 0.3, 0.5]}, r"a weight for each component \(2 on comp_dists' last axis\)"),
    ({"w": [0.5, 0.6]}, "must sum to 1"),
    ({"w": np.full((4, 2), 0.5)}, r"rows of w have shape \(4,\), and those of observed have shape \(3,\)"),
    ({"comp_dists": [pm.Normal.dist(), pm.Normal.dist([0, 1])]}, r"rows of component 1 have shape \(2,\)"),
    ({"comp_dists": [pm.Normal.dist(), pm.Poisson.dist(1)]}, "all discrete or all continuous"),
    ({"comp_dists": [pm.Normal.dist(), 1.0]}, "must be a distribution"),
]


@pytest.mark.parametrize(("change", "message"), BAD_DATA)
def test_impossible_data_names_its_first_row(change, message):
    arguments = {"w": [0.5, 0.5], "comp_dists": pm.Normal.dist([0.0, 1.0]), "observed": [1.0, 2.0, 3.0]} | change
    with pm.Model(), pytest.raises((ValueError, TypeError), match=message):
        CensoredMixture("y", **arguments)


def test_set_data_changes_rows_and_statuses_and_is_checked():
    with pm.Model() as model:
        y, codes = pm.Data("rows", [0.0, 1.0]), pm.Data("codes", np.array([0, 0]))
        ours([0.5, 0.5], pm.Normal.dist([0.0, 0.0]), censoring=codes, upper=5.0, observed=y)
        logp = model.compile_logp(mode=REWRITTEN)
        pm.set_data({"rows": [0.0, 1.0, 2.0], "codes": np.array([1, -1, 0])})
        assert_allclose(logp({}), np.log(0.5) + stats.norm.logcdf(1) + stats.norm.logpdf(2))
        pm.set_data({"rows": [0.0, 6.0, 2.0]})
        assert logp({}) == -np.inf
        with pytest.raises(ValueError, match=r"Row 1 has the value 6\.0"):
            model.logp()
