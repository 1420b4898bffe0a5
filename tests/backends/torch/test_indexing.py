"""Random indices against NumPy, lowered both ways, with each part a constant or an input."""

import numpy as np
import pytensor.tensor as pt
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from ofg.backends.torch.lowerings.tables import lower
from tests.backends.torch.support import EAGER, TRACED, assert_matches_python, unrewritten
from tests.support import compile_graph

bounds = st.none() | st.integers(-6, 6)
slices = st.builds(slice, bounds, bounds, st.sampled_from([None, 1, 2, -1, -1, -2, -3]))


@st.composite
def indexings(draw):
    shape, entries = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4)), []
    layouts = draw(st.sampled_from([[(3,)], [(2, 1), (1, 3), (3,)], [(0,)]]))
    for length in shape[: draw(st.integers(1, 4))]:
        kind, within = draw(st.sampled_from(["slice", "slice", "integer", "array"])), st.integers(-length, length - 1)
        if kind == "array":
            layout = draw(st.sampled_from(layouts))
            items = [draw(within) for _ in range(np.prod(layout))]
            entries.append(np.array(items, draw(st.sampled_from(["int8", "int64"]))).reshape(layout))
        else:
            entries.append(draw(slices if kind == "slice" else within))
    arrays = [position for position, entry in enumerate(entries) if isinstance(entry, np.ndarray)]
    if len(arrays) == 1 and draw(st.booleans()):
        entries[arrays[0]] = np.array([draw(st.booleans()) for _ in range(shape[arrays[0]])])
    return shape, tuple(entries)


@settings(max_examples=200)
@given(indexings(), st.randoms(use_true_random=False))
def test_reads_and_writes_match_numpy(indexing, random):
    shape, index = indexing
    values = {}

    def variable(value):
        value = np.asarray(value)
        made = pt.tensor(dtype=value.dtype, shape=[1 if length == 1 else None for length in value.shape])
        values[made] = value
        return made

    def maybe_variable(entry):
        if isinstance(entry, slice):
            return slice(*map(maybe_variable, (entry.start, entry.stop, entry.step)))
        return entry if entry is None or random.random() < 0.5 else variable(entry)

    array = np.arange(np.prod(shape), dtype=float).reshape(shape)
    layout = [1 if random.random() < 0.2 else length for length in array[index].shape[random.choice([0, 0, 1, 9]) :]]
    value = 100 * (1 + np.arange(np.prod(layout), dtype=float).reshape(layout))
    part, y = variable(array)[tuple(map(maybe_variable, index))], variable(value)
    if part.owner is None or "Subtensor" not in type(part.owner.op).__name__:
        return
    outputs = [part, part.set(y), part.inc(y), part.inc(y, ignore_duplicates=True)]
    expected = [array[index], array.copy(), array.copy(), array.copy()]
    # One value at a time, since NumPy does not promise which of a repeated index's values lands.
    places = np.arange(array.size).reshape(shape)[index]
    for place, item in zip(places.flat, np.broadcast_to(value, places.shape).flat, strict=True):
        expected[1].flat[place] = item
        expected[2].flat[place] += item
        expected[3].flat[place] = array.flat[place] + item
    for eager in (True, False):
        results = lower(list(values), outputs, torch.device("cpu"), eager)(*map(torch.tensor, values.values()))
        for got, wanted in zip(results, expected, strict=True):
            assert_array_equal(got.numpy(), wanted, strict=True)


x, i, k, mask = pt.dvector("x"), pt.lvector("i"), pt.lscalar("k"), pt.vector("mask", dtype="bool")


@pytest.mark.parametrize("how", [EAGER, TRACED], ids=["eager", "traced"])
@pytest.mark.parametrize("bad", [3, -4])
@pytest.mark.parametrize(
    "access",
    [
        lambda bad: x[bad],
        lambda bad: x[[0, bad]],
        lambda bad: x[k],
        lambda bad: x[i],
        lambda bad: x[i].inc(1),
        lambda bad: x[i].set(1),
        lambda bad: x[k].set(1),
        lambda bad: x[mask].set(1),
        lambda bad: pt.permute_row_elements(x[:2], i),
    ],
)
def test_an_index_out_of_bounds_raises(access, bad, how):
    function = compile_graph([x, i, k, mask], access(bad), unrewritten(how))
    with pytest.raises(IndexError):
        function(np.ones(3), [0, bad], bad, [True, False])


def test_an_unsigned_byte_is_an_index_and_not_a_mask():
    at = pt.vector(dtype="uint8")
    assert_matches_python([x, at], [x[at], x[at].inc(2)], [np.arange(3.0), np.uint8([1, 0, 1])])


def test_a_mask_may_span_several_axes():
    T, where = pt.dtensor3(), pt.matrix(dtype="bool")
    outputs = [T[where], T[:, where], T[where].set(x), T[:, where].inc(T[:, where]), T[where].inc(1)]
    values = [np.arange(8.0).reshape(2, 2, 2), np.array([[True, False], [True, True]]), np.array([5.0, 6.0])]
    assert_matches_python([T, where, x], outputs, values, unrewritten(EAGER))


def test_the_last_of_many_repeats_lands_on_any_number_of_threads():
    y, n_threads = pt.dvector(), torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        got = compile_graph([x, i, y], x[i].set(y), EAGER)(np.zeros(2), np.arange(200_000) % 2, np.arange(2e5))
    finally:
        torch.set_num_threads(n_threads)
    assert got.tolist() == [199_998, 199_999]


@pytest.mark.parametrize("lowest", [0, -3])
def test_many_rows_take_torch_s_direct_kernels_unless_an_index_is_negative(lowest):
    M, rng = pt.dmatrix(), np.random.default_rng(0)
    outputs, values = [M[i, ::-1], M[i].inc(M[i] ** 2), M[i].inc(x)], [rng.normal(size=(3, 2)), np.ones(2)]
    indices = rng.integers(lowest, 3, 2000)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_matches_python([M, x, i], outputs, [*values, indices])
    assert ({"aten::index_select", "aten::index_add_"} <= {event.name for event in profile.events()}) == (lowest == 0)
    for output in outputs:
        with pytest.raises(IndexError):
            compile_graph([M, x, i], output, EAGER)(*values, np.append(indices, 3))
