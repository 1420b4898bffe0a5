"""Scans as sequential loops: each kind of tap and buffer, against the Python linker."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.gradient import grad
from pytensor.graph import vectorize_graph
from pytensor.scan.op import Scan
from pytensor.scan.utils import until

import ofg
from ofg.backends.loops.ir.plan import Call, Compute, Loop, LoopNest, Storage, TileLoop, walk
from ofg.backends.loops.runtime.variants import MAX_SPECIALIZED
from tests.backends.loops.guard_pages import Interpreter, Pages, guarded
from tests.backends.loops.support import launcher
from tests.backends.numba import random_statements
from tests.support import PLAIN, compile_enabled, compile_graph, loops_of, ops_of, plan_for_host

rng = np.random.default_rng(0)
xs, past, rate, M = pt.dvector("xs"), pt.dvector("past"), pt.dscalar("rate"), pt.dmatrix("M")


@pytest.fixture(autouse=True)
def same_draws_in_any_order():
    rng.bit_generator.state = np.random.PCG64(0).state


def scan(step, sequences, *outputs_info, **options):
    return pytensor.scan(step, sequences, list(outputs_info), return_updates=False, **options)


def one_kernel(inputs, outputs):
    compiled = compile_enabled(inputs, outputs, "NUMBA")
    (region,) = ops_of(compiled)
    assert plan_for_host(region).every(Loop)
    return compiled


def in_steps(plan, kind):
    return [part for loop in plan.every(Loop) for part in walk(loop.body) if isinstance(part, kind)]


def with_gradient(rows, first):
    def step(x, before, last):
        return pt.tanh(rate * last - before * x), before * x

    states, products = scan(step, rows, {"initial": first, "taps": [-2, -1]}, None)
    return [states, *grad((states**2).sum() + products[-1].sum(), [rows, first, rate])]


def only_the_last_values(rows, first):
    def step(x, before, last, count):
        return rate * before + last * x, count + (x > 0), (x * last).astype("float32")

    zeros = pt.zeros_like(first[0], "int64")
    states, counts, products = scan(step, rows, {"initial": first, "taps": [-2, -1]}, zeros, None)
    return [states[-3:], counts[-1], products[-2:]]


def stopping_early(rows, first):
    return scan(lambda x, total: ([total + abs(x), x * x], until(total.sum() > 4 * rate)), rows, first[0], None)


def stopping_early_in_a_short_buffer(rows, first):
    def step(x, before):
        return before + abs(x), until(before.sum() > 4 * rate)

    return [scan(step, rows, {"initial": first, "taps": [-2]})[-2:]]


def states_that_swap(rows, first):
    a, b = scan(lambda x, a, b: (b, a + x), rows, first[0], first[1])
    return [a[-1], b[-1]]


def a_truncated_gradient(rows, first):
    states = scan(lambda x, last: pt.sin(last * rate + x), rows, first[0], truncate_gradient=2, go_backwards=True)
    return grad(states[-1].sum(), [rows, first, rate])


def second_derivatives(rows, first):
    states = scan(lambda x, last: pt.sin(last * rate + x), rows, first[0])
    return grad(grad(states.sum(), rate), [rate, rows])


def nested(rows, first):
    def step(x, n, last):
        return scan(lambda y: pt.cos(y * rate + x), None, last, n_steps=n % 3 + 1)[-1]

    return [scan(step, [rows, pt.arange(rows.shape[0])], first[0])]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    "build",
    [
        with_gradient,
        only_the_last_values,
        stopping_early,
        stopping_early_in_a_short_buffer,
        states_that_swap,
        a_truncated_gradient,
        second_derivatives,
        nested,
    ],
)
def test_a_scan_is_one_kernel_and_agrees_with_python(build, rank):
    inputs = [*(pt.tensor(shape=[None] * (rank + 1)) for _ in range(2)), rate]
    outputs = build(*inputs[:2])
    theirs = compile_graph(inputs, outputs, PLAIN)
    with guarded():
        ours = Interpreter(one_kernel(inputs, outputs))
        for n, k in [(2, 3), (3, 3), (4, 3), (5, 150), (6, 150), (31, 3)]:
            arrays = [*(rng.normal(size=[length, k][: rank + 1]) for length in (n, 2)), np.array(0.7)]
            for got, expected in zip(ours(*arrays), theirs(*arrays), strict=True):
                assert_allclose(got, expected, rtol=1e-6 if got.dtype == "float32" else 1e-10, atol=1e-13, strict=True)


def test_each_value_of_a_step_keeps_its_dtype():
    counts = scan(lambda x, total: total + ((x > 0) + (x > rate)), xs, past[0])
    assert_allclose(one_kernel([xs, past, rate], counts)([2, 0.5, -1], [0], 1), [1, 2, 2])


def test_a_step_is_stabilized():
    totals = scan(lambda x, total: pt.log(1 + pt.exp(total + x)), xs, rate)
    assert_allclose(one_kernel([xs, rate], totals)([1000.0, 1000.0], 0), [1000, 2000])


def test_no_steps_give_no_rows():
    n = pt.lscalar()
    states, doubled = scan(lambda state: (state + 1, state * 2), None, xs, None, n_steps=n)
    kernel = launcher([xs, n], [states, doubled])
    assert [result.shape for result in kernel(np.ones(3), np.array(0))] == [(0, 3), (0, 3)]
    with pytest.raises((IndexError, ValueError), match="negative"):
        kernel(np.ones(3), np.array(-2))


@pytest.mark.source_lines
def test_a_short_sequence_and_a_state_that_changes_its_length_are_refused():
    n = pt.lscalar()
    kernel = launcher([M, xs, n], [scan(lambda row, state: pt.sin(row) + state.sum(), M, xs, n_steps=n)])
    with pytest.raises(
        ValueError, match=r"takes 3 steps: it has 2 rows\.\nRaised by Scan, (at|near) .*test_scans\.py:\d+"
    ):
        kernel(np.ones((2, 4)), np.ones(4), np.array(3))
    with pytest.raises(ValueError, match="state to 4, from 5"):
        kernel(np.ones((2, 4)), np.ones(5), np.array(2))


def test_a_step_that_would_raise_does_so_only_if_it_runs():
    kernel = launcher([xs, past], [scan(lambda x, state: state * x + state[5], xs, past)])
    assert kernel(np.ones(0), np.ones(3))[0].shape == (0, 3)
    with pytest.raises(IndexError, match=r"5, where the length is 3\.\nRaised by Subtensor in Scan"):
        kernel(np.ones(1), np.ones(3))


def test_a_step_allocates_nothing():
    states = scan(lambda x, h: pt.tanh(M @ h + x) / pt.exp(h).sum() + h[::-1].cumsum() / 300, xs, past)
    counts = []
    with guarded():
        kernel = Interpreter(one_kernel([xs, past, M], [states[-1], grad(states.sum(), M)]))
        for n_steps in (2, 9):
            before = Pages.n_allocations
            kernel(np.ones(n_steps), np.ones(200), np.eye(200))
            counts.append(Pages.n_allocations - before)
    assert counts[0] == counts[1] > 0


def test_a_step_writes_into_its_state_without_copying_it():
    at = pt.lvector()
    last = scan(lambda i, state: state[i].set(state[i - 1] + 1), at, xs)[-1]
    compiled = one_kernel([at, xs], last)
    assert not in_steps(plan_for_host(loops_of(compiled)[0]), TileLoop)
    start = np.zeros(1000)
    assert_array_equal(compiled([1, 2, 3, 0], start)[:5], [1, 1, 2, 3, 0])
    assert not start.any()


def test_work_on_the_sequences_alone_is_done_for_all_steps_at_once():
    U, at = pt.dmatrix(), pt.lvector()
    states = scan(lambda x, i, h: h * rate + pt.special.softmax(U @ x) + pt.log(past[i]), [M, at], xs)
    inputs = [M, at, xs, U, past, rate]
    compiled = one_kernel(inputs, states)
    plan = plan_for_host(loops_of(compiled)[0])
    ops = {type(s.action.op) for nest in in_steps(plan, LoopNest) for s in nest.steps if isinstance(s.action, Compute)}
    assert not in_steps(plan, Call)
    assert ps.Mul in ops
    assert ops.isdisjoint([ps.Exp, ps.Log])
    arrays = rng.normal(size=(9, 2)), rng.integers(4, size=9), np.ones(3), rng.normal(size=(3, 2)), rng.random(4), 0.5
    assert_allclose(compiled(*arrays), compile_graph(inputs, states, PLAIN)(*arrays))


def test_no_matrix_is_kept_for_each_step_of_an_outer_sum():
    totals = scan(lambda x, total: total * 0.5 + pt.max(x[:, None] * M + total, 0), pt.tanh(M), xs)
    plan = plan_for_host(loops_of(one_kernel([M, xs], totals))[0])
    assert max(sum(n != 1 for n in buffer.shape) for buffer in plan.buffers if buffer.storage is Storage.TEMPORARY) == 2


def test_a_batch_of_scans_runs_across_the_lanes():
    rates = pt.dvector()
    levels = scan(lambda x, level: pt.tanh(level + rate * (x - level)), xs, pt.zeros(()))
    batch = vectorize_graph([levels, grad(levels.sum(), rate)], {xs: M, rate: rates})
    compiled = one_kernel([M, rates], batch)
    plan = plan_for_host(loops_of(compiled)[0])
    assert in_steps(plan, TileLoop)
    assert not in_steps(plan, Loop)
    arrays = rng.normal(size=(40, 6)), rng.random(40)
    for got, expected in zip(compiled(*arrays), compile_graph([M, rates], batch, PLAIN)(*arrays), strict=True):
        assert_allclose(got, expected)


def test_a_batch_of_scans_over_short_rows_agrees_with_python():
    starts, rows = pt.matrix(shape=(None, 3)), pt.tensor(shape=(None, None, 3))
    W, first, given = pt.matrix(shape=(3, 3)), pt.vector(shape=(3,)), pt.matrix(shape=(None, 3))
    states = scan(lambda x, h: pt.tanh(W @ h + x), given, first)
    cost = (vectorize_graph(states, {first: starts, given: rows}) ** 2).sum()
    inputs, outputs = [W, starts, rows], [cost, *grad(cost, [W, starts, rows])]
    arrays = rng.normal(size=(3, 3)), rng.normal(size=(50, 3)), rng.normal(size=(50, 4, 3))
    with guarded():
        ours = Interpreter(one_kernel(inputs, outputs))
        for got, expected in zip(ours(*arrays), compile_graph(inputs, outputs, PLAIN)(*arrays), strict=True):
            assert_allclose(got, expected, atol=1e-12)


def test_small_lengths_get_kernels_of_their_own_up_to_a_limit():
    kernel = launcher([M, xs], [scan(lambda row, state: state + row, M, xs)])
    assert not kernel.variants.compiled

    def n_variants(n_steps, k):
        assert_array_equal(kernel(np.ones((n_steps, k)), np.zeros(k))[0][-1], np.full(k, n_steps))
        return len(kernel.variants.compiled)

    assert [n_variants(*sizes) for sizes in [(5, 3), (9, 3), (5, 200), (5, 300), (2, 3)]] == [1, 1, 2, 2, 2]
    assert max(n_variants(4, k) for k in range(1, 13)) == MAX_SPECIALIZED + 1
    assert [bool(in_steps(plan, TileLoop)) for plan in kernel.variants.compiled.values()][:3] == [False, True, False]


def test_threads_may_all_be_the_first_to_call():
    compiled = one_kernel([M, xs], scan(lambda row, state: state * 0.625 + row, M, xs)[-1])
    compiled(np.ones((1, 1)), np.ones(1))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda k: compiled.vm.jit_fn(np.ones((2, k)), np.zeros(k))[0], [2, 3] * 8))
    assert [result.tolist() for result in results] == [[1.625] * 2, [1.625] * 3] * 8


def test_a_scan_that_no_kernel_holds_is_explained_and_has_regions_in_its_step():
    sorting = scan(lambda state: pt.sort(pt.tanh(state) - state**2), None, xs, n_steps=2)
    compiled = compile_enabled([xs], sorting, "NUMBA")
    assert any(isinstance(op, Scan) for op in ops_of(compiled))
    assert "as it holds SortOp, and no kernel has a form for it: Scan" in ofg.explain(compiled)
    assert "Inside Scan:\n  Fused: " in ofg.explain(compiled)


def test_rows_whose_length_only_a_step_knows_must_agree():
    at = pt.lvector()
    with guarded():
        kernel = launcher([xs, at], scan(lambda i: [pt.exp(xs[i : i + 2]), -xs[i : i + 2]], at, None, None))
        assert_allclose(kernel(np.arange(4.0), np.array([2, 0])), [np.exp([[2, 3], [0, 1]]), [[-2, -3], [0, -1]]])
        assert kernel(np.arange(4.0), np.zeros(0, "int64"))[0].shape == (0, 0)
        with pytest.raises(ValueError, match="different lengths: 1, after 2"):
            kernel(np.arange(4.0), np.array([0, 3]))


@pytest.mark.sampled(8)
@pytest.mark.parametrize("seed", range(9))
def test_random_graphs_of_all_statements(seed):
    assert "broken by stock" not in random_statements.check(seed)
