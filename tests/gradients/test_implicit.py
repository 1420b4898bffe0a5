import mpmath as mp
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.gradient import NullTypeGradError, grad, undefined_grad
from pytensor.graph.replace import vectorize_graph

import ofg
from tests.support import REWRITTEN, Opaque, T, X, Y, compile_graph, evaluate, ops_of

x, y, a = pt.dvector("x"), pt.dvector("y"), pt.dscalar("a")


def lambert(c, a):
    """The root of z exp(a z) = c, by a solver whose own derivative is zero."""

    def step(low, high):
        middle = (low + high) / 2
        is_low = middle * pt.exp(a * middle) < c
        return pt.where(is_low, middle, low), pt.where(is_low, high, middle)

    low, _ = pytensor.scan(step, None, [c * 0, c * 0 + 4], n_steps=60, return_updates=False)
    return ofg.implicit(lambda z: z * pt.exp(a * z) - c, low[-1])


@pytest.mark.parametrize("mode", [REWRITTEN, "NUMBA", "JAX", "OFG_TORCH"], ids=["python", "numba", "jax", "torch"])
def test_elementwise_equations_to_third_order_in_both_modes(mode):
    first = grad(lambert(x, a).sum(), a)
    second = ofg.jvp(first, a, 1.0)
    terms = [first, second, grad(second, a), grad(first, x).sum(), ofg.jvp(lambert(x, a), x, np.ones(3)).sum()]
    exact = [
        sum(mp.diff(lambda a, c: mp.lambertw(a * c) / a, (0.7, c), order) for c in X)
        for order in [(1, 0), (2, 0), (3, 0), (1, 1), (0, 1)]
    ]
    assert_allclose(evaluate(terms, {x: X, a: 0.7}, mode), np.array(exact, float), rtol=1e-10)


def test_elementwise_equations_need_no_linear_solve():
    assert "Solve" not in str(ops_of(compile_graph([x, a], grad(lambert(x, a).sum(), [x, a]))))


def test_coupled_equations_in_a_dict_have_the_derivatives_of_their_closed_form():
    scale = (y * x).sum() / a
    closed = {"vector": x / scale, "scale": scale}

    def residual(z):
        return z["vector"] * z["scale"] - x, z["scale"] ** 2 * (z["vector"] @ y) - z["scale"] * (y @ x) + z[
            "scale"
        ] * a - y @ x

    def derivatives(z):
        cost = (pt.sin(z["vector"]) * z["scale"]).sum()
        gradient = ofg.vjp(cost, [x, y, a], 1.0)
        terms = [*gradient, ofg.jvp(z["vector"], [x, a], [T, 1.0]), *ofg.jvp(gradient, y, T)]
        return np.hstack(evaluate([*terms, ofg.vjp(gradient[0], a, T)], {x: X, y: Y, a: 0.7}))

    solved = ofg.implicit(residual, {name: undefined_grad(value) for name, value in closed.items()})
    assert_allclose(derivatives(solved), derivatives(closed), rtol=1e-9, atol=1e-12)


def test_the_solver_may_be_a_black_box_and_runs_once():
    solver = Opaque()
    root = ofg.implicit(lambda z: pt.arcsinh(z) - x, solver(x))
    gradient = grad(root.sum(), x)
    assert_allclose(evaluate([gradient, grad(gradient.sum(), x)], {x: X}), [np.cosh(X), np.sinh(X)])
    assert solver.calls == 1


@pytest.mark.slow
def test_a_coupled_system_can_be_batched():
    matrix, rows = np.array([[2.0, 1, 0], [1, 3, 1], [0, 1, 4]]), pt.dmatrix()
    root = ofg.implicit(lambda z: matrix @ z - x, undefined_grad(np.linalg.inv(matrix) @ x))
    gradient = grad((vectorize_graph(root, {x: rows}) @ T).sum(), rows)
    assert_allclose(evaluate(gradient, {rows: [X, Y]}, "NUMBA"), [np.linalg.solve(matrix, T)] * 2)


def test_a_variable_without_a_derivative_in_the_residual_is_null_alone():
    root = ofg.implicit(lambda z: z - x * undefined_grad(a), x * a)
    assert_allclose(evaluate(grad(root.sum(), x), {x: X, a: 2.0}), [2] * 3)
    with pytest.raises(NullTypeGradError):
        grad(root.sum(), a)


def test_float32_stays_float32():
    c = pt.fvector()
    assert grad(ofg.implicit(lambda z: z * z - c, pt.sqrt(c)).sum(), c).dtype == "float32"


@pytest.mark.parametrize(
    ("residual", "solution", "error", "message"),
    [
        (x, x, TypeError, "must be a function"),
        (lambda z: z - x, pt.lvector(), TypeError, "floating-point"),
        (lambda z: x - 1, x, ValueError, "does not depend on its argument"),
        (lambda z: z.sum() - a, pt.zeros(3), ValueError, "not 1 for 3"),
    ],
)
def test_a_bad_problem_is_refused(residual, solution, error, message):
    with pytest.raises(error, match=message):
        ofg.implicit(residual, solution)
