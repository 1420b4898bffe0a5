"""Refit the loop compiler's `Tuning` for this processor: `python -m benchmarks.tuning [FIELD ...]`.

Each field in turn is halved and doubled. A change stays if the work that it affects gets faster in the geometric mean,
and none of it gets much slower. The result is printed, to be put into `backends/loops/ir/tuning.py`.
"""

import argparse
import os
import timeit
from dataclasses import asdict, replace
from functools import cache, partial
from statistics import geometric_mean

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.testing import assert_allclose

import ofg
from benchmarks.formulas import FEATURES, FORMULAS, normal, on_rows
from benchmarks.libraries import OFG
from ofg.backends.loops.codegen.kernel import emit_kernel
from ofg.backends.loops.fusion.region import Region
from ofg.backends.loops.ir.tuning import TUNINGS, Tuning
from ofg.backends.loops.simd.target import host_target

MIN_GAIN, MAX_LOSS = 1.05, 0.85
ROUNDS, ROUND_SECONDS = 10, 0.004
ROWS = 20_000
CASES = FEATURES | FORMULAS | {f"rows of {width}": on_rows("logsumexp", width) for width in (12, 24, 48)}


def formula(name):
    """Work is a function that gives a value, its parameters, its other inputs, and sets of arrays for both."""

    def work():
        case = CASES[name]
        arrays = [case.make(n) for n in (case.usual // 300, case.usual, case.usual * 10)]
        inputs = [pt.tensor(dtype=array.dtype, shape=(None,) * array.ndim) for array in arrays[0]]
        return case.formula(OFG, *inputs), inputs[: case.n_parameters], inputs[case.n_parameters :], arrays

    return work


def on_arrays(build, *shapes):
    """`build` takes inputs of these static shapes, and is differentiated in the first."""

    def work():
        first, *rest = (pt.tensor(shape=shape) for shape in shapes)
        return build(first, *rest), [first], rest, [[normal(*shape) for shape in shapes]]

    return work


def regression(width, n_classes, is_constant):
    def build(slopes, X=None):
        scores = (normal(ROWS, width) if is_constant else X) @ slopes
        return (ofg.logsumexp(scores, 1) if n_classes > 1 else pt.softplus(scores)).sum()

    slopes = (width, n_classes) if n_classes > 1 else (width,)
    return on_arrays(build, slopes, *[(ROWS, width)] * (not is_constant))


def regression_on_squares(width):
    return on_arrays(lambda slopes: ((normal(ROWS) - normal(ROWS, width) @ slopes) ** 2).sum(), (width,))


def mixture(n_components, rows=ROWS):
    return on_arrays(lambda mu, y: ofg.logsumexp(-((y[:, None] - mu) ** 2), 1).sum(), (n_components,), (rows,))


def row_sums(width, rows=ROWS):
    return on_arrays(lambda x: pt.log(pt.exp(x).sum(1)).sum(), (rows, width))


def many_operands(n):
    return on_arrays(lambda x: pt.tanh(sum(x[k::n] ** 2 for k in range(n))).sum(), (n * 4096,))


def factorization(n):
    return on_arrays(lambda x: pt.linalg.cholesky(x @ x.T + np.eye(n)).sum(), (n, n))


ELEMENTWISE = [*map(formula, ["`logaddexp`", "`piecewise`", "`jvp`", "GELU", "The demo's likelihood"])]
ELEMENTWISE += map(formula, ["Student-t likelihood", "Grouped Poisson"])
BY_ROWS = [*map(formula, ["`softmax`, rows of 128", "`softmax`, rows of 4", "`softmax`, axis 0", "`softmax`, float32"])]
BY_ROWS += map(formula, ["`op`: layer norm", "Mixture of 5", "Max pooling", "Stencil", "Laplacian"])
BY_ROWS += map(formula, ["rows of 12", "rows of 24", "rows of 48"])
MIXTURES = [mixture(n) for n in (3, 6, 12, 24)]
SMALL = [row_sums(width, 24) for width in (4, 8, 48)]
PRODUCTS = [(2, 2), (4, 4), (8, 4), (8, 6), (12, 6)]
WORK = {
    "flat_registers": ELEMENTWISE + MIXTURES,
    "registers": BY_ROWS,
    "short_body_registers": ELEMENTWISE + BY_ROWS,
    "many_totals_registers": [regression_on_squares(width) for width in (2, 6)],
    "short_body": ELEMENTWISE + BY_ROWS,
    "max_segment": BY_ROWS,
    "max_flat_segment": ELEMENTWISE,
    "buffered": [many_operands(n) for n in (24, 48)],
    **dict.fromkeys(["tile_size", "long_axis", "min_block", "tall_tile", "min_tall_block", "pack_unroll"], BY_ROWS),
    **dict.fromkeys(["max_recomputed_ops", "max_recomputed_loads"], BY_ROWS),
    **dict.fromkeys(["unrolled_size", "unrolled_ops", "short_row", "few_rows"], SMALL),
    "small_triangle": [factorization(n) for n in (32, 72)],
    "min_rows": [mixture(3, rows) for rows in (24, 48)],
    "wide_columns": [row_sums(width) for width in (4, 6, 8, 12)],
    **dict.fromkeys(["max_columns", "max_unrolled_ops", "function_ops"], MIXTURES),
    "vector_products": [regression(width, 1, is_constant=False) for width in (2, 4)],
    "constant_vector_products": [regression(width, 1, is_constant=True) for width in (6, 12, 16)],
    "max_shared_vectors": [regression(24, n_classes, is_constant=False) for n_classes in (4, 6, 10)],
    "matrix_products": [regression(*sizes, is_constant=False) for sizes in PRODUCTS],
    "constant_matrix_products": [regression(*sizes, is_constant=True) for sizes in PRODUCTS],
}


@cache
def graph_of(work):
    value, parameters, others, argument_sets = work()
    seeds = [value.type()] * (value.ndim > 0)
    gradients = pytensor.grad(None, parameters, known_grads={value: seeds[0] if seeds else pt.ones_like(value)})
    shape = pytensor.function(parameters + others, value.shape, mode="FAST_COMPILE", on_unused_input="ignore")
    with_seeds = [[*arrays, *(normal(*shape(*arrays), dtype=value.dtype) for _ in seeds)] for arrays in argument_sets]
    return parameters + others + seeds, [value, *gradients], with_seeds


@cache
def compiled(work, tuning):
    """The calls to time, and the code that they run."""
    target, (inputs, outputs, argument_sets) = host_target(), graph_of(work)
    TUNINGS[target.register_bytes] = tuning
    with ofg.enable():
        function = pytensor.function(inputs, outputs, mode="NUMBA", trust_input=True)
    ops = (node.op for node in function.maker.fgraph.toposort())
    code = [str(emit_kernel(op.plan(tuning), "kernel", target) if isinstance(op, Region) else op) for op in ops]
    return [partial(function, *arguments) for arguments in argument_sets], code


def speedup(old, new):
    for got, wanted in zip(new(), old(), strict=True):
        assert_allclose(got, wanted, rtol=0, atol=np.abs(wanted).max() * (1e-4 if got.dtype == "float32" else 1e-9))
    number = int(ROUND_SECONDS / timeit.timeit(old, number=1)) + 1
    rounds = [[timeit.timeit(call, number=number) for call in (old, new)] for _ in range(ROUNDS)]
    return np.divide(*np.min(rounds, axis=0))


def speedups(works, old, new):
    """For each size of each piece of work whose code changes."""
    pairs = [(compiled(work, old), compiled(work, new)) for work in works]
    changed = [(before, after) for (before, old_code), (after, new_code) in pairs if old_code != new_code]
    return [speedup(*calls) for before, after in changed for calls in zip(before, after, strict=True)]


def refit(tuning, field):
    for step in (lambda value: 2 * value or 4, lambda value: value // 2):
        start = tuning
        while (value := step(getattr(tuning, field))) and is_valid(candidate := replace(tuning, **{field: value})):
            ratios = speedups(WORK[field], tuning, candidate)
            found = f"{geometric_mean(ratios):.2f}x, from {min(ratios):.2f} to {max(ratios):.2f}" if ratios else "same"
            print(f"{field}: {getattr(tuning, field)} -> {value}: {found}", flush=True)
            if not ratios or geometric_mean(ratios) < MIN_GAIN or min(ratios) < MAX_LOSS:
                break
            tuning = candidate
        if tuning != start:
            break
    return tuning


def is_valid(tuning):
    counts = tuning.registers, tuning.flat_registers, tuning.short_body_registers, tuning.many_totals_registers
    widest = max(counts) * host_target().register_bytes
    return (
        widest <= 256
        and min(tuning.max_segment, tuning.max_flat_segment) >= 64
        and tuning.min_rows > tuning.max_columns
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("fields", nargs="*", choices=list(WORK), metavar="FIELD", help="by default, all of them")
    fields, tuning = parser.parse_args().fields or WORK, host_target().tuning
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for field in fields:
        tuning = refit(tuning, field)
    changes = (f"{field}={value}" for field, value in asdict(tuning).items() if value != getattr(Tuning, field))
    print(f"{host_target().register_bytes}: Tuning({', '.join(changes)})")


if __name__ == "__main__":
    main()
