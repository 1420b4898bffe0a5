"""When JAX differentiates a lowered graph, it gets our derivatives."""

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.gradient import NullTypeGradError, disconnected_grad, undefined_grad
from pytensor.graph.replace import vectorize_graph

import ofg
from tests.ofg import random_graphs
from tests.ofg.random_graphs import surrogates
from tests.support import T, X, Y, jaxified

x, y = pt.dvectors("xy")


def lowered(inputs, output):
    function = jaxified(inputs, [output])
    return lambda *values: function(*values)[0]


def in_scan(f, v):
    return pytensor.scan(f, [v], return_updates=False)


def in_batch(f, v):
    return vectorize_graph(f(row := pt.dscalar()), {row: v})


@pytest.mark.sampled(4)
@pytest.mark.parametrize("holder", [lambda f, v: f(v), in_scan, in_batch], ids=["alone", "scan", "batch"])
@pytest.mark.parametrize("op", surrogates(), ids=["pullback", "pushforward", "both"])
def test_a_rule_holds_in_both_modes_and_at_second_order(op, holder):
    function, first = lowered([x], holder(op, x).sum()), 1.5 / np.cosh(X) ** 2
    assert_allclose([jax.grad(function)(X), jax.jit(jax.jacfwd(function))(X)], [first] * 2)
    for outer in jax.jacfwd, jax.jacrev:
        for inner in jax.jacfwd, jax.jacrev:
            assert_allclose(jax.jit(outer(inner(function)))(X), np.diag(-3 * np.tanh(X) * first), atol=1e-14)


def test_a_gradient_can_be_mapped_and_traced_again_at_other_shapes():
    gradient = jax.jit(jax.grad(lowered([x, y], (surrogates()[0](x) * y).sum())))
    assert_allclose(jax.vmap(gradient, (0, None))(np.array([X, Y]), T), 1.5 * T / np.cosh([X, Y]) ** 2)
    assert_allclose(gradient(X[:2], T[:2]), 1.5 * T[:2] / np.cosh(X[:2]) ** 2)


@pytest.mark.parametrize("inline", [None, False])
def test_lengths_stay_static_through_a_call_a_branch_and_a_scan(inline):
    def formula(v):
        taps = {"initial": v[:2], "taps": [-2, -1]}
        sums = pytensor.scan(lambda e, a, b: a + b + e, [v], [taps], return_updates=False)
        return pytensor.ifelse(v[0] > 0, sums, v).sum()

    assert_allclose(jax.jit(jax.grad(lowered([x], ofg.op(formula, inline=inline)(x))))(X), [8, 8, 1])


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1786, 1871], ids=["a product of constants", "a batch of scans in a kept call"])
def test_nested_programs_whose_lengths_stock_would_trace(seed):
    random_graphs.check(seed)


def test_cuts_hold_and_a_null_raises_only_if_asked_for():
    function = lowered([x, y], ofg.op(lambda x, y: x * disconnected_grad(x) * undefined_grad(y))(x, y).sum())
    assert_allclose(jax.grad(function)(X, Y), X * Y)
    with pytest.raises(NullTypeGradError):
        jax.grad(function, 1)(X, Y)


def test_a_copy_of_a_compiled_function_keeps_the_rules():
    function = pytensor.function([x], surrogates()[0](x).sum(), mode="JAX").copy()
    assert_allclose(jax.grad(lambda v: function.vm.jit_fn(v)[0])(X), 1.5 / np.cosh(X) ** 2)


def test_exact_zeros_hold():
    function = lowered([x, y], ofg.op(lambda x, y: pt.sqrt(x * y))(x, y).sum())
    for mode in jax.jacfwd, jax.jacrev:
        assert_allclose(mode(function)(np.ones(2), np.array([0.0, 4.0])), [0, 1])


def test_a_function_of_jax_s_own_keeps_its_derivative():
    with ofg.enable():
        function = lowered([x], pytensor.wrap_jax(jax.numpy.sinh)(pt.specify_shape(x, 3)).sum())
    assert_allclose(jax.grad(function)(X), np.cosh(X))


def test_a_graph_without_ofg_is_left_to_jax():
    assert "custom_jvp" not in str(jax.make_jaxpr(lowered([x], pt.sin(x)))(X))
    assert "custom_jvp" in str(jax.make_jaxpr(lowered([x], ofg.op(pt.sin)(x)))(X))
