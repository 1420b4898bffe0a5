"""Random graphs of scans, branches, checks, shape arithmetic and linear algebra, against the Python linker.

Kernels run with guard pages around their buffers. As a program, it checks a range of seeds.
"""

import sys
import warnings
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.conditional import ifelse
from pytensor.gradient import disconnected_grad
from pytensor.graph import vectorize_graph
from pytensor.raise_op import Assert
from pytensor.scan.utils import until

from ofg.backends.loops.ir.plan import walk
from tests.backends.loops.guard_pages import Interpreter, Pages, guarded
from tests.support import PLAIN, REWRITTEN, compile_enabled, compile_graph, loops_of

LAYOUTS = [np.asarray, np.asarray, np.asfortranarray, lambda a: np.flip(np.flip(a).copy())]
linalg = pt.linalg


@dataclass
class Values:
    """A vector of length k, a k x k matrix, a scalar and an integer that is not negative. All stay near 1."""

    rng: np.random.Generator
    v: pt.TensorVariable
    M: pt.TensorVariable
    s: pt.TensorVariable
    i: pt.TensorVariable
    depth: int = 0

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, p=0.5):
        return bool(self.rng.random() < p)

    @property
    def k(self):
        return self.v.shape[0]

    @property
    def dominant(self):
        """Well conditioned, and with pivots off its diagonal."""
        return (pt.tanh(self.M) / self.k.astype(self.M.dtype) + 2 * pt.eye(self.k, dtype=self.M.dtype))[::-1]

    @property
    def positive(self):
        return self.M @ self.M.T / self.k.astype(self.M.dtype) + pt.diag(1 + self.v**2)

    def changed(self, n_changes):
        values = self
        for _ in range(n_changes):
            family = values.pick([PLAIN_CHANGES, SHAPES, WRITES, LINEAR_ALGEBRA, *[CONTROL] * (values.depth < 2)])
            values = values.holding(values.pick(family)(values))
        return values

    def holding(self, new):
        if new.dtype.startswith("int"):
            return replace(self, i=abs(new).astype("int64"))
        name = "svM"[new.ndim]
        old = getattr(self, name)
        return replace(self, **{name: old.type.filter_variable(pt.sin(new).astype(old.dtype))})

    def inside(self, **changes):
        return replace(self, depth=self.depth + 1, **changes)


PLAIN_CHANGES = [
    lambda x: x.v * x.s + x.M[0],
    lambda x: x.M @ x.v,
    lambda x: x.v @ x.M + x.s,
    lambda x: x.M.T @ x.M[::-1] / x.k,
    lambda x: pt.outer(x.v, x.v[::-1]) + x.M,
    lambda x: x.v @ x.M[-1] + x.i,
    lambda x: pt.logsumexp(x.v[:, None] + x.M, axis=x.pick([0, 1])),
    lambda x: pt.special.softmax(x.M, axis=x.pick([0, 1])),
    lambda x: x.v.cumsum(),
    lambda x: (1 + x.v / 8).cumprod(),
    lambda x: x.pick([pt.cumsum, pt.cumprod])(x.M, axis=x.pick([0, 1])),
    lambda x: x.v + pt.polygamma(x.pick([1, 2, 3]), 2.5 + x.v),
    lambda x: pt.argmax(x.pick([x.v, x.M]) + 1e-2 * pt.arange(x.k) ** 0.5),
    lambda x: x.M[pt.argmin(x.M + 1e-2 * pt.arange(x.k) ** 0.5, axis=1), pt.arange(x.k)],
]
SHAPES = [
    lambda x: x.v + pt.arange(x.k) / 3,
    lambda x: x.v + pt.arange(2 * x.k + x.i, x.i, -2),
    lambda x: x.s + pt.arange(0.25, x.i % 3 + 1.1, 0.5).sum(),
    lambda x: x.M.ravel()[:: x.k] + x.v,
    lambda x: x.M.T.reshape((-1,))[::-1].reshape((x.k, -1)),
    lambda x: pt.concatenate([x.M, x.M * x.s], axis=1).reshape((x.k, 2, x.k)).sum(1),
    lambda x: pt.diagonal(x.M) + pt.diagonal(x.M, x.pick([-2, -1, 1])).sum(),
    lambda x: x.M + pt.diag(x.v) + pt.eye(x.k, x.k, x.i % 3 - 1),
    lambda x: x.pick([pt.tril, pt.triu])(x.M, x.pick([-1, 0, 1])),
    lambda x: x.v[: x.i % 4].sum() + x.v[x.i % x.k] + x.M[:: -1 - x.i % 2].sum() / x.k,
    lambda x: pt.roll(x.v, x.i % 3),
    lambda x: pt.stack([x.s, x.v[0], x.M[-1, 0]]).prod(),
    lambda x: x.i * 3 // 2 - x.k % 3,
    lambda x: pt.tile(x.v, 2)[x.i % x.k :][: x.k],
]
WRITES = [
    lambda x: x.v[x.i % x.k].set(x.s + x.v[0]),
    lambda x: x.M[x.i % x.k].inc(x.v)[:, -1].set(x.M[0]),
    lambda x: x.v[1:].set(x.v[:-1]),
    lambda x: (x.M * 2)[1:].inc(x.M[:-1])[::2, ::-1].set(x.s),
    lambda x: x.v[(pt.arange(x.k) * 2 + x.i) % x.k].inc(x.M[0]),
    lambda x: x.M[pt.arange(x.k)[::-1]].set(x.M.T),
    lambda x: x.M[pt.arange(x.k), pt.arange(x.k)].inc(x.v),
    lambda x: x.v[1:].inc(disconnected_grad(x.v[: pt.switch(x.i % 2, 1, x.k - 1)])),  # which may broadcast
]


