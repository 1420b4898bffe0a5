import numpy as np
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.gradient import grad

import ofg
from tests.ofg.routes import each_route
from tests.support import PLAIN, REWRITTEN, compile_graph, evaluate, loops_of, plan_for_host

x, a = pt.dvector("x"), pt.dscalar("a")
POINT = np.array([-4.0, 0.0, 4.0])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def root_or_gap(x):
    """Each branch is NaN or infinite where the other is taken."""
    return ofg.piecewise(x > 0, lambda v: pt.exp(pt.log(v) / 2), lambda v: pt.log(4 - v), x)


@pytest.mark.sampled(3)
@each_route
@pytest.mark.parametrize("mode", [PLAIN, REWRITTEN], ids=["plain", "rewritten"])
def test_the_untaken_branch_adds_nothing_at_any_order(route, mode):
    out, ones = root_or_gap(x), pt.ones(3)
    first = route(out, x, ones)
    second = [grad(first.sum(), x), ofg.jvp(first, x, ones)]
    got = evaluate([out, first, *second, grad(second[1].sum(), x)], {x: POINT}, mode)
    expected = [np.log([8, 4, np.e**2]), [-1 / 8, -1 / 4, 1 / 4], *[[-1 / 64, -1 / 16, -1 / 32]] * 2]
    assert_allclose(got, [*expected, [-2 / 512, -2 / 64, 3 / 256]])


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("mode", [PLAIN, "NUMBA"], ids=["plain", "numba"])
def test_a_parameter_that_rows_share_gets_only_their_taken_branches(captured, mode):
    if captured:
        out = ofg.piecewise(x > 0, lambda v: v**a, lambda v: 7, x)
    else:
        out = ofg.piecewise(x > 0, pt.pow, lambda v, a: 7, x, a)
    slope = grad(out.sum(), a)
    got = evaluate([out.sum(), slope, grad(slope, a)], {x: POINT, a: 0.5}, mode)
    assert_allclose(got, [16, 2 * np.log(4), 2 * np.log(4) ** 2])


def test_work_on_a_shared_parameter_stays_out_of_the_loop():
    out = ofg.piecewise(x > 0, lambda v, a: pt.log(a) * pt.exp(v), lambda v, a: v, x, a).sum()
    (loop,) = loops_of(compile_graph([x, a], [out, grad(out, a)], "NUMBA"))
    looped = [
        str(getattr(step.action, "op", "")) for nest in plan_for_host(loop).nests if nest.dims for step in nest.steps
    ]
    assert "exp" in looped
    assert "log" not in looped


def test_integers_and_numbers_as_arguments():
    n = pt.lvector()
    out = ofg.piecewise(pt.neq(n, 0), lambda v, n, k: k * v / n, lambda v, n, k: k, x, n, 2)
    assert_allclose(evaluate([out, grad(out.sum(), x)], {x: POINT, n: [2, 0, 4]}, PLAIN), [[-4, 2, 2], [1, 0, 0.5]])


def test_a_branch_must_be_an_elementwise_function():
    with pytest.raises(ValueError, match="must be elementwise, but applies Sum"):
        ofg.piecewise(x > 0, lambda v: v / v.sum(), pt.exp, x)
    with pytest.raises(TypeError, match="if_false must be a function"):
        ofg.piecewise(x > 0, pt.exp, 0, x)
