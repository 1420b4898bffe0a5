"""Reductions, slices, joins and lookups inside a region."""

import tracemalloc

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.compile.mode import get_mode
from pytensor.gradient import grad
from pytensor.graph import vectorize_graph
from pytensor.tensor.elemwise import DimShuffle

import ofg
from ofg.backends.loops.ir.plan import Storage
from ofg.backends.loops.lowering.fusible import is_literal
from ofg.backends.loops.planning.placement import shared_slots
from tests.backends.loops.support import OTHER_PROCESSORS, skip_unless_the_host_has
from tests.backends.numba import random_graphs
from tests.backends.numba.random_extras import EXTRAS
from tests.support import PLAIN, compile_enabled, compile_graph, fused, loops_of, ops_of, plan_for_host, run_python

rng = np.random.default_rng(0)
x, y, M, at = pt.dvector("x"), pt.dvector("y"), pt.dmatrix("M"), pt.lvector("at")


def layer_norm(M, x):
    centred = M - M.mean(1, keepdims=True)
    return pt.softplus(centred / pt.sqrt((centred**2).mean(1, keepdims=True) + 1e-5) * x)


ONE_PASS = {
    "softmax": lambda: ([M], pt.special.softmax(M, 1)),
    "log_softmax along axis 0": lambda: ([M], pt.special.log_softmax(M, 0)),
    "logsumexp": lambda: ([M], ofg.logsumexp(M, 1)),
    "layer norm": lambda: ([M, x], layer_norm(M, x)),
    "stencil": lambda: ([y], y[2:] - 2 * y[1:-1] + y[:-2]),
    "mixture": lambda: ([x, y], ofg.logsumexp(-((y[:, None] - x) ** 2) / 2, 1)),
    "stacked columns": lambda: ([y], ofg.logsumexp(pt.stack([y, -y * y, pt.tanh(y)], 1), 1)),
    "group effects": lambda: ([x, y, at], pt.exp(x[at] * y)),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", ONE_PASS)
def test_value_and_gradient_take_one_pass_and_no_temporary(name):
    inputs, value = ONE_PASS[name]()
    outputs = [value, *grad(pt.sin(value).sum(), [v for v in inputs if v is not at])]
    ours, theirs = compile_enabled(inputs, outputs, "NUMBA"), compile_graph(inputs, outputs, PLAIN)
    (region,) = (op for op in ops_of(ours) if not isinstance(op, DimShuffle))
    assert sum(bool(loop.tiled) for loop in plan_for_host(region).tile_loops) == 1
    assert not [
        buffer
        for buffer in plan_for_host(region).buffers
        if buffer.storage is Storage.TEMPORARY and set(buffer.shape) - {1}
    ]
    for rows, columns in [(3, 2), (2500, 3), (70, 131), (3, 2500)]:
        arrays = {M: (rows, columns), x: columns, y: rows}
        arrays = [rng.integers(0, columns, rows) if v is at else rng.normal(size=arrays[v]) for v in inputs]
        for got, expected in zip(ours(*arrays), theirs(*arrays), strict=True):
            assert_allclose(got, expected, rtol=1e-9, atol=1e-11)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Numba will use object mode")
@pytest.mark.parametrize("extra", EXTRAS)
@settings(max_examples=1, phases=[Phase.generate])
@given(st.integers(0, 2**32))
def test_random_graphs_shapes_and_strides_agree_with_python(extra, seed):
    random_graphs.check(seed, extra)


@pytest.mark.slow
@pytest.mark.parametrize(("cpu", "features"), OTHER_PROCESSORS.items(), ids=OTHER_PROCESSORS)
def test_a_random_graph_on_other_processors(cpu, features):
    skip_unless_the_host_has(features)
    code = """
        import pytensor
        from ofg.backends.loops.simd.target import host_target
        from tests.backends.numba import random_graphs
        pytensor.config.cxx = ""
        random_graphs.check(6)
        print(host_target().cpu)
    """
    assert run_python(code, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features).strip() == cpu


@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", ["float64", "float32", "int32", "uint8", "bool"])
def test_each_reduction_over_any_axes(dtype):
    T = pt.tensor3(dtype=dtype)
    reductions = [(pt.sum, 0), (pt.prod, 1), (pt.max, (0, 2)), (pt.min, 2), (pt.any, (1, 2)), (pt.all, None)]
    outputs = [pt.exp(T.astype("float64")), *(reduce(T, axes) for reduce, axes in reductions)]
    ours, theirs = compile_enabled([T], outputs, "NUMBA"), compile_graph([T], outputs, PLAIN)
    assert len(ops_of(ours)) == 1
    for shape in [(1, 1, 1), (70, 3, 2), (2, 3, 70)]:
        array = rng.integers(-2, 4, shape).clip(0 if dtype == "uint8" else None).astype(dtype)
        for got, expected in zip(ours(array)[1:], theirs(array)[1:], strict=True):
            assert_array_equal(got, expected, strict=True)


def test_extremes_propagate_nan_and_refuse_an_empty_axis():
    compiled = fused(lambda M: (pt.tanh(M).max(1), pt.tanh(M).min(0)), M)
    for shape in [(3, 4), (50, 3), (3, 50)]:
        for position in rng.permutation(np.prod(shape))[:12]:
            array = np.zeros(shape)
            array.flat[position] = np.nan
            for got, expected in zip(compiled(array), (array.max(1), array.min(0)), strict=True):
                assert_array_equal(got, expected)
    with pytest.raises(ValueError, match="empty axis"):
        compiled(np.ones((3, 0)))


def test_long_rows_are_summed_as_accurately_as_by_numpy():
    compiled, n = fused(lambda M: pt.exp(M).sum(1), M), 10_000_000
    assert_allclose(compiled(np.broadcast_to(0.1, (2, n))), n * compiled([[0.1]])[0], rtol=4e-15)


def test_slices_have_python_s_meaning_for_any_bounds():
    start, stop = pt.lscalars(2)
    steps = [1, 3, -1, -2]
    compiled = fused(lambda x, start, stop: tuple(pt.exp(x[start:stop:step]) for step in steps), x, start, stop)
    for length in (0, 1, 5):
        array = np.arange(float(length))
        for bounds in np.array(np.meshgrid(*[[-(2**63), -6, -5, -1, 0, 1, 4, 5, 2**63 - 1]] * 2)).reshape(2, -1).T:
            for got, step in zip(compiled(array, *bounds), steps, strict=True):
                assert_allclose(got, np.exp(array[bounds[0] : bounds[1] : step]), strict=True)


INDEXINGS = {
    "rows": lambda M, at: M[at],
    "columns of a slice": lambda M, at: M[::-1, at],
    "two vectors": lambda M, at: M[at, at[::-1]],
    "outer": lambda M, at: M[at[:, None], at],
    "beside a constant": lambda M, at: M[at, -1],
    "apart": lambda M, at: pt.stack([M, -M], 1)[at, :, at],
    "computed": lambda M, at: pt.tanh(M)[-1 - at],
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", INDEXINGS)
def test_lookups_and_their_gradients_check_bounds(name):
    value = pt.exp(INDEXINGS[name](M, at))
    outputs = [value, grad(pt.sin(value).sum(), M)]
    ours, theirs = compile_enabled([M, at], outputs, "NUMBA"), compile_graph([M, at], outputs, PLAIN)
    assert "AdvancedSubtensor" in ofg.explain(ours).split("Left")[0]
    for size, n in [(3, 50), (40, 3), (3, 0)]:
        arrays = rng.normal(size=(size, size)), rng.integers(-size, size, n)
        for got, expected in zip(ours(*arrays), theirs(*arrays), strict=True):
            assert_allclose(got, expected, strict=True)
    for outside in (3, -4, 2**40):
        with pytest.raises(IndexError, match="out of bounds"):
            ours(np.ones((3, 3)), [0] * 40 + [outside])


def test_a_scatter_checks_bounds_and_lengths():
    compiled = fused(lambda x, y, at: pt.exp(x)[at].inc(pt.tanh(y) * at), x, y, at)
    assert len(ops_of(compiled)) == 1
    with pytest.raises(IndexError, match="out of bounds"):
        compiled([1, 2], [1], [2])
    with pytest.raises(ValueError, match="different lengths"):
        compiled([1, 2], [1], [0, 1])


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    "lookup",
    [x[at], x[at].inc(y * y), x[at].set(y * y), x[np.array([0, -3])].set(y), pt.outer(x, x)[at, y.astype("int8") - 1]],
    ids=["lone gather", "into an input", "set", "constant indices", "unrelated indices"],
)
def test_lookups_check_bounds_whether_or_not_they_are_fused(lookup):
    compiled, inside = compile_enabled([x, y, at], lookup, "NUMBA"), ([1, 2, 3], [1, 2], [2, -3])
    assert_array_equal(compiled(*inside), compile_graph([x, y, at], lookup, PLAIN)(*inside))
    for indices in ([2, 0], [0, -3]):
        with pytest.raises(IndexError):
            compiled([1, 2], [1, 2], indices)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode",
    [get_mode("NUMBA").excluding("ofg_loops"), get_mode("NUMBA").excluding("fusion"), pytensor.Mode("numba", None)],
    ids=["no regions", "no fusion", "no rewrites"],
)
def test_lookups_check_bounds_in_every_numba_mode(mode):
    compiled = compile_enabled([x, at], [x[at], x[at[::-1]].inc(1)], mode)
    assert not loops_of(compiled)
    assert_array_equal(np.concatenate(compiled([1, 2], [1, -2])), [2, 1, 2, 3])
    with pytest.raises(IndexError):
        compiled([1, 2], [2, 0])


