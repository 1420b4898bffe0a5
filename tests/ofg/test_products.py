"""ofg.vjp and ofg.jvp on graphs that hold no op of ours."""

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.gradient import disconnected_grad

import ofg
from ofg.autodiff.links import is_disconnected
from tests.ofg.routes import FORWARD
from tests.support import PLAIN, Opaque, T, X, Y, evaluate

jax.config.update("jax_enable_x64", True)
x, y = pt.dvectors("xy")


def spd(xp, v):
    return xp.outer(v, v) + xp.eye(3)


FORMULAS = {
    "variance": lambda xp, v: v.var() * v,
    "cumulative": lambda xp, v: v.cumsum() * v.cumprod(),
    "extremes": lambda xp, v: v.max() * xp.sort(-v) + v.prod(),
    "solve": lambda xp, v: xp.linalg.solve(spd(xp, v), xp.sin(v)),
    "cholesky": lambda xp, v: xp.linalg.cholesky(spd(xp, v)) @ v,
    "determinant": lambda xp, v: xp.linalg.det(spd(xp, v)) * v,
    "stack": lambda xp, v: xp.stack([v, xp.ones(3), v[::-1]]).reshape((9,))[2:5],
    "einsum": lambda xp, v: xp.einsum("i,j,j->i", v, v, xp.cos(v)),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", FORMULAS)
def test_both_products_agree_with_jax(name):
    out, jacobian = FORMULAS[name](pt, x), jax.jit(jax.jacobian(lambda v: FORMULAS[name](jnp, v)))(X)
    assert_allclose(evaluate([ofg.vjp(out, x, T), ofg.jvp(out, x, T)], {x: X}), [T @ jacobian, jacobian @ T])


@pytest.mark.parametrize("route", FORWARD.values(), ids=FORWARD)
def test_the_tangent_of_a_product_with_a_zero_factor(route):
    out = ofg.op(lambda v: pt.stack([v, v + 1]).prod(axis=1))(x)
    assert_allclose(evaluate(route(out, x, pt.constant(T)), {x: [2.0, 0.0, 3.0]}), [6 * T[1], T @ [4, 12, 3]])


def test_outputs_that_depend_on_each_other():
    square = x * x
    outputs = [square, pt.sin(square), square]
    slopes = 2 * X * np.array([1 + 0 * X, np.cos(X * X), 1 + 0 * X])
    assert_allclose(evaluate(ofg.jvp(outputs, x, T), {x: X}), slopes * T)
    assert_allclose(evaluate(ofg.vjp(outputs, x, [T, X, Y]), {x: X}), (slopes * [T, X, Y]).sum(axis=0))


def test_inputs_that_depend_on_each_other():
    grown = pt.exp(x)
    out, share = pt.log(grown.sum()), 1 / np.exp(X).sum()
    assert_allclose(evaluate(ofg.vjp(out, [x, grown], 1.0), {x: X}), [np.exp(X) * share, [share] * 3])
    assert_allclose(evaluate(ofg.jvp(out, [x, grown], [T, Y]), {x: X}), (np.exp(X) * T + Y).sum() * share)


@pytest.mark.parametrize(
    "formula",
    [
        lambda v: pt.concatenate([v, disconnected_grad(v)])[:3],
        lambda v: pt.concatenate([v, [0.0]])[3].set(v.shape[0])[:3],
        lambda v: disconnected_grad(v)[:].inc(v),
    ],
)
def test_an_operand_without_a_tangent_does_not_lose_the_other_s(formula):
    assert_allclose(evaluate(ofg.jvp(formula(x), x, T), {x: X}, PLAIN), T)


@pytest.mark.parametrize(
    ("formula", "slope"),
    [
        (lambda v: pt.log(pt.exp(v).sum()), [0.5, 0.5, 0]),
        (lambda v: pt.log(pt.exp(v[None]).sum(axis=1, keepdims=True))[0, 0], [0.5, 0.5, 0]),
        (lambda v: pt.log(pt.exp(v[0]) + pt.exp(v[2])), [1, 0, 0]),
        (lambda v: (pt.exp(v) / pt.exp(v).sum())[0], [0.25, -0.25, 0]),
        (lambda v: pt.log((pt.exp(v) / pt.exp(v).sum())[2]), [-0.5, -0.5, 1]),
        (lambda v: pt.log(pt.special.softmax(v))[2], [-0.5, -0.5, 1]),
        (lambda v: pt.log(ofg.softmax(v))[2], [-0.5, -0.5, 1]),
        (lambda v: pt.log(1 + pt.exp(v[0])), [1, 0, 0]),
    ],
)
@pytest.mark.parametrize("wrap", [lambda f: f, ofg.op], ids=["bare", "wrapped"])
def test_large_exponents_do_not_overflow(formula, slope, wrap):
    out = wrap(formula)(x)
    cotangent, tangent = evaluate([ofg.vjp(out, x, 1.0), ofg.jvp(out, x, T)], {x: [900.0, 900.0, 0.0]})
    assert_allclose([*cotangent, tangent], [*slope, T @ slope], atol=1e-15)


def test_an_op_with_only_a_forward_rule_has_both_products():
    class ForwardOnly(Opaque):
        def pushforward(self, inputs, outputs, tangents):
            return [pt.cosh(inputs[0]) * tangents[0]]

    out = ForwardOnly()(x)
    assert_allclose(evaluate([ofg.vjp(out, x, T), ofg.jvp(out, x, T)], {x: X}), [np.cosh(X) * T] * 2)


def test_the_forward_rule_serves_when_the_pullback_is_a_black_box():
    class Both(Opaque):
        def pullback(self, inputs, outputs, cotangents):
            return [Opaque()(cotangents[0])]

        def pushforward(self, inputs, outputs, tangents):
            return [4 * tangents[0]]

    assert_allclose(evaluate(ofg.jvp(Both()(x), x, T), {x: X}), 4 * T)


def test_results_take_the_form_of_what_was_asked_for():
    assert type(ofg.vjp(x * y, (x, y), T)) is tuple
    assert type(ofg.jvp([x * y], x, T)) is list
    assert ofg.vjp([x, y], [x, y], [T, None], return_disconnected="none")[1] is None
    assert is_disconnected(ofg.jvp(y, x, T, return_disconnected="disconnected"))
    assert_allclose(evaluate([ofg.vjp(x, y, T), ofg.jvp(y, x, T)], {x: X, y: Y}), 0)
    single = pt.fvector()
    assert ofg.jvp(single * single, single, T).dtype == ofg.vjp(single * single, single, T).dtype == "float32"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ofg.vjp([x, y], x, [T]), ValueError, "Expected 2 cotangent"),
        (lambda: ofg.jvp(x, x, 1.0), ValueError, r"Tangent 0 has the wrong shape: expected \(None,\), got \(\)"),
        (lambda: ofg.vjp(x[:2].reshape((2,)), x, T), ValueError, r"expected \(2,\), got \(3,\)"),
        (lambda: ofg.vjp(x, X, T), TypeError, "wrt must be a PyTensor variable"),
        (lambda: ofg.vjp(x, x, T, return_disconnected="nan"), ValueError, "return_disconnected must be"),
        (lambda: ofg.jvp(x, x, T, null_gradients="zero"), ValueError, "null_gradients must be"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_sum_that_is_rounded_to_an_integer_is_no_logsumexp():
    v = pt.dvector()
    rounded = pt.log(pt.exp(v).sum(dtype="int64", acc_dtype="float64"))
    assert_allclose(evaluate(ofg.vjp(rounded, v, 1.0), {v: [1.0, 2.0]}), [0, 0])


def test_a_branch_of_piecewise_sees_its_arguments_own_shape():
    v, taken = pt.dvector(), pt.matrix(dtype="bool")
    out = ofg.piecewise(taken, lambda u: u / u.shape[0] + (pt.sqrt(u) > 0).sum(), lambda u: 0, v)
    value, slope = evaluate([out, ofg.vjp(out.sum(), v, 1.0)], {v: [0.0, 4.0], taken: np.ones((3, 2), bool)})
    assert_allclose(value, [[1, 3]] * 3)
    assert_allclose(slope, [1.5, 1.5])
