"""Two regions share machine code only if the emitter would write the same for both."""

import itertools

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.tensor.elemwise import Elemwise

from ofg.backends.numba.kernel import emit_kernel
from ofg.backends.numba.objects import kernel_name
from ofg.backends.numba.planner import plan_region
from ofg.backends.numba.target import numba_target
from ofg.body import Body
from tests.backends.numba.user_ops import ComparedShift, HalfLog, JittedShift, NotAPower, NumPyFunction, Shift
from tests.support import X, compile_enabled, loops_of

pytestmark = pytest.mark.filterwarnings("ignore:Numba will use object mode")
x, y = pt.dvectors("xy")


def shifted(kind, amounts, value):
    for by in amounts:
        value = pt.sin(Elemwise(kind(by))(value))
    return value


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


def test_plans_with_one_name_have_one_kernel():
    M, at = pt.dmatrix(), pt.lvector()
    inner = [pytensor.scalar.float64() for _ in range(2)]
    composites = [
        inner[0] - inner[1],
        inner[1] - inner[0],
        inner[0] * 2.0,
        inner[0] * 3.0,
        pytensor.scalar.tan(inner[0]),
    ]
    outputs = [
        *(shifted(JittedShift, amounts, x) for amounts in itertools.product([1, 2], repeat=3)),
        *(Elemwise(pytensor.scalar.Composite(inner, [result]))(x, y) for result in composites),
        *(pt.tan(x.astype(dtype)) + pt.tan(y) for dtype in ("float32", "float64", "int8", "uint8")),
        *(x * constant for constant in (0.0, -0.0, 1.5)),
        *(reduce(M, axis) for reduce in (pt.sum, pt.prod, pt.max) for axis in (0, 1, None)),
        *(pt.exp(x[index]) for index in (np.s_[1:], np.s_[2:], np.s_[:-1], np.s_[::2], np.s_[::-1], at)),
        *(pt.exp(part) for part in (M[at], M[:, at], M[0], M[:, 0], M.T)),
    ]
    kernels = {}
    for output in outputs:
        body = Body([x, y, M, at], [output])
        plan = plan_region(body.inputs, body.nodes, body.outputs)
        kernels.setdefault(kernel_name(plan), set()).add(str(emit_kernel(plan, "kernel", numba_target())))
    assert all(len(texts) == 1 for texts in kernels.values())
    assert len(kernels) < len(outputs)  # as instances that only swap their places share a kernel
