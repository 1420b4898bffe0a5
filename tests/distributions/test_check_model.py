import inspect

import numpy as np
import nutpie
import pymc as pm
import pymc.dims
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.compile.ops import wrap_py
from scipy.integrate import odeint

import ofg
from ofg.distributions import CensoredMixture
from ofg.distributions.samplers import chosen_sampler, compile_for
from ofg.testing import CheckFailed, UncheckedWarning, check_model
from tests.distributions.models import REWRITTEN

pytestmark = [pytest.mark.source_lines, pytest.mark.filterwarnings("error::ofg.testing.UncheckedWarning")]
rng = np.random.default_rng(0)
X, Y, GROUP = rng.uniform(0.5, 2, 12), rng.normal(size=12), np.arange(12) % 3


@pytest.fixture
def in_python():
    with pytensor.config.change_flags(mode=REWRITTEN):
        yield


def with_row(row, value):
    return np.where(np.arange(12) == row, value, X)


def built(define):
    with pm.Model(coords={"row": range(12)}) as model:
        define()
    return model


def line_of(define, text):
    lines, start = inspect.getsourcelines(define)
    return f"{__file__}:{start + next(i for i, line in enumerate(lines) if text in line)}"


def sound():
    slope, scale = pm.Laplace("slope", 0, 1, shape=3), pm.HalfNormal("scale")
    pm.Normal("y", pt.maximum(slope[GROUP], 0) * X, scale, observed=Y)


def root_of_zero():
    rate = pm.HalfNormal("rate")
    dose = rate * with_row(7, 0)
    mean = pt.sqrt(dose)
    pm.Normal("y", mean + pm.Normal("shift"), 1, observed=Y)


def root_in_a_call():
    @ofg.op(inline=False)
    def distance(v):
        return pt.sqrt(v * v)

    pm.Normal("y", distance(pm.Normal("centre") + (X - X[3])), 1, observed=Y)


def root_in_a_scan():
    operands = [pt.constant(with_row(8, 0))], [pt.zeros(())], [pm.HalfNormal("rate")]
    states = pytensor.scan(lambda x, state, rate: state / 2 + pt.sqrt(rate * x), *operands, return_updates=False)
    pm.Normal("y", states, 1, observed=Y)


def cured_beside_real():
    rate, x = pm.HalfNormal("rate"), with_row(2, -1)
    cured = pt.switch(x > 0, pt.sqrt(rate * x), 0)
    real = (rate * with_row(9, 0)) ** 0.3
    pm.Normal("y", cured + real, 1, observed=Y)


def overflow():
    steep = pt.exp(pm.Normal("slope") * X * 300)
    pm.Normal("y", pt.tanh(steep), 1, observed=Y)


def missing_predictor():
    predictors = pytensor.shared(np.column_stack([X, with_row(5, np.nan)]), name="predictors")
    pm.Normal("y", predictors @ pm.Normal("slopes", shape=2), 1, observed=Y)


def outside_the_support():
    pm.Gamma("y", pm.HalfNormal("shape"), 1, observed=with_row(3, -1))


def negative_scale():
    pm.Normal("y", 0, pm.Normal("scale", 5) - with_row(4, 9), observed=Y)


def wrong_in_some_rows():
    @ofg.op
    def wave(v):
        return pt.sin(v)

    wave.pullback(lambda i, o, g: g[0] * pt.cos(i[0]) * pt.where(i[0] > 20, 1.01, 1))
    shifts = pm.Normal("shifts", shape=3)
    pm.Normal("z", ofg.softmax(shifts), 1, observed=Y[:3])
    pm.Normal("y", wave(shifts[GROUP] + with_row([[7], [10]], 50).max(axis=0)), 0.1, observed=Y)


def wrong_in_a_tail():
    @ofg.op
    def soft(v):
        return pt.softplus(v)

    soft.pullback(lambda i, o, g: g[0] * pt.where(abs(i[0]) > 2, 0.5, pt.sigmoid(i[0])))
    pm.Potential("penalty", soft(pm.Normal("x", shape=3)))


def wrong_beside_a_kink():
    @ofg.op
    def wave(v):
        return pt.sin(v)

    wave.pullback(lambda i, o, g: 2 * g[0] * pt.cos(i[0]))
    pm.Potential("tilt", wave(pm.Laplace("x", 0, 1, shape=5)))


def no_gradient():
    box = wrap_py([pt.dvector], [pt.dvector])(lambda x: np.sin(x))
    pm.Potential("box", box(pm.Normal("x", shape=2)))


def named_dimensions():
    centred = pm.dims.Normal("centre") + pm.dims.as_xtensor(X - X[6], dims=("row",))
    pm.dims.Normal("y", (centred**2) ** 0.5, 1, observed=pm.dims.as_xtensor(Y, dims=("row",)))


