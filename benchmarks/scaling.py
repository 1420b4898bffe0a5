"""Time to build and differentiate a graph, plus time to compile and first call it, as graphs grow.

But for the last row, functions use PyTensor's Python linker, so that no machine-code compiler hides the rest.
"""

import gc
from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.testing import assert_allclose
from pytensor.compile.builders import OpFromGraph as StockOpFromGraph

import ofg
from benchmarks.timing import duration, print_row, seconds, warm_up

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


def build_and_run(case, wrap, size, mode):
    gc.collect()
    (inputs, outputs), building = seconds(partial(case, wrap, size))
    results, compiling = seconds(lambda: pytensor.function(inputs, outputs, mode=mode)(*[POINT] * len(inputs)))
    return results, (building, compiling)


def report(label, case, size, mode, skipped=(), repeats=1):
    cells, expected = dict.fromkeys(WRAPPERS, "not run"), None
    for name in (name for name in WRAPPERS if name not in skipped):
        try:
            trials = [build_and_run(case, WRAPPERS[name], size, mode) for _ in range(repeats)]
        except RecursionError:
            cells[name] = "RecursionError"
            continue
        expected = expected or trials[0][0]
        for got, wanted in zip(trials[0][0], expected, strict=True):
            assert_allclose(got, wanted)
        cells[name] = " + ".join(map(duration, min((times for _, times in trials), key=sum)))
    print_row(label, f"{size:,}", *cells.values())


@pytensor.config.change_flags(cxx="", numba__cache=False)
def main():
    python = pytensor.Mode("py", "fast_run")
    warm_up()
    for wrap in WRAPPERS.values():
        build_and_run(chain, wrap, 2, python)
    print_row("Graph", "Size", *WRAPPERS, header=True)
    # What is skipped would take a minute or more.
    for depth in (12, 25, 50):
        report("Nested", nesting, depth, python, skipped=["Stock op"] * (depth > 25))
    for size in (250, 1000):
        report("Wide", width, size, python, skipped=["Stock op"] * (size > 250))
    report("Wide, a gradient per output", gradient_per_output, 200, python, skipped=["Stock op"])
    report("Chain", chain, 100, python, repeats=3)
    report("Chain", chain, 1000, python)
    report("Chain, on Numba", chain, 100, "NUMBA", skipped=["Inline graph"])
