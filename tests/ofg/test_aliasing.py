"""A function's arguments may share memory with the arrays that it overwrites."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

import ofg
from ofg.rewriting.aliasing import Unalias
from tests.support import PLAIN, REWRITTEN, ops_of

x = pt.dvector("x")
UPDATES = {
    "computed write": lambda state: state[1:].set(x[:-1] * 2),
    "several writes": lambda state: state[::-1] + pt.zeros(6)[1:].inc(pt.zeros(5)[1:].inc(x[:4])[:4].inc(x[2:])),
    "after work in place": lambda state: (state * 3)[1:].set(x[:-1] + 2),
}


@pytest.mark.parametrize(("name", "mode"), [*((name, "NUMBA") for name in UPDATES), ("several writes", REWRITTEN)])
def test_an_update_reads_its_arguments_as_they_were(name, mode):
    state = pytensor.shared(np.arange(6.0))
    arguments = {"inputs": [x], "outputs": pt.cumsum(x), "updates": {state: UPDATES[name](state)}}
    with ofg.enable():
        ours = pytensor.function(mode=mode, **arguments)
    assert (Unalias in map(type, ops_of(ours))) == any(op.destroy_map for op in ops_of(ours))
    for view in (np.s_[:], np.s_[::-1]):
        state.set_value(np.arange(6.0))
        expected = pytensor.function(mode=PLAIN, **arguments)(np.arange(6.0)[view]), state.get_value()
        state.set_value(np.arange(6.0))
        assert_allclose([ours(state.get_value(borrow=True)[view]), state.get_value()], expected)


def test_a_mutable_input_may_be_passed_twice():
    buffer, array = pt.dvector(), np.arange(4.0)
    with ofg.enable():
        compiled = pytensor.function([pytensor.In(buffer, mutable=True), x], buffer[1:].set(x[:-1] * 2), mode="NUMBA")
    assert_allclose(compiled(array, array), [0, 0, 2, 4])


@pytest.mark.parametrize("linker", ["py", "numba"])
def test_only_an_overlapping_argument_is_copied(linker):
    other, memory = pt.dmatrix(), np.arange(12.0)
    result = pytensor.Out(Unalias()(x, other), borrow=True)
    compiled = pytensor.function([pytensor.In(x, borrow=True), other], result, mode=pytensor.Mode(linker, None))
    matrix = memory[4:8].reshape(2, 2)[::-1]
    for view, overlaps in [(np.s_[:4], False), (np.s_[:5], True), (np.s_[:7:-1], False), (np.s_[:6:-1], True)]:
        got = compiled(memory[view], matrix)
        assert_allclose(got, memory[view])
        assert np.shares_memory(got, memory) != overlaps


def test_a_function_that_overwrites_no_input_checks_nothing():
    assert Unalias not in map(type, ops_of(pytensor.function([x], ofg.softmax(x), mode=REWRITTEN)))
