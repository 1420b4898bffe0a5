"""The parts of a random graph that have no gradient: updates, odd writes, users' scalar ops and batched bodies.

Each takes a `Draw`, and gives a result for ofg to compute, and the same result in a form that stock computes rightly.
"""

from dataclasses import dataclass, field

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph import vectorize_graph
from pytensor.tensor.elemwise import Elemwise

import ofg
from tests.backends.loops.user_ops import ComparedShift, HalfLog, JittedShift, NotAPower


@dataclass
class Draw:
    """`a` is computed, and `given` is an input of its shape. `state` is shared, and also has that shape.

    `short` is an input with one row fewer than those, or with one row. `at` has an index for each row.
    """

    rng: np.random.Generator
    a: pt.TensorVariable
    given: pt.TensorVariable
    short: pt.TensorVariable
    at: pt.TensorVariable
    state: pt.TensorVariable
    updates: list = field(default_factory=list)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def write(self, part, value):
        return self.pick([part.set, part.inc])(value)


def update(draw):
    state, given, a = draw.state, draw.given, draw.a
    formulas = [
        lambda: draw.write(state[1:], given[:-1] * 2),
        lambda: draw.write(state[::-1], given + 1),
        lambda: draw.write(state[1:], pt.tanh(state[:-1]) * given[1:]),
        lambda: draw.write((state * 2)[:-1], given[1:] * a[1:]),
        lambda: state[::-1] + pt.zeros_like(a)[1:].inc(given[:-1]) + pt.zeros_like(a)[:-1].inc(given[1:]),
        lambda: state[draw.at].inc(given[::-1]),
        lambda: state - pt.tanh(given[::-1]).sum(0),
        lambda: state + a,
    ]
    draw.updates.append(draw.pick(formulas)())
    return [pt.exp(-(given**2))] * 2


def run_time_broadcast(draw):
    short, zeros = draw.short, pt.zeros_like(draw.short)
    values = [
        lambda: pt.sin(short),
        lambda: short * 2,
        lambda: zeros[:1].inc(3),
        lambda: zeros[::2].inc(short[::2]) + zeros[-1:].inc(short[:1]),
        lambda: zeros.T[::-1].inc(short.T).T,
        lambda: pt.cos(pt.concatenate([short[:1], short])[1:]),
    ]
    base = draw.pick([pt.zeros_like(draw.a), pt.tanh(draw.a), draw.given])
    # Stock broadcasts a scattered value only where none of its own rewrites joins that value to the scatter.
    if base.ndim > 1 and draw.rng.random() < 0.3:
        return [base[draw.at[1:], :].inc(draw.pick([pt.sin(short), short]))] * 2
    return [draw.write(base[draw.pick([np.s_[1:], np.s_[:-1], np.s_[:0:-1]])], draw.pick(values)())] * 2


def discrete_write(draw):
    def discrete(array):
        dtype = draw.pick(["bool", "bool", "int8", "uint8", "int32", "int64"])
        return array > 0 if dtype == "bool" else ((array > -0.5) * 70 + (array > 0.5) * 50).astype(dtype)

    p, q = discrete(draw.given), discrete(draw.given[::-1])
    value = draw.pick([pt.add, pt.mul, pt.maximum, pt.minimum, pt.lt, lambda p, q: pt.sqr(p + q)])(p, q)
    dtype = draw.pick([value.dtype, value.dtype, "int64", "float64"])
    base = draw.pick([pt.zeros_like(value, dtype), (draw.given > 0.1).astype(dtype)])
    written = [
        lambda: draw.write(base[1:], value[:-1]),
        lambda: draw.write(base[::-1], value),
        lambda: draw.write(draw.write(base[::2], value[::2])[1:], value[1:]),
        lambda: base[draw.at].inc(value),
    ]
    return [draw.pick(written)()] * 2


def scalar_ops(draw):
    # Few distinct ops in one arrangement, so that graphs differ only in which of them each step calls.
    kind, value = draw.pick([ComparedShift, JittedShift, JittedShift]), pt.tanh(draw.given)
    for _ in range(3):
        value = Elemwise(kind(draw.pick([1, 10])))(value) * 2
    value = value.astype("float64")
    if draw.rng.random() < 0.3:
        value = value**1.7 + Elemwise(HalfLog())(value) + Elemwise(NotAPower())(value, -1.5)
    return [draw.pick([value, draw.write((draw.a * 2).astype("float64")[1:], value[1:])])] * 2


def batched_body(draw):
    """Each row has a length of its own, and the reference is a scan over the rows."""
    rows = draw.a if draw.a.ndim > 1 else pt.stack([draw.a, -draw.a, draw.given], 1)
    lengths = abs(draw.at.astype("int64")) % 5
    body = draw.pick(
        [
            lambda v, n: pt.tanh(v[:n]).sum(0),
            lambda v, n: pt.sin(pt.arange(n) * v.sum()).sum(),
            lambda v, n: pt.exp(-(v[v > n / 4 - 0.6] ** 2)).sum(),
            lambda v, n: pt.zeros_like(v)[n:].inc(pt.cos(v[n:])),
            lambda v, n: pt.special.softmax(pt.concatenate([v, pt.ones((1, *v.shape[1:]), v.dtype)]), axis=0) * n,
        ]
    )
    v, n = pt.tensor(dtype=rows.dtype, shape=(None,) * (rows.ndim - 1)), pt.lscalar()
    ours = vectorize_graph(ofg.OpFromGraph([v, n], [body(v, n)])(v, n), {v: rows, n: lengths})
    return ours, pytensor.map(body, [rows, lengths], return_updates=False)


EXTRAS = [update, run_time_broadcast, discrete_write, scalar_ops, batched_body]
