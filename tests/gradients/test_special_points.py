"""Elementwise ops and reductions at zeros, ties and infinities, against mpmath."""

import itertools

import mpmath as mp
import numpy as np
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

import ofg
from tests.support import PLAIN, REWRITTEN, compile_enabled, compile_graph, evaluate

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
INF, x = np.inf, pt.dvector("x")
REAL, POSITIVE, UNIT = [0, 1, -1, 0.5, INF, -INF], [0.5, 1, 2, INF], [0, 0.5, 1]
FINITE, FROM_ZERO = REAL[:4], [0, *POSITIVE]


def lower_gamma(k, z):
    return mp.nan if z < 0 else 1 if z > 1e6 else 0 if k > 1e6 else mp.gammainc(k, 0, z, regularized=True)


def log_sum_exp(*v):
    return mp.log(sum(mp.exp(each - max(v)) for each in v)) + max(v)


def of_all(reduction):
    return lambda *v: reduction(pt.stack(v))


SAME = "exp expm1 sin cos tan sinh cosh tanh erf erfc sqrt log log1p log10 gamma sigmoid".split()  # noqa: SIM905
# name: (in PyTensor, in mpmath, the points of each argument)
FUNCTIONS = {
    **{name: (getattr(pt, name), getattr(mp, name), [FINITE[:2] if name == "gamma" else FINITE]) for name in SAME},
    **{f"{name} far out": (getattr(pt, name), getattr(mp, name), [REAL]) for name in ("tanh", "erf", "sigmoid")},
    **{f"arc{n}": (getattr(pt, f"arc{n}"), getattr(mp, f"a{n}"), [FINITE]) for n in ("sin", "cos", "sinh", "tanh")},
    "arctan": (pt.arctan, mp.atan, [REAL]),
    "abs": (abs, abs, [FINITE]),
    "reciprocal": (pt.reciprocal, lambda v: 1 / v, [REAL[1:]]),
    "softplus": (pt.softplus, lambda v: mp.log1p(mp.exp(v)), [REAL]),
    "log1mexp": (pt.log1mexp, lambda v: mp.log1p(-mp.exp(v)), [[-1, -INF]]),
    "erfcx": (pt.erfcx, lambda v: mp.hyperu(0.5, 0.5, v * v) / mp.sqrt(mp.pi), [[1, INF]]),
    "erfinv": (pt.erfinv, mp.erfinv, [[0, 0.5]]),
    "gammaln": (pt.gammaln, mp.loggamma, [[1, 2]]),
    **{f"iv {v}": (lambda z, v=v: pt.iv(v, z), lambda z, v=v: mp.besseli(v, z), [FINITE]) for v in (0, 1, 2)},
    **{f"jv {v}": (lambda z, v=v: pt.jv(v, z), lambda z, v=v: mp.besselj(v, z), [FINITE]) for v in (0, 1)},
    "pow": (pt.pow, mp.power, [[0, 0.5, 1], [1, 2, 0.5]]),
    "pow of 0": (lambda v: v**0.0, lambda v: mp.mpf(1), [FINITE]),
    "quotient": (pt.true_div, mp.fdiv, [FINITE, REAL[1:]]),
    "arctan2": (pt.arctan2, mp.atan2, [[1, -1, INF, -INF], REAL]),
    "gammainc": (pt.gammainc, lower_gamma, [POSITIVE[:3], FROM_ZERO]),
    "gammaincc": (pt.gammaincc, lambda k, z: 1 - lower_gamma(k, z), [POSITIVE, FROM_ZERO[:4]]),
    "betainc": (pt.betainc, lambda a, b, z: mp.betainc(a, b, 0, z, regularized=True), [[1, 2], [1, 2], UNIT]),
    "maximum": (pt.maximum, max, [REAL] * 2),
    "minimum": (pt.minimum, min, [REAL] * 2),
    "clip": (pt.clip, lambda v, low, high: low if v < low else min(v, high), [[0, 2, -2], [1, -INF], [-1, 2, INF]]),
    "logaddexp": (pt.logaddexp, log_sum_exp, [REAL] * 2),
    "max": (of_all(pt.max), max, [[0, 1, -INF]] * 3),
    "min": (of_all(pt.min), min, [[0, 1, INF]] * 3),
    "prod": (of_all(pt.prod), lambda *v: mp.fprod(v), [[0, 2]] * 3),
    "var": (of_all(pt.var), lambda a, b: (a - b) ** 2 / 4, [FINITE] * 2),
    "cumprod": (of_all(lambda v: v.cumprod().sum()), lambda a, b, c: a + a * b + a * b * c, [[0, 2]] * 3),
    "logsumexp": (of_all(pt.logsumexp), log_sum_exp, [[0, 1, -INF]] * 3),
    "softmax": (of_all(lambda v: pt.special.softmax(v)[0]), lambda *v: mp.exp(v[0] - log_sum_exp(*v)), [REAL[2:]] * 2),
}


