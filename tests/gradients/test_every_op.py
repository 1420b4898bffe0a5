"""One record for each op in `gradients/`, put through `check_op` on each backend."""

import numpy as np
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.gradient import grad
from pytensor.graph.replace import vectorize_graph

import ofg
from ofg.testing import check_op
from tests.support import evaluate

rng = np.random.default_rng(0)
vector, other, matrix = rng.normal(size=4), rng.normal(size=4), rng.normal(size=(2, 3))
repeated = np.array([3, 0, -1, 0])

OPS = {
    "softmax": (lambda x: ofg.softmax(x, axis=1), matrix),
    "log_softmax": (lambda x: ofg.log_softmax(x, axis=0), matrix),
    "logsumexp": (ofg.logsumexp, matrix),
    "logaddexp": (ofg.logaddexp, matrix, vector[:3]),
    "split": (lambda x: ofg.split(x * x, [1, 0, 2], axis=1), matrix),
    "one piece": (lambda x: ofg.split(x * x, [1, 2, 1])[1], vector),
    "inc_subtensor": (lambda x, y: ofg.inc_subtensor(x[1:, ::2], y) ** 2, matrix, other[:2]),
    "set_subtensor, repeated": (lambda x, y, at: ofg.set_subtensor(x[at], y) ** 2, vector, other, repeated),
    # With a known length, because JAX cannot allocate for a slice of an unknown one.
    "chain of indices": (lambda x: ofg.op(lambda v: v[1:][::-1][1:] * v[:-1][1])(pt.specify_shape(x, 4)), vector),
    "piecewise": (
        lambda x, a: ofg.piecewise(x > 0, lambda x, a: a * pt.log(x), lambda x, a: pt.sqrt(-x), x, a),
        vector,
        2.0,
    ),
}
# These only take other paths through the graph code, which is the same for all backends.
VARIANTS = {
    "softmax, float32": (ofg.softmax, np.float32(vector)),
    "logsumexp with -inf": (lambda x: ofg.logsumexp(x, axis=1), [[0.5, -np.inf, 1.0], [0.1, 0.2, -np.inf]]),
    "logaddexp of three": (ofg.logaddexp, vector, other, 0.5),
    "logaddexp at a tie": (ofg.logaddexp, vector, vector),
    "split, symbolic sizes": (lambda x, n: ofg.split(pt.sin(x), n, n_splits=3)[::2], vector, [1, 2, 1]),
    "set, broadcast": (lambda x, y: ofg.set_subtensor(x[:, [0, 0, 2]], y) ** 2, matrix, other[:3]),
    "set, scalar": (lambda x, y: ofg.set_subtensor(x[repeated], y) ** 2, vector, 0.7),
    "set, two index arrays": (lambda x, y: ofg.set_subtensor(x[[0, 1, 0], [2, 2, -1]], y) ** 2, matrix, other[:3]),
    "set, boolean": (lambda x, y, at: ofg.set_subtensor(x[at], y) ** 2, vector, other[:2], [True, False, True, False]),
    "set, transposed": (lambda x, y: ofg.set_subtensor(x[[1, 1]].T, y) ** 2, matrix, matrix.T),
    "set, float32": (lambda x, y: ofg.set_subtensor(x[repeated], y) ** 2, np.float32(vector), np.float32(other)),
    "inc, repeated": (lambda x, y: ofg.inc_subtensor(x[repeated], y) ** 2, vector, other),
    "inc, ignoring duplicates": (
        lambda x, y: ofg.inc_subtensor(x[repeated], y, ignore_duplicates=True) ** 2,
        vector,
        other,
    ),
    "chain of indices, unknown length": (ofg.op(lambda x: x[1:][::-1][1:] * x[:-1][1]), vector),
    "stock set in a body": (ofg.op(lambda x, y: x[repeated].set(y) ** 2), vector, other),
    "piecewise, float32": (lambda x: ofg.piecewise(x > 0, pt.log, pt.exp, x), np.float32(vector)),
}
pytestmark = pytest.mark.filterwarnings("error::ofg.testing.UncheckedWarning")


@pytest.mark.sampled(7)
@pytest.mark.parametrize("name", OPS)
def test_on_each_backend(name, ofg_backend):
    if ofg_backend == "c" and name not in ("logaddexp", "chain of indices", "piecewise"):
        pytest.skip("On C these are stock's own lowerings, which take long to compile.")
    if ofg_backend == "python":
        assert check_op(*OPS[name], backends="python").checked
        return
    # Second derivatives lower no op that first ones do not. Numba compiles anew for each layout of the memory
    # check, so there it has one reduction, one view and one write.
    memory = ofg_backend != "numba" or name in ("softmax", "one piece", "chain of indices")
    assert check_op(*OPS[name], backends=ofg_backend, order=1, checks="memory" if memory else "structure").checked


@pytest.mark.parametrize("name", OPS)
def test_a_batch_has_the_gradients_of_its_members(name):
    function, first, *rest = OPS[name]
    x, batch = pt.tensor(shape=first.shape), pt.tensor(shape=(None, *first.shape))
    result = function(x, *map(pt.as_tensor, rest))
    cost = pt.sin(result[-1] if isinstance(result, list) else result).sum()
    points = np.array([first, -2 * first])
    got = evaluate(grad(vectorize_graph(cost, {x: batch}).sum(), batch), {batch: points})
    assert_allclose(got, [evaluate(grad(cost, x), {x: point}) for point in points], atol=1e-14)


@pytest.mark.sampled(8)
@pytest.mark.parametrize("name", VARIANTS)
def test_variant(name):
    assert check_op(*VARIANTS[name]).checked
    assert check_op(*VARIANTS[name], backends="python", order=1, checks="memory").checked
