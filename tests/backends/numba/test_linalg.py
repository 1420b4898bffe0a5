"""Products, factorizations and solves, on both sides of the sizes at which LAPACK takes over."""

import numpy as np
import pytensor.tensor as pt
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.tensor.linalg.summary import SLogDet
from pytensor.tensor.math import Dot

from ofg.backends.loops.ir.plan import Call
from ofg.backends.loops.simd.target import host_target
from tests.backends.loops.guard_pages import Pages, guarded
from tests.backends.loops.support import launcher
from tests.support import PLAIN, compile_enabled, compile_graph, loops_of, ops_of

rng, linalg, tuning = np.random.default_rng(0), pt.linalg, host_target().tuning
SIZES = [0, 1, 3, tuning.small_lu, tuning.small_lu + 1, tuning.small_triangle, tuning.small_triangle + 1]
LAYOUTS = [
    Pages.copy,
    lambda a: Pages.copy(np.asfortranarray(a)),
    lambda a: Pages.copy(np.flip(np.flip(a).copy())),
    lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    lambda a: np.repeat(a, 2, axis=0)[::2],
]
each_dtype = pytest.mark.parametrize("dtype", ["float64", pytest.param("float32", marks=pytest.mark.slow)])


@pytest.fixture(autouse=True)
def same_draws_in_any_order():
    rng.bit_generator.state = np.random.PCG64(0).state


def assert_close(got, expected):
    assert_allclose(got, expected, rtol=0, atol=300 * np.finfo(got.dtype).eps * np.abs(expected).max(initial=1))


@each_dtype
def test_a_product_of_any_shapes_and_layouts(dtype):
    A, B = pt.matrix(dtype=dtype), pt.matrix(dtype=dtype)
    with guarded():
        kernel = launcher([A, B], [Dot()(A, B)])
        for m, k, n in [
            (2, 3, 4),
            (30, 17, 9),
            (40, 20, 1),
            (1, 20, 40),
            (1, 300, 1),
            (20, 1, 20),
            (20, 0, 20),
            (0, 5, 40),
        ]:
            a, b = rng.normal(size=(m, k)).astype(dtype), rng.normal(size=(k, n)).astype(dtype)
            for left in LAYOUTS:
                for right in LAYOUTS:
                    assert_close(kernel(left(a), right(b))[0], a @ b)
            assert_close(kernel(same := np.broadcast_to(a[:1], a.shape), b)[0], same.copy() @ b)
    with pytest.raises(ValueError, match="3 columns against 4 rows"):
        kernel(np.ones((2, 3), dtype), np.ones((4, 2), dtype))


def test_small_static_products_and_those_of_integers_call_nothing():
    A, B, P = pt.matrix(shape=(3, 5)), pt.matrix(shape=(5, 2), dtype="float32"), pt.lmatrix()
    kernel = launcher([A, B, P], [Dot()(A, B), Dot()(P, P.T), Dot()(P > 0, P.T > 0)])
    assert not kernel.variants.plan.every(Call)
    a, b, p = rng.normal(size=(3, 5)), rng.normal(size=(5, 2)).astype("float32"), rng.integers(-(2**30), 2**29, (9, 4))
    got = kernel(a, b, p)
    assert_close(got[0], a @ b)
    assert_array_equal(got[1], p @ p.T, strict=True)
    assert_array_equal(got[2], (p > 0) @ (p.T > 0), strict=True)


def solves(xp, A, b, lower):
    return [
        xp.solve_triangular(A, b, lower=lower),
        xp.solve_triangular(A, b, lower=lower, unit_diagonal=True),
        xp.cho_solve((A, lower), b),
        xp.solve(A[::-1], b),
        xp.solve(A, b, assume_a="pos", lower=lower),
        xp.solve(A, b, assume_a="sym", lower=lower),
        xp.lu_solve(xp.lu_factor(A[::-1]), b),
    ]


