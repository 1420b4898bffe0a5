import numpy as np
import pytensor.tensor as pt
import pytest
import torch

from ofg.backends.torch import mode, to_torch
from tests.backends.torch.graphs import GRAPHS, arrays, build
from tests.backends.torch.support import assert_matches_python, assert_same
from tests.support import PLAIN, compile_graph

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
FEW = ["eight schools", "constant indices", "set with repeats", "incomplete gamma", "scan"]


@pytest.mark.parametrize(("name", "compile"), [*((name, False) for name in GRAPHS), *((name, True) for name in FEW)])
def test_a_graph_matches_python(name, compile):
    inputs, outputs = build(GRAPHS[name])
    values = [arrays(6)[key] for key in inputs]
    assert_matches_python(list(inputs.values()), outputs, values, mode(device="cuda", compile=compile))


@pytest.mark.parametrize("name", FEW)
def test_to_torch_stays_on_the_device(name):
    inputs, outputs = build(GRAPHS[name])
    values = [arrays(6)[key] for key in inputs]
    tensors = [torch.tensor(value, device="cuda", requires_grad=value.dtype.kind == "f") for value in values]
    value = to_torch(GRAPHS[name])(*tensors)
    results = [value, *torch.autograd.grad(value.sin().sum(), [x for x in tensors if x.requires_grad])]
    assert all(result.is_cuda for result in results)
    expected = compile_graph(inputs.values(), outputs, PLAIN)(*values)
    assert_same([result.numpy(force=True) for result in results], expected)


def test_a_bad_index_leaves_the_device_usable():
    x, i = pt.dvector(), pt.lvector()
    function = compile_graph([x, i], x[i], mode(device="cuda"))
    with pytest.raises(IndexError):
        function(np.ones(2), [2])
    assert function(np.ones(2), [1]).tolist() == [1]
