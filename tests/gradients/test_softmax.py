import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.gradient import grad
from scipy import special

import ofg
from tests.ofg.routes import FORWARD, REVERSE, each_route
from tests.support import PLAIN, REWRITTEN, T, compile_graph, evaluate, loops_of

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
REDUCING = {
    "softmax": (ofg.softmax, pt.special.softmax, jax.nn.softmax),
    "log_softmax": (ofg.log_softmax, pt.special.log_softmax, jax.nn.log_softmax),
    "logsumexp": (ofg.logsumexp, pt.logsumexp, jax.nn.logsumexp),
}
each_function = pytest.mark.parametrize("name", REDUCING)


@pytest.mark.sampled(3)
@each_function
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), [2, 1]], ids=str)
def test_value_and_both_products_agree_with_jax(name, axis):
    ours, _, theirs = REDUCING[name]
    x, (point, tangent) = pt.dtensor3(), rng.normal(size=(2, 2, 3, 4))
    in_jax = jax.jit(lambda v: theirs(v, axis=tuple(axis) if isinstance(axis, list) else axis))
    value, pull = jax.vjp(in_jax, point)
    cotangent, out = rng.normal(size=value.shape), ours(x, axis=axis)
    got = evaluate([out, ofg.vjp(out, x, cotangent), ofg.jvp(out, x, tangent)], {x: point}, PLAIN)
    expected = [value, *pull(jnp.asarray(cotangent)), jax.jvp(in_jax, (point,), (tangent,))[1]]
    for result, wanted in zip(got, expected, strict=True):
        assert_allclose(result, np.asarray(wanted), atol=1e-14, strict=True)


@each_function
@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (2, 1), ()], ids=str)
@pytest.mark.parametrize("static", [False, True])
def test_empty_and_degenerate_shapes(name, shape, static):
    ours, stock, _ = REDUCING[name]
    x, axis = pt.tensor(shape=shape if static else [None] * len(shape)), -1 if shape else None
    out = ours(x, axis=axis)
    assert out.type == stock(x, axis=axis).type
    with np.errstate(divide="ignore"):
        value, expected, slope = evaluate([out, stock(x, axis=axis), grad(out.sum(), x)], {x: np.ones(shape)})
    assert_array_equal(value, expected, strict=True)
    assert_array_equal(slope, np.full(shape, float(name == "logsumexp")), strict=True)


def test_keepdims_and_a_bad_axis():
    assert ofg.logsumexp(pt.dtensor3(), axis=(0, -1), keepdims=True).type.shape == (1, None, 1)
    with pytest.raises(np.exceptions.AxisError):
        ofg.softmax(pt.dvector(), axis=1)


@pytest.mark.parametrize(
    "function", [*(ours for ours, *_ in REDUCING.values()), lambda x: ofg.logaddexp(x, 0.5, x * x)]
)
def test_float32_stays_float32_at_every_order(function):
    x = pt.fvector()
    terms = [function(x)]
    for _ in range(3):
        terms += [ofg.jvp(terms[-1], x, x), grad((terms[-1] ** 2).sum(), x)]
    assert {term.dtype for term in terms} == {"float32"}


@each_function
@pytest.mark.parametrize("mode", [PLAIN, REWRITTEN, "NUMBA"], ids=["plain", "rewritten", "numba"])
def test_an_entry_of_minus_infinity_is_as_if_it_were_absent(name, mode):
    def derivatives(x, weights):
        out = REDUCING[name][0](x)
        slope = ofg.vjp(out, x, weights if out.ndim else 1.0)
        return [slope, grad(slope @ weights, x), ofg.jvp(slope, x, weights)]

    x = pt.dvector()
    expected = evaluate(derivatives(x, T[:2]), {x: [0.3, 1.0]}, PLAIN)
    assert_allclose(evaluate(derivatives(x, T), {x: [0.3, 1.0, -np.inf]}, mode), np.pad(expected, [(0, 0), (0, 1)]))


