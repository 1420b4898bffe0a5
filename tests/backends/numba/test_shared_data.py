"""Kernels that are prepared for the contents of shared variables, and notice when those change."""

import ctypes
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.raise_op import CheckAndRaise
from scipy.special import gammaln

import ofg
from ofg.backends.loops.ir.plan import Compute
from ofg.backends.loops.runtime import data_guard, fingerprints
from ofg.backends.loops.simd.target import host_target
from tests.support import compile_enabled, run_python, variants_in

N, N_GROUPS = 1000, 9
rng = np.random.default_rng(0)
EFFECTS = rng.normal(size=N_GROUPS) / 3


def sample(n=N):
    return rng.integers(N_GROUPS, size=n), rng.normal(size=n), rng.poisson(3, n) * 1.0


def reference(group, x, counts):
    rate = np.exp(EFFECTS[group] + x)
    return (counts * np.log(rate) - rate - gammaln(counts + 1)).sum(), np.bincount(group, counts - rate, N_GROUPS)


class Regression:
    def __init__(self):
        self.data = group, x, counts = list(map(pytensor.shared, sample()))
        effects = pt.vector(shape=(N_GROUPS,))
        total = (counts * (effects[group] + x) - pt.exp(effects[group] + x) - pt.gammaln(counts + 1)).sum()
        self.function = compile_enabled([effects], [total, pytensor.grad(total, effects)], "NUMBA")
        self.guard = variants_in(self.function).guard

    def set(self, arrays):
        for shared, array in zip(self.data, arrays, strict=True):
            shared.set_value(array, borrow=True)

    def check(self):
        """Gives the variant that served."""
        for got, wanted in zip(self.function(EFFECTS), reference(*(v.get_value() for v in self.data)), strict=True):
            assert_allclose(got, wanted, rtol=1e-10)
        return self.guard.variant


@pytest.fixture
def model():
    return Regression()


def test_work_on_data_alone_is_done_once(model):
    first = model.check()
    assert model.check() is first
    ops = {
        type(step.action.op).__name__
        for nest in first.plan.nests
        for step in nest.steps
        if isinstance(step.action, Compute)
    }
    assert "Exp" in ops
    assert "GammaLn" not in ops
    assert all(lookup.has_runs for nest in first.plan.nests for operand in nest.operands for lookup in operand.lookups)
    assert not variants_in(model.function).compiled


def test_equal_data_at_another_address_need_no_preparing(model):
    first = model.check()
    model.set([shared.get_value() for shared in model.data])
    assert model.check() is first


@pytest.mark.parametrize("n", [N, 700])
def test_other_data_reuse_the_machine_code(model, n):
    first = model.check()
    model.set(sample(n))
    second = model.check()
    assert second is not first
    assert second.kernel is first.kernel


@pytest.mark.parametrize(("array", "row"), [(0, 0), (1, 517), (2, N - 1)])
def test_a_write_in_place_is_noticed(model, array, row):
    first, values = model.check(), model.data[array].get_value(borrow=True)
    values[row] = (values[row] + 1) % N_GROUPS
    assert model.check() not in (first, None)


@pytest.mark.parametrize("arrays", [sample(0), sample(1), sample(5), [np.repeat(a, 2)[::2] for a in sample()]])
def test_small_or_strided_data_go_to_the_general_kernel(model, arrays):
    model.check()
    model.set(arrays)
    assert model.check() is None


def test_data_that_keep_changing_are_not_prepared_until_they_rest(model, monkeypatch):
    monkeypatch.setattr(data_guard, "PAID", 3 * N * 20)
    served = [model.set(sample()) or model.check() for _ in range(10)]
    assert [variant is not None for variant in served] == [i < data_guard.FREE_PREPARATIONS for i in range(10)]
    assert [model.check() for _ in range(50)][-1] is not None
    model.set(sample())
    assert model.check() is not None  # since the last has paid


def test_earlier_preparations_are_freed(model):
    first = weakref.ref(model.check())
    model.set(sample())
    model.check()
    gc.collect()
    assert first() is None


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda g, x, y: (np.append(g[1:], N_GROUPS), x, y), IndexError, "out of bounds"),
        (lambda g, x, y: (g, x[1:], y), ValueError, "different lengths"),
        (lambda g, x, y: (g, x[:1], y), ValueError, "different lengths"),
    ],
)
def test_bad_data_raise_as_they_would_unprepared(model, spoil, error, message):
    model.set(spoil(*sample()))
    with pytest.raises(error, match=message):
        model.function(EFFECTS)
    model.set(sample())
    assert model.check()


def test_an_assertion_on_the_data_and_a_selection_of_one_row():
    y, other, scale = pytensor.shared(np.ones(N)), pt.dvector(), pt.dscalar()
    logs = pt.log(CheckAndRaise(KeyError, "negative")(y, (y > 0).all()))
    function = compile_enabled([scale, other], (logs[pt.flatnonzero(y > 1)] * scale + other).sum(), "NUMBA")
    y.get_value(borrow=True)[6:8] = np.e
    assert_allclose(function(2.0, [1.0, 2.0]), 7.0)
    assert variants_in(function).guard.variant
    y.get_value(borrow=True)[6] = 1
    assert_allclose(function(2.0, [1.0]), 3.0)
    with pytest.raises(ValueError, match="different lengths"):
        function(2.0, [1.0, 2.0])
    y.get_value(borrow=True)[8] = -1
    with pytest.raises(KeyError, match="negative"):
        function(2.0, [1.0])


