"""The loop compiler's kernels on CPU tensors."""

import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytensor.tensor as pt
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.testing import assert_close

import ofg
from examples import mixture_network
from ofg.backends.loops.ir.plan import Loop
from ofg.backends.loops.runtime import threads
from ofg.backends.loops.simd.target import host_target
from ofg.backends.torch import to_torch
from ofg.backends.torch.runtime import launch
from ofg.backends.torch.runtime.private import openmp_entry
from tests.backends.torch.graphs import scan
from tests.backends.torch.routes import check, launches
from tests.support import run_python


def randn(*shape):
    return torch.tensor(np.random.default_rng(shape).normal(size=shape), requires_grad=True)


def both(function, *tensors):
    value = function(*tensors)
    return value, *torch.autograd.grad(value.sum(), [x for x in tensors if x.requires_grad])


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("name", "route"),
    [
        ("eight schools", "eager"),
        ("multivariate normal", "as_mode"),
        ("black box", "eager"),
        ("stencil", "vectorized"),
        ("scan with taps", "vectorized"),
        ("stencil", "compiled"),
        ("mask", "eager"),
        ("scan until", "eager"),
        ("kept calls", "eager"),
    ],
)
def test_a_graph_runs_as_kernels_and_matches_python(name, route):
    with launches() as launched:
        check(name, route)
    assert launched


def test_a_compiled_caller_runs_the_kernels():
    compiled = torch.compile(gated, backend="aot_eager", fullgraph=True)
    x, w = randn(11, 3), randn(3)
    with launches() as launched:
        assert_close(both(compiled, x, w), both(gated_in_torch, x, w))
    assert len(launched) == 2


gated = to_torch(lambda x, w: pt.tanh(x * w).sum(1))


def gated_in_torch(x, w):
    return torch.tanh(x * w).sum(1)


@settings(max_examples=40)
@given(st.integers(2, 40) | st.just(0), st.integers(2, 20), st.integers(1, 3), st.booleans(), st.booleans())
def test_any_layout_is_read_in_place_and_a_second_call_needs_no_callback(n, k, step, is_transposed, is_expanded):
    whole, w = randn(n * step + 1, k * step), randn(k)
    x = (whole.T.contiguous().T if is_transposed else whole)[1::step, ::step]
    x = x[:, :1].expand(-1, k) if is_expanded else x
    expected = both(gated_in_torch, x, w)
    assert_close(first := both(gated, x, w), expected)
    with launches() as launched:
        assert_close((both(gated, x, w), first), (expected, expected))
    assert not launched or not n


def test_tensors_without_plain_memory_give_their_values():
    double, parts = to_torch(lambda x: 2 * x), torch.tensor([1 + 2j, 3 - 4j])
    for _ in range(2):
        assert double(parts.imag).tolist() == [4, -8]
        assert double(parts.conj().imag).tolist() == [-4, 8]
        assert double(torch.ones(2)).tolist() == [2, 2]
        assert double(torch._efficientzerotensor(2)).tolist() == [0, 0]
    table = randn(4, 2)
    torch.nn.functional.embedding(torch.tensor([1, 1]), double(table), sparse=True).sum().backward()
    assert table.grad[:, 0].tolist() == [0, 4, 0, 0]


def test_results_whose_shapes_follow_the_data_are_right_at_one_layout():
    function = to_torch(lambda x, rows: pt.exp(x).reshape((rows, -1)) + 1)
    head = to_torch(lambda x, n: pt.exp(x[:n]))
    x = randn(12).detach()
    for n in (2, 2, 3, 3, 2):
        assert_close(function(x, torch.tensor(n)), x.exp().reshape(n, -1) + 1)
        assert_close(head(x, torch.tensor(n)), x[:n].exp())