NAN, START = {"problem": "the gradient is not finite", "term": "y"}, {"point": "the initial point"}
# The model, a part of each field of its failure, and for a field that names a line, a part of that line.
FAULTS = [
    (
        root_of_zero,
        NAN | START | {"parameter": "rate", "element": "rate_log__", "row": 7, "cause": "derivative of sqrt"},
        {"source": "dose =", "cause": "mean ="},
    ),
    (root_in_a_call, NAN | {"row": 3, "op": "inf, 0) gave nan"}, {"source": "pt.sqrt"}),
    (root_in_a_scan, NAN | {"op": "derivative of Scan", "cause": ", 0) gave"}, {"source": "states ="}),
    (cured_beside_real, NAN | {"row": 9, "cause": "pow(0, -0.7"}, {"source": "real = "}),
    (overflow, NAN | {"point": "far-out", "cause": "exp("}, {"cause": "steep ="}),
    (named_dimensions, NAN | {"parameter": "centre", "row": 6}, {}),
    (missing_predictor, START | {"check": "value", "row": 5, "op": "the data 'predictors' holds nan at [5, 1]"}, {}),
    (outside_the_support, {"problem": "the log density is -inf", "term": "y", "row": 3}, {}),
    (negative_scale, {"check": "value", "row": 4, "op": "log(-4) gave nan", "hint": "sigma > 0"}, {}),
    (
        wrong_in_some_rows,
        {"check": "finite_differences", "term": "y", "element": "shifts[1]", "row": 7, "op": "wave"},
        {"source": "wave.pullback"},
    ),
    (wrong_in_a_tail, {"point": "far-out", "term": "penalty", "parameter": "x", "op": "soft"}, {}),
    (wrong_beside_a_kink, {"term": "tilt", "op": "wave"}, {}),
    (no_gradient, {"problem": "there is no gradient", "term": "box", "parameter": "x"}, {"problem": "pm.Potential"}),
]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("define", "fields", "lines"), FAULTS, ids=[entry[0].__name__ for entry in FAULTS])
def test_a_planted_fault_is_caught_and_located(define, fields, lines, in_python):
    with pytest.raises(CheckFailed) as caught:
        check_model(built(define))
    for field, part in [*fields.items(), *((field, line_of(define, text)) for field, text in lines.items())]:
        found = getattr(caught.value, field)
        assert part == found if field == "row" else part in str(found), str(caught.value)


def test_the_failing_point_can_be_given_again(in_python):
    model = built(overflow)
    with pytest.raises(CheckFailed) as first:
        check_model(model)
    with pytest.raises(CheckFailed) as second:
        check_model(model, initvals=first.value.values)
    assert (second.value.point, second.value.cause) == ("the initial point", first.value.cause)


@pytest.mark.slow
def test_kinks_discrete_variables_and_censored_mixtures_raise_no_alarm(in_python):
    def define():
        sound()
        components = pm.Weibull.dist(pm.HalfNormal("shape", shape=2), [1, 1 + pm.Poisson("count", 2)])
        CensoredMixture("t", pm.Dirichlet("w", [1, 1]), components, upper=1.5, observed=np.minimum(X, 1.5))

    assert check_model(built(define)).checked[-7:] == [
        *(f"jittered point {k}" for k in (1, 2, 3)),
        *(f"far-out point {k}" for k in (1, 2, 3, 4)),
    ]


def test_a_solver_s_noise_raises_no_alarm(in_python):
    solve = wrap_py([pt.dscalar], [pt.dvector])(lambda k: odeint(lambda y, t: -k * y, 1, [0, 1, 2], rtol=3e-4)[:, 0])
    decay = ofg.op(lambda k: solve(k))
    decay.pullback(lambda i, o, g: -(np.arange(3) * o[0] * g[0]).sum())
    model = built(lambda: pm.Normal("y", decay(pm.Beta("k", 2, 2)), 0.01, observed=[1, 0.3, 0.2]))
    report = check_model(model, rtol=1e-6)
    assert len(report.checked) == 8
    assert report.noise > 0


def test_it_checks_the_gradient_that_enable_gives(in_python):
    with ofg.enable():
        assert len(check_model(built(root_of_zero)).checked) == 8


def test_a_nan_density_far_out_is_only_a_warning(in_python):
    with pytest.warns(UncheckedWarning, match=r"(?s)would turn back.*term: +bound.*sqrt\(-"):
        check_model(built(lambda: pm.Potential("bound", pt.sqrt(4 - pm.Normal("x", shape=4) ** 2))))


@pytest.mark.slow
def test_each_sampler_s_own_function_is_checked():
    def untaken_branch():
        shifted = pm.Normal("shift") ** 2 + with_row(4, -999)
        pm.Normal("y", pt.switch(shifted > 0, pt.sqrt(shifted), 0), 1, observed=Y)

    model = built(untaken_branch)
    assert chosen_sampler(model, None) == "nutpie"
    assert len(check_model(model).checked) == 8
    public = nutpie.compile_pymc_model(model).logp_func(np.array([0.3]))
    assert_allclose(np.hstack(compile_for("nutpie", model, model.initial_point())([np.array(0.3)])), np.hstack(public))
    # PyTensor's rewrites cure this NaN, and JAX's gradient does not go through them.
    with pytest.raises(CheckFailed, match=r"(?s)numpyro calls.*row: +4.*sqrt\(-999\) gave nan"):
        check_model(model, nuts_sampler="NumPyro")


@pytest.mark.parametrize(
    ("define", "options", "message"),
    [
        (lambda: pm.Poisson("k", 1), {}, "no continuous free variable"),
        (sound, {"nuts_sampler": "stan"}, "no nuts_sampler 'stan'"),
        (sound, {"rtol": -1}, "rtol must be a finite number"),
        (sound, {"initvals": {"slop": 1}}, "slop"),
        (lambda: pm.Normal("x", pm.Poisson("k", 1)), {"nuts_sampler": "nutpie"}, "discrete variable 'k'"),
        (
            lambda: pm.Normal("y", pm.Normal("x"), observed=pm.Minibatch(Y, batch_size=3), total_size=12),
            {},
            "The log density is random",
        ),
    ],
)
def test_bad_arguments_are_refused(define, options, message, in_python):
    with pytest.raises(ValueError, match=message):
        check_model(built(define), **options)


@pytest.mark.slow
def test_explain_takes_a_model():
    with ofg.enable():
        assert ofg.explain(built(root_of_zero)).startswith("Fused: ")


def test_only_a_model_is_taken():
    with pytest.raises(TypeError, match=r"needs a pymc\.Model, not function"):
        check_model(sound)
