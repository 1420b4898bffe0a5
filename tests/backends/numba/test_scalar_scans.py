import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.compile.mode import get_mode
from pytensor.gradient import grad
from pytensor.scan.op import Scan
from pytensor.scan.utils import until

from ofg.backends.numba.scalar_scan import ScalarScan
from tests.support import PLAIN, compile_enabled, compile_graph, ops_of

xs, past, rate = pt.dvector("xs"), pt.dvector("past"), pt.dscalar("rate")


def scan(step, *outputs_info):
    return pytensor.scan(step, [xs], list(outputs_info), [rate], return_updates=False)


def with_gradient():
    def step(x, before, last, rate):
        return pt.tanh(rate * last - before * x), before * x

    states, products = scan(step, {"initial": past, "taps": [-2, -1]}, None)
    cost = (states**2).sum() + products[-1]
    return [states, *grad(cost, [xs, past, rate])]


def only_the_last_values():
    def step(x, before, last, count, rate):
        return rate * before + last * x, count + (x > 0), (x * last).astype("float32")

    states, counts, products = scan(step, {"initial": past, "taps": [-2, -1]}, np.int64(0), None)
    return [states[-3:], counts[-1], products[-2:]]


def stopping_early():
    totals, squares = scan(lambda x, total, rate: ([total + abs(x), x * x], until(total > 4 * rate)), past[0], None)
    return [totals, squares]


@pytest.mark.slow
@pytest.mark.parametrize("build", [with_gradient, only_the_last_values, stopping_early])
def test_a_scalar_scan_agrees_with_python_and_keeps_its_inputs(build):
    outputs, rng = build(), np.random.default_rng(0)
    ours, theirs = compile_enabled([xs, past, rate], outputs, "NUMBA"), compile_graph([xs, past, rate], outputs, PLAIN)
    assert {type(op) for op in ops_of(ours) if isinstance(op, Scan)} == {ScalarScan}
    for n in (2, 3, 4, 5, 6, 31):
        arrays = rng.normal(size=n), rng.normal(size=2)
        copies = [array.copy() for array in arrays]
        for got, expected in zip(ours(*arrays, 0.7), theirs(*copies, 0.7), strict=True):
            assert_allclose(got, expected, rtol=1e-6 if got.dtype == "float32" else 1e-11, strict=True)
        assert all(map(np.array_equal, arrays, copies))


def test_a_scan_over_vectors_stays_with_stock():
    compiled = compile_enabled([xs, past, rate], scan(lambda x, state, rate: state * rate + x, past), "NUMBA")
    assert [type(op) for op in ops_of(compiled) if isinstance(op, Scan)] == [Scan]


def test_each_value_of_a_step_keeps_its_dtype():
    counts = scan(lambda x, total, rate: total + ((x > 0) + (x > rate)), past[0])
    compiled = compile_enabled([xs, past, rate], counts, get_mode("NUMBA").excluding("fusion"))
    assert ScalarScan in map(type, ops_of(compiled))
    assert_allclose(compiled([2, 0.5, -1], [0], 1), [1, 2, 2])
