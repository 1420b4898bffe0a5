import numpy as np
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_array_equal

from ofg.backends.numba.substitutes import Fill, SliceSplit
from tests.support import compile_enabled, ops_of


def test_a_split_that_no_region_holds_is_sliced_and_checks_its_sizes():
    M, sizes, array = pt.dmatrix(), pt.vector(dtype="int32"), np.arange(10.0).reshape(2, 5)
    compiled = compile_enabled([M, sizes], pt.split(M, sizes, n_splits=3, axis=-1), "NUMBA")
    assert SliceSplit in map(type, ops_of(compiled))
    for got, expected in zip(compiled(array, [2, 0, 3]), np.split(array, [2, 2], 1), strict=True):
        assert_array_equal(got, expected, strict=True)
        assert not np.shares_memory(got, array)
    for wrong in ([2, 0, 2], [3, -1, 3], [5], [2, 0, 3, 0]):
        with pytest.raises(ValueError, match="split size"):
            compiled(array, wrong)


def test_a_fill_keeps_its_dtype_and_refuses_a_negative_length():
    flag, number, n = pt.scalar(dtype="bool"), pt.vector(shape=(1,), dtype="float32"), pt.scalar(dtype="int8")
    compiled = compile_enabled([flag, number, n], [pt.alloc(flag, n), pt.alloc(number, 2, n)], "NUMBA")
    assert list(map(type, ops_of(compiled))).count(Fill) == 2
    for got, expected in zip(
        compiled(True, [0.5], 3), [np.ones(3, bool), np.full((2, 3), 0.5, "float32")], strict=True
    ):
        assert_array_equal(got, expected, strict=True)
    with pytest.raises(ValueError, match="negative"):
        compiled(True, [0.5], -1)
