import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from examples import defective_circuits
from tests.support import loops_of


@pytest.fixture(scope="module")
def compiled():
    function = defective_circuits.compile_value_and_gradient(defective_circuits.log_likelihood)
    assert loops_of(function)
    return function


def test_fit_reaches_the_reference_estimates(compiled):
    hours, failed = defective_circuits.load_circuits()
    assert (len(hours), failed.sum()) == (4156, 28)
    parameters, best = defective_circuits.fit(compiled, hours, failed)
    assert_allclose(parameters, [0.0067445, 0.49598, 28.367], rtol=2e-5)
    assert_allclose(best, -293.03289, atol=5e-6, rtol=0)


@mp.workdps(50)
@pytest.mark.parametrize("point", [(0.0067, 2.0, 30.0), (0.3, 0.5, 400.0)])
def test_gradient_matches_mpmath_even_where_the_survival_underflows(compiled, point):
    hours, failed = defective_circuits.load_circuits()
    rows, counts = np.unique(np.column_stack([hours, failed]), axis=0, return_counts=True)

    def log_likelihood(fraction, shape, scale):
        total = 0
        for (time, has_failed), count in zip(rows.tolist(), counts.tolist(), strict=True):
            survival = mp.exp(-((time / scale) ** shape))
            density = shape / scale * (time / scale) ** (shape - 1) * survival
            total += count * mp.log(fraction * density if has_failed else 1 - fraction + fraction * survival)
        return total

    orders = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)]
    expected = [float(mp.diff(log_likelihood, [mp.mpf(value) for value in point], order)) for order in orders]
    assert_allclose(compiled(hours, failed, *point), expected, rtol=1e-11)