@pytest.mark.slow
@pytest.mark.parametrize("lookup", [x[at], x[at].inc(1)], ids=["gather", "scatter"])
def test_batched_lookups_check_bounds(lookup):
    rows = pt.lmatrix()
    batched = vectorize_graph(lookup, {x: M, at: rows})
    compiled, inside = compile_enabled([M, rows], batched, "NUMBA"), (rng.normal(size=(4, 2)), [[0, -2]] * 4)
    assert_array_equal(compiled(*inside), compile_graph([M, rows], batched, PLAIN)(*inside))
    with pytest.raises(IndexError):
        compiled(inside[0], [[0, 2]] * 4)


def test_bad_positions_and_sizes_raise():
    with pytest.raises(IndexError, match="out of bounds"):
        fused(lambda M: pt.exp(M[:, 3]), M)(np.ones((2, 3)))
    with pytest.raises(ValueError, match="different lengths"):
        fused(lambda M, x: pt.exp(pt.concatenate([M, x[None]])).sum(0), M, x)(np.ones((2, 3)), np.ones(2))
    pieces = fused(lambda x, at: tuple(map(pt.exp, pt.split(x, at, n_splits=2))), x, at)
    assert [len(piece) for piece in pieces(np.ones(5), [2, 3])] == [2, 3]
    for sizes in ([2, 2], [6, -1], [5], [], [2, 3, 0]):
        with pytest.raises(ValueError, match="split size"):
            pieces(np.ones(5), sizes)


