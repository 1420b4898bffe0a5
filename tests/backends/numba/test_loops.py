import pickle
import re

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.compile.mode import get_mode
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import Elemwise

import ofg
from examples import defective_circuits
from ofg.backends.numba import scalar_ops
from ofg.backends.numba.partition import MAX_OPERANDS
from ofg.backends.numba.plan import Compute, Stage, plan_loop
from ofg.backends.numba.region import Loop
from ofg.body import Body
from tests.support import PLAIN, compile_graph, evaluate, loops_of, ops_of, run_python

rng = np.random.default_rng(0)


def fused(formula, *inputs):
    """The formula as an op, compiled for Numba, which must have given it a loop."""
    compiled = compile_graph(inputs, ofg.op(formula)(*inputs), "NUMBA")
    assert loops_of(compiled)
    return compiled


def test_value_and_gradient_are_one_loop_of_vector_instructions():
    with pytensor.config.change_flags(numba__cache=False):  # cached code cannot be inspected
        compiled = defective_circuits.compile_value_and_gradient(defective_circuits.log_likelihood)
        compiled(*defective_circuits.load_circuits(), 0.1, 2.0, 30.0)
    assert [type(op) for op in ops_of(compiled)] == [Loop]
    jitted = compiled.vm.jit_fn
    (llvm,), (assembly,) = jitted.inspect_llvm().values(), jitted.inspect_asm().values()
    assert len(re.findall(r"(fmul|fadd|call) <(4|8|16) x double>", llvm)) > 50
    assert re.search(r"v?mulpd|fmul\S*\s+v\d+\.2d|fmul\.2d", assembly)
    assert not scalar_maths_calls(llvm)


def test_the_search_for_scalar_calls_finds_those_of_stock():
    x = pt.dvector("x")
    with pytensor.config.change_flags(numba__cache=False):
        compiled = compile_graph([x], pt.exp(x).sum(), "NUMBA")
        compiled(np.ones(3))
    assert not loops_of(compiled)
    assert scalar_maths_calls(*compiled.vm.jit_fn.inspect_llvm().values()) == {"exp"}


def scalar_maths_calls(llvm):
    return set(re.findall(r"@(?:llvm\.)?(exp|expm1|log|log1p|pow)(?:\.\w+)?\(", llvm))


def test_plan_hoists_what_does_not_vary():
    x, a = pt.dvector("x"), pt.dscalar("a")
    out = pt.sqrt(pt.exp(x * pt.log(a)).sum())
    plan = plan_loop([x, a], list(toposort([out])), [out])
    computed = {stage: [step.op for step in plan.actions(Compute, stage).values()] for stage in Stage}
    assert computed == {Stage.BEFORE: [ps.log], Stage.LOOP: [ps.mul, ps.exp], Stage.AFTER: [ps.sqrt]}


def test_loop_waits_for_an_operand_that_stock_computes():
    X, b, y = pt.dmatrix("X"), pt.dvector("b"), pt.dvector("y")
    compiled = fused(lambda X, b, y: (pt.log(y) * pt.exp(X @ b) * b[0]).sum(), X, b, y)
    assert len(loops_of(compiled)) == 1


def test_a_sum_that_is_used_again_ends_the_loop():
    x, value = pt.dvector("x"), rng.uniform(1, 2, 300)
    compiled = fused(lambda x: pt.log(x + pt.exp(x).sum()), x)
    assert len(loops_of(compiled)) == 2
    assert_allclose(compiled(value), np.log(value + np.exp(value).sum()))


def test_unrelated_vectors_may_differ_in_length():
    x, y, a = pt.dvector("x"), pt.dvector("y"), pt.dscalar("a")
    compiled = fused(lambda x, y, a: pt.exp(a * x).sum() + pt.tanh(a * y).sum(), x, y, a)
    assert_allclose(compiled(np.ones(3), np.ones(50), 2), 3 * np.exp(2) + 50 * np.tanh(2))


