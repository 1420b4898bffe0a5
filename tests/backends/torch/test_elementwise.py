from itertools import product

import mpmath
import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pytensor.compile.mode import Mode
from pytensor.scalar.loop import ScalarLoop
from pytensor.tensor.elemwise import Elemwise

from ofg.backends.torch import mode
from tests.backends.torch.support import EAGER, TRACED, assert_matches_python, assert_same, unrewritten
from tests.support import PLAIN, compile_graph, evaluate

UNARY = [
    *("abs", "neg", "sign", "reciprocal", "sqr", "sqrt", "ceil", "floor", "trunc", "round_half_to_even"),
    *("round_half_away_from_zero", "isnan", "isinf", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"),
    *("sigmoid", "softplus", "log1mexp", "erf", "erfc", "erfcx", "erfinv", "erfcinv", "gamma", "gammaln", "psi"),
    *("tri_gamma", "i0", "i1"),
]
BINARY = [
    *("add", "sub", "mul", "true_div", "int_div", "mod", "pow", "maximum", "minimum", "lt", "le", "gt", "ge"),
    *("eq", "neq", "arctan2"),
]
SIZES = [1e-300, 1e-12, 1e-5, 0.3, 0.5, 0.99, 1.0, 1.5, 2.0, 2.5, 7.25, 25.5, 39.5, 150.5, 690.5, 0.0, np.inf]
EDGES = np.array([*SIZES, *np.negative(SIZES), np.nan])


def unary(name, x):
    return Elemwise(getattr(ps, name))(x)


def assert_close_at_the_edges(mode, names):
    values = {pt.dvector(): EDGES, pt.fvector(): np.float32(EDGES)}
    outputs = [unary(name, x) for x in values for name in names]
    with np.errstate(all="ignore"):
        got, expected = (evaluate(outputs, values, how) for how in (unrewritten(mode), PLAIN))
    wrong = []
    for name, ours, theirs in zip(names * 2, got, expected, strict=True):
        tolerances = (1e-12, 1e-305) if theirs.dtype == "float64" else (2e-5, 1e-37)
        differs = ~np.isclose(ours, theirs, *tolerances, equal_nan=True)
        # These have no limit there, and SciPy and C disagree.
        differs &= ~((-np.inf == EDGES) & (name in ("gammaln", "tri_gamma")))
        if differs.any():
            wrong.append(f"{name} of {ours.dtype} {EDGES[differs]} is {ours[differs]}, not {theirs[differs]}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("name", UNARY)
def test_a_function_has_scipys_values_at_the_edges(name):
    assert_close_at_the_edges(EAGER, [name])


@pytest.mark.slow
def test_the_default_compiler_loses_no_accuracy():
    assert_close_at_the_edges(mode(compile=True), UNARY)


def test_binary_ops_have_numpys_values_at_the_edges():
    x, y = pt.dcol(), pt.drow()
    values = [EDGES[:, None], EDGES[None]]
    assert_matches_python([x, y], [getattr(pt, name)(x, y) for name in BINARY], values, unrewritten(EAGER))


DTYPES = ["bool", "uint8", "int8", "uint16", "int32", "int64", "float32", "float64"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_follow_pytensor(dtype):
    x, others = pt.vector(dtype=dtype), [pt.vector(dtype=other) for other in DTYPES]
    refused = ["neg", "sign", "softplus", "log1mexp"] * (dtype == "bool") + UNARY[9:11] * ("float" not in dtype)
    names = [name for name in UNARY if name not in refused]
    outputs = [unary(name, x) for name in names]
    skipped = ("sub", "int_div", "mod", "pow")
    pairs = [(name, y) for name, y in product(BINARY, others) if not (dtype == y.dtype == "bool" and name in skipped)]
    outputs += [getattr(pt, name)(x, y) for name, y in pairs]
    outputs += [function(x, y) for y in others for function in (pt.dot, pt.second, lambda x, y: pt.switch(x, x, y))]
    outputs += [f(x) for f in (pt.sum, pt.prod, pt.mean, pt.max, pt.argmax, pt.any, pt.cumprod, pt.sort)]
    outputs += [x.cumsum()] * (dtype != "bool")
    outputs = [output for output in outputs if output.dtype != "float16"]
    values = [np.array([3, 0, 5, 2]).astype(dtype), *(np.array([2, 3, 0, 7]).astype(y.dtype) for y in others)]
    got = compile_graph([x, *others], outputs, unrewritten(EAGER))(*values)
    with np.errstate(all="ignore"):
        expected = compile_graph([x, *others], outputs, PLAIN)(*values)
    for output, ours, theirs in zip(outputs, got, expected, strict=True):
        assert ours.dtype == output.dtype, output
        assert_allclose(ours, theirs, rtol=1e-12 if ours.dtype == "float64" else 1e-5, err_msg=str(output))


def test_float32_sums_accumulate_in_float64():
    x = pt.fvector()
    assert evaluate(x.sum(), {x: np.float32([1e8, 1, -1e8])}, EAGER) == 1


def test_a_constant_keeps_its_dtype():
    x = pt.fvector()
    for how in (EAGER, TRACED):
        assert evaluate(x * pt.constant(0.1, dtype="float64"), {x: np.float32([3])}, how).tolist() == [3 * 0.1]


def test_polygamma_takes_any_order():
    n, x = pt.lcol(), pt.drow()
    orders, points = [0, 1, 2, 5], [-2.5, 0.01, 1.0, 30.0, 1e9]
    got = evaluate(pt.polygamma(n, x), {n: np.c_[orders], x: [points]}, EAGER)
    assert_allclose(got, [[float(mpmath.psi(order, point)) for point in points] for order in orders], rtol=1e-12)


shapes = st.floats(0.01, 300)


@pytest.fixture(scope="module")
def incomplete():
    a, b, x = pt.dscalars("abx")
    return compile_graph([a, b, x], [pt.betainc(a, b, x), pt.gammainc(a, b), pt.gammaincc(a, b)], EAGER)


@settings(max_examples=60)
@given(shapes, shapes, st.floats(1e-6, 1))
def test_incomplete_functions_match_mpmath(incomplete, a, b, x):
    with mpmath.workdps(30):
        expected = [
            mpmath.betainc(a, b, 0, x, regularized=True),
            mpmath.gammainc(a, 0, b, regularized=True),
            mpmath.gammainc(a, b, regularized=True),
        ]
    assert_allclose(incomplete(a, b, x), list(map(float, expected)), rtol=1e-11, atol=1e-300)


@pytest.mark.parametrize("a", [20.5, 60.0, 199.0, 1000.0, 9999.0])
def test_gammainc_is_accurate_near_its_mean(incomplete, a):
    for x in a + np.sqrt(a) * np.array([-4.4, -1, 0, 0.3, 1.3, 4.4]):
        with mpmath.workdps(40):
            upper = mpmath.gammainc(a, x, regularized=True)
            assert_allclose(incomplete(a, x, 0.5)[1:], [float(1 - upper), float(upper)], rtol=1e-12)


@pytest.mark.parametrize(("a", "b"), [(1e4, 3e4), (1e9, 1e9), (1e12, 1e12), (2.5, 1e10), (1e6, 0.5)])
def test_betainc_is_accurate_for_large_parameters(incomplete, a, b):
    with mpmath.workdps(35):
        p, q = mpmath.mpf(a), mpmath.mpf(b)
        mean, log_beta = p / (p + q), mpmath.log(mpmath.beta(p, q))
        spread = mpmath.sqrt(mean * (1 - mean) / (p + q + 1))

        def density(t):
            return mpmath.exp((p - 1) * mpmath.log(t) + (q - 1) * mpmath.log1p(-t) - log_beta)

        for x in (float(mean + steps * spread) for steps in (-1.2, 0.5)):
            expected = mpmath.quad(density, [max(x - steps * spread, 0) for steps in (60, 10, 3, 0)])
            assert_allclose(incomplete(a, b, x)[0], float(expected), rtol=1e-9)


def test_betainc_outside_its_domain():
    a, b, x = pt.dvectors("abx")
    values = [
        [2, 2, -1, 2, 2, np.nan, 0, 2, np.inf, 2],
        [3, 3, 3, 3, 3, 3, 3, 0, 3, np.inf],
        [0, 1, 0.5, 2, -1] + [0.5] * 5,
    ]
    assert_matches_python([a, b, x], [pt.betainc(a, b, x)], [np.array(v, float) for v in values])


@pytest.mark.parametrize("how", [EAGER, TRACED], ids=["eager", "traced"])
@pytest.mark.parametrize("stops", [False, True])
def test_each_element_of_a_scalar_loop_stops_in_its_own_time(stops, how):
    total, term, count, ratio = ps.float64(), ps.float64(), ps.int64(), ps.float64()
    update = [total + term, term * ratio, count + 1]
    loop = ScalarLoop([total, term, count], update, [ratio], until=term < 1e-3 if stops else None)
    limit, x = pt.lcol(), pt.drow()
    outputs = Elemwise(loop)(limit, pt.zeros((), "float64"), x, pt.zeros((), "int64"), x)
    values = [np.c_[[0, 1, 7, 40]], np.linspace(0, 0.95, 9)[None]]
    assert_matches_python([limit, x], outputs, values, how)


def test_fused_graphs_lower_too():
    x, a = pt.dvector(), pt.dscalar()
    outputs, values = [pt.exp(x * a) + 1, pt.sin(pt.exp(x * a)) > a], {x: np.arange(3.0), a: 0.5}
    fused = compile_graph(values, outputs, Mode("py", "fast_run")).maker.fgraph
    assert any(isinstance(getattr(node.op, "scalar_op", None), ps.Composite) for node in fused.apply_nodes)
    got = EAGER.linker.fgraph_convert(fused)(*map(np.asarray, values.values()))
    assert_same(got, evaluate(outputs, values, PLAIN))
