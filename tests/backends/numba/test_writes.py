import numpy as np
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.gradient import grad

import ofg
from tests.support import PLAIN, X, compile_enabled, evaluate, ops_of

x, y, M = pt.dvector("x"), pt.dvector("y"), pt.dmatrix("M")


def compile_with_names(inputs, output):
    compiled = compile_enabled(inputs, output, "NUMBA")
    return compiled, [str(op) for op in ops_of(compiled)]


def test_the_pieces_of_a_split_s_gradient_are_computed_in_place():
    first, _, third, _ = ofg.split(M, [1, 2, 2, 1], axis=1)
    gradient, point = grad((first**2).sum() + (third**3).sum(), M), np.arange(18.0).reshape(3, 6)
    compiled, names = compile_with_names([M], gradient)
    assert names.count("ComputedWrite") >= 1
    assert_allclose(compiled(point), evaluate(gradient, {M: point}, PLAIN))


def test_a_computed_value_broadcasts_or_is_refused_as_in_stock():
    compiled, names = compile_with_names([x, y], (2 * x)[1:].inc(y * y))
    assert "ComputedWrite" in names
    assert_allclose(compiled(X, [2.0, 3.0]), 2 * X + [0, 4, 9])
    assert_allclose(compiled(X, [2.0]), 2 * X + [0, 4, 4])
    with pytest.raises(ValueError, match="does not have the shape"):
        compiled(X, X)


def test_operands_of_a_computed_value_must_match_each_other():
    z = pt.dvector()
    compiled, names = compile_with_names([x, y, z], (2 * x)[1:].inc(y * z))
    assert "ComputedWrite" in names
    with pytest.raises(ValueError, match="does not have the shape"):
        compiled(X, [2.0], [1.0, 1.0])


def test_a_value_that_reads_the_buffer_is_computed_first():
    doubled = 2 * x
    compiled, _ = compile_with_names([x], doubled[1:].set(doubled[:-1] * 3 + 1))
    assert_array_equal(compiled(np.arange(5.0)), [0, 1, 7, 13, 19])


def test_an_index_out_of_range_raises():
    at = pt.lvector()
    compiled, names = compile_with_names([x, at], grad(x[1:][at].sum(), x))
    assert any(name.startswith("IncViews") for name in names)
    assert_array_equal(compiled(X, [0, -2, 1]), [0, 2, 1])
    for outside in (2, -3):
        with pytest.raises(IndexError):
            compiled(X, [outside])
