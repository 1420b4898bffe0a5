import numpy as np
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from ofg.backends.loops.ir.printer import format_plan
from tests.support import fused, loops_of, plan_for_host


@pytest.mark.parametrize("is_left", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("is_inverted", [False, True])
def test_a_masked_outer_product_is_multiplied_factor_by_factor(is_left, axis, is_inverted):
    def formula(xp, matrix, u, v):
        mask = xp.expand_dims((v, u)[axis] > 0, axis)
        outer = xp.where(mask, *[0, u[:, None] * v][:: -1 if is_inverted else 1])
        return outer @ matrix if is_left else matrix @ outer

    rng, inputs = np.random.default_rng(0), [pt.tensor(shape=(40,) * ndim) for ndim in (2, 1, 1)]
    function = fused(lambda *given: formula(pt, *given), *inputs)
    values = [rng.normal(size=variable.type.shape) for variable in inputs]
    assert_allclose(function(*values), formula(np, *values), atol=1e-12)
    (product,) = (line for line in format_plan(plan_for_host(*loops_of(function))).split("\n") if "dot(" in line)
    assert "(:1)" in product
