"""Large loops on several threads."""

import multiprocessing
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ofg
from ofg.backends.loops.runtime import threads
from tests.support import PLAIN, compile_graph

N = 400_000
rng = np.random.default_rng(0)
x, b, index, X = pt.dvector(), pt.dvector(), pt.lvector(), pt.dmatrix()
VALUES = rng.normal(size=N), rng.normal(size=12) / 4, rng.integers(12, size=N), rng.normal(size=(N, 12))


def with_gradient(total, parameter):
    return [total, pytensor.grad(total, parameter)]


WORK = {
    "totals and a scatter": lambda: with_gradient(pt.softplus(b[index] + x).sum(), b),
    "products": lambda: with_gradient(pt.softplus(X @ b).sum(), b),
    "rows and columns": lambda: [ofg.softmax(X, 1), pt.exp(X).sum(0), X.max(0), pt.tanh(X.astype("float32")).min()],
    "sums into a slice": lambda: with_gradient(pt.tanh(x[3:] * b[0]).sum() + x[0], x),
    "lane by lane": lambda: [pt.arctan(pt.exp(x)).sum()],
}


@cache
def compiled(name, n_threads):
    with ofg.enable(threads=n_threads):
        return compile_graph([x, b, index, X], WORK[name](), "NUMBA")


@pytest.fixture
def workers(monkeypatch):
    """The threads that have been given chunks to take."""
    seen, native = [], threads._WORKER
    monkeypatch.setattr(
        threads, "_WORKER", lambda at: lambda job: seen.append(threading.get_ident()) or native(at)(job)
    )
    return seen


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", WORK)
def test_any_number_of_threads_gives_the_same_bits(name, workers):
    alone = compiled(name, 1)(*VALUES)
    assert not workers
    for got, wanted in zip(alone, compile_graph([x, b, index, X], WORK[name](), PLAIN)(*VALUES), strict=True):
        assert_allclose(got, wanted, rtol=1e-9 if got.dtype == "float64" else 1e-6)
    for n_threads in (2, 5):
        for _ in range(5):
            assert [a.tobytes() for a in compiled(name, n_threads)(*VALUES)] == [a.tobytes() for a in alone]
    assert len(set(workers)) > 1


def test_a_small_call_stays_on_its_thread(workers):
    compiled("totals and a scatter", 2)(VALUES[0][:5000], VALUES[1], VALUES[2][:5000], VALUES[3])
    assert not workers


def test_a_stencil_is_right(workers):
    with ofg.enable(threads=2):
        function = compile_graph([x], with_gradient(pt.tanh(x[1:] - x[:-1]).sum(), x), "NUMBA")
    slopes = 1 - np.tanh(np.diff(VALUES[0])) ** 2
    assert_allclose(function(VALUES[0])[1], -np.diff(slopes, prepend=0, append=0), atol=1e-12)


def test_an_error_in_a_late_chunk_is_raised(workers):
    function = compiled("totals and a scatter", 2)
    with pytest.raises(IndexError, match="of length 12"):
        function(VALUES[0], VALUES[1], np.append(VALUES[2][1:], 12), VALUES[3])
    assert workers
    assert_array_equal(function(*VALUES)[1], compiled("totals and a scatter", 1)(*VALUES)[1])


def test_an_interrupt_reaches_the_caller(monkeypatch):
    def interrupted(job):
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt

    monkeypatch.setattr(threads, "_WORKER", lambda address: interrupted)
    with pytest.raises(KeyboardInterrupt):
        compiled("totals and a scatter", 2)(*VALUES)


def test_several_chains_may_call_at_once(workers):
    shared, alone = (compiled("totals and a scatter", n_threads).vm.jit_fn for n_threads in (2, 1))
    points = [(VALUES[0], rng.normal(size=12), *VALUES[2:]) for _ in range(24)]
    with ThreadPoolExecutor(4) as chains:
        assert_array_equal(
            [g for _, g in chains.map(lambda point: shared(*point), points)], [alone(*p)[1] for p in points]
        )
    assert len(set(workers)) > 2


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_has_threads_of_its_own(workers):
    function = compiled("totals and a scatter", 2)
    expected = function(*VALUES)[1]

    def child():
        workers.clear()
        are_equal = [np.array_equal(function(*VALUES)[1], expected) for _ in range(20)]
        sys.exit(0 if all(are_equal) and len(set(workers)) == 2 else 1)

    (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
    process.join(60)
    assert process.exitcode == 0


def test_a_pickled_function_keeps_its_threads(workers):
    pickle.loads(pickle.dumps(compiled("totals and a scatter", 2)))(*VALUES)
    assert workers


@pytest.mark.parametrize(
    ("value", "error"), [(0, ValueError), (-1, ValueError), (2.0, TypeError), (True, TypeError), (None, TypeError)]
)
def test_a_bad_number_of_threads_changes_nothing(value, error):
    with pytest.raises(error, match="threads must"):
        ofg.enable(threads=value)
    assert not ofg.rewriting.enabling.is_enabled()
