"""Random fusible graphs and their gradients, on many shapes and strides, against the Python linker.

As a program, it checks a range of seeds.
"""

import sys

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.testing import assert_allclose

import ofg
from tests.support import PLAIN, compile_graph, loops_of

UNARY = [pt.tanh, pt.sigmoid, pt.softplus, pt.sin, pt.erf, pt.neg, pt.arctan, lambda v: pt.log1p(v * v)]
BINARY = [
    pt.add,
    pt.mul,
    pt.sub,
    lambda a, b: pt.maximum(a, b - 0.125),
    lambda a, b: pt.switch(a > 0.3, a, b),
    lambda a, b: a / (2 + b * b),
]
REDUCTIONS = [pt.sum, pt.mean, pt.max, pt.min, pt.logsumexp]
# Each takes two arrays and indices along their first axis, and gives an array shaped like the first.
MOVES = [
    lambda a, b, at: a[::-1],
    lambda a, b, at: pt.concatenate([a[1:], pt.tanh(a[:1])]),
    lambda a, b, at: pt.concatenate([a[1::2], -a[::2]]),
    lambda a, b, at: pt.zeros_like(a)[1:].inc(a[:-1] * a[1:]),
    lambda a, b, at: pt.cos(a)[:-2].inc(a[2:]),
    lambda a, b, at: a - a[-1],
    lambda a, b, at: a[at],
    lambda a, b, at: pt.zeros_like(a)[at].inc(pt.sin(a)),
    lambda a, b, at: pt.logsumexp(pt.stack([a, a * b, -a], axis=-1), axis=-1),
    lambda a, b, at: pt.special.softmax(pt.stack([a, a + b]), axis=0)[1],
    lambda a, b, at: pt.special.softmax(a, axis=0),
    lambda a, b, at: pt.concatenate(ofg.split(a, [a.shape[0] // 2, a.shape[0] - a.shape[0] // 2])[::-1]),
    lambda a, b, at: pt.tanh(a[:, None] - a[None, :7]).mean(1),
]
LAYOUTS = [
    lambda a: a,
    np.asfortranarray,
    lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    lambda a: np.flip(np.flip(a).copy()),
    lambda a: np.broadcast_to(a[..., :1], a.shape),
]
SHAPES = {
    1: [(0,), (1,), (7,), (64,), (519,), (4103,)],
    2: [(0, 3), (3, 0), (1, 1), (2, 5), (1100, 4), (3, 2100), (33, 100), (150, 70), (40, 16)],
    3: [(2, 0, 2), (2, 3, 4), (600, 2, 2), (5, 20, 37), (2, 2, 600), (17, 1, 13), (3, 200, 5)],
}


def check(seed):
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    def some_axes():
        return tuple(np.flatnonzero(rng.random(rank) < 0.5).tolist())

    rank, dtype = pick([1, 2, 2, 3]), pick(["float64", "float64", "float64", "float32"])
    patterns = [[False] * rank, *(rng.random((2, rank)) < 0.4)]
    inputs = [pt.tensor(dtype=dtype, shape=[1 if unit else None for unit in pattern]) for pattern in patterns]
    axis, at = int(rng.integers(rank)), pt.vector(dtype=pick(["int64", "int16"]))
    pool = [pt.tanh(inputs[0]) * inputs[1], *inputs]
    # An extreme's gradient jumps at ties, which the other precision would break differently.
    reductions = REDUCTIONS if dtype == "float64" else REDUCTIONS[:2]
    for kind in rng.random(6):
        a, b = pool[0], pick(pool)
        if kind < 0.25:
            reduce = pick(reductions)
            terms = inputs[0] if reduce in (pt.max, pt.min) else a
            pool.append(pt.tanh(reduce(terms, some_axes(), keepdims=True) / 10))
            pool.insert(0, pick(BINARY)(a, pool[-1]))
        elif kind < 0.55:
            pool.insert(0, pick(MOVES)(a.swapaxes(0, axis), b.swapaxes(0, axis), at).swapaxes(0, axis))
        else:
            pool.insert(0, pick(UNARY)(a) if kind < 0.7 else pick(BINARY)(a, b))
    outputs = [pt.sin(pool[0]).sum(), pick(pool), pt.tanh(pool[1] + inputs[0]).sum(some_axes())]

    def compiled(outputs, mode):
        gradients = pytensor.grad(outputs[0], inputs, disconnected_inputs="ignore")
        return compile_graph([*inputs, at], [*outputs, *gradients], mode)

    ours, theirs = compiled(ofg.OpFromGraph([*inputs, at], outputs)(*inputs, at), "NUMBA"), compiled(outputs, PLAIN)
    assert loops_of(ours)
    layouts = [pick(LAYOUTS) for _ in inputs]  # Numba compiles anew for each mix, so a graph keeps one
    for shape in SHAPES[rank]:
        arrays = [
            layout(rng.normal(size=np.where(pattern, 1, shape)).astype(dtype))
            for pattern, layout in zip(patterns, layouts, strict=True)
        ]
        arrays.append(rng.integers(-shape[axis], max(shape[axis], 1), shape[axis]).astype(at.dtype))
        for array in arrays:
            array.flags.writeable = False
        try:
            with np.errstate(all="ignore"):
                expected = theirs(*arrays)
        except (ValueError, IndexError):  # the last or the largest of nothing
            assert 0 in shape
            continue
        tolerance = 1e-10 if dtype == "float64" else 1e-3
        for got, wanted in zip(ours(*arrays), expected, strict=True):
            scale = np.abs(np.nan_to_num(wanted)).max(initial=1)
            assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * scale, err_msg=f"{seed=} {shape=}")
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            assert not any(np.shares_memory(got, array) for array in arrays)


if __name__ == "__main__":
    pytensor.config.cxx = ""  # stock's C code for a maximum over no axis is broken
    for seed in range(*map(int, sys.argv[1:])):
        check(seed)
