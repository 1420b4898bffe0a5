"""Time to build, differentiate and compile, as graphs grow.

Functions are linked with PyTensor's Python linker, so that no machine-code compiler hides the graph work.
"""

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.testing import assert_allclose
from pytensor.compile.builders import OpFromGraph as StockOpFromGraph

import ofg
from benchmarks.timing import duration, print_row, seconds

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
    "ofg, inline=False": wrapper(ofg.OpFromGraph, inline=False),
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


def build_and_run(case, wrap, size):
    inputs, outputs = case(wrap, size)
    return pytensor.function(inputs, outputs, mode=pytensor.Mode("py", "fast_run"))(*[POINT] * len(inputs))


# case: (its sizes, the largest that stock's op is given, as it needs minutes beyond that)
CASES = {
    nesting: ((12, 25, 50), 25),
    width: ((250, 500, 1000), 1000),
    chain: ((100, 250, 500, 1000), 1000),
    gradient_per_output: ((200,), 200),
}


@pytensor.config.change_flags(cxx="")
def main():
    for wrap in WRAPPERS.values():
        build_and_run(chain, wrap, 2)
    print_row("Graph", "Size", *WRAPPERS, header=True)
    for case, (sizes, stock_limit) in CASES.items():
        for size in sizes:
            cells, expected = [], None
            for name, wrap in WRAPPERS.items():
                if name == "Stock op" and size > stock_limit:
                    cells.append("not run")
                    continue
                try:
                    results, elapsed = seconds(lambda: build_and_run(case, wrap, size))  # noqa: B023
                except RecursionError:
                    cells.append("RecursionError")
                    continue
                expected = expected or results
                for got, wanted in zip(results, expected, strict=True):
                    assert_allclose(got, wanted)
                cells.append(duration(elapsed))
            print_row(case.__name__.replace("_", " "), size, *cells)