def test_a_written_value_may_broadcast_at_run_time():
    compiled = fused(lambda x, y: pt.zeros_like(x)[1:].inc(pt.exp(y)), x, y)
    assert ops_of(compiled) == loops_of(compiled)
    assert_array_equal(compiled(np.ones(3), [0.0]), [0, 1, 1])
    assert_allclose(compiled(np.ones(3), [0.0, 1.0]), [0, 1, np.e])


def test_an_array_may_meet_its_own_transpose():
    compiled, array = fused(lambda M: pt.exp(M) * pt.exp(M).T + pt.exp(M).sum(0)[:, None], M), rng.normal(size=(60, 60))
    assert_allclose(compiled(array), np.exp(array + array.T) + np.exp(array).sum(0)[:, None])


def test_results_are_freed_when_a_kernel_raises():
    compiled, indices = fused(lambda x, at: pt.exp(x[at]), x, at), np.full(100_000, 7)
    compiled(np.ones(8), indices)
    tracemalloc.start()
    for _ in range(20):
        with pytest.raises(IndexError):
            compiled(np.ones(3), indices)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < indices.nbytes < peak


def test_a_chain_of_passes_reuses_its_temporaries():
    def normalized_often(x):
        for _ in range(6):
            x = pt.tanh(x / pt.abs(x).mean())
        return x

    compiled, array = fused(normalized_often, x), rng.normal(size=3000)
    plan = plan_for_host(loops_of(compiled)[0])
    slots = shared_slots(plan, plan.body)
    arrays = [slot for slot in slots.values() if plan.buffers[slot].shape]
    assert len(set(arrays)) <= 3 < len(arrays)
    assert_allclose(compiled(array), normalized_often(x).eval({x: array}, mode=PLAIN))


