"""Stock rewrites that change a value must not do so in a function that has ofg's passes."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ofg
from tests.support import REWRITTEN, compile_graph, evaluate

x, y, at = pt.dvector("x"), pt.dvector("y"), pt.lvector("at")


@pytest.mark.parametrize("mode", [REWRITTEN, "NUMBA", "OFG_TORCH"], ids=["python", "numba", "torch"])
def test_the_last_rows_of_a_short_scan_are_not_padded(mode):
    @ofg.op
    def last_products(x):
        totals, products = pytensor.scan(lambda v, t: (t + v, t * v), x, [pt.ones(()), None], return_updates=False)
        return totals[-1], products[-3:]

    compiled = compile_graph([x], list(last_products(x)), mode)
    assert_array_equal(compiled([5.0, 6.0])[1], [5, 36])
    assert_array_equal(compiled(np.ones(5))[1], [3, 4, 5])


@pytest.mark.parametrize("index", [at, np.array([1, 1])], ids=["symbolic", "constant"])
@pytest.mark.parametrize("between", [pt.identity, pt.exp], ids=["directly", "through a function"])
def test_reading_back_a_stock_write_gives_the_last_of_a_repeated_index(index, between):
    read = ofg.OpFromGraph([x, y, at], [between(x[index].set(y))[index]], on_unused_input="ignore")(x, y, at)
    got = compile_graph([x, y, at], read)(np.ones(3), [5.0, 0.0], [1, 1])
    assert_array_equal(got, [between is pt.exp] * 2)


def test_the_python_linker_takes_a_sum_of_any_width():
    x = pt.dscalar()
    total = ofg.op(lambda x: sum(pt.sin(x * k) for k in range(1, 70)))(x)
    assert_allclose(evaluate(total, {x: 0.3}, REWRITTEN.excluding("fusion")), np.sin(0.3 * np.arange(70)).sum())
