import numpy as np
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

import ofg
from tests.support import evaluate


@pytest.mark.sampled(4)
@pytest.mark.parametrize("axis", [None, 1, (0, 2)])
@pytest.mark.parametrize("n_zeros", range(4))
def test_prod_has_a_second_derivative_with_any_number_of_zeros(axis, n_zeros):
    point, direction = np.random.default_rng(0).normal(size=(2, 2, 3, 2))
    point[0, :n_zeros, 0], point[1, 0, 1] = 0, 1e-20
    x = pt.dtensor3()
    gradient = ofg.vjp(x.prod(axis).sum(), x, 1.0)
    got = evaluate([ofg.jvp(gradient, x, direction), ofg.vjp(gradient, x, direction)], {x: point})

    # The gradient is a polynomial, so a complex step differentiates it exactly.
    expected = np.zeros_like(point)
    for place in np.ndindex(point.shape):
        others = point + 1e-60j * direction
        others[place] = 1
        expected[place] = np.broadcast_to(others.prod(axis, keepdims=True), point.shape)[place].imag * 1e60
    assert_allclose(got, [expected] * 2, rtol=1e-12, atol=1e-40)
