"""Threads that share ops, and one compile cache."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, get_ident

import numpy as np
import pytensor.tensor as pt
from numpy.testing import assert_allclose

import ofg
from tests.support import PLAIN, T, X, compile_graph, evaluate, loops_of

x = pt.dvector("x")


def test_a_thread_gets_the_rule_while_another_is_transposing_it():
    main, meanwhile = get_ident(), []

    def rule(inputs, tangents):
        if is_armed and get_ident() == main:
            with ThreadPoolExecutor() as pool:
                meanwhile.append(pool.submit(ofg.vjp, out, x, T).result())
        return 7 * tangents[0]

    is_armed, out = False, ofg.OpFromGraph([x], [2 * x], pushforward=rule)(x)
    ofg.connections(out)  # so that the next trace of the rule is the transposition
    is_armed = True
    terms = [ofg.vjp(out, x, T), *meanwhile]
    assert len(terms) > 1
    assert_allclose(evaluate(terms, {x: X}, PLAIN), [7 * T] * len(terms))


def test_threads_trace_compile_and_call_the_same_new_kernels():
    total, start = ofg.op(lambda v, *, rate: pt.exp(rate * v).sum()), Barrier(4)

    def work(rate):
        start.wait()
        v = pt.dvector()
        function = compile_graph([v], ofg.vjp(total(v, rate=rate) ** 2, v, 1.0), "NUMBA")
        assert loops_of(function)
        for _ in range(100):
            assert_allclose(function(X), 2 * rate * np.exp(rate * X) * np.exp(rate * X).sum())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [0.371, 0.372] * 2))
