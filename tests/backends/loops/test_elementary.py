import itertools

import numpy as np
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from ofg.backends.loops.simd.target import Target, host_target
from scripts.make_coefficients import render
from tests.backends.loops.accuracy import FUNCTIONS, compile_in_loop, worst_error
from tests.backends.loops.support import OTHER_PROCESSORS, launcher, skip_unless_the_host_has
from tests.support import ROOT

each_dtype = pytest.mark.parametrize("dtype", ["float64", "float32"])
in_either_form = pytest.mark.parametrize("in_scan", [False, True], ids=["flat", "in a scan"])
BOUNDS = {"trigamma": 7, "polygamma(4, x)": 16}  # ULP: 3 n + 4
IEEE = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "log1mexp": lambda x: np.where(x < -1, np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    "sigmoid": special.expit,
    "softplus": lambda x: np.logaddexp(0, x),
    "tanh": np.tanh,
    "erf": special.erf,
    "erfc": special.erfc,
    "erfcx": special.erfcx,
    "sin": np.sin,
    "cos": np.cos,
    "gammaln": lambda x: np.where(np.isinf(x), np.inf, np.where(abs(x) < 1e-30, -np.log(abs(x)), special.gammaln(x))),
    "digamma": special.digamma,
}


def special_values(dtype):
    info = np.finfo(dtype)
    positive = [
        0,
        info.smallest_subnormal,
        info.tiny / 3,
        info.tiny,
        0.5,
        1,
        2,
        2.5,
        3,
        1e4,
        info.max,
        np.inf,
    ]
    values = np.array([*positive, np.nan], dtype)
    return np.concatenate([values, -values])


def assert_same_ieee(got, expected):
    info = np.finfo(got.dtype)
    assert_allclose(got, expected, rtol=8 * info.eps, atol=4 * info.smallest_subnormal)
    numbers = ~np.isnan(expected)
    assert_array_equal(np.signbit(got[numbers]), np.signbit(expected[numbers]))


@pytest.mark.sampled(7)
@each_dtype
@pytest.mark.parametrize("name", FUNCTIONS)
@in_either_form
def test_error_is_within_its_bound(name, dtype, in_scan):
    assert worst_error(name, dtype, size=150, in_scan=in_scan) <= BOUNDS.get(name, 4)


@each_dtype
@pytest.mark.parametrize("name", IEEE)
@pytest.mark.parametrize("in_scan", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_nan_infinities_zeros_and_subnormals(name, dtype, in_scan):
    x, function = special_values(dtype), compile_in_loop(FUNCTIONS[name][0], dtype, in_scan=in_scan)
    with np.errstate(all="ignore"):
        assert_same_ieee(function(x), IEEE[name](x.astype(float)).astype(dtype))


def test_polygamma_of_any_order_agrees_with_scipy():
    orders, points = pt.lvector(), pt.dvector()
    x = [0.0, 1e-3, 0.3, 1, 2.5, 17, 230.5, 1e9, -0.3, -2, -7.6, np.inf, np.nan]
    n, x = (grid.ravel() for grid in np.meshgrid([0, 1, 2, 3, 7, 20, 60], x))
    kernel = launcher([orders, points], [pt.polygamma(orders, points)])
    assert not kernel.variants.plan.lane_calls
    assert_allclose(kernel(n, x)[0], special.polygamma(n, x), rtol=1e-13, atol=1e-300)


@each_dtype
def test_pow_has_the_special_cases_of_c(dtype):
    x, y = np.array(list(itertools.product(special_values(dtype), repeat=2))).T
    with np.errstate(all="ignore"):
        assert_same_ieee(compile_in_loop(pt.pow, dtype, 2)(x, y), np.power(x, y))


def test_log_beside_a_power_of_the_same_base():
    x = np.concatenate([special_values("float64"), np.random.default_rng(0).lognormal(0, 5, 200)])
    base, exponent = pt.dvectors(2)
    _, got = launcher([base, exponent], [base**exponent, pt.log(base)])(x, x)
    with np.errstate(all="ignore"):
        assert_same_ieee(got, np.log(x))


@pytest.mark.slow
@pytest.mark.parametrize(("cpu", "features"), OTHER_PROCESSORS.items(), ids=OTHER_PROCESSORS)
def test_other_processors(cpu, features):
    skip_unless_the_host_has(features)
    target = Target(host_target().triple, cpu, features)
    for name, dtype in itertools.product(FUNCTIONS, ["float64", "float32"]):
        assert worst_error(name, dtype, 40, target) <= BOUNDS.get(name, 4), name
        assert name not in ("exp", "log", "tanh") or worst_error(name, dtype, 40, target, in_scan=True) <= 4, name


def test_committed_coefficients_are_the_generated_ones():
    assert render() == (ROOT / "backends/loops/simd/coefficients.py").read_text()
