"""Time to build, differentiate, compile and first call a graph of many ops.

Functions use PyTensor's Python linker, so that no machine-code compiler hides the work on the graph.
"""

from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph as StockOpFromGraph

import ofg
from benchmarks.results import row
from benchmarks.timing import race

POINT = np.array([0.3, -0.8])


def wrapper(op_class, **options):
    def wrap(function, n_inputs=1):
        inputs = [pt.dvector() for _ in range(n_inputs)]
        outputs = function(*inputs)
        return op_class(inputs, outputs if isinstance(outputs, list) else [outputs], **options)

    return wrap


WRAPPERS = {
    "Inline graph": lambda function, n_inputs=1: function,
    "ofg": wrapper(ofg.OpFromGraph),
    "Stock op": wrapper(StockOpFromGraph),
}


def value_and_gradient(out, x):
    return [out.sum(), pytensor.grad(out.sum(), x)]


def nesting(wrap, depth):
    x, op = pt.dvector(), pt.tanh
    for _ in range(depth):
        op = wrap(lambda v, inner=op: pt.sin(inner(v)) + v)
    return [x], value_and_gradient(op(x), x)


def chain(wrap, length):
    x = out = pt.dvector()
    op = wrap(lambda v: pt.tanh(v) * 0.9 + pt.sin(v) * 0.1)
    for _ in range(length):
        out = op(out)
    return [x], value_and_gradient(out, x)


def wide_call(wrap, width):
    xs = [pt.dvector() for _ in range(width)]
    return xs, wrap(lambda *vs: [pt.sin(v) * v for v in vs], width)(*xs)


def width(wrap, n):
    xs, outputs = wide_call(wrap, n)
    return xs, [*outputs, *pytensor.grad(None, xs, known_grads=dict(zip(outputs, xs, strict=True)))]


def gradient_per_output(wrap, n):
    xs, outputs = wide_call(wrap, n)
    return xs, [pytensor.grad(out.sum(), x) for out, x in zip(outputs, xs, strict=True)]


# Stock's op takes minutes on larger graphs than these, and a longer inline chain exceeds Python's recursion limit.
CASES = {
    "Nested 3, 12 and 25 deep": (nesting, 3, 12, 25),
    "A chain of 3, 20 and 200 calls": (chain, 3, 20, 200),
    "3, 25 and 250 wide": (width, 3, 25, 250),
    "3, 10 and 100 wide, a gradient per output": (gradient_per_output, 3, 10, 100),
}


@pytensor.config.change_flags(cxx="")
def build_and_run(graph, wrap, size):
    inputs, outputs = graph(wrap, size)
    return pytensor.function(inputs, outputs, mode=pytensor.Mode("py", "fast_run"))(*[POINT] * len(inputs))


def warm_up():
    for wrap in WRAPPERS.values():
        build_and_run(chain, wrap, 2)


def measure(name):
    graph, *sizes = CASES[name]
    contenders = {key: partial(partial, build_and_run, graph, wrap) for key, wrap in WRAPPERS.items()}
    figures = race(contenders, dict(zip(["small", "usual", "large"], sizes, strict=True)))
    return [row(name, "Building", figures, "ofg", ["Inline graph", "Stock op"], "Stock op")]