def test_an_integer_op_that_a_kernel_calls_back_for_works_again():
    function = to_torch(lambda x, n: x * (n**n % 5 + n // 2))
    with launches() as launched:
        for n in (2, 3, 3):
            assert function(torch.ones(2), torch.tensor([n, 1])[0]).tolist() == [n**n % 5 + n // 2] * 2
    assert launched[0]._launcher.python_calls


def test_a_bad_index_raises_after_good_ones_and_the_function_goes_on_working():
    pick, x = to_torch(lambda x, i: x[i] * 2), torch.arange(3.0)
    for _ in range(2):
        assert pick(x, torch.tensor([0, -1])).tolist() == [0, 4]
        with pytest.raises(IndexError, match="out of bounds"):
            pick(x, torch.tensor([0, 3]))


def test_a_saved_tensor_that_changes_is_noticed():
    x, w = randn(5, 3), randn(3)
    result = gated(scaled := x * 2, w)
    scaled.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
    result = gated(x, w)
    w.data = w.data.float()
    with pytest.raises(TypeError, match="dtypes and ranks"):
        result.sum().backward()


def test_a_repeated_call_follows_the_grad_mode_and_forward_mode():
    x, w = randn(5, 3), randn(3)
    for _ in range(2):
        with torch.no_grad():
            assert not gated(x, w).requires_grad
        for pair in ((x, w), (x.detach(), w), (x, w.detach())):
            assert_close(both(gated, *pair), both(gated_in_torch, *pair))
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(w.detach(), w.detach() + 1)
            assert_close(*(forward_ad.unpack_dual(f(x.detach(), dual)).tangent for f in (gated, gated_in_torch)))


@pytest.mark.parametrize(
    ("formula", "n_large"),
    [
        pytest.param(lambda x: ((x - 1) * (x + 2) * x).sum(), 0, id="arithmetic is repeated"),
        pytest.param(lambda x: pt.tanh(pt.tanh(x * 2 + 1) ** 2).sum(), 2, id="functions are kept"),
        pytest.param(lambda x: ofg.softmax(x, 1), 1, id="a result serves"),
        pytest.param(lambda x: ((x - x.mean(1, keepdims=True)) ** 3).sum(), 0, id="only a reduction is kept"),
    ],
)
def test_only_the_residuals_that_pay_are_kept(formula, n_large):
    x = randn(30, 40)
    _, *residuals = (result := to_torch(formula)(x)).grad_fn.saved_tensors
    assert sum(residual.numel() == x.numel() for residual in residuals) == n_large
    assert all(residual.data_ptr() == result.data_ptr() for residual in residuals if residual.shape == result.shape)


def test_a_scan_is_one_loop_each_way_and_its_forward_loop_runs_once():
    def forward_algorithm(logsumexp, steps):
        def step(emitted, forward, transitions):
            return logsumexp(forward[:, None] + transitions, 0) + emitted

        return lambda transitions, emissions: steps(step, emissions[1:], emissions[0], transitions)[-1]

    def in_python(step, rows, state, fixed):
        return [state := step(row, state, fixed) for row in rows]

    tensors = randn(3, 3), randn(50, 3)
    with launches() as launched:
        got = both(to_torch(forward_algorithm(ofg.logsumexp, scan)), *tensors)
    assert_close(got, both(forward_algorithm(torch.logsumexp, in_python), *tensors))
    scans = [[s for s in each._launcher.variants.plan.body if isinstance(s, Loop)] for each in launched]
    assert list(map(len, scans)) == [1, 1]


def test_a_scan_stays_one_kernel_with_functions_of_the_c_library():
    def step(u, h):
        return pt.arctan2(pt.sinh(u), h.astype("float32")) + pt.log10(2 + h * h)

    x, state = randn(9).detach(), torch.tensor(1.0, dtype=torch.float64)
    with launches() as launched, torch.profiler.profile() as profile:
        function = to_torch(lambda x, first: scan(step, x, first)[-1])
        results = [function(x, state) for _ in range(2)]
    for u in x:
        state = torch.atan2(u.sinh(), state.float().double()) + torch.log10(2 + state**2)
    assert_close(results, [state] * 2)
    assert "aten::atan2" not in {event.name for event in profile.events()}
    assert launched[-1]._launcher.frame.lane_functions
    assert not launched[-1]._launcher.python_calls


def test_torch_keeps_products_and_the_c_library_s_functions_unless_the_call_is_small():
    function = to_torch(lambda x: pt.exp(pt.arctan(x @ x)) + 1)
    for n, left in ((70, {"aten::mm", "aten::atan"}), (20, set())):
        x = randn(n, n).detach()
        with launches() as launched, torch.profiler.profile() as profile:
            result = function(x)
        assert_close(result, torch.exp(torch.arctan(x @ x)) + 1)
        assert {"aten::mm", "aten::atan", "aten::exp"} & {event.name for event in profile.events()} == left
        assert len(launched) == 1


@contextmanager
def n_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("pool", ["Torch's", "ours"])
def test_any_number_of_threads_gives_the_same_bits(pool):
    x, w, results = randn(40_000, 8), randn(8), []
    with (
        patch.object(launch, "openmp_entry", openmp_entry if pool == "Torch's" else lambda: None),
        patch.object(threads, "_pool", wraps=threads._pool) as own_pool,
        launches() as launched,
    ):
        function = to_torch(lambda x, w: pt.tanh(x * w).sum(1))
        for count in (1, 3):
            with n_threads(count):
                results.append(both(function, x, w))
    assert_close(*results, rtol=0, atol=0)
    assert_close(results[0], both(gated_in_torch, x, w))
    assert all(loop.chunks for loop in launched[0]._launcher.variants.plan.tile_loops)
    assert {call.args[0] for call in own_pool.call_args_list} == (
        {2} if pool == "ours" or not openmp_entry() else set()
    )


@pytest.mark.skipif(not openmp_entry(), reason="this Torch has no such OpenMP runtime")
def test_torch_s_pool_has_as_many_threads_as_torch_is_set_to():
    word, seen = ctypes.c_int64, set()
    worker = ctypes.CFUNCTYPE(word, word)(lambda job: seen.add((threading.get_native_id(), job)) or 0)
    share = ctypes.CFUNCTYPE(word, ctypes.c_void_p, word)(threads.openmp_pool(openmp_entry(), host_target()).address)
    for count in (1, 3):
        with n_threads(count):
            share(worker, count)
    assert sorted(job for _, job in seen) == [1, 3, 3, 3]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_does_not_wait_for_its_parent_s_threads():
    code = """
        import os, signal, pytensor.tensor as pt, torch
        from ofg.backends.torch import to_torch
        torch.set_num_threads(2)
        total, x = to_torch(lambda x: pt.tanh(x).sum()), torch.ones(500_000)
        expected = total(x).item()
        if not os.fork():
            signal.alarm(20)
            os._exit(total(x).item() != expected)
        print(os.wait()[1])
    """
    assert run_python(code).strip() == "0"


def test_threads_may_share_a_function():
    cases = [(randn(5 + i % 3, 3), randn(3) * i) for i in range(60)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda tensors: both(gated, *tensors), cases))
    assert_close(results, [both(gated_in_torch, *tensors) for tensors in cases])


@pytest.mark.slow
def test_the_example_s_network_learns_the_model_that_it_simulated():
    fitted, best, shapes = mixture_network.main()
    assert fitted == pytest.approx(best, abs=0.01)
    assert shapes == pytest.approx(mixture_network.SHAPES, rel=0.1)


@pytest.mark.source_lines
def test_an_error_in_a_scan_names_the_user_s_line_and_not_torch_s():
    function = to_torch(lambda rows, first, w: scan(lambda row, state: pt.tanh(row + state @ w), [rows], [first]))
    with pytest.raises(ValueError, match=r"Dot in Scan, (at|near) \S*tests.backends.torch"):
        function(torch.ones(10, 4, 3), torch.ones(4, 5), torch.ones(3, 3))
