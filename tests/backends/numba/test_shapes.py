"""Shape arithmetic, ops that make or reshape arrays, and cumulative ops."""

import numpy as np
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.gradient import hessian
from scipy import special

from ofg.backends.loops.ir.plan import Storage
from tests.backends.loops.support import launcher
from tests.support import compile_enabled, loops_of, ops_of, plan_for_host

x, M, (i, j, k) = pt.dvector(), pt.dmatrix(), pt.lscalars(3)
small = st.integers(-9, 9)


def numbers(*values):
    return map(np.array, values)


def test_a_split_gives_arrays_of_their_own_and_checks_its_sizes():
    sizes, array = pt.vector(dtype="int32"), np.arange(10.0).reshape(2, 5)
    compiled = compile_enabled([M, sizes], pt.split(M, sizes, n_splits=3, axis=-1), "NUMBA")
    assert ops_of(compiled) == loops_of(compiled)
    for got, expected in zip(compiled(array, [2, 0, 3]), np.split(array, [2, 2], 1), strict=True):
        assert_array_equal(got, expected, strict=True)
        assert not np.shares_memory(got, array)
    for wrong in ([2, 0, 2], [3, -1, 3], [5], [2, 0, 3, 0]):
        with pytest.raises(ValueError, match="split size"):
            compiled(array, wrong)


def test_a_fill_keeps_its_dtype_and_refuses_a_negative_length():
    flag, number, n = pt.scalar(dtype="bool"), pt.vector(shape=(1,), dtype="float32"), pt.scalar(dtype="int8")
    compiled = compile_enabled([flag, number, n], [pt.alloc(flag, n), pt.alloc(number, 2, n)], "NUMBA")
    assert ops_of(compiled) == loops_of(compiled)
    expected = [np.ones(3, bool), np.full((2, 3), 0.5, "float32")]
    for got, wanted in zip(compiled(True, [0.5], 3), expected, strict=True):
        assert_array_equal(got, wanted, strict=True)
    with pytest.raises(ValueError, match="negative: -1"):
        compiled(True, [0.5], -1)


@pytest.fixture(scope="module")
def ranges():
    return launcher([x, i, j, k], [x[i:j:k], x[i::k], x[:j:k], pt.arange(i, j, k)])


@given(st.integers(0, 7), small, small, small.filter(bool) | st.sampled_from([2**63 - 1, 1 - 2**63]))
def test_slices_and_ranges_have_python_s_meaning(ranges, n, start, stop, step):
    array = np.arange(n) * 1.0
    expected = array[start:stop:step], array[start::step], array[:stop:step], list(range(start, stop, step))
    for got, wanted in zip(ranges(array, *numbers(start, stop, step)), expected, strict=True):
        assert_array_equal(got, wanted)


def test_a_step_of_zero_is_refused(ranges):
    with pytest.raises(ValueError, match="cannot be zero"):
        ranges(np.ones(3), *numbers(0, 2, 0))