@pytest.mark.parametrize("spelling", [ofg.logsumexp, ofg.op(lambda x, *, axis: pt.logsumexp(x, axis))])
@pytest.mark.parametrize("mode", [PLAIN, "NUMBA"], ids=["plain", "numba"])
def test_a_whole_row_of_minus_infinity_gets_zero_derivatives(spelling, mode):
    x, weights = pt.dmatrix(), special.softmax([0.0, 1.0])
    slope = grad(ofg.logsumexp(spelling(x, axis=1)), x)
    with np.errstate(all="ignore"):
        first, second = evaluate([slope, grad(slope[0, 0], x)], {x: [[0.0, 1.0], [-np.inf, -np.inf]]}, mode)
    assert_allclose(first, [weights, [0, 0]])
    assert_allclose(second, weights.prod() * np.array([[1, -1], [0, 0]]))


@pytest.mark.parametrize("route", [REVERSE["grad"], REVERSE["vjp"], FORWARD["jvp"], FORWARD["pushforward"]])
def test_log_of_softmax_stays_stable(route):
    x = pt.dvector()
    out = pt.log(ofg.softmax(x))
    value, term = evaluate([out, route(out, x, pt.constant(T))], {x: [-900.0, 0.0, 900.0]})
    assert_allclose(value, [-1800, -900, 0])
    assert_allclose(term, T - [0, 0, T.sum()] if route in REVERSE.values() else T - T[2])


def test_a_read_only_constant_cotangent_on_numba():
    x, point = pt.matrix(shape=(2, 5)), rng.normal(size=(2, 5))
    compiled = compile_graph([x], grad(ofg.softmax(x, axis=-1).sum(), x), "NUMBA")
    for _ in range(2):
        assert_allclose(compiled(point), np.zeros((2, 5)), atol=1e-15, strict=True)


@each_function
def test_value_and_gradient_share_one_exp(name):
    x = pt.dmatrix()
    out = REDUCING[name][0](x, axis=1)
    loops = loops_of(compile_graph([x], [out, ofg.vjp(out, x, pt.ones_like(out) * x[0, 0])], "NUMBA"))
    assert sum(node.op == pt.exp for loop in loops for node in loop.fgraph.apply_nodes) == 1


@mp.workdps(400)
@each_route
def test_logaddexp_is_accurate_far_into_its_tails(route):
    x, y = pt.dvectors("xy")
    pairs = [(0.0, -40.0), (-700.0, 0.0), (800.0, 800.0), (1e15, 1e15 + 1), (-3.0, 2.0)]
    out = ofg.logaddexp(x, y)
    value, slope = evaluate([out, route(out, x, pt.ones(5))], dict(zip((x, y), np.transpose(pairs), strict=True)))
    assert_allclose(value, [float(mp.log(mp.exp(a) + mp.exp(b))) for a, b in pairs], rtol=1e-15)
    assert_allclose(slope, [float(1 / (1 + mp.exp(b - a))) for a, b in pairs], rtol=1e-15)


def test_logaddexp_of_infinities():
    x, y = pt.dvectors("xy")
    out = ofg.logaddexp(x, y)
    values = {x: [-np.inf, -np.inf, np.inf, np.inf], y: [-np.inf, 1.0, 1.0, np.inf]}
    with np.errstate(invalid="ignore"):
        value, *slopes = evaluate([out, *ofg.vjp(out, [x, y], np.ones(4))], values)
    assert_array_equal(value, np.logaddexp(*values.values()))
    assert_array_equal(slopes, [[0, 0, 1, 0.5], [0, 1, 0, 0.5]])


@pytest.mark.parametrize("route", FORWARD.values(), ids=FORWARD)
def test_logaddexp_of_a_length(route):
    x = pt.dvector()
    assert_allclose(evaluate(route(ofg.logaddexp(x, x.shape[0]), x, pt.constant(T)), {x: T}), T * special.expit(T - 3))
