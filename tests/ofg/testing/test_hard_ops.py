"""Ops with one mode, noise, constraints or sparse inputs: the right ones pass, and each planted fault is caught."""

import numpy as np
import pytensor
import pytensor.sparse as sparse
import pytensor.tensor as pt
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from pytensor.compile.ops import wrap_py
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.scan.utils import until
from scipy.integrate import odeint, quad, solve_ivp
from scipy.optimize import brentq

import ofg
from ofg.testing import CheckFailed, UncheckedWarning, check_op
from tests.ofg.testing.planted_faults import SQUARE, X, ruled
from tests.support import PLAIN, evaluate

pytestmark = pytest.mark.filterwarnings("error::ofg.testing.UncheckedWarning")
COVARIANCE, WEIGHTS = SQUARE @ SQUARE.T + np.eye(3), X / X.sum()
MATRIX = scipy.sparse.csr_array([[0, 1.3, 0, -0.4], [0, 0, 0, 0], [0.7, 0, 0, 2.1]])


def black_box(function):
    return wrap_py([pt.dvector] * function.__code__.co_argcount, [pt.dvector])(lambda *xs: np.array(function(*xs)))


def caught(*arguments, **options):
    with pytest.raises(CheckFailed) as failure:
        check_op(*arguments, **options)
    return failure.value


# One mode


def sine(mode, factor=1):
    value, product = black_box(lambda x: np.sin(x)), black_box(lambda x, seed: factor * seed * np.cos(x))

    class Sine(Op):
        def make_node(self, x):
            return Apply(self, [x], [x.type()])

        def perform(self, node, inputs, storage):
            storage[0][0] = np.sin(inputs[0])

        def pushforward(self, inputs, outputs, tangents):
            return [product(*inputs, *tangents)]

    if mode == "reverse":
        return ruled(lambda x: value(x), pullback=lambda i, o, g: product(*i, *g))
    return ruled(lambda x: value(x), pushforward=lambda i, t: product(*i, *t)) if mode == "forward" else Sine()


@pytest.mark.parametrize(("kind", "other"), [("reverse", "forward"), ("forward", "reverse"), ("forward Op", "reverse")])
def test_an_op_with_one_mode_is_checked_in_that_mode(kind, other):
    mode = kind.split()[0]
    with pytest.warns(UncheckedWarning):
        report = check_op(sine(kind), X)
    assert report.unchecked[0].startswith(f"At order 1, there is no {other} mode")
    assert {entry.split(",")[0] for entry in report.checked} == {mode}
    assert check_op(sine(kind), X, modes=mode.title(), order=1).checked == report.checked
    assert caught(sine(kind), X, modes=[mode, other]).problem.startswith(f"there is no {other} mode")
    failure = caught(sine(kind, 1 + 1e-5), X)
    assert (failure.mode, failure.looks_like) == (mode, "a constant factor of 1.00001")


def test_jvp_takes_the_forward_rule_of_an_op_that_has_no_other():
    x = pt.dvector()
    tangent = ofg.jvp(ofg.op(lambda x: sine("forward Op")(x) * x)(x), x, np.ones(4))
    assert_allclose(evaluate(tangent, {x: X}, PLAIN), np.cos(X) * X + np.sin(X))


def test_modes_limits_what_is_checked_at_each_order():
    wrong_forward = ruled(lambda x: x**3, pullback=lambda i, o, g: 3 * i[0] ** 2 * g[0], pushforward=lambda i, t: t)
    assert caught(wrong_forward, X).mode == "forward"
    modes = {entry.split(",")[0] for entry in check_op(pt.sin, X, modes="forward").checked}
    assert modes == {"forward", "forward over forward"}
    assert check_op(wrong_forward, X, modes="reverse", order=1).checked


# Noise


def decay(tolerance):
    def solve(k):
        return solve_ivp(lambda t, y: -k * y, (0, 2), np.ones(len(k)), rtol=tolerance, atol=tolerance / 1e3).y[:, -1]

    return solve, lambda k, y, g: -2 * y * g


def fixed_point(a):
    z = np.zeros_like(a)
    while abs((new := np.cos(z) / 2 + a) - z).max() > 1e-4:
        z = new
    return new


def gamma(a):
    return [quad(lambda t, a=each: t**a * np.exp(-t), 0, np.inf, epsabs=1e-3, epsrel=1e-3)[0] for each in a]


