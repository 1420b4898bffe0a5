import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.conditional.op import ifelse
from pytensor.raise_op import assert_op
from pytensor.scan.utils import until

import ofg
from ofg.graph.trees import flatten
from ofg.testing.programs import Run
from ofg.testing.tape import Tape
from tests.ofg.testing.correct_ops import CORRECT, dominant, gram, matrix, normal, positive
from tests.support import PLAIN, compile_graph

x, y = pt.dvector(), pt.dvector()


def scan(*arguments, **options):
    return pytensor.scan(*arguments, **options, return_updates=False)


def with_gradient(function):
    return lambda x: [cost := function(x).sum(), pytensor.grad(cost, x)]


def two_taps(x):
    return scan(lambda u, a, b: pt.sin(a * u) + b, [x], [{"initial": x[:3], "taps": [-3, -1]}])


GRAPHS = CORRECT | {
    "mixed dtypes": (
        lambda a, n: [pt.mul(a, a, n), pt.add(n, a, n), pt.second(a, n * 1.5), pt.switch(a > 0, a, n), -n, pt.sin(n)],
        normal(2),
        lambda rng: np.int8([100, -7]),
    ),
    "solves": (
        lambda a, b: [
            pt.linalg.cho_solve((pt.linalg.cholesky(gram(a), lower=False), False), b),
            pt.linalg.solve_triangular(a, b, unit_diagonal=True),
            pt.linalg.solve(gram(a), b, assume_a="pos"),
        ],
        dominant,
        matrix,
    ),
    "index that moves": (lambda a: [a[a.argmax()], a[a.argsort()].inc(a[::-1])], positive),
    "two taps, and their gradient": (with_gradient(two_taps), positive),
    "collected, and their gradient": (with_gradient(lambda a: scan(pt.exp, [a], go_backwards=True)), positive),
    "until": (lambda a: scan(lambda z: (z / 2, until(z[0] < a[0] / 9)), None, [a], n_steps=30), positive),
    "ifelse": (lambda a: ifelse(a[0] > 2, a * a, -a), positive),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", GRAPHS)
def test_a_batch_gives_what_pytensor_gives_at_each_point(name):
    function, *draws = GRAPHS[name]
    inputs = [pt.tensor(dtype=a.dtype, shape=a.shape) for a in (np.asarray(d(np.random.default_rng())) for d in draws)]
    outputs = flatten(function(*inputs))[0]
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        stock, program = compile_graph(inputs, outputs, PLAIN), Tape().program(inputs, outputs)

        @settings(max_examples=3)
        @given(st.integers(0, 2**32), st.integers(1, 4))
        def check(seed, width):
            rng = np.random.default_rng(seed)
            points = [[np.asarray(draw(rng)) for draw in draws] for _ in range(width)]
            batches = program.batch([np.stack(arrays, axis=-1) for arrays in zip(*points, strict=True)])
            for k, point in enumerate(points):
                with np.errstate(all="ignore"):
                    expected = stock(*point)
                for batch, wanted in zip(batches, expected, strict=True):
                    tolerance = 1e-4 if wanted.dtype == "float32" else 1e-7
                    assert_allclose(batch[..., k % batch.shape[-1]], wanted, tolerance, 1e-14, strict=True)

        check()


def test_common_ops_take_no_loop_over_the_points(monkeypatch):
    a = pt.dmatrix()
    graph = pt.linalg.solve(a @ a.T, pt.softplus(x)[::-1].cumsum())[[0, 0]].inc(a.max(axis=0)).reshape((1, 2))
    program, rng = Tape().program([a, x], [graph]), np.random.default_rng(0)
    widths, looped = [], Run._looped
    monkeypatch.setattr(Run, "_looped", lambda *given: widths.extend(b.shape[-1] for b in given[2]) or looped(*given))
    assert program.batch([rng.normal(size=(2, 2, 9)), rng.normal(size=(2, 9))])[0].shape == (1, 2, 9)
    assert not widths


def test_graphs_that_differ_only_in_their_calls_are_one_program():
    def formula(x):
        return pt.exp(x).sum() * 2

    tape = Tape()
    assert tape.program([x], [formula(x)]) is tape.program([x], [ofg.op(formula)(x)])
    assert tape.program([x], [x * 0.0]) is not tape.program([x], [x * np.float32(-0.0)])


def test_broadcasting_at_run_time_is_refused():
    with pytest.raises(ValueError, match="Runtime broadcasting"):
        Tape().program([x, y], [x + y])([np.ones(2), np.ones(1)])


def test_an_error_in_an_untaken_branch_is_not_raised():
    program = Tape().program([x], [ifelse(x[0] > 0, x[0], x[5])])
    assert program([np.ones(2)]) == [1]
    with pytest.raises(IndexError):
        program([-np.ones(2)])


def test_only_the_points_that_raise_are_lost():
    program, points = Tape().program([x], [assert_op(x, x[0] > 0) * 2]), np.array([[1.0, -1.0, 3.0]])
    assert_array_equal(program.batch([points], forgiving=True), [[[2, np.nan, 6]]])
    with pytest.raises(AssertionError):
        program.batch([points])
