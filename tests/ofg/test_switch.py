import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

import ofg
from tests.support import X, compile_graph, loops_of

x = pt.dvector("x")


def gets_loops():
    return bool(loops_of(compile_graph([x], pt.exp(x), "NUMBA")))


def test_enable_holds_until_disable():
    assert not gets_loops()
    ofg.enable()
    try:
        assert gets_loops()
    finally:
        ofg.disable()
    assert not gets_loops()


def test_a_with_block_restores_the_earlier_setting():
    with ofg.enable():
        with ofg.disable():
            assert not gets_loops()
        with pytest.raises(KeyError), ofg.enable():
            raise KeyError
        assert gets_loops()
        compiled = compile_graph([x], pt.log(x), "NUMBA")
    assert not gets_loops()
    assert_allclose(pt.exp(compiled(X)).eval(), X)