def test_plain_arithmetic_is_one_kernel_too():
    compiled = compile_enabled([x, y, M], [x * y + 1, (M * M).sum(0)], "NUMBA")
    assert len(ops_of(compiled)) == len(loops_of(compiled)) == 1


def test_a_check_on_every_row_needs_no_second_pass():
    value = pt.switch(pt.all([pt.all(pt.exp(x) < 9), pt.all(y > 0)]), pt.log(y) * x, -np.inf).sum()
    compiled = compile_enabled([x, y], value, "NUMBA")
    (region,) = ops_of(compiled)
    assert not [
        buffer
        for buffer in plan_for_host(region).buffers
        if buffer.storage is Storage.TEMPORARY and set(buffer.shape) - {1}
    ]
    assert [compiled([1, 2], [1, np.e]), compiled([1, 3], [1, 1]), compiled([1, 2], [1, -1])] == [2, -np.inf, -np.inf]


def test_joined_pieces_are_summed_and_split_without_being_joined():
    a, b = pt.vector(shape=(2,)), pt.vector(shape=(3,))
    pieces = pt.split(pt.concatenate([pt.exp(a), b]), [2, 3])
    outputs = [pt.concatenate([pt.tanh(pieces[1]), pieces[0]]).sum(), pt.split(pt.concatenate([a, b]), [3, 2])[0] * 2]
    compiled = compile_enabled([a, b], outputs, "NUMBA")
    assert "Join x" not in ofg.explain(compiled)
    total, doubled = compiled([0, 1], [2, 3, 4])
    assert_allclose([total, *doubled], [1 + np.e + np.tanh([2, 3, 4]).sum(), 0, 2, 4])


def test_a_guarded_sum_of_nothing_is_zero():
    compiled = compile_enabled([x, y], pt.switch(pt.all(y > 0), pt.exp(x), -np.inf).sum(), "NUMBA")
    assert [compiled([], [-1]), compiled([0], [-1]), compiled([0], [1])] == [0, -np.inf, 1]


def test_a_constant_of_one_value_is_not_loaded_and_keeps_its_length():
    compiled = compile_enabled([x], pt.exp(x) * np.full(40, 3.0), "NUMBA")
    (region,) = loops_of(compiled)
    assert plan_for_host(region).arguments == (("float64", 1),)
    assert not is_literal(pt.constant([0.0, -0.0]))
    assert_array_equal(compiled(np.zeros(40)), np.full(40, 3.0))
    with pytest.raises((AssertionError, ValueError), match="length"):
        compiled(np.zeros(39))


@pytest.mark.parametrize("dtype", ["int64", "int8", "uint8"])
def test_repeated_indices_land_once_each_at_every_length(dtype):
    at = pt.vector(dtype=dtype)
    compiled = fused(lambda x, y, at: pt.exp(x)[at].inc(pt.tanh(y) + x[at]), x, y, at)
    for n in [*range(35), 519, 2055]:
        table, terms, indices = rng.normal(size=3), rng.normal(size=n), rng.integers(-3 * (dtype[0] == "i"), 3, n)
        expected = np.exp(table)
        np.add.at(expected, indices, np.tanh(terms) + table[indices])
        assert_allclose(compiled(table, terms, indices.astype(dtype)), expected)
        for outside in [3, 127, -4, -128][: 4 if n else 0]:
            indices[rng.integers(n)] = outside
            with pytest.raises(IndexError):
                compiled(table, terms, indices.astype(dtype))
            indices[indices == outside] = 0


def test_explain_says_what_was_fused_and_why_the_rest_was_not():
    value = pt.j0(pt.exp(pt.sort(M @ x)[1:])).sum()
    text = ofg.explain(compile_enabled([M, x], value, "NUMBA"))
    assert "Fused: Exp, J0, Sum" in text
    assert "Fused: Dot\n  a call of dot" in text
    assert "lane by lane, for want of a vector form: J0" in text
    assert "Left to PyTensor, as no kernel has a form for it: SortOp" in text
    assert "ofg.enable()" in ofg.explain(compile_graph([M, x], value, "NUMBA"))
    assert "made for Numba" in ofg.explain(compile_enabled([M, x], value))
    scanned = pytensor.scan(pt.tanh, outputs_info=x, n_steps=2, return_updates=False)
    assert "a sequential loop, with: tile loop" in ofg.explain(compile_enabled([x], scanned, "NUMBA"))
    with pytest.raises(TypeError, match=r"pytensor\.function"):
        ofg.explain(value)