def formulas(xp, a, b):
    return [a // b, a % b, abs(a) * xp.sign(b), xp.maximum(a, -b), xp.where((a <= b) & ~(a >= 2), a - b, a * a)]


@pytest.fixture(scope="module")
def arithmetic():
    kernel = launcher([i, j], formulas(pt, i, j))
    assert not kernel.variants.plan.lane_calls
    return kernel


@given(small | st.just(-(2**63)), small)
def test_integer_arithmetic_is_numpy_s(arithmetic, a, b):
    with np.errstate(all="ignore"):
        assert arithmetic(*numbers(a, b)) == formulas(np, np.array([a]), np.array([b]))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_range_of_floats_is_numpy_s(dtype):
    bounds = pt.dscalars(3)
    kernel = launcher(bounds, [pt.arange(*bounds, dtype=dtype)])
    for values in [(0.1, 1.0, 0.1), (1.0, -2.5, -0.3), (3.0, 1.0, 0.5)]:
        assert_array_equal(kernel(*numbers(*values))[0], np.arange(*values, dtype=dtype), strict=True)
    with pytest.raises(ValueError, match="cannot be zero"):
        kernel(*numbers(0.0, 1.0, 0.0))


def test_a_reshape_reads_a_contiguous_argument_in_place_and_copies_any_other():
    kernel, array = launcher([M, i, j], [pt.exp(M.reshape((i, j)))]), np.arange(12.0).reshape(3, 4)
    for layout, n_variants in [(array, 1), (np.asfortranarray(array), 2), (array[::-1], 2)]:
        assert_allclose(kernel(layout, *numbers(-1, 6))[0], np.exp(layout.reshape(2, 6)))
        assert len(kernel.variants.compiled) == n_variants
    copies = [any(b.storage is Storage.TEMPORARY for b in plan.buffers) for plan in kernel.variants.compiled.values()]
    assert copies == [False, True]
    for shape, message in [((5, -1), "12 elements"), ((-1, -1), "one length open"), ((2**62 + 3, 4), "too big")]:
        with pytest.raises(ValueError, match=message):
            kernel(array, *numbers(*shape))


def test_a_length_may_come_from_the_data():
    n = (x > 0).sum()
    kernel = launcher([x], [pt.exp(x[:n]), pt.eye(n, 2, x.argmax() - 1)])
    for array in (np.array([0.5, 2, -1]), -np.ones(2)):
        got, length = kernel(array), (array > 0).sum()
        assert_allclose(got[0], np.exp(array[:length]))
        assert_array_equal(got[1], np.eye(length, 2, array.argmax() - 1))


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_argmax_takes_the_first_of_equals_and_of_nans(axis):
    kernel, array = launcher([M], [M.argmax(axis)]), np.random.default_rng(0).integers(3, size=(40, 70)) * 1.0
    assert_array_equal(kernel(array)[0], array.argmax(axis))
    array[[7, 7, 30], [9, 50, 9]] = np.nan
    assert_array_equal(kernel(array)[0], array.argmax(axis))
    with pytest.raises(ValueError, match="empty axis"):
        kernel(np.ones((0, 0)))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", ["float64", "int8"])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_cumulative_sums_and_products_are_numpy_s_to_the_bit(axis, dtype):
    T = pt.tensor3(dtype=dtype)
    kernel = launcher([T], [T.cumsum(axis), T.cumprod(axis)])
    for shape in [(20, 30, 17), (0, 20, 20)]:
        array = np.random.default_rng(0).normal(0, 2, shape).astype(dtype)
        assert_array_equal(kernel(array), [array.cumsum(axis, dtype), array.cumprod(axis, dtype)])


def test_diagonals_with_any_axes_and_offset():
    T, array = pt.dtensor3(), np.arange(60.0).reshape(3, 4, 5)
    options = [(0, 0, 1), (2, 0, 2), (-1, 1, 2), (-7, 0, 1)]
    for got, option in zip(launcher([T], [T.diagonal(*option) for option in options])(array), options, strict=True):
        assert_array_equal(got, array.diagonal(*option), strict=True)


def test_a_region_may_have_no_arguments_or_give_an_index_to_pytensor():
    z = pt.zvector()
    assert_array_equal(compile_enabled([], pt.zeros((2, 3)), "NUMBA")(), np.zeros((2, 3)))
    compiled = compile_enabled([x, z], z[x.argmax() + 1], "NUMBA")
    assert loops_of(compiled)
    assert compiled([1, 3, 2], [1j, 2j, 3j]) == 3j


def test_the_hessian_of_a_gamma_density_is_one_kernel_with_no_call_by_lane():
    compiled = compile_enabled([x], hessian(pt.gammaln(pt.exp(x)).sum(), x), "NUMBA")
    (region,) = ops_of(compiled)
    assert not plan_for_host(region).lane_calls
    shape = np.exp(point := np.array([-0.5, 2.0]))
    assert_allclose(compiled(point), np.diag(special.digamma(shape) * shape + special.polygamma(1, shape) * shape**2))
