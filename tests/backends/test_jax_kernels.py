"""On the CPU, JAX gets the value and gradient of a large cost from one kernel."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.gradient import NullTypeGradError, undefined_grad
from pytensor.raise_op import CheckAndRaise

import ofg
from tests.support import jaxified

N = 20_000
DATA, GROUPS = np.random.default_rng(0).normal(size=N), np.arange(N) % 3
POINT = 0.3, np.array([0.5, -1.0, 2.0])
a, b = pt.dscalar(), pt.dvector()


def loss(m, a, b):
    return m.log1p(m.exp(a * DATA + b[GROUPS])).sum()


def lowered(inputs, formula):
    function = jaxified(inputs, [ofg.op(formula)(*inputs)])
    return lambda *values: function(*values)[0]


def run(function, *arguments, n_kernels=1):
    compiled = jax.jit(function).lower(*arguments).compile()
    assert compiled.as_text().count('custom_call_target="ofg_kernel') == n_kernels
    return compiled(*arguments)


def assert_same(got, wanted, rtol=1e-11):
    jax.tree.map(lambda x, y: assert_allclose(x, y, rtol, strict=True), got, wanted)


@pytest.fixture(scope="module")
def ours():
    return lowered([a, b], lambda a, b: loss(pt, a, b))


def theirs(a, b):
    return loss(jnp, a, b)


def both(function):
    return jax.value_and_grad(function, (0, 1))


def test_value_and_gradient_are_one_call(ours):
    assert_same(run(both(lambda *x: -ours(*x) / 2), *POINT), both(lambda *x: -theirs(*x) / 2)(*POINT))


def test_without_jit_the_kernel_runs_too(monkeypatch):
    monkeypatch.setattr("ofg.backends.jax.derivatives._Derivatives._lowered", lambda *_: pytest.fail("lowered"))
    fresh = lowered([a, b], lambda a, b: loss(pt, a, b))
    assert_same(both(fresh)(*POINT), both(theirs)(*POINT))


def test_chains_can_be_mapped(ours):
    batch = np.array([0.1, 0.2]), POINT[1]
    got = run(jax.vmap(jax.grad(ours, (0, 1)), (0, None)), *batch)
    assert_same(got, jax.vmap(jax.grad(theirs, (0, 1)), (0, None))(*batch))


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.hessian, lambda f: jax.grad(jax.grad(f))])
def test_other_derivatives_are_right(ours, derivative):
    def shifted(function):  # so that the cotangent moves too
        return derivative(lambda a: jnp.log(function(a, POINT[1])))

    assert_same(jax.jit(shifted(ours))(0.3), shifted(theirs)(0.3))


def test_an_exported_gradient_has_no_kernel(ours):
    assert_same(jax.export.export(jax.jit(both(ours)))(*POINT).call(*POINT), both(theirs)(*POINT))


def test_a_program_keeps_its_kernel():
    with ofg.enable(threads=2):
        compiled = jax.jit(both(lowered([a, b], lambda a, b: loss(pt, a, b)))).lower(*POINT).compile()
    jax.clear_caches()
    gc.collect()
    assert_same(compiled(*POINT), both(theirs)(*POINT))


def test_an_index_out_of_bounds_raises():
    rows = pt.lvector()
    function = jax.grad(lowered([b, rows], lambda b, rows: pt.exp(b[rows]).sum()))
    assert_allclose(run(function, np.zeros(3), np.tile(GROUPS, 2)), 2 * np.bincount(GROUPS))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"IndexError.*out of bounds"):
        jax.block_until_ready(run(function, np.zeros(3), np.tile(GROUPS, 2) + 1))


def test_an_index_that_moves_is_left_to_jax():
    function = lowered([a, b], lambda a, b: b[pt.exp(a * DATA).astype("int64")].sum())
    assert_same(*(run(jax.grad(f, 1), 2.0, POINT[1], n_kernels=0) for f in (function, _looked_up)))


def _looked_up(a, b):
    return b[jnp.exp(a * DATA).astype("int64")].sum()


@pytest.mark.filterwarnings("ignore:Skipping")
@pytest.mark.parametrize("in_scan", [False, True])
def test_a_check_is_skipped_as_jax_skips_it(in_scan):
    def checked(a):
        return CheckAndRaise(ValueError)(a, a > 1)

    def formula(a, b):
        steps = pytensor.scan(checked, None, [a], n_steps=3, return_updates=False) if in_scan else [checked(a)]
        return loss(pt, steps[-1], b)

    assert_same(run(both(lowered([a, b], formula)), *POINT), both(theirs)(*POINT))


def test_a_singular_matrix_does_not_raise():
    function = lowered([a], lambda a: pt.exp(pt.linalg.inv(a * np.ones((2, 2))).sum() * DATA).sum())
    assert np.isnan(run(jax.grad(function), 1.0, n_kernels=0))


def test_a_zero_cotangent_meets_an_infinite_slope():
    function = lowered([a], lambda a: pt.sqrt(a + DATA**2 * GROUPS).sum())
    gradient = jax.vmap(jax.grad(lambda a, weight: weight * function(a)), (None, 0))
    assert run(gradient, 0.0, np.array([0.0, 1.0])).tolist() == [0, np.inf]


def test_a_null_raises_only_if_asked_for():
    function = lowered([a, b], lambda a, b: loss(pt, a, undefined_grad(b)))
    assert_same(run(jax.grad(function), *POINT), jax.grad(theirs)(*POINT))
    with pytest.raises(NullTypeGradError):
        both(function)(*POINT)


def test_what_no_kernel_holds_is_left_to_jax():
    function = lowered([a], lambda a: (pt.sort(a * DATA) * GROUPS).sum())
    assert_allclose(run(jax.grad(function), 1.0, n_kernels=0), np.sort(DATA) @ GROUPS)


def test_a_small_cost_is_left_to_jax():
    assert_allclose(run(jax.grad(lowered([b], lambda b: pt.sin(b).sum())), POINT[1], n_kernels=0), np.cos(POINT[1]))


def test_float32_works_without_jax_s_64_bit_mode():
    x = np.tile(DATA, 2).astype("float32")
    with pytensor.config.change_flags(floatX="float32"), jax.enable_x64(False):
        function = lowered([pt.fvector()], lambda x: pt.cos(x).sum())
        assert_allclose(run(jax.grad(function), x), -np.sin(x), atol=1e-6, strict=True)
