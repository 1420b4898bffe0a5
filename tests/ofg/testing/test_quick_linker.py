import numpy as np
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.tensor.elemwise import Elemwise

from ofg.testing.backends import Program
from tests.support import PLAIN, compile_graph

x, y, n = pt.dmatrix(), pt.dmatrix(), pt.vector(dtype="int8")


def test_later_calls_skip_stock_s_perform_and_give_its_results(monkeypatch):
    outputs = [pt.mul(x, y, n), pt.add(n, x, y), pt.second(x, n * 1.5), pt.softplus(x), pt.switch(x > 0, x, n), -n]
    arrays = [np.array([[-800, 0.5], [np.inf, 40]]), np.full((2, 2), 3.0), np.int8([100, -7])]
    expected, program = compile_graph([x, y, n], outputs, PLAIN)(*arrays), Program([x, y, n], outputs)
    program(arrays)
    monkeypatch.delattr(Elemwise, "_check_runtime_broadcast")  # which every `perform` calls
    for got, wanted in zip(program(arrays), expected, strict=True):
        assert_allclose(got, wanted, rtol=1e-15, strict=True)


def test_new_shapes_are_still_checked():
    program = Program([x, y], [x + y])
    program([np.ones((2, 2)), np.ones((2, 2))])
    with pytest.raises(ValueError, match="Runtime broadcasting"):
        program([np.ones((2, 2)), np.ones((1, 2))])
