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


@pytest.mark.sampled(3)
@each_dtype
@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_is_within_four_ulp(name, dtype):
    assert worst_error(name, dtype, size=250) <= 4


@each_dtype
@pytest.mark.parametrize("name", IEEE)
def test_nan_infinities_zeros_and_subnormals(name, dtype):
    x = special_values(dtype)
    with np.errstate(all="ignore"):
        assert_same_ieee(compile_in_loop(FUNCTIONS[name][0], dtype)(x), IEEE[name](x.astype(float)).astype(dtype))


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
    assert max(worst_error(name, dtype, 40, target) for name in FUNCTIONS for dtype in ("float64", "float32")) <= 4


def test_committed_coefficients_are_the_generated_ones():
    assert render() == (ROOT / "backends/loops/simd/coefficients.py").read_text()
