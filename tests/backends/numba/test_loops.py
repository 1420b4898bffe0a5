import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.compile.builders import OpFromGraph as StockOpFromGraph
from pytensor.compile.mode import get_mode
from pytensor.graph import vectorize_graph
from pytensor.scalar.loop import ScalarLoop
from pytensor.tensor.elemwise import Elemwise

import ofg
from examples import defective_circuits
from ofg.backends.loops.codegen.kernel import emit_kernel
from ofg.backends.loops.fusion.region import Region
from ofg.backends.loops.lowering.scope import MAX_OPERANDS
from ofg.backends.loops.simd.target import host_target
from tests.backends.loops.support import optimized_module
from tests.support import (
    PLAIN,
    compile_enabled,
    compile_graph,
    evaluate,
    fused,
    loops_of,
    ops_of,
    plan_for_host,
    run_python,
)

rng = np.random.default_rng(0)


def test_value_and_gradient_are_one_loop_of_vector_instructions():
    (region,) = ops_of(defective_circuits.compile_value_and_gradient(defective_circuits.log_likelihood))
    assert [len(nest.dims) for nest in plan_for_host(region).nests] == [0, 1, 0]
    module = optimized_module(plan_for_host(region), host_target())
    assert len(re.findall(r"(fmul|fadd|call) <(4|8|16|32) x double>", str(module))) > 50
    assert re.search(r"v?mulpd|fmul\S*\s+v\d+\.2d|fmul\.2d", host_target().machine().emit_assembly(module))


def test_loop_waits_for_an_operand_that_stock_computes():
    X, b, y = pt.dmatrix("X"), pt.dvector("b"), pt.dvector("y")
    compiled = fused(lambda X, b, y: (pt.log(y) * pt.exp(X @ b) * b[0]).sum(), X, b, y)
    assert len(loops_of(compiled)) == 1


def test_a_total_that_is_used_again_takes_a_second_pass():
    x, value = pt.dvector("x"), rng.uniform(1, 2, 5000)
    compiled = fused(lambda x: pt.log(x + pt.exp(x).sum()), x)
    (region,) = loops_of(compiled)
    assert [bool(loop.tiled) for loop in plan_for_host(region).tile_loops] == [True, True]
    assert_allclose(compiled(value), np.log(value + np.exp(value).sum()))


def test_unrelated_vectors_may_differ_in_length():
    x, y, a = pt.dvector("x"), pt.dvector("y"), pt.dscalar("a")
    compiled = fused(lambda x, y, a: pt.exp(a * x).sum() + pt.tanh(a * y).sum(), x, y, a)
    assert_allclose(compiled(np.ones(3), np.ones(50), 2), 3 * np.exp(2) + 50 * np.tanh(2))


