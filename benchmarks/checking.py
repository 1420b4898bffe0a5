"""Time for a default `check_op` of a small op."""

from functools import partial

import numpy as np
import pytensor.tensor as pt

import ofg
from benchmarks.timing import duration, print_row, seconds


def main():
    x, y = np.random.default_rng(0).normal(size=(2, 2, 3))
    cases = {
        "`pt.exp`": (pt.exp, x),
        "`pt.matmul`": (pt.matmul, x, y.T),
        "`ofg.softmax`": (ofg.softmax, x),
        "`ofg.logaddexp`": (ofg.logaddexp, x, y),
        "An op of two inputs and two outputs": (ofg.op(lambda a, b: (pt.sin(a) * b, pt.exp(a + b).sum())), x, y),
        "`pt.linalg.cholesky` of `a @ a.T`": (lambda a: pt.linalg.cholesky(a @ a.T), x),
    }
    print_row("Op, on 2 x 3 inputs", "Time", header=True)
    for name, arguments in cases.items():
        print_row(name, duration(seconds(partial(ofg.testing.check_op, *arguments))[1]))
