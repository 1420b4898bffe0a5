"""Branches, assertions, what an error says, and what a region is called."""

import inspect
import io
import re

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.conditional import ifelse
from pytensor.raise_op import Assert, CheckAndRaise

import ofg
from ofg.backends.loops.ir.plan import Branch
from tests.backends.loops.support import launcher
from tests.support import AWKWARD_NAME, compile_enabled, compile_graph, fused, loops_of, ops_of, plan_for_host

pytestmark = pytest.mark.source_lines
x, y, a, i = pt.dvector("x"), pt.dvector("y"), pt.dscalar("a"), pt.lscalar("i")


def here():
    return f"test_control.py:{inspect.currentframe().f_back.f_lineno}"


def test_only_the_branch_that_is_taken_runs_and_it_gives_the_shape():
    nested = ifelse(a > 1, pt.exp(x[i:]) * x[i], pt.concatenate([x, y]).cumsum())
    compiled = compile_enabled([a, x, y, i], pt.tanh(ifelse(a, nested, x * y)), "NUMBA")
    (region,) = ops_of(compiled)
    assert len(plan_for_host(region).every(Branch)) == 2
    assert_allclose(compiled(2, [1, 2], [], 1), np.tanh([np.exp(2) * 2]))
    assert_allclose(compiled(0.5, [1, 2], [-3], 9), np.tanh([1, 3, 0]))
    assert_allclose(compiled(0, [1, 2], [1, 0], 9), np.tanh([1, 0]))
    with pytest.raises(IndexError, match="9, where the length is 2"):
        compiled(2, [1, 2], [], 9)


def test_an_assertion_keeps_its_class_and_its_text_and_does_not_split_a_loop():
    class Negative(ArithmeticError):
        pass

    checked, line = CheckAndRaise(Negative, AWKWARD_NAME)(pt.log(x), pt.all(x > 0)), here()
    compiled = compile_enabled([x], pt.tanh(checked).sum(), "NUMBA")
    (region,) = ops_of(compiled)
    assert len(plan_for_host(region).tile_loops) == 1
    assert_allclose(compiled([1, np.e]), np.tanh(1))
    with pytest.raises(Negative, match=f"{re.escape(AWKWARD_NAME)}\nRaised by CheckAndRaise, at .*{line}"):
        compiled([1, -1])


def test_an_assertion_on_an_index_comes_before_the_bounds_check():
    at = pt.lvector()
    kernel = launcher([x, at], [x[Assert("no such group")(at, pt.all(at < x.shape[0]))]])
    with pytest.raises(AssertionError, match="no such group"):
        kernel(np.ones(2), np.array([0, 2]))


def test_a_failed_assertion_leaves_a_shared_variable_as_it_was():
    state = pytensor.shared(np.zeros(300))
    with ofg.enable():
        step = pytensor.function([a], updates={state: state[:2].inc(Assert()(a, a > 0))}, mode="NUMBA")
    assert loops_of(step)[0].destroy_map
    with pytest.raises(AssertionError):
        step(-1)
    assert not state.get_value().any()


def test_an_error_names_the_op_its_line_and_the_lengths():
    at = pt.lvector()
    first, line = pt.exp(x) * y, here()
    second, other_line = pt.exp(x) * y, here()
    picked, index_line = pt.exp(x)[at], here()
    for output, place in [(first, line), (second, other_line)]:
        with pytest.raises(ValueError, match=rf"lengths, 2 and 3, .*\nRaised by Mul, at .*{place}\."):
            compile_enabled([x, y], output, "NUMBA")(np.ones(2), np.ones(3))
    with pytest.raises(IndexError, match=rf"of length 2\.\nRaised by AdvancedSubtensor, (at|near) .*{index_line}\."):
        launcher([x, at], [picked])(np.ones(2), np.array([0, 5]))


def test_numba_code_can_call_a_function_and_catch_its_errors():
    def smoothed(x, y):
        return pytensor.scan(lambda level: pt.tanh(level) * y, outputs_info=x, n_steps=2, return_updates=False)[
            -1
        ].sum()

    jitted = fused(smoothed, x, y).vm.jit_fn

    @numba.njit
    def caller(x, y):
        try:
            return jitted(x, y)[0].item()
        except Exception:
            return -1.0

    assert [caller(np.full(2, np.inf), np.full(n, 99.0)) for n in (2, 3)] == [198, -1]


def test_dprint_and_the_profiler_name_the_ops_that_a_region_came_from():
    @ofg.op
    def shares(x):
        return pt.tanh(x) / pt.tanh(x).sum()

    awkward = ofg.OpFromGraph([x], [pt.sin(x)], name=AWKWARD_NAME)
    profile = pytensor.compile.ProfileStats(atexit_print=False)
    compiled = pytensor.function([x], awkward(shares(x)), mode="NUMBA", profile=profile)
    name = "Region{shares: Sum, Tanh, TrueDiv, Sin}"
    assert name in compiled.dprint(file="str")
    assert_allclose(compiled([0.5]), np.sin([1]))
    profile.summary(text := io.StringIO())
    assert name in text.getvalue()


def test_large_constants_stay_out_of_numba_s_code_and_apart_from_each_other():
    tables = [np.arange(200_000.0) + shift for shift in (0, 1)]
    functions = [compile_graph([a], ofg.op(lambda a, t=table: (a * t).max())(a), "NUMBA") for table in tables]
    assert [len(f.maker.fgraph.toposort()[0].inputs) for f in functions] == [1, 1]
    assert [f(2) for f in functions] == [399_998, 400_000]


@pytest.mark.parametrize("n", [1000, 200_000])
def test_a_later_function_does_not_get_a_constant_that_was_written_to(n):
    def compiled(table):
        return compile_enabled([a], (a * table).max(), "NUMBA")

    first = compiled(table := np.arange(n) * 1.0)
    table[:] = 0
    assert compiled(np.arange(n) * 1.0)(1) == n - 1
    assert first(1) == n - 1 or n > 1000  # as with stock, only a small one is sure to be copied
