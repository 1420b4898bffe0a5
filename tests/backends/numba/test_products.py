"""A matrix's two products, as loops that share its tiles."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.gradient import grad

from ofg.backends.loops.ir.plan import Call
from ofg.backends.loops.simd.target import host_target
from tests.backends.loops.guard_pages import Pages, guarded
from tests.backends.loops.support import OTHER_PROCESSORS, launcher, skip_unless_the_host_has
from tests.support import compile_enabled, loops_of, plan_for_host

rng = np.random.default_rng(0)
LAYOUTS = {
    "by rows": np.ascontiguousarray,
    "by columns": np.asfortranarray,
    "some columns": lambda X: np.pad(X, [(0, 0), (1, 2)])[:, 1:-2],
    "strided": lambda X: np.repeat(np.repeat(X, 2, 0), 2, 1)[::2, ::2],
    "backward": lambda X: X[::-1].copy()[::-1],
}


@cache
def kernel(width, dtype, target=None):
    """Of `X.T @ tanh(X @ b)`."""
    X, b = pt.matrix(shape=(None, width), dtype=dtype), pt.matrix(shape=(None, 1), dtype=dtype)
    inner = pt.tanh(pt.math.Dot()(X, b))
    made = launcher([X, b], [pt.math.Dot()(inner.T, X)], target)
    (loop,) = (loop for loop in made.variants.plan.tile_loops if any(nest.products for nest in loop.nests))
    assert [bool(nest.products) for nest in loop.nests] == [True, False, True]
    return made


def check(made, X, b):
    exact = np.tanh(X.astype("float64") @ b).T @ X
    assert_allclose(made(X, b)[0], exact, atol=np.finfo(X.dtype).eps * 30 * (1 + len(X)), rtol=0)


@settings(max_examples=60)
@given(st.integers(0, 700), st.integers(0, 70), st.sampled_from(list(LAYOUTS)), st.sampled_from(["float64", "float32"]))
def test_any_shape_and_layout(n, k, layout, dtype):
    X, b = rng.normal(size=(n, k)).astype(dtype), (rng.normal(size=(2 * k, 1)) / 8).astype(dtype)[::2]
    check(kernel(None, dtype), LAYOUTS[layout](X), b)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("width", [3, 45, 10, 2, 8, 90, 300])
def test_a_static_width_reads_nothing_outside(width):
    with guarded():
        made = kernel.__wrapped__(width, "float64")
        for n in (1, 7, 8, 531):
            for arrange in (np.ascontiguousarray, np.asfortranarray):
                check(made, Pages.copy(arrange(rng.normal(size=(n, width)))), rng.normal(size=(width, 1)) / 20)


@pytest.mark.slow
@pytest.mark.parametrize(("cpu", "features"), OTHER_PROCESSORS.items())
def test_other_processors(cpu, features):
    skip_unless_the_host_has(features)
    made = kernel(13, "float64", replace(host_target(), cpu=cpu, features=features))
    check(made, rng.normal(size=(203, 13)), rng.normal(size=(13, 1)) / 4)


def test_an_infinite_element_counts_once_where_vectors_overlap():
    X = np.ones((9, 10))
    X[2, 7] = np.inf
    assert_array_equal(np.isinf(result := kernel(None, "float64")(X, np.ones((10, 1)))[0][0]), np.arange(10) == 7)
    assert not np.isnan(result).any()


@pytest.mark.parametrize("classes", [(), (4,)], ids=["one vector", "four"])
@pytest.mark.parametrize("is_constant", [True, False])
def test_a_regression_reads_its_matrix_in_one_pass(is_constant, classes):
    data, slopes = rng.normal(size=(500, 40)), rng.normal(size=(40, *classes)) / 6
    given_matrix, b = pt.matrix(shape=(None, 40)), pt.tensor(shape=slopes.shape)
    total = pt.softplus((data if is_constant else given_matrix) @ b).sum()
    function = compile_enabled([given_matrix, b], [total, grad(total, b)], "NUMBA")
    value, gradient = function(data, slopes)
    assert_allclose(value, np.logaddexp(0, data @ slopes).sum())
    assert_allclose(gradient, data.T @ (1 / (1 + np.exp(-data @ slopes))), atol=1e-10)
    plan = plan_for_host(*loops_of(function))
    assert sum(any(nest.products for nest in loop.nests) for loop in plan.tile_loops) == 1
    assert not plan.every(Call)


@pytest.mark.parametrize(("width", "is_tiled"), [(1500, False), (15_000, True)])
def test_a_wide_matrix_is_tiled_only_if_it_outgrows_the_cache(width, is_tiled):
    data, b = rng.normal(size=(50, width)), pt.vector(shape=(width,))
    function = compile_enabled([b], grad(pt.softplus(data @ b).sum(), b), "NUMBA")
    assert_allclose(function(np.zeros(width)), data.sum(0) / 2, atol=1e-12)
    assert any(nest.products for nest in plan_for_host(*loops_of(function)).nests) == is_tiled


def test_a_product_by_itself_goes_to_blas():
    X, b = pt.dmatrix(), pt.dvector()
    assert plan_for_host(*loops_of(compile_enabled([X, b], pt.tanh(X @ b), "NUMBA"))).every(Call)