def test_data_that_are_only_read_are_not_hashed():
    X, y, b = pytensor.shared(rng.normal(size=(N, 30))), pytensor.shared(sample()[2]), pt.vector(shape=(30,))
    total = (y * (X @ b) - pt.exp(X @ b) - pt.gammaln(y + 1)).sum()
    function = compile_enabled([b], [total, pytensor.grad(total, b)], "NUMBA")
    function(np.zeros(30))
    X.get_value(borrow=True)[:] = 2.0
    first = variants_in(function).guard.variant
    assert_allclose(function(np.zeros(30))[1], 2 * (y.get_value() - 1).sum())
    assert variants_in(function).guard.variant is first
    assert len(first.fixed) == 1


def test_what_the_function_updates_is_not_data():
    state = pytensor.shared(np.ones(N))
    with ofg.enable():
        step = pytensor.function([], pt.log(state).sum(), updates={state: 2 * state}, mode="NUMBA")
    assert_allclose([step() for _ in range(3)], np.log([1, 2, 4]) * N)
    assert variants_in(step).guard is None


def test_threads_may_bring_different_data_at_once(model):
    samples, order = [sample() for _ in range(3)], [model.data.index(v) for v in model.function.get_shared()]

    def run(arrays):
        return [model.function.vm.jit_fn(EFFECTS, *(arrays[i] for i in order))[1] for _ in range(30)]

    with ThreadPoolExecutor(3) as pool:
        for arrays, gradients in zip(samples, pool.map(run, samples), strict=True):
            assert_allclose(gradients, [reference(*arrays)[1]] * 30, rtol=1e-10)


@pytest.mark.slow
def test_a_table_is_not_given_away_while_an_inner_graph_calls_it():
    """Kernels with like frames take turns with the same symbols."""
    x, layer = pt.dvector(), ofg.op(lambda x: pt.tanh(x) + x, inline=False)
    stepped = pytensor.scan(lambda x: pt.sort(pt.exp(-x) * x), outputs_info=x, n_steps=2, return_updates=False)[-1]
    outputs, point = [layer(layer(x)), stepped], np.array([0.3, 0.1, 2.0])
    function = compile_enabled([x], outputs, "NUMBA")
    before = function(point)
    gc.collect()
    others = [compile_enabled([x], pt.sin(x) * i + x, "NUMBA") for i in range(2, 8)]
    assert_allclose(others[0](point), np.sin(point) * 2 + point)
    assert_array_equal(function(point), before)


def fingerprint(data):
    result, address = np.zeros(fingerprints.N_WORDS, "uint64"), fingerprints.fingerprint(host_target()).address
    ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(address)(
        data.ctypes.data, data.nbytes, fingerprints.KEY, result.ctypes.data
    )
    return result.tobytes()


@given(st.integers(1, 7000), st.data())
def test_a_fingerprint_changes_with_any_bit(n_bytes, draws):
    data = rng.integers(256, size=n_bytes, dtype="uint8") * draws.draw(st.booleans())
    before = fingerprint(data)
    assert fingerprint(np.append(data, np.uint8(7))[:-1]) == before
    data[draws.draw(st.integers(0, n_bytes - 1))] ^= 1 << draws.draw(st.integers(0, 7))
    assert fingerprint(data) != before


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_a_fingerprint_changes_with_the_order(dtype):
    ones = (np.eye(1, 1100, position, dtype) for position in range(1100))
    assert len(set(map(fingerprint, ones))) == 1100


def test_positions_of_true_elements():
    mask = pt.dvector()
    function = compile_enabled([mask], pt.flatnonzero(mask) * 2, "NUMBA")
    assert variants_in(function)
    for values in ([], [0.0], [np.nan], [0, 0, 3, 0, -1, 0], rng.integers(2, size=999)):
        assert_array_equal(function(np.array(values, float)), np.flatnonzero(values) * 2)


@pytest.mark.slow
def test_a_second_process_compiles_nothing_for_other_large_constants(tmp_path):
    code = """
        import os, numpy as np, pytensor, pytensor.tensor as pt, ofg
        rng, a = np.random.default_rng(int(os.environ["SEED"])), pt.vector(shape=(9,))
        group, x, y = rng.integers(9, size=200_000), rng.normal(size=200_000), rng.poisson(3, 200_000)
        total = (y * (a[group] + x) - pt.exp(a[group] + x)).sum() - pt.gammaln(y + 1).sum()
        with ofg.enable():
            gradient = pytensor.function([a], [total, pytensor.grad(total, a)], mode="NUMBA")(np.zeros(9))[1]
        np.testing.assert_allclose(gradient, np.bincount(group, y - np.exp(x)))
    """
    listings = []
    for seed in "12":
        run_python(code, SEED=seed, PYTENSOR_FLAGS=f"base_compiledir={tmp_path.as_posix()},cxx=")
        listings.append(sorted(path.name for path in (tmp_path / "numba").iterdir()))
    assert {name.rpartition(".")[2] for name in listings[0]} >= {"o", "nbc"}
    assert listings[1] == listings[0]
