import numpy as np
import pytensor.tensor as pt
import pytest

from tests.support import compile_enabled, ops_of

x = pt.dvector("x", shape=(3,))


@pytest.mark.parametrize(("values", "total"), [(x * x, 20), (x[:1], 9)])
def test_a_sum_of_scattered_values_needs_no_scatter(values, total):
    compiled = compile_enabled([x], x[np.array([0, -1, 0])].inc(values).sum())
    assert compiled([1, 2, 3]) == total
    assert not any("Advanced" in str(op) for op in ops_of(compiled))


def test_an_index_out_of_range_still_raises():
    with pytest.raises(IndexError):
        compile_enabled([x], x[np.array([0, 3, 0])].inc(x).sum())([1, 2, 3])
