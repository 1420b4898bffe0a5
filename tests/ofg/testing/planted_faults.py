"""Ops with one fault each, and what `check_op` must say of it."""

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad, disconnected_type, grad_not_implemented
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

import ofg
from ofg.autodiff.links import is_disconnected


class Wave(Op):
    """sin(x) * y, correct unless one of its methods is replaced."""

    def make_node(self, x, y):
        return Apply(self, [x, y], [x.type()])

    def perform(self, node, inputs, storage):
        storage[0][0] = np.sin(inputs[0]) * inputs[1]

    def infer_shape(self, node, shapes):
        return shapes[:1]

    def slopes(self, x, y):
        return pt.cos(x) * y, pt.sin(x)

    def pullback(self, inputs, outputs, cotangents):
        return [slope * cotangents[0] for slope in self.slopes(*inputs)]

    def pushforward(self, inputs, outputs, tangents):
        return [sum(s * t for s, t in zip(self.slopes(*inputs), tangents, strict=True) if not is_disconnected(t))]


def wave(**methods):
    return type("Faulty", (Wave,), methods)()


def reverse(edit):
    """Edit the right cotangents of x and y, given also x, y and the output's cotangent."""
    return wave(pullback=lambda self, i, o, g: list(edit(*Wave.pullback(self, i, o, g), *i, g[0])))


def forward(edit):
    return wave(pushforward=lambda self, i, o, t: [edit(*Wave.pushforward(self, i, o, t), *i, *t)])


def running(perform):
    def method(self, node, inputs, storage):
        storage[0][0] = perform(*inputs)

    return wave(perform=method)


def ruled(function, **rules):
    op = ofg.op(function)
    for mode, rule in rules.items():
        getattr(op, mode)(rule)
    return op


class Cosine(Op):
    def __init__(self, reverse=-1, forward=-1):
        self.reverse, self.forward = reverse, forward

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, storage):
        storage[0][0] = np.cos(inputs[0])

    def pullback(self, inputs, outputs, cotangents):
        return [self.reverse * pt.sin(inputs[0]) * cotangents[0]]

    def pushforward(self, inputs, outputs, tangents):
        return [self.forward * pt.sin(inputs[0]) * tangents[0]]


class Pair(Op):
    """(2 x, x**2), whose pullback gives up when either cotangent is missing."""

    def make_node(self, x):
        return Apply(self, [x], [x.type(), x.type()])

    def perform(self, node, inputs, storage):
        storage[0][0], storage[1][0] = 2 * inputs[0], inputs[0] ** 2

    def pullback(self, inputs, outputs, cotangents):
        if any(map(is_disconnected, cotangents)):
            return [inputs[0].zeros_like()]
        return [2 * cotangents[0] + 2 * inputs[0] * cotangents[1]]


class Copy(Op):
    """The identity, which returns what `outputs` makes of its input."""

    def __init__(self, outputs):
        self.outputs = outputs

    def make_node(self, x):
        return Apply(self, [x], [x.type() for _ in self.outputs(np.ones(4))])

    def perform(self, node, inputs, storage):
        for cell, value in zip(storage, self.outputs(inputs[0]), strict=True):
            cell[0] = value

    def pullback(self, inputs, outputs, cotangents):
        return [sum(term for term in cotangents if not is_disconnected(term))]


def overwriting(x, y):
    result = np.sin(x) * y
    if y.flags.writeable:
        y[2] = 0
    return result


def needing_to_write(x, y):
    x *= 1
    return np.sin(x) * y


def ignoring_strides(x, y):
    return np.sin(x if x.flags.c_contiguous else x[::-1]) * y


def reusing(x, buffer=np.empty(4)):  # noqa: B008
    buffer[:] = x
    return [buffer]


def bad_element(x):
    return pt.ones_like(x)[617].set(1.0001)


rng = np.random.default_rng(5)
X, Y = rng.uniform(0.3, 1.2, (2, 4))
XY, SQUARE, LONG = (X, Y), rng.normal(size=(3, 3)), rng.uniform(0.3, 1.2, 1000)
FD = {"check": "finite_differences"}
REVERSE, FORWARD = FD | {"mode": "reverse", "order": 1}, FD | {"mode": "forward", "order": 1}

