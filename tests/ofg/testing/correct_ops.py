"""Stock ops whose derivatives are right, each with a way to draw a point.

As a program, this checks them all over a range of seeds: `python -m tests.ofg.testing.correct_ops 0 20`.
"""

import itertools
import sys

import numpy as np
import pytensor
import pytensor.tensor as pt

from ofg.testing import check_op


def normal(*shape, scale=1.0, shift=0.0):
    return lambda rng: shift + scale * rng.normal(size=shape)


def uniform(low, high, *shape):
    return lambda rng: rng.uniform(low, high, shape)


def magnitudes(low, high, *shape):
    return lambda rng: 10 ** rng.uniform(low, high, shape)


def fixed(value):
    return lambda rng: np.array(value)


def dominant(rng):
    return rng.normal(size=(3, 3)) + 5 * np.eye(3)


def graded(rng):
    return dominant(rng) * np.outer([1e-4, 1, 1e4], [1e3, 1, 1e-2])


def gram(a):
    return a @ a.T + pt.eye(3)


def single(draw):
    return lambda rng: draw(rng).astype("float32")


def power_series(x):
    return pytensor.scan(
        lambda state, x: pt.sin(state) * x, outputs_info=x, non_sequences=x, n_steps=3, return_updates=False
    )


vector, matrix, positive, unit = normal(4), normal(3, 4), uniform(0.2, 4, 4), uniform(0.05, 0.95, 4)
ANY_REAL = "exp expm1 sin cos tan sinh cosh tanh arctan arcsinh sigmoid softplus erf erfc erfcx abs square neg exp2"
CORRECT = {
    **{name: (getattr(pt, name), vector) for name in ANY_REAL.split()},
    **{
        name: (getattr(pt, name), positive)
        for name in ["log", "log1p", "log2", "log10", "sqrt", "reciprocal", "gammaln", "psi", "gamma"]
    },
    **{name: (getattr(pt, name), unit) for name in ["arcsin", "arccos", "arctanh", "erfinv"]},
    **{
        name: (getattr(pt, name), vector, vector)
        for name in ["add", "sub", "mul", "maximum", "minimum", "arctan2", "outer"]
    },
    "true_div": (pt.true_div, vector, positive),
    "pow": (pt.pow, positive, vector),
    "broadcast": (lambda a, b: pt.sin(a * b), normal(3, 1), normal(4)),
    "switch": (lambda c, a, b: pt.switch(c, a * b, pt.exp(b)), fixed([True, False, True, False]), vector, vector),
    "masked log": (lambda x: pt.switch(x > 0, pt.log(x), 0), vector),
    "clip": (lambda x: pt.clip(x, -0.5, 0.5) ** 2, vector),
    "floor": (lambda x: pt.floor(x) * x, normal(4, scale=3)),
    "integer power": (lambda x, n: x**n, positive, fixed([0, 1, 2, 3])),
    **{
        name: (lambda x, name=name: getattr(pt, name)(x, axis=1), matrix)
        for name in ["sum", "mean", "max", "min", "var", "std"]
    },
    **{name: (lambda x, name=name: getattr(pt, name)(x, axis=1), matrix) for name in ["cumsum", "cumprod", "sort"]},
    "logsumexp": (lambda x: pt.logsumexp(x, axis=0), matrix),
    "logaddexp": (pt.logaddexp, vector, vector),
    "softmax": (lambda x: pt.special.softmax(x, axis=1), matrix),
    "log_softmax": (lambda x: pt.special.log_softmax(x, axis=1), matrix),
    "softmax total": (lambda x: pt.special.softmax(x).sum(), vector),
    "value and position": (lambda x: (x.max(), x.argmax(), x * x), vector),
    "slice": (lambda x: x[1:, ::-2] ** 2, matrix),
    "gather": (lambda x, i: x[i] ** 2, vector, fixed([3, 0, 3])),
    "scatter-add": (lambda x, y: x[[0, 0, 2]].inc(y * y), vector, normal(3)),
    "set": (lambda x, y: x[1:3].set(y) ** 2, vector, normal(2)),
    "concatenate": (lambda a, b: pt.concatenate([a, b * b]), vector, normal(2)),
    "split": (lambda x: pt.split(x * x, [1, 3], n_splits=2), vector),
    "reshape": (lambda x: x.T.reshape((2, 6)) ** 3, matrix),
    "repeat": (lambda x: pt.repeat(x, 2) ** 2, vector),
    "diagonal": (lambda x: pt.diagonal(x) ** 2, matrix),
    "scan": (power_series, normal(2)),
    "matmul": (pt.matmul, matrix, normal(4, 2)),
    "batched matmul": (pt.matmul, normal(2, 2, 3), normal(3, 2)),
    "einsum": (lambda a, b: pt.einsum("ij,j->i", a, b), matrix, vector),
    "inverse": (pt.linalg.inv, dominant),
    "determinant": (pt.linalg.det, dominant),
    "log determinant": (lambda a: pt.linalg.slogdet(a)[1], dominant),
    "solve": (pt.linalg.solve, dominant, normal(3)),
    "triangular solve": (lambda a, b: pt.linalg.solve_triangular(a, b, lower=True), dominant, normal(3)),
    "cholesky": (lambda a: pt.linalg.cholesky(gram(a)), normal(3, 3)),
    "trace": (lambda a: pt.trace(a @ a), normal(3, 3)),
    "norm": (pt.linalg.norm, matrix),
    "kron": (pt.linalg.kron, normal(2, 2), normal(2, 2)),
    "log, over 24 decades": (pt.log, magnitudes(-12, 12, 6)),
    "sqrt, near 1e-100": (pt.sqrt, magnitudes(-101, -99, 4)),
    "exp, near 1e-9": (pt.exp, normal(4, scale=1e-9)),
    "exp, near 300": (pt.exp, normal(4, shift=300, scale=30)),
    "sin, near 1e6": (pt.sin, normal(4, scale=1e6)),
    "tanh, saturated": (pt.tanh, normal(4, scale=15)),
    "sigmoid, steep": (lambda x: pt.sigmoid(1e5 * x), normal(4, scale=1e-5)),
    "abs, near its kink": (lambda x: abs(x) * x, normal(4, scale=1e-6)),
    "product, of 1e8 and 1e-8": (pt.mul, normal(4, scale=1e8), normal(4, scale=1e-8)),
    "variance, far from zero": (pt.var, normal(5, shift=1e4)),
    "softmax, large": (pt.special.softmax, normal(4, shift=1e3, scale=10)),
    "solve, graded": (pt.linalg.solve, graded, normal(3)),
    "large input": (lambda x: pt.tanh(x).cumsum(axis=0) * x.mean(), normal(40, 30)),
    "empty input": (lambda x, y: pt.exp(x).sum() * y, normal(0), normal()),
    "float32 exp": (pt.exp, single(vector)),
    "float32 matmul": (pt.matmul, single(matrix), single(normal(4, 2))),
    "float32 solve": (pt.linalg.solve, single(dominant), single(normal(3))),
}


def check(name, seed):
    function, *draws = CORRECT[name]
    rng = np.random.default_rng(seed)
    return check_op(function, *(draw(rng) for draw in draws), seed=seed)


if __name__ == "__main__":
    alarms, seeds = 0, range(int(sys.argv[1]), int(sys.argv[2]))
    for seed, name in itertools.product(seeds, CORRECT):
        try:
            check(name, seed)
        except AssertionError as failure:
            alarms += 1
            print(f"{name}: {failure}", flush=True)
    print(f"{len(seeds) * len(CORRECT) - alarms} passed, {alarms} failed")
    sys.exit(bool(alarms))
