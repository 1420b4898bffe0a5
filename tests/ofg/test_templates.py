import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import Elemwise

import ofg
from ofg.graph.rebuilding import source_line
from tests.support import X, evaluate


def test_a_second_derivative_of_the_same_types_builds_no_pullback_and_shares_no_node(monkeypatch):
    x, y = pt.dvector(), pt.dvector()
    first = ofg.vjp(pt.tanh(x * x), x, x)
    monkeypatch.delattr(Elemwise, "_bgrad")
    second = ofg.vjp(pt.tanh(y * y), y, y)
    assert not any(variable.owner for variable in set(ancestors([first])) & set(ancestors([second])))
    for gradient, wrt in ((first, x), (second, y)):
        assert_allclose(evaluate(gradient, {wrt: X}), 2 * X**2 / np.cosh(X**2) ** 2)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_template_follows_the_default_precision(dtype):
    n = pt.lvector()
    with pytensor.config.change_flags(floatX=dtype):
        assert ofg.vjp(-n, n, pt.vector()).dtype == dtype


def test_a_derivative_s_nodes_have_the_line_of_their_op():
    x = pt.dvector()
    lines = [pt.sqrt(x), None]
    lines[1] = pt.sqrt(x)
    assert [source_line(ofg.vjp(y, x, x)) for y in lines] == list(map(source_line, lines))
    assert source_line(lines[0]) != source_line(lines[1])
