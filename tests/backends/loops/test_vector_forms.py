"""The plain scalar ops, on every mix of dtypes."""

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_array_equal
from pytensor.tensor.elemwise import Elemwise

from ofg.backends.loops.ir import op_traits
from ofg.backends.loops.simd.scalar_ops import FORMS
from tests.backends.loops.support import launcher
from tests.support import PLAIN, compile_graph

VALUES = {
    "float64": [-np.inf, -2.5, -0.5, -0.0, 0.0, 0.5, 1.0, 1.5, 7.0, np.inf, np.nan],
    "float32": [-np.inf, -2.5, -0.5, -0.0, 0.0, 0.5, 1.0, 1.5, 7.0, np.inf, np.nan],
    "int64": [-(2**62), -3, -1, 0, 1, 2, 7, 2**53 + 1],
    "int8": [-128, -3, 0, 1, 7, 127],
    "uint8": [0, 1, 7, 200],
    "uint64": [0, 1, 7, 2**53, 2**63 + 5],
    "bool": [False, True],
}
PAIRS = [(dtype, dtype) for dtype in VALUES] + [
    *[("float32", "float64"), ("int64", "float32"), ("bool", "float32"), ("int8", "uint8"), ("int8", "bool")],
    ("int64", "uint8"),
]
UNARY = "neg abs sqr sqrt reciprocal floor ceil trunc round_half_to_even sign invert isnan isinf identity"
BINARY = "add sub mul true_div maximum minimum and_ or_ xor lt le gt ge eq neq second"


def is_by_lane(name, operand, result):
    """The only calls here that have no vector form, by the kinds of their first operand and their result."""
    if name == "cast":
        return operand == "f" and result in "iu"
    if name in ("sign", "floor", "ceil", "trunc", "round_half_to_even"):
        return result != "f"
    return name in ("abs", "sqr") and result == "b"


@pytest.mark.parametrize("dtypes", PAIRS, ids="-".join)
def test_each_vector_form_agrees_with_numpy(dtypes):
    x, y = (pt.vector(dtype=dtype) for dtype in dtypes)
    values = [grid.ravel() for grid in np.meshgrid(*(np.array(VALUES[dtype], dtype) for dtype in dtypes))]
    calls = [(name, getattr(ps, name), [x]) for name in UNARY.split()]
    calls += [(name, getattr(ps, name), [x, y]) for name in BINARY.split()]
    calls += [("switch", ps.switch, [x, y, x]), ("clip", ps.clip, [x, y, pt.ones_like(y)])]
    calls += [("cast", ps.Cast(ps.get_scalar_type(dtype)), [x]) for dtype in VALUES]
    outputs = []
    for name, op, operands in calls:
        try:
            output = Elemwise(op)(*operands)
        except TypeError:  # not defined for these dtypes
            continue
        has_form = op_traits.has_vector_form(op, *op_traits.dtypes_of(output.owner))
        assert has_form != is_by_lane(name, x.type.numpy_dtype.kind, output.type.numpy_dtype.kind), output
        outputs += [output] * has_form
    assert len(outputs) > 25
    with np.errstate(all="ignore"):
        expected = compile_graph([x, y], outputs, PLAIN)(*values)
    for output, ours, theirs in zip(outputs, launcher([x, y], outputs)(*values), expected, strict=True):
        assert_array_equal(ours, theirs, err_msg=str(output), strict=True)


def test_the_planner_and_the_emitter_know_the_same_ops():
    assert FORMS.keys() == op_traits.VECTORIZED - op_traits.SELECTIONS