@each_dtype
@pytest.mark.parametrize(("rank", "lower"), [(2, True), pytest.param(2, False, marks=pytest.mark.slow), (1, False)])
def test_solves_read_only_their_triangle(rank, lower, dtype):
    A, b = pt.matrix(dtype=dtype), pt.tensor(dtype=dtype, shape=[None] * rank)
    with guarded():
        kernel = launcher([A, b], solves(linalg, A, b, lower))
        for n, layout in zip(SIZES[1:] * 2, LAYOUTS * 3, strict=False):
            matrix = (rng.uniform(-1, 1, (n, n)) / n + 2 * np.eye(n)).astype(dtype)
            right = rng.normal(size=[n, 21][:rank]).astype(dtype)
            expected = solves(scipy.linalg, matrix, right, lower)
            for got, wanted in zip(kernel(layout(matrix), layout(right)), expected, strict=True):
                assert_close(got, wanted)


def factors(xp, A):
    return [xp.cholesky(A, lower=True), xp.cholesky(A, lower=False), *xp.lu_factor(A[::-1]), xp.inv(A), xp.det(A[::-1])]


@each_dtype
def test_factors_inverses_and_determinants(dtype):
    A = pt.matrix(dtype=dtype)
    with guarded():
        kernel = launcher([A], factors(linalg, A))
        for n, layout in zip(SIZES, LAYOUTS * 2, strict=False):
            matrix = (rng.uniform(-0.5, 0.5, (n, n)) / max(n, 1) + np.eye(n)).astype(dtype)
            for got, wanted in zip(kernel(layout(matrix)), factors(scipy.linalg, matrix), strict=True):
                assert_close(got if got.dtype.kind == "f" else got * 1.0, wanted)
    with pytest.raises(ValueError, match="square, not 2 x 3"):
        kernel(np.ones((2, 3), dtype))


@pytest.mark.parametrize("n", [3, 60])
def test_what_fails_does_so_as_in_stock(n):
    A, b = pt.dmatrices(2)
    outputs = [
        linalg.cholesky(A),
        linalg.solve_triangular(A, b),
        linalg.solve(A, b),
        linalg.solve(A, b, assume_a="pos"),
        linalg.lu_factor(A)[0],
        linalg.det(A),
        *SLogDet()(A),
    ]
    singular = np.diag(np.arange(n) != n - 2) * 1.0
    results = launcher([A, b], outputs)(singular, np.eye(n))
    assert all(np.isnan(result).all() for result in results[:5])
    for got, wanted in zip(results, compile_graph([A, b], outputs, PLAIN)(singular, np.eye(n)), strict=True):
        assert_array_equal(got, wanted, strict=True)
    with pytest.raises(np.linalg.LinAlgError, match="Singular matrix"):
        launcher([A], [linalg.inv(A)])(singular)


def test_a_determinant_survives_a_partial_product_that_would_overflow():
    A = pt.dmatrix()
    assert_allclose(launcher([A], [linalg.det(A)])(np.diag([1e200, -1e200, 1e-200, 3e-200])), [-3])


def test_a_batch_of_products_is_one_kernel():
    A, array = pt.dtensor3(), rng.normal(size=(7, 3, 5))
    compiled = compile_enabled([A], A @ A.mT, "NUMBA")
    assert ops_of(compiled) == loops_of(compiled)
    assert_close(compiled(array), array @ array.mT)


def test_one_failure_in_a_batch_leaves_the_others_and_the_batch_broadcasts():
    A, b = pt.tensor(shape=(None, 1, None, None)), pt.dmatrix()
    compiled = compile_enabled([A, b], linalg.solve_triangular(linalg.cholesky(A), b, lower=True, b_ndim=1), "NUMBA")
    assert ops_of(compiled) == loops_of(compiled)
    rows = rng.normal(size=(5, 2))
    got = compiled(np.multiply.outer([[4.0], [-1.0], [9.0]], np.eye(2)), rows)
    assert_allclose(got, [rows / 2, rows * np.nan, rows / 3])