TIMES = np.linspace(0, 3, 80)
NOISY = {
    "Runge-Kutta at 1e-6": decay(1e-6),
    "Runge-Kutta at 1e-4": decay(1e-4),
    "a long trajectory": (
        lambda k: odeint(lambda y, t: -k.sum() * y, 1.0, TIMES, rtol=1e-4)[:, 0],
        lambda k, y, g: -(TIMES * y * g).sum() * pt.ones_like(k),
    ),
    "quadrature": (gamma, lambda a, y, g: g * y * pt.psi(a + 1)),
    "root": (
        lambda a: [brentq(lambda z, a=each: z**3 + z - a, -9, 9, xtol=1e-4) for each in a],
        lambda a, z, g: g / (3 * z**2 + 1),
    ),
    "fixed point": (fixed_point, lambda a, z, g: g / (1 + pt.sin(z) / 2)),
}


def with_rule(function, rule, factor=1):
    solve = black_box(function)
    return ruled(lambda k: solve(k), pullback=lambda i, o, g: factor * rule(*i, *o, *g))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", NOISY)
def test_a_noisy_function_passes_with_its_rule_and_fails_with_one_that_is_off_by_a_percent(name):
    assert 1e-8 < check_op(with_rule(*NOISY[name]), [0.5, 0.9]).noise < 5e-3
    failure = caught(with_rule(*NOISY[name], 1.01), [0.5, 0.9])
    assert (failure.check, failure.order) == ("finite_differences", 1)


def test_a_scan_that_stops_at_a_tolerance_is_noisy_too():
    def root(a, factor=1):
        def step(z, a):
            return (new := pt.cos(z) / 2 + a), until(abs(new - z) < 1e-4)

        z = pytensor.scan(step, None, [a], [a], n_steps=99, return_updates=False)[-1]
        return ofg.implicit(lambda z: pt.cos(z) / 2 + factor * a - z, z)

    assert check_op(root, 0.6, order=1).noise > 1e-6
    assert caught(lambda a: root(a, 1.01), 0.6).check == "finite_differences"


def test_a_kink_nearby_is_not_taken_for_noise():
    huber = (lambda x: np.where(x < 1, x * x / 2, x - 0.5) + abs(x - 0.6), lambda x, y, g: g * slope(x))

    def slope(x):
        return pt.minimum(x, 1) + pt.sign(x - 0.6)

    assert check_op(with_rule(*huber), [0.55, 0.93]).noise == 0
    assert caught(with_rule(*huber, 1 + 1e-5), [0.55, 0.93]).looks_like == "a constant factor of 1.00001"


def test_a_smooth_error_needs_a_tolerance_that_judges_small_entries_against_large():
    blurred = with_rule(lambda x: x**2 + 1e-6 * x[::-1], lambda x, y, g: 2 * x * g)
    options = {"order": 1, "modes": "forward"}
    assert caught(blurred, X, **options).check == caught(blurred, X, atol=5e-7, **options).check == "finite_differences"
    assert check_op(blurred, X, atol=2e-6).checked
    assert check_op(blurred, X, rtol=1e-3).checked


# Constraints


def refusing(holds):
    """The identity, which records any point outside the set."""
    outside = []

    def identity(x):
        outside.extend([x] * (not holds(x)))
        return x.copy()

    box = black_box(identity)
    return ruled(lambda x: box(x.ravel()).reshape(x.shape), pullback=lambda i, o, g: g), outside


def log_determinant(factor):
    return ruled(
        lambda a: 2 * pt.log(pt.diagonal(pt.linalg.cholesky(a))).sum(),
        pullback=lambda i, o, g: factor * g[0] * pt.linalg.inv(i[0]),
    )


def entropy(factor):
    return ruled(lambda p: -(p * pt.log(p)).sum(), pullback=lambda i, o, g: -factor * g[0] * pt.log(i[0]))


@pytest.mark.parametrize(
    ("make", "point", "name"), [(log_determinant, COVARIANCE, "positive_definite"), (entropy, WEIGHTS, "simplex")]
)
def test_a_rule_need_only_be_right_within_a_constraint(make, point, name):
    assert caught(make(1), point).hint.endswith(f"constraints={{0: {name!r}}}")
    assert check_op(make(1), point, constraints={0: name}).checked
    failure = caught(make(1 + 1e-5), point, constraints={0: name.upper()})
    assert (failure.looks_like, failure.hint) == ("a constant factor of 1.00001", None)


