from unittest.mock import patch

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.gradient import grad
from pytensor.tensor.subtensor import IncSubtensor

import ofg
from ofg.gradients.rewriting.inc_views import IncViews
from tests.ofg.routes import FORWARD, REVERSE
from tests.support import (
    PLAIN,
    REWRITTEN,
    T,
    X,
    Y,
    compile_enabled,
    compile_graph,
    evaluate,
    loops_of,
    ops_of,
    plan_for_host,
)

x, y, at = pt.dvector("x"), pt.dvector("y"), pt.lvector("at")
each_mode = pytest.mark.parametrize("mode", [REWRITTEN, "NUMBA"], ids=["python", "numba"])


@pytest.mark.parametrize("route", (REVERSE | FORWARD).values(), ids=REVERSE | FORWARD)
@pytest.mark.parametrize("index", [at, [2, 0, -1]], ids=["symbolic", "constant"])
def test_an_overwritten_value_has_no_derivative(route, index):
    out = ofg.set_subtensor(x[index], y)
    got = evaluate([route(out, v, pt.constant(T)) for v in (x, y)], {x: X, y: Y, at: [2, 0, -1]})
    assert_allclose(got, [[0, T[1], 0], [0, T[0], T[2]] if route in REVERSE.values() else [T[1], 0, T[2]]])


@each_mode
def test_reading_back_a_repeated_index_gives_the_last_value(mode):
    got = evaluate(ofg.set_subtensor(x[at], y)[at], {x: X, y: Y, at: [1, 1, 0]}, mode)
    assert_array_equal(got, Y[[1, 1, 2]])


@pytest.mark.parametrize("route", FORWARD.values(), ids=FORWARD)
@pytest.mark.parametrize("write", [ofg.set_subtensor, ofg.inc_subtensor])
def test_either_operand_may_lack_a_tangent(route, write):
    into, of = write(x[0], x.shape[0]), write(pt.zeros(3)[:], x)
    got = evaluate([route(out, x, pt.constant(T)) for out in (into, of)], {x: X})
    assert_allclose(got, [T * [write is ofg.inc_subtensor, 1, 1], T])


def test_asking_for_an_in_place_write_leaves_the_caller_s_array_alone():
    mine = X.copy()
    assert_array_equal(evaluate(ofg.inc_subtensor(x[:], y, inplace=True), {x: mine, y: Y}, PLAIN), X + Y)
    assert_array_equal(mine, X)


def buffers(function):
    """How many arrays are allocated or copied in order to be written into."""
    writes = (IncViews, pt.subtensor.IncSubtensor, pt.subtensor.AdvancedIncSubtensor)
    outside = (isinstance(op, pt.basic.Alloc) or (isinstance(op, writes) and not op.inplace) for op in ops_of(function))
    inside = (buffer for region in loops_of(function) for buffer in plan_for_host(region).buffers)
    return sum(outside) + sum(buffer.starts_as == "add" and bool(buffer.shape) for buffer in inside)


def numpy_gradient(reads, point):
    """The gradient of the summed squares of the reads, from reading each element's address."""
    addresses, result = np.arange(point.size).reshape(point.shape), np.zeros(point.size)
    for read in reads:
        np.add.at(result, read(addresses), 2 * read(point))
    return result.reshape(point.shape)


CHAINS = {
    "last of the tail": [lambda m: m[1:][-1]],
    "five deep": [lambda m: m[1:][:-1][::2][:, ::-1][1:, -2]],
    "through a transpose": [lambda m: m[1:].T[::2][0]],
    "through new and dropped axes": [lambda m: m[:, None, 1:][2:].transpose(1, 2, 0)[0][1:]],
    "through a reshape": [lambda m: m[1:].reshape((-1,))[3:][::4]],
    "ending in a gather": [lambda m: m[1:][np.array([0, -1, 0])]],
    "many reads": [lambda m, k=k: m[k:][:, 1:][0, k % 3] for k in range(6)],
    "many kinds of view": [lambda m: m.T[1:][0], lambda m: m[::-1][2], lambda m: m.ravel()[5:][1], lambda m: m[0][1]],
    "the whole and a part": [lambda m: m, lambda m: m[1:][-1], lambda m: m[:-1][0]],
}


@each_mode
@pytest.mark.parametrize("name", CHAINS)
def test_reads_accumulate_in_one_buffer(name, mode):
    matrix, point = pt.dmatrix(), np.random.default_rng(0).normal(size=(7, 4))
    compiled = compile_enabled([matrix], grad(sum((read(matrix) ** 2).sum() for read in CHAINS[name]), matrix), mode)
    fused = [node.op for region in loops_of(compiled) for node in region.fgraph.apply_nodes]
    assert any(isinstance(op, IncViews) for op in [*ops_of(compiled), *fused])
    assert buffers(compiled) <= 1
    # Numba compiles anew for each layout, which matters most to a reshape.
    layouts = [point, np.asfortranarray(point)] if mode is REWRITTEN or "reshape" in name else [point]
    for layout in layouts:
        assert_allclose(compiled(layout), numpy_gradient(CHAINS[name], point))