def _right_side(x):
    return x.pick([x.v, x.M])


def _batched(x):
    matrices = pt.stack([x.positive, x.positive * 2 + pt.eye(x.k)])
    forms = [
        lambda: linalg.cholesky(matrices),
        lambda: matrices @ pt.stack([x.M, x.M.T]),
        lambda: linalg.solve(matrices, x.v, b_ndim=1),
        lambda: linalg.solve_triangular(matrices, pt.stack([x.M, -x.M]), lower=True),
        lambda: linalg.slogdet(matrices)[1],
    ]
    return x.pick(forms)().sum(0)


LINEAR_ALGEBRA = [
    lambda x: linalg.cholesky(x.positive, lower=x.chance()),
    lambda x: linalg.solve_triangular(x.dominant[::-1], _right_side(x), lower=x.chance(), unit_diagonal=x.chance(0.2)),
    lambda x: linalg.cho_solve((linalg.cholesky(x.positive, lower=(lower := x.chance())), lower), _right_side(x)),
    lambda x: linalg.solve(x.dominant, _right_side(x)),
    lambda x: linalg.solve(x.positive, _right_side(x), assume_a=x.pick(["pos", "sym"]), lower=x.chance()),
    lambda x: linalg.lu_solve(linalg.lu_factor(x.dominant), _right_side(x)),
    lambda x: linalg.inv(x.dominant),
    lambda x: linalg.det(x.dominant / 2),
    lambda x: linalg.slogdet(x.dominant)[1] / x.k,
    _batched,
]


def _branch(x):
    name, condition = x.pick("vMs"), x.pick([x.s > 0.013, x.i % 2, x.v.sum() < 0.107])
    first, second = (getattr(x.inside().changed(x.pick([0, 1, 2])), name) for _ in range(2))
    if x.chance(0.25):  # of different lengths
        return ifelse(x.i % 7 < x.k, x.v[x.i % x.k, None], pt.concatenate([x.v, x.M[0]])).sum()
    return ifelse(condition, first, -second)


def _scan(x, rows=None):
    """Over the rows of the matrix, unless it is given others."""
    rows, taps = x.M if rows is None else rows, x.pick([[-1], [-1], [-2, -1], [-3, -1], [-2]])
    stops, has_matrix, has_taps = x.chance(0.2), x.chance(0.4), x.chance(0.2)
    first = x.v if taps == [-1] else {"initial": pt.stack([x.v * (1 - n / 4) for n in range(-taps[0])]), "taps": taps}

    def step(*arguments):
        given, past = arguments[: 1 + has_taps], arguments[1 + has_taps :]
        s, i, *matrix = past[len(taps) :]
        inner = x.inside(v=past[0], s=s, i=i, M=matrix[0] if matrix else x.M)
        inner = inner.holding(past[len(taps) - 1] * 0.75 + sum(given) / 2).changed(x.pick([0, 1, 2]))
        new = [inner.v, x.pick([inner.s, pt.sin(inner.s + inner.v[0])]), inner.i % 5 + 1, *[inner.M] * has_matrix]
        extra = x.pick(
            [
                lambda: inner.v * inner.s,
                lambda: past[0],
                lambda: pt.tanh(x.M @ given[0]),
                lambda: s,
                lambda: pt.tile(inner.v, 2)[i % x.k :][: x.k],
            ]
        )()
        return ([*new, extra], until(inner.v[0] + inner.s > 0.637)) if stops else [*new, extra]

    *outputs, extra = pytensor.scan(
        step,
        [{"input": pt.concatenate([rows[:1], rows]), "taps": [-1, 0]} if has_taps else rows],
        [first, x.s, x.i, *[x.M] * has_matrix, None],
        go_backwards=x.chance(0.2),
        truncate_gradient=x.pick([-1, -1, -1, 2]) if taps == [-1] and not stops else -1,
        return_updates=False,
    )

    def summary(trace):
        part = x.pick([lambda: trace[-1:], lambda: trace[-1][None], lambda: trace[-3:], lambda: trace])()
        return (part * pt.shape_padright(pt.arange(1, part.shape[0] + 1), part.ndim - 1)).sum(0) / part.shape[0]

    kept = [trace for trace in [*outputs[1:], extra] if x.chance(0.4)]
    return summary(outputs[0]) + sum(s if (s := summary(trace)).ndim < 2 else s.mean(0) for trace in kept)