def test_a_long_formula_is_cut_into_several_loops():
    def formula(x):
        for step in range(MAX_OPERANDS // 2):
            x = pt.tanh(x + step / 100) if step % 20 == 0 else abs(x - 0.01 * step)
        return x

    x, value = pt.dvector("x"), rng.normal(size=20)
    compiled = fused(formula, x)
    assert len(loops_of(compiled)) > 1
    assert_allclose(compiled(value), evaluate(formula(x), {x: value}, PLAIN))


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
    assert [type(op) for op in ops_of(compiled)] == [Loop]
    assert_allclose(compiled(*inputs.values()), evaluate(formula(x, n), inputs, PLAIN))


VALUES = {
    "float64": [-np.inf, -2.5, -0.5, -0.0, 0.0, 0.5, 1.0, 1.5, 7.0, np.inf, np.nan],
    "float32": [-np.inf, -2.5, -0.5, -0.0, 0.0, 0.5, 1.0, 1.5, 7.0, np.inf, np.nan],
    "int64": [-(2**62), -3, -1, 0, 1, 2, 7, 2**53 + 1],
    "int8": [-128, -3, 0, 1, 7, 127],
    "uint8": [0, 1, 7, 200],
    "uint64": [0, 1, 7, 2**53, 2**63 + 5],
    "bool": [False, True],
}
PAIRS = [(dtype, dtype) for dtype in VALUES] + [
    *[("float32", "float64"), ("int64", "float32"), ("bool", "float32"), ("int8", "uint8"), ("int8", "bool")],
    ("int64", "uint8"),
]
UNARY = "neg abs sqr sqrt reciprocal floor ceil trunc round_half_to_even sign invert isnan isinf identity"
BINARY = "add sub mul true_div maximum minimum and_ or_ xor lt le gt ge eq neq second"


@pytest.mark.parametrize("dtypes", PAIRS, ids="-".join)
def test_each_vector_form_agrees_with_numpy(dtypes):
    x, y = (pt.vector(dtype=dtype) for dtype in dtypes)
    values = [grid.ravel() for grid in np.meshgrid(*(np.array(VALUES[dtype], dtype) for dtype in dtypes))]
    calls = [(getattr(ps, name), [x]) for name in UNARY.split()]
    calls += [(getattr(ps, name), [x, y]) for name in BINARY.split()]
    calls += [(ps.switch, [x, y, x]), (ps.clip, [x, y, pt.ones_like(y)])]
    calls += [(ps.Cast(ps.get_scalar_type(dtype)), [x]) for dtype in VALUES]
    outputs = []
    for op, operands in calls:
        try:
            output = Elemwise(op)(*operands)
        except TypeError:  # not defined for these dtypes
            continue
        if scalar_ops.vector_form(op, [operand.dtype for operand in operands], output.dtype):
            outputs.append(output)
    assert len(outputs) > 15
    body = Body([x, y], outputs)
    loop = Loop(body.inputs, body.outputs, fgraph=body.freeze())
    with np.errstate(all="ignore"):
        expected = compile_graph([x, y], outputs, PLAIN)(*values)
    got = compile_graph([x, y], loop(x, y), pytensor.Mode("numba", None))(*values)
    for output, ours, theirs in zip(outputs, got, expected, strict=True):
        assert_array_equal(ours, theirs, err_msg=str(output), strict=True)


UNARY_STEPS = [
    pt.tanh,
    pt.sigmoid,
    pt.softplus,
    pt.sin,
    pt.neg,
    lambda v: pt.log1p(v * v),
    lambda v: pt.exp(-abs(v)),
]
BINARY_STEPS = [
    pt.add,
    pt.mul,
    pt.sub,
    pt.maximum,
    lambda a, b: pt.switch(a > 0.3, a, b),
    lambda a, b: a / (2 + b * b),
]
LAYOUTS = [
    lambda a: a,
    np.asfortranarray,
    lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    lambda a: np.flip(np.flip(a).copy()),
    lambda a: np.broadcast_to(a[..., :1], a.shape),
]
SHAPES = {
    1: [(0,), (1,), (7,), (64,), (256,), (1031,)],
    2: [(0, 3), (3, 0), (1, 1), (2, 5), (150, 4), (3, 600), (9, 100), (5, 256), (40, 16)],
    3: [(2, 0, 2), (2, 3, 4), (90, 2, 2), (3, 20, 30), (2, 2, 300), (17, 1, 13)],
}


def maths_left_to_stock(fgraph):
    """Elementary functions of arrays that are computed outside every loop of ours."""
    found = []
    for node in fgraph.apply_nodes:
        if isinstance(node.op, Elemwise) and not all(node.outputs[0].broadcastable):
            op = node.op.scalar_op
            scalar_ops_used = [inner.op for inner in op.fgraph.apply_nodes] if hasattr(op, "fgraph") else [op]
            found += [used for used in scalar_ops_used if type(used) in scalar_ops.ELEMENTARY]
        elif hasattr(node.op, "fgraph") and not isinstance(node.op, Loop):
            found += maths_left_to_stock(node.op.fgraph)
    return found


@settings(max_examples=25, phases=[Phase.generate])
@given(st.integers(0, 2**32))
def test_random_graphs_shapes_and_strides_agree_with_python(seed):
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    rank, dtype = pick([1, 2, 2, 3]), pick(["float64", "float64", "float32"])
    patterns = [[False] * rank, *(rng.random((3, rank)) < 0.4)]
    inputs = [pt.tensor(dtype=dtype, shape=[1 if unit else None for unit in pattern]) for pattern in patterns]
    pool = [pt.tanh(inputs[0]) * inputs[1], *inputs]
    for _ in range(7):
        a, b = pool[0], pick(pool)
        axes = tuple(np.flatnonzero(rng.random(rank) < 0.6))
        kind = rng.random()
        if kind < 0.15:
            pool.append(pt.tanh(a.sum(axes, keepdims=True) / 100))
        else:
            pool.insert(0, pick(UNARY_STEPS)(a) if kind < 0.45 else pick(BINARY_STEPS)(a, b))
    outputs = [pool[0].sum(), pick(pool), pt.tanh(pool[1] * inputs[0] + inputs[0]).sum(axes)]

    def with_gradients(outputs):
        return [*outputs, *pytensor.grad(outputs[0], inputs, disconnected_inputs="ignore")]

    ours = compile_graph(inputs, with_gradients(ofg.OpFromGraph(inputs, outputs)(*inputs)), "NUMBA")
    theirs = compile_graph(inputs, with_gradients(outputs), PLAIN)
    assert loops_of(ours)
    assert not maths_left_to_stock(ours.maker.fgraph)
    # Numba compiles anew for each mix of layouts, so a graph keeps one.
    layouts = [pick(LAYOUTS) for _ in inputs]
    for shape in SHAPES[rank]:
        arrays = [
            layout(rng.normal(size=np.where(pattern, 1, shape)).astype(dtype))
            for pattern, layout in zip(patterns, layouts, strict=True)
        ]
        for array in arrays:
            array.flags.writeable = False
        tolerance = 1e-11 if dtype == "float64" else 2e-4
        for got, expected in zip(ours(*arrays), theirs(*arrays), strict=True):
            assert_allclose(got, expected, rtol=tolerance, atol=tolerance, strict=True)
            assert not any(np.shares_memory(got, array) for array in arrays)


def test_transposed_operands_are_read_in_place():
    A, B = pt.dmatrices("AB")
    compiled, a, b = (
        fused(lambda A, B: pt.exp(A * B.T), A, B),
        rng.normal(size=(30, 20)),
        rng.normal(size=(20, 30)),
    )
    assert [type(op) for op in ops_of(compiled)] == [Loop]
    assert_allclose(compiled(a, b), np.exp(a * b.T))


def test_loops_inside_a_scan():
    x = pt.dvector("x")
    step = ofg.op(lambda state: pt.tanh(state) + 0.5)
    compiled = compile_graph([x], pytensor.scan(step, outputs_info=x, n_steps=2, return_updates=False), "NUMBA")
    (scan,) = (op for op in ops_of(compiled) if isinstance(op, Scan))
    assert any(isinstance(node.op, Loop) for node in scan.fgraph.apply_nodes)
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
