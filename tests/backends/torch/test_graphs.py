"""Whole gradient graphs, against the Python linker."""

import pytest

from ofg.backends.torch import mode
from tests.backends.torch.graphs import DATA_DEPENDENT, GRAPHS, STATIC, arrays, build
from tests.backends.torch.support import Counter, assert_same, assert_unshared, relinked
from tests.support import PLAIN, compile_graph


def prepare(name):
    inputs, outputs = build(GRAPHS[name])

    def arguments(n):
        return [arrays(n)[key] for key in inputs]

    return *(compile_graph(inputs.values(), outputs, how) for how in ("OFG_TORCH", PLAIN)), arguments


def assert_agree(function, reference, arguments):
    copies = [array.copy() for array in arguments]
    results = function(*arguments)
    assert_same([*results, *arguments], [*reference(*copies), *copies])
    assert_unshared(results, [*arguments, *function(*arguments)])


def test_there_are_enough():
    assert len(STATIC) >= 60


@pytest.mark.parametrize("name", STATIC)
def test_it_matches_python_and_compiles_whole_at_most_twice_over_ten_sizes(name):
    function, reference, arguments = prepare(name)
    assert_agree(function, reference, arguments(6))
    counter = Counter()
    compiled = relinked(function, mode(compile={"backend": counter, "fullgraph": True}))
    for n in range(5, 15):
        assert_same(compiled(*arguments(n)), function(*arguments(n)))
    assert 1 <= counter.n_graphs <= 2
    assert not counter.reads_data


@pytest.mark.parametrize("name", DATA_DEPENDENT)
def test_shapes_may_depend_on_data(name):
    function, reference, arguments = prepare(name)
    assert_agree(function, reference, arguments(6))
    assert_agree(relinked(function, mode(compile={"backend": "eager"})), reference, arguments(7))