@pytest.mark.slow
def test_a_long_formula_is_cut_into_several_nests_of_one_pass():
    def formula(x):
        for step in range(MAX_OPERANDS // 2):
            x = pt.tanh(x + step / 100) if step % 20 == 0 else abs(x - 0.01 * step)
        return x

    x, value = pt.dvector("x"), rng.normal(size=5000)
    compiled = fused(formula, x)
    (loop,) = plan_for_host(*loops_of(compiled)).tile_loops
    assert len(loop.nests) > 1
    assert_allclose(compiled(value), evaluate(formula(x), {x: value}, PLAIN))


def n_steps(compiled, op):
    nests = (nest for loop in plan_for_host(*loops_of(compiled)).tile_loops for nest in loop.nests)
    return sum(getattr(step.action, "op", None) == op for nest in nests for step in nest.steps)


def test_quotients_with_a_common_factor_share_one_division():
    compiled = fused(lambda a, b, s: (a / s * b, a / s * a, b * b * a / s), *pt.dvectors("abs"))
    a, b, s = rng.normal(size=(3, 70))
    assert n_steps(compiled, ps.true_div) <= 2
    assert_allclose(compiled(a, b, s), [a / s * b, a / s * a, b * b * a / s], rtol=1e-15)


@pytest.mark.parametrize("odd_one", [1.5, np.inf])
def test_the_constant_terms_of_a_normal_density_are_summed_once(odd_one):
    scales, x = np.append(rng.uniform(1, 2, 299), odd_one), rng.normal(size=300)
    compiled = fused(lambda x: (-0.5 * (x / scales) ** 2 - np.log(scales)).sum(), pt.vector(shape=(300,)))
    assert n_steps(compiled, ps.sub) == n_steps(compiled, ps.add) == 0
    assert_allclose(compiled(x), (-0.5 * (x / scales) ** 2 - np.log(scales)).sum(), rtol=1e-14)


def test_an_inner_product_counts_an_infinite_last_term_once():
    compiled = fused(lambda x, y: (x * y).sum(), *pt.dvectors("xy"))
    for length in range(1, 80):
        assert compiled(np.arange(length, dtype=float), np.full(length, 2.0)) == length * (length - 1)
        assert compiled(np.full(length, np.inf), np.ones(length)) == np.inf


@pytest.mark.parametrize("lengths", [(3, 4), (1, 4), (4, 1), (0, 1)])
def test_mismatched_lengths_raise(lengths):
    compiled = fused(lambda x, y: pt.exp(x) * y, *pt.dvectors("xy"))
    with pytest.raises(ValueError, match="different lengths"):
        compiled(*map(np.ones, lengths))


def test_a_result_too_big_to_count_is_refused():
    compiled = fused(lambda x, y: pt.exp(x[:, None] + y), *pt.dvectors("xy"))
    huge = np.broadcast_to(1.0, 2**32)
    with pytest.raises(ValueError, match="too big"):
        compiled(huge, huge)


def test_padding_lanes_do_not_reach_a_sum():
    compiled = fused(lambda x: pt.log(x - 1).sum() + (1 / (x - 1)).sum(), pt.dvector("x"))
    for length in range(70):
        assert compiled(np.full(length, 2.0)) == length


@pytest.mark.parametrize("odd_one", [np.inf, -np.inf, np.nan])
def test_a_sum_keeps_infinity_and_nan(odd_one):
    x = np.ones(1000)
    x[300] = odd_one
    assert_array_equal(fused(lambda x: (x + pt.tanh(x)).sum(), pt.dvector("x"))(x), odd_one)


@pytest.mark.parametrize(("dtype", "rtol"), [("float64", 4e-15), ("float32", 2e-7)])
def test_a_long_sum_stays_accurate(dtype, rtol):
    compiled, n = fused(lambda x: pt.exp(x).sum(), pt.vector(dtype=dtype)), 30_000_000
    assert_allclose(
        compiled(np.broadcast_to(np.array(0.1, dtype), n)),
        n * float(compiled([np.dtype(dtype).type(0.1)])),
        rtol,
    )


def test_sums_of_other_dtypes():
    compiled = fused(lambda x: (pt.exp(x).sum(dtype="int64"), (pt.exp(x) > 2).sum()), pt.dvector("x"))
    assert compiled(np.ones(10)) == [27, 10]


def test_products_are_rounded_before_they_are_used():
    a, b = pt.dvectors("ab")
    compiled = fused(lambda a, b: pt.exp(a * b - pt.maximum(a * b, 0)), a, b)
    assert_array_equal(compiled(*rng.uniform(1e10, 1e11, (2, 50))), 1)


def test_an_op_without_a_vector_form_stays_in_the_loop():
    x, n = pt.dvector("x"), pt.lvector("n")
    inputs = {x: rng.uniform(1, 3, 37), n: rng.integers(1, 9, 37)}

    def formula(x, n):
        return (pt.exp(pt.j0(x)) * (20 // n) + pt.arctan2(x, n) + x.astype("int32")).sum()

    compiled = fused(formula, x, n)
    assert [type(op) for op in ops_of(compiled)] == [Region]
    assert_allclose(compiled(*inputs.values()), evaluate(formula(x, n), inputs, PLAIN))


@pytest.mark.filterwarnings("ignore:Numba will use object mode")
def test_an_op_that_numba_runs_in_object_mode_stays_in_the_loop():
    assert_allclose(fused(lambda x: pt.tri_gamma(pt.exp(x)), pt.dvector())([0.0] * 20), np.pi**2 / 6)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_division_by_a_repeated_value_is_as_good_as_division(dtype):
    info = np.finfo(dtype)
    compiled = fused(lambda x, d: (x / d, pt.exp(x)), pt.vector(dtype=dtype), pt.scalar(dtype=dtype))
    whole = np.arange(-300, 300, dtype=dtype)
    for divisor in whole[whole != 0]:
        assert_array_equal(compiled(whole * divisor, divisor)[0], whole)
    special = np.array([0, info.smallest_subnormal, 1e-15, 0.5, 3, 1e15, info.max, np.inf, np.nan], dtype)
    special = np.concatenate([special, -special])
    for divisor in special:
        with np.errstate(all="ignore"):
            got, expected = compiled(special, divisor)[0], special / divisor
        assert_allclose(got, expected, rtol=info.eps, atol=info.smallest_subnormal)
        assert_array_equal(np.signbit(got)[expected == expected], np.signbit(expected)[expected == expected])


def test_the_power_in_the_derivative_of_an_inverse_root_needs_no_logarithm():
    compiled = fused(lambda x: x**-1.5, pt.dvector())
    assert "llvm.sqrt" in str(optimized_module(plan_for_host(loops_of(compiled)[0]), host_target()))
    x = np.concatenate([np.exp(rng.uniform(-744, 709, 2000)), [0.0, -0.0, -1, np.inf, -np.inf, np.nan]])
    with np.errstate(all="ignore"):
        assert_allclose(compiled(x), x**-1.5, rtol=3 * 2.0**-52, atol=1e-323)


def test_lanes_of_a_scalar_loop_finish_on_their_own():
    term, total, ratio = (ps.float64() for _ in range(3))
    series = ScalarLoop([term, total], [term * ratio, total + term], [ratio], until=term < 1e-6)
    x, n = pt.dvector("x"), pt.lvector("n")
    inputs = {x: rng.uniform(0, 0.9, 41), n: rng.integers(0, 60, 41)}

    def formula(x, n):
        return tuple(Elemwise(series)(n, pt.ones_like(x), pt.zeros_like(x), x))

    compiled = fused(formula, x, n)
    assert "lane by lane" not in ofg.explain(compiled)
    for got, expected in zip(compiled(*inputs.values()), evaluate(formula(x, n), inputs, PLAIN), strict=True):
        assert_allclose(got, expected)


def test_transposed_operands_are_read_in_place():
    A, B = pt.dmatrices("AB")
    compiled, a, b = (
        fused(lambda A, B: pt.exp(A * B.T), A, B),
        rng.normal(size=(30, 20)),
        rng.normal(size=(20, 30)),
    )
    assert [type(op) for op in ops_of(compiled)] == [Region]
    assert_allclose(compiled(a, b), np.exp(a * b.T))


@pytest.mark.slow
def test_loops_inside_a_scan():
    x = pt.dvector("x")
    step = ofg.op(lambda state: pt.tanh(state) + 0.5)
    compiled = compile_graph([x], pytensor.scan(step, outputs_info=x, n_steps=2, return_updates=False), "NUMBA")
    assert ops_of(compiled) == loops_of(compiled)
    assert_allclose(compiled(np.ones(3))[-1], np.tanh(np.tanh(1) + 0.5) + 0.5)


def test_only_numba_functions_that_hold_an_op_get_loops():
    x = pt.dvector("x")
    out = ofg.op(lambda x: pt.exp(x))(x)
    assert loops_of(compile_graph([x], out, "NUMBA"))
    assert not loops_of(compile_graph([x], pt.exp(x), "NUMBA"))
    assert not loops_of(compile_graph([x], out, get_mode("NUMBA").excluding("ofg_loops")))
    assert not loops_of(compile_graph([x], out))


def test_loops_that_differ_only_in_a_constant_do_not_share_cached_code():
    x = pt.dvector("x")
    for constant in (0.0, -0.0, 2.0):
        compiled = fused(lambda x, *, c=constant: pt.exp(x) * pt.arctan2(np.float64(c), -x), x)
        assert_allclose(compiled([1.0]), np.e * np.arctan2(constant, -1))


@pytest.mark.slow
def test_a_fresh_process_unpickles_a_function_and_loads_its_cached_code(tmp_path):
    compiled = fused(lambda x: pt.exp(x * 1.75).sum(), pt.dvector("x"))
    compiled(np.ones(4))
    (tmp_path / "function").write_bytes(pickle.dumps(compiled))
    code = """
        import pickle, numpy
        function = pickle.load(open("function", "rb"))
        print(function(numpy.ones(4)), len(function.vm.jit_fn.stats.cache_hits))
    """
    value, hits = run_python(code, cwd=tmp_path).split()
    assert_allclose(float(value), 4 * np.exp(1.75))
    assert hits == "1"


@pytest.mark.slow
def test_processes_share_one_cache_and_mend_a_damaged_file(tmp_path):
    code = """
        import numpy, pytensor, pytensor.tensor as pt, ofg
        x = pt.dmatrix()
        print(pytensor.function([x], ofg.softmax(x, 1), mode="NUMBA")(numpy.ones((2, 4)))[0, 0])
    """
    run = partial(run_python, code, PYTENSOR_FLAGS=f"base_compiledir={tmp_path.as_posix()},cxx=")
    with ThreadPoolExecutor() as pool:
        assert [job.result() for job in [pool.submit(run), pool.submit(run)]] == ["0.25\n"] * 2
    stored = max(tmp_path.rglob("*.o"), key=lambda path: path.stat().st_size)
    whole = stored.read_bytes()
    stored.write_bytes(whole[: len(whole) // 2])
    assert run() == "0.25\n"
    assert stored.read_bytes() == whole


@pytest.mark.slow
def test_a_sum_of_many_terms_is_one_kernel_that_shares_its_code():
    x, weights = pt.dvector(), np.linspace(-1, 1, 300)
    fixed = sum(pt.softplus(x[i % 3] * np.arange(5.0) + weight).sum() for i, weight in enumerate(weights[:120]))
    terms = [pt.tanh(x * weight + 0.5).sum() for weight in weights]
    value = fixed + sum(pt.add(*terms[start : start + 30]) for start in range(0, 300, 30))
    outputs = [value, pytensor.grad(value, x)]
    compiled, point = compile_enabled([x], outputs, "NUMBA"), np.array([0.3, -0.2, 0.1])
    (region,) = ops_of(compiled)
    plan = plan_for_host(region)
    functions = [function.name for function in emit_kernel(plan, "kernel", host_target()).functions]
    assert 2 * sum(name.startswith("nest_") for name in functions) < sum(len(loop.nests) for loop in plan.tile_loops)
    assert 1 <= sum(name.startswith("Softplus") for name in functions) <= 3  # one for each width of vector
    for got, expected in zip(compiled(point), evaluate(outputs, {x: point}, PLAIN), strict=True):
        assert_allclose(got, expected)


@pytest.mark.slow
def test_many_kept_calls_go_into_one_kernel():
    x = y = z = pt.dvector()
    step = ofg.op(lambda y: pt.tanh(y) * 0.9 + 0.1)
    for _ in range(40):
        y, z = step(y), pt.tanh(z) * 0.9 + 0.1
    compiled = compile_graph([x], pytensor.grad(y.sum(), x), "NUMBA")
    assert ops_of(compiled) == loops_of(compiled)
    assert_allclose(compiled([0.5, -2]), evaluate(pytensor.grad(z.sum(), x), {x: [0.5, -2]}, PLAIN))


def test_stock_s_own_calls_are_opened_and_stabilized():
    x, M = pt.dvector(), pt.dmatrix()
    call = StockOpFromGraph([x], [pt.log(1 + pt.exp(x))])
    compiled = compile_enabled([x, M], [call(x), vectorize_graph(call(x), {x: M})], "NUMBA")
    assert ops_of(compiled) == loops_of(compiled)
    assert [result.item() for result in compiled([1000.0], [[2000.0]])] == [1000, 2000]


@pytest.mark.parametrize("scale", [2.0, -1.0])
def test_a_total_of_normal_terms_applies_its_constants_once(scale):
    mu, sigma, y = pt.dscalar(), pt.dscalar(), rng.normal(1e6, 1, 500)
    terms = pt.switch(sigma > 0, -0.5 * ((y - mu) / sigma) ** 2 - 0.9 - pt.log(sigma), -np.inf)
    compiled = compile_enabled([mu, sigma], terms.sum(), "NUMBA")
    ((nest,),) = (loop.nests for loop in plan_for_host(*loops_of(compiled)).tile_loops)
    assert len(nest.steps) == 6
    with np.errstate(invalid="ignore"):
        assert_allclose(compiled(1e6, scale), evaluate(terms, {mu: 1e6, sigma: scale}, PLAIN).sum(), rtol=1e-14)