def one_sided_slopes(function, point, direction):
    """Those that are real and finite. An infinite argument stands far away, and stays there."""
    step, found = mp.mpf(10) ** -25, []
    start = [mp.sign(v) * 10**12 if np.isinf(v) else mp.mpf(v) for v in point]
    for h in step, -step:
        moved = [v + h * d * np.isfinite(given) for v, d, given in zip(start, direction, point, strict=True)]
        if isinstance(slope := (function(*moved) - function(*start)) / h, mp.mpf | float | int) and not mp.isnan(slope):
            found.append(float(slope))
    return found if all(abs(slope) < 1e6 for slope in found) else []


@mp.workdps(80)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_slope_lies_between_those_on_either_side(name):
    ours, exact, points = FUNCTIONS[name]
    inputs, directions, n_checked = [pt.dscalar() for _ in points], [*np.eye(len(points)), np.ones(len(points))], 0
    result = ours(*inputs)
    forward = [ofg.jvp(result, variable, 1.0) for variable in inputs]
    function = compile_graph(inputs, [result, pt.stack(ofg.vjp(result, inputs, 1.0)), pt.stack(forward)], PLAIN)
    for point in itertools.product(*points):
        value, *gradients = function(*map(float, point))
        for direction in directions if np.isfinite(value) else ():
            if slopes := one_sided_slopes(exact, point, direction):
                n_checked += 1
                for gradient in gradients:
                    assert min(slopes) - 1e-9 <= gradient[direction > 0].sum() <= max(slopes) + 1e-9, (point, direction)
    assert n_checked


def jacobians(result, values, mode):
    rows = [pt.stack([product(result, x, seed) for seed in np.eye(len(values))]) for product in (ofg.vjp, ofg.jvp)]
    return compile_enabled([x], [rows[0], rows[1].T], mode)(values)


each_mode = pytest.mark.parametrize("mode", [REWRITTEN, "NUMBA", "OFG_TORCH"], ids=["rewritten", "numba", "torch"])


@mp.workdps(80)
@each_mode
@pytest.mark.parametrize("takes_log", [False, True])
def test_saturated_weights_keep_their_small_slopes(takes_log, mode):
    values = [0.0, 40.0, -5.0]
    weights = [mp.exp(v - log_sum_exp(*map(mp.mpf, values))) for v in values]
    exact = [[(int(i == j) - weights[j]) * (1 if takes_log else weights[i]) for j in range(3)] for i in range(3)]
    for got in jacobians((pt.special.log_softmax if takes_log else pt.special.softmax)(x), values, mode):
        assert_allclose(got, np.array(exact, float), rtol=1e-13)


@each_mode
@pytest.mark.parametrize(("values", "weights"), [([0, INF, 1], [0, 1, 0]), ([INF, INF, -INF], [0.5, 0.5, 0])])
def test_entries_of_infinity_share_all_the_weight(values, weights, mode):
    terms = [ofg.vjp(pt.logsumexp(x), x, 1.0), ofg.vjp(pt.special.log_softmax(x)[1], x, 1.0)]
    terms += [ofg.vjp(pt.special.softmax(x), x, np.arange(3.0)), ofg.jvp(terms[0], x, np.arange(3.0))]
    expected = [weights, np.eye(3)[1] - weights, np.zeros(3), np.zeros(3)]
    assert_allclose(evaluate(terms, {x: np.array(values, float)}, mode), expected)


@pytest.mark.parametrize("axis", [0, 1, None])
def test_cumprod_has_second_derivatives_at_any_number_of_zeros(axis):
    matrix, values = pt.dmatrix(), np.array([[2.0, 0, 3], [0, 0, 5], [7, 1, 0]])
    seed = np.arange(9.0).reshape(3, 3)

    def curvature(products):
        gradient = ofg.vjp(pt.sin(products).sum(), matrix, 1.0)
        return evaluate([gradient, ofg.vjp(gradient, matrix, seed), ofg.jvp(gradient, matrix, seed)], {matrix: values})

    rows = matrix.ravel() if axis is None else pt.moveaxis(matrix, axis, 0)
    written_out = itertools.accumulate([rows[i] for i in range(9 if axis is None else 3)], pt.mul)
    assert_allclose(curvature(matrix.cumprod(axis)), curvature(pt.stack(list(written_out))), atol=1e-12)