@pytest.mark.parametrize(
    ("names", "point", "holds"),
    [
        ("positive", [1e-4, 3.0], lambda x: x.min() > 0),
        (["ordered", "positive"], [0.01, 2.0, 2.001], lambda x: 0 < x[0] < x[1] < x[2]),
        ("simplex", [0, 1e-3, 0.999], lambda x: x.min() >= 0 and abs(x.sum() - 1) < 1e-12),
        ("symmetric", [[0.0, 2], [2, -3]], lambda x: x[1] == x[2]),
        ("positive definite", [[1, 0.99], [0.99, 1]], lambda x: x[1] == x[2] and x[0] * x[3] > x[1] ** 2),
    ],
)
def test_a_function_is_never_called_outside_its_constraint(names, point, holds):
    identity, outside = refusing(holds)
    assert check_op(lambda x: pt.sin(identity(x)), point, constraints={0: names}).checked
    assert not outside
    check_op(lambda x: pt.sin(identity(x)), point, order=1)
    assert outside


# Sparse matrices


def product(factor):
    def pullback(inputs, outputs, cotangents):
        (a, v), (g,) = inputs, cotangents
        return sparse.csr_from_dense(pt.outer(g, v)[2, 3].set(factor * g[2] * v[3])), sparse.dot(a.T, g)

    return ruled(lambda a, v: sparse.dot(a, v), pullback=pullback)


@pytest.mark.parametrize("matrix", [MATRIX, MATRIX.tocoo(), scipy.sparse.lil_matrix(MATRIX)])
def test_a_sparse_input_is_moved_in_its_stored_entries(matrix):
    before = matrix.toarray()
    assert check_op(product(1), matrix, X, order=1).checked
    assert caught(product(1.001), matrix, X).element.startswith("input [2, 3]")
    assert (matrix.toarray() == before).all()


@pytest.mark.parametrize("function", [lambda a, c: a * c, lambda a, c: sparse.sp_sum(a * a, axis=0) * c])
def test_sparse_stock_ops_are_right_in_both_modes(function):
    assert "forward over reverse, by ofg.jvp" in check_op(function, MATRIX.tocsc(), 1.7).checked


def test_jvp_takes_a_sparse_tangent_through_a_product():
    a, tangent, v = sparse.csr_matrix(), sparse.csr_matrix(), pt.dvector()
    point = {a: scipy.sparse.csr_matrix(MATRIX), tangent: scipy.sparse.csr_matrix(MATRIX * MATRIX), v: X}
    assert_allclose(evaluate(ofg.jvp(sparse.dot(a, v), a, tangent), point, PLAIN), MATRIX.toarray() ** 2 @ X)


# Points that hide faults

DROPPED_TRANSPOSE = ruled(lambda a: a @ a, pullback=lambda i, o, g: g[0] @ i[0] + i[0] @ g[0])
HIDDEN = {
    "symmetric": (DROPPED_TRANSPOSE, COVARIANCE),
    "equal entries": (ruled(lambda x: x**2, pullback=lambda i, o, g: 2 * i[0][::-1] * g[0]), [0.7, 0.7]),
    "equal inputs": (ruled(lambda x, y: x * y, pullback=lambda i, o, g: [i[0] * g[0], i[1] * g[0]]), X, X),
    "zero": (ruled(lambda x: x**2, pullback=lambda i, o, g: 3 * i[0] * g[0]), 0.0),
    "one": (ruled(lambda x: x**3, pullback=lambda i, o, g: 3 * i[0] * g[0]), 1.0),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_fault_that_the_point_hides_is_found_nearby(name):
    assert caught(*HIDDEN[name], order=1).point.startswith("near the given one")


def test_the_point_nearby_stays_in_the_domain():
    assert check_op(lambda p: p * p + pt.switch(p < 1.05, p, np.nan), [0.0, 1.0]).checked


def test_a_hiding_point_that_cannot_be_moved_gives_a_warning():
    with pytest.warns(UncheckedWarning, match="Input 0 is symmetric and is not moved"):
        check_op(pt.matmul, COVARIANCE, X[:3], wrt=1)
    assert check_op(pt.matmul, COVARIANCE, X[:3], wrt=1, constraints={0: "symmetric"}).checked
    with pytest.warns(UncheckedWarning) as record:
        check_op(lambda x: x + pt.switch(pt.eq(x, 0), 0, np.nan), [0.0], order=1)
    assert "those near it give NaN" in str(record[-1].message)


# Messages


def test_a_message_names_an_op_briefly_and_once_for_each_mode():
    with pytest.warns(UncheckedWarning):
        gaps = check_op(pt.gammainc, [2.1, 0.7], [0.5, 1.2]).unchecked
    assert len(gaps) == 2
    assert all("Scalarloop" in gap and "fgraph" not in gap and len(gap.replace(__file__, "")) < 200 for gap in gaps)
