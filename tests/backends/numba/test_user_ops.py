"""Regions that hold users' scalar ops share machine code only if they compute the same."""

import numpy as np
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.tensor.elemwise import Elemwise

from tests.backends.loops.user_ops import ComparedShift, HalfLog, JittedShift, NotAPower, NumPyFunction, Shift, shifted
from tests.support import X, compile_enabled, loops_of

pytestmark = pytest.mark.filterwarnings("ignore:Numba will use object mode")
x, y = pt.dvectors("xy")


def in_numpy(amounts, value):
    for by in amounts:
        value = np.sin(value + by)
    return value


@pytest.mark.parametrize("kind", [ComparedShift, JittedShift])
def test_each_step_calls_its_own_instance_of_a_scalar_op(kind):
    for amounts in [(1, 2, 1), (1, 2, 2), (1, 1, 1)]:
        compiled = compile_enabled([x], shifted(kind, amounts, x), "NUMBA")
        assert len(loops_of(compiled)) == 1
        assert_allclose(compiled(X), in_numpy(amounts, X))


def test_instances_that_name_different_numpy_functions_stay_apart():
    for name in ("sinh", "cosh"):
        compiled = compile_enabled([x], Elemwise(NumPyFunction(name))(pt.tanh(x)), "NUMBA")
        assert loops_of(compiled)
        assert_allclose(compiled(X), getattr(np, name)(np.tanh(X)))


def test_ops_whose_settings_are_not_compared_keep_them():
    for by in (1, 2):
        outputs = [shifted(Shift, [by, 5], x), (2 * y)[1:].set(Elemwise(Shift(by))(y[1:]))]
        first, second = compile_enabled([x, y], outputs, "NUMBA")(X, X)
        assert_allclose(first, in_numpy([by, 5], X))
        assert_allclose(second[1:], X[1:] + by)


def test_a_subclass_does_not_get_the_vector_form_of_its_base():
    compiled = compile_enabled([x, y], [x**y + Elemwise(HalfLog())(x), Elemwise(NotAPower())(pt.exp(x), -1.5)], "NUMBA")
    assert loops_of(compiled)
    assert_allclose(compiled(X, X), [X**X + np.log(X) / 2, -1.5 * np.exp(X)])
