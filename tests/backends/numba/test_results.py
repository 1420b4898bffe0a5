"""A function's results, as other Numba code uses them."""

import numba
import numpy as np
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from tests.support import X, compile_enabled

x = pt.dvector()


@pytest.fixture(scope="module")
def inner():
    return compile_enabled([x], [pt.exp(x).sum(), pt.exp(x) * 2], "NUMBA").vm.jit_fn


def test_storing_them_is_a_plain_copy(inner):
    @numba.njit
    def store(x, number, vector):
        number[()], vector[...] = inner(x)

    number, vector = np.zeros(()), np.zeros(3)
    store(X, number, vector)
    assert_allclose([number, *vector], [np.exp(X).sum(), *2 * np.exp(X)])
    store(X[:1], number, vector)
    assert_allclose(vector, 2 * np.exp(X[0]))
    with pytest.raises(ValueError, match="another length"):  # which Numba words otherwise
        store(X[:2], number, vector)


@pytest.mark.slow
def test_they_are_arrays_in_every_other_way(inner):
    @numba.njit
    def use(x, matrix):
        total, vector = inner(x)
        matrix[...] = vector
        matrix[1] = total
        either = x if x[0] > 100 else vector
        return either + vector[::-1] * np.dot(vector, x), vector.copy().reshape(3, 1)

    matrix, twice = np.zeros((2, 3)), 2 * np.exp(X)
    mixed, column = use(X, matrix)
    assert_allclose(
        [mixed, column[:, 0], *matrix], [twice + twice[::-1] * (twice @ X), twice, twice, [twice.sum() / 2] * 3]
    )