@each_mode
def test_a_reversed_gradient_is_one_write(mode):
    compiled = compile_enabled([x], grad(x[1:][-1], x)[::-1], mode)
    assert buffers(compiled) == 1
    assert_array_equal(compiled(np.ones(4)), [1, 0, 0, 0])
    with pytest.raises(IndexError):
        compiled(np.ones(1))


def test_a_reshape_of_a_strided_view_is_not_written_through():
    matrix, point = pt.dmatrix(), np.arange(12.0).reshape(3, 4)
    reads = [lambda m: m[:, 1:].reshape((-1,))[2:][::2]]
    assert_allclose(
        compile_enabled([matrix], grad((reads[0](matrix) ** 2).sum(), matrix))(point), numpy_gradient(reads, point)
    )


def test_more_reads_than_one_node_takes():
    compiled = compile_enabled([x], grad(sum(x[k:][1] * k for k in range(90)), x), REWRITTEN.excluding("fusion"))
    assert sum(isinstance(op, IncViews) for op in ops_of(compiled)) > 1
    assert buffers(compiled) == 1
    assert_array_equal(compiled(np.ones(91))[1:], np.arange(90))


def test_the_gradient_of_a_scan_s_last_state():
    n = pt.lscalar("n")
    states = pytensor.scan(
        lambda v, y: pt.tanh(v * y), outputs_info=x, non_sequences=y, n_steps=n, return_updates=False
    )
    gradient = grad(states[-1].sum(), x)
    before, after = compile_graph([x, y, n], gradient), compile_enabled([x, y, n], gradient)

    def seeding(function):
        """The ops that build the cotangent of all the states, which the backward scan reads."""
        names = [str(op) for op in ops_of(function)]
        return sorted(name for name in names if name == "Alloc" or name.startswith(("Inc", "Subtensor{::")))

    assert seeding(before) == ["Alloc", "Alloc", "IncSubtensor{i}", "IncSubtensor{start:}", "Subtensor{::step}"]
    assert seeding(after) == ["Alloc", "IncViews{1 write(s), inplace}"]
    assert_allclose(after(X, Y, 5), before(X, Y, 5))


def random_chain(rng, ndim):
    """A chain of indexings whose integers are all operands, and how many it takes."""
    links, count = [], 0
    for _ in range(rng.integers(2, 5)):
        entries = []
        for _ in range(rng.integers(1, ndim + 1) if ndim else 0):
            is_slice = rng.random() < 0.8
            parts = [None if is_slice and rng.random() < 0.5 else count + i for i in range(3 if is_slice else 1)]
            entries.append(parts)
            count, ndim = count + len(parts), ndim - (not is_slice)
        links.append(entries)

    def read(array, numbers):
        for entries in links:
            filled = [[None if part is None else numbers[part] for part in parts] for parts in entries]
            array = array[tuple(slice(*parts) if len(parts) == 3 else parts[0] for parts in filled)]
        return array

    return read, count


def check_random_chain(seed, mode):
    rng = np.random.default_rng(seed)
    ndim = rng.integers(1, 4)
    read, count = random_chain(rng, ndim)
    array, numbers = pt.tensor(shape=(None,) * ndim), [pt.lscalar() for _ in range(count)]
    reverse = slice(None, None, rng.choice([1, -1]))
    # A linear cost, so that only the gradient's own writes can notice a bad index.
    compiled = compile_enabled([array, *numbers], grad(read(array, numbers).sum(), array)[reverse], mode)
    assert buffers(compiled) == 1
    for _ in range(150):
        point = np.full(rng.integers(0, 8, ndim), 0.5)
        values = rng.choice([-9, -3, -2, -1, -1, 1, 1, 2, 3, 9, 0], count, p=[0.04, *[0.11] * 8, 0.04, 0.04]).tolist()
        try:
            expected = numpy_gradient([lambda a, values=values: read(a, values)], point)[reverse]
        except IndexError, ValueError:  # out of range, or a step of zero
            with pytest.raises((IndexError, ValueError)):
                compiled(point, *values)
        else:
            assert_array_equal(compiled(point, *values), expected, strict=True)


@settings(max_examples=40, phases=[Phase.generate])
@given(st.integers(0, 2**32))
def test_random_chains_match_numpy_in_values_and_errors(seed):
    check_random_chain(seed, REWRITTEN)


@pytest.mark.slow
@settings(max_examples=5, phases=[Phase.generate])
@given(st.integers(0, 2**32))
def test_random_chains_match_numpy_on_numba(seed):
    check_random_chain(seed, "NUMBA")


def test_the_gradients_of_many_indexings_are_summed_in_few_rewrites():
    x = pt.dvector()
    gradient = pytensor.grad(sum(pt.sin(x[i % 5] * i) for i in range(60)), x)
    with patch.object(IncSubtensor, "make_node", autospec=True, side_effect=IncSubtensor.make_node) as make_node:
        compiled = compile_enabled([x], gradient)
    assert 0 < make_node.call_count < 10 * 60  # stock makes one for each pair
    assert_allclose(compiled(np.zeros(5)), np.arange(60).reshape(12, 5).sum(0))