# name: (the op, its inputs, the start of each field of the failure)
FAULTS = {
    "relative error of 1e-5": (
        reverse(lambda a, b, *_: (a * (1 + 1e-5), b)),
        XY,
        REVERSE | {"looks_like": "a constant factor of 1.00001"},
    ),
    "factor of two": (
        reverse(lambda a, b, *_: (a, 2 * b)),
        XY,
        REVERSE | {"input": "1", "looks_like": "a constant factor of 2"},
    ),
    "sign": (reverse(lambda a, b, *_: (-a, b)), XY, REVERSE | {"input": "0", "looks_like": "a wrong sign"}),
    "zero": (reverse(lambda a, b, *_: (a, b.zeros_like())), XY, REVERSE | {"looks_like": "a missing term"}),
    "swapped inputs": (reverse(lambda a, b, *_: (b, a)), XY, REVERSE),
    "one element": (reverse(lambda a, b, *_: (a[2].set(0), b)), XY, REVERSE | {"element": "input [2]"}),
    "reversed order": (reverse(lambda a, b, *_: (a[::-1], b)), XY, REVERSE),
    "cotangent ignored": (reverse(lambda a, b, x, y, g: (a, pt.sin(x))), XY, REVERSE),
    "cotangent's sign lost": (reverse(lambda a, b, x, y, g: (a, pt.sin(x) * abs(g))), XY, {"order": 1}),
    "rounded to float32": (
        reverse(lambda a, b, *_: (a.astype("float32"), b)),
        XY,
        {"check": "structure", "actual": "float32"},
    ),
    "widens float32": (
        reverse(lambda a, b, *_: (a * np.float64(1), b)),
        XY,
        {"check": "structure", "actual": "float64"},
    ),
    "wrong length": (reverse(lambda a, b, *_: (a[1:], b)), XY, {"check": "structure", "actual": "(3,)"}),
    "not a number": (reverse(lambda a, b, x, *_: (a + pt.sqrt(-x), b)), XY, {"check": "structure", "actual": "nan"}),
    "too few terms": (wave(pullback=lambda self, i, o, g: [g[0]]), XY, {"check": "structure"}),
    "no derivative at all": (
        wave(pullback=lambda self, i, o, g: [grad_not_implemented(self, k, i[k]) for k in (0, 1)]),
        XY,
        {"check": "structure", "problem": "the derivative is null"},
    ),
    "forward: 1e-5": (forward(lambda t, *_: t * (1 + 1e-5)), XY, FORWARD),
    "forward: product rule": (forward(lambda t, x, y, tx, ty: pt.cos(x) * y * tx), XY, FORWARD | {"input": "1"}),
    "forward: needs every tangent": (
        forward(lambda t, x, y, tx, ty: pt.cos(x) * y * tx + pt.sin(x) * ty),
        XY,
        {"check": "left_out", "route": "R_op"},
    ),
    "forward: drops all with one": (
        forward(lambda t, x, y, *ts: disconnected_type() if any(map(is_disconnected, ts)) else t),
        XY,
        {"check": "left_out", "mode": "forward"},
    ),
    "forward: rule of an ofg op": (
        ruled(
            lambda x: x**3, pullback=lambda i, o, g: 3 * i[0] ** 2 * g[0], pushforward=lambda i, t: 2 * i[0] ** 2 * t[0]
        ),
        (X,),
        FORWARD,
    ),
    "reverse: needs every cotangent": (Pair(), (X,), {"check": "left_out", "mode": "reverse"}),
    "second order: stopped slope": (
        ruled(lambda x: pt.exp(x), pullback=lambda i, o, g: disconnected_grad(o[0]) * g[0]),
        (X,),
        FD | {"order": 2, "looks_like": "a missing term"},
    ),
    "second order: 1e-5": (
        wave(slopes=lambda _, x, y: (Cosine(reverse=-1.00001)(x) * y, pt.sin(x))),
        XY,
        FD | {"order": 2},
    ),
    "second order: forward only": (
        wave(slopes=lambda _, x, y: (Cosine(forward=1)(x) * y, pt.sin(x))),
        XY,
        FD | {"order": 2, "mode": "forward over reverse", "looks_like": "a wrong sign"},
    ),
    "transposed": (ruled(lambda a: a @ a, pullback=lambda i, o, g: g[0] @ i[0] + i[0] @ g[0]), (SQUARE,), REVERSE),
    "second output": (
        ruled(lambda x: (pt.sin(x), x * x), pullback=lambda i, o, g: pt.cos(i[0]) * g[0] + i[0] * g[1]),
        (X,),
        REVERSE | {"output": "1", "looks_like": "a constant factor of 0.5"},
    ),
    "repeated index": (
        ruled(lambda x, at: x[at], pullback=lambda i, o, g: [i[0].zeros_like()[i[1]].set(g[0]), disconnected_type()]),
        (X, [1, 3, 1]),
        REVERSE | {"element": "input [1]"},
    ),
    "mask ignored": (
        ruled(lambda x, keep: x * keep, pullback=lambda i, o, g: [g[0], disconnected_type()]),
        (X, [True, False, True, True]),
        REVERSE | {"looks_like": "a term that should not be there"},
    ),
    "one element of a thousand": (
        ruled(lambda x: pt.exp(x), pullback=lambda i, o, g: o[0] * g[0] * bad_element(i[0])),
        (LONG,),
        FD | {"element": "input [617]"},
    ),
    "1e-5 on a tiny input": (
        ruled(lambda x: pt.log(x), pullback=lambda i, o, g: g[0] / i[0] * (1 + 1e-5)),
        (X * 1e-9,),
        REVERSE,
    ),
    "one percent in float32": (reverse(lambda a, b, *_: (a * 1.01, b)), np.float32(XY), REVERSE),
    "false pattern": (
        wave(
            connection_pattern=lambda self, node: [[True], [False]],
            pullback=lambda self, i, o, g: [Wave.pullback(self, i, o, g)[0], disconnected_type()],
        ),
        XY,
        {"check": "pattern", "input": "1"},
    ),
    "kink": (lambda x: pt.maximum(x, 0), ([1.0, 0.0],), FD | {"looks_like": "a kink", "element": "input [1]"}),
    "infer_shape": (wave(infer_shape=lambda self, node, shapes: [(shapes[0][0] + 1,)]), XY, {"check": "infer_shape"}),
    "dtype of the value": (running(lambda x, y: np.float32(np.sin(x) * y)), XY, {"check": "structure", "output": "0"}),
    "writes to an input": (running(overwriting), XY, {"check": "memory", "input": "1"}),
    "fails on read-only inputs": (
        running(needing_to_write),
        XY,
        {"check": "memory", "problem": "running on read-only"},
    ),
    "ignores strides": (
        running(ignoring_strides),
        XY,
        {"check": "memory", "problem": "the result is different on strided"},
    ),
    "undeclared view": (Copy(lambda x: [x[:]]), (X,), {"check": "memory", "problem": "an output is a view"}),
    "outputs share a buffer": (Copy(lambda x: [x.copy()] * 2), (X,), {"check": "memory", "output": "1"}),
    "calls share a buffer": (
        Copy(reusing),
        (X,),
        {"check": "memory", "problem": "an output shares memory with an earlier"},
    ),
}