def _batch_of_scans(x):
    v = x.v.type()
    core = _scan(replace(x, v=v, depth=2))
    return vectorize_graph(core, {v: x.M}).T


CONTROL = [
    _branch,
    _branch,
    _scan,
    _batch_of_scans,
    lambda x: Assert("too large")(x.v, pt.all(abs(x.v) < x.pick([9, 9, 0.97]))),
    lambda x: x.v[Assert("too far")(x.i % 2, x.i % 2 < x.k)],
]


def check(seed):
    """One seed in four goes through Numba. Of the others, it gives the kinds of statement that were compiled."""
    rng = np.random.default_rng(seed)
    sizes = rng.choice([1, 2, 3, 4, 5, 8, 11, 19, 53], 2, p=[0.08, 0.12, 0.15, 0.15, 0.15, 0.1, 0.1, 0.1, 0.05])
    k, dtype = int(sizes[0]) if rng.random() < 0.4 else None, "float32" if rng.random() < 0.12 else "float64"
    inputs = [*(pt.tensor(dtype=dtype, shape=shape) for shape in [(k,), (k, k), (), (None, k)]), pt.lscalar()]
    x = Values(rng, *inputs[:3], inputs[4]).changed(rng.integers(3))
    if x.chance(0.6):
        x = x.holding(_scan(replace(x, depth=x.pick([0, 1, 1])), inputs[3]))
    x = x.changed(1)
    outputs = [x.v, x.M, x.s, x.i]
    if x.chance(0.4):
        cost = (x.v * x.M).sum() + x.s
        outputs += _gradients(cost, [variable for variable in inputs[:4] if x.chance(0.6)])

    theirs, at_end, uses_numba, points = compile_graph(inputs, outputs, PLAIN), x.chance(0.7), seed % 4 == 0, []
    for n, n_steps in zip([k or sizes[0], k or sizes[0], k or sizes[1]], rng.permutation([1, 2, 4, 7]), strict=False):
        arrays = [rng.uniform(-1, 1, shape).astype(dtype) for shape in [(n,), (n, n), (), (n_steps, n)]]
        arrays = [array if uses_numba or not array.ndim else x.pick(LAYOUTS)(array) for array in arrays]
        points.append([*arrays, np.array(rng.integers(9))])

    def compare(function):
        for arrays in points:
            given = list(map(Pages.copy, arrays))
            _compare(_outcome(function, given), _outcome(theirs, arrays), dtype, f"{seed=} {arrays[3].shape}")
            for array, copy in zip(given, arrays, strict=True):
                assert_array_equal(array, copy, err_msg=f"{seed=}")

    try:
        with guarded(at_end):
            compiled = compile_enabled(inputs, outputs, "NUMBA")
            compiled.trust_input = True
            compare(ours := compiled if uses_numba else Interpreter(compiled))
    except Exception as error:
        # A few graphs are broken by stock's own rewrites, which ofg runs too.
        try:
            compare(compile_graph(inputs, outputs, REWRITTEN))
        except Exception:
            return {"broken by stock"}
        raise error
    assert loops_of(compiled) or all(len(list(pytensor.graph.ancestors([o]))) < 4 for o in outputs), f"{seed=}"
    plans = [] if uses_numba else [plan for each in ours.launchers.values() for plan in each.variants.compiled.values()]
    return {getattr(statement, "routine", type(statement).__name__) for plan in plans for statement in walk(plan.body)}


def _gradients(cost, wrt):
    try:
        return pytensor.grad(cost, wrt, disconnected_inputs="ignore")
    except NotImplementedError, TypeError:  # stock has none for some ops, and for some scans over integers
        return []


def _outcome(function, arrays):
    try:
        with np.errstate(all="ignore"):
            return function(*arrays)
    except AssertionError as error:
        return error


def _compare(results, expected, dtype, label):
    if isinstance(expected, AssertionError):  # rewrites drop a check whose value is not needed
        return
    assert not isinstance(results, AssertionError), f"{label} {results}"
    tolerance = 1e-8 if dtype == "float64" else 5e-3
    for position, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"{label} {position=}"
        scale = np.abs(np.nan_to_num(wanted)).max(initial=1)
        assert_allclose(got, wanted, rtol=0, atol=tolerance * scale, err_msg=f"{label} {position=}")


if __name__ == "__main__":
    pytensor.config.cxx, pytensor.config.on_opt_error = "", "raise"
    warnings.simplefilter("ignore")
    kinds = Counter()
    for seed in range(*map(int, sys.argv[1:])):
        kinds.update(check(seed))
    print(dict(kinds))
