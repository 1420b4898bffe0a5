"""Seconds from a large graph to its first gradient on Numba, from an empty cache: `python -m benchmarks.compiling`."""

import os
import sys
import tempfile
import time
from multiprocessing import get_context

import numpy as np

from benchmarks.results import two_digits

LIMIT = 120  # seconds, after which a contender is stopped


def fixed_terms(pt, x, n):
    rng = np.random.default_rng(0)
    return pt.add(*(pt.softplus(x[i % 10] * rng.normal(size=5) + x[(7 * i + 1) % 10]).sum() for i in range(n)))


def terms_of_any_length(pt, x, n):
    return pt.add(*(pt.softplus(x * weight + i / n).sum() for i, weight in enumerate(np.linspace(-1, 1, n))))


def chain(pt, x, n):
    for _ in range(n):
        x = pt.tanh(x) * 0.9 + pt.sin(x) * 0.1
    return x.sum()


CASES = {
    "A sum of terms of 5 elements": (fixed_terms, 200, 1000),
    "A sum of terms of any length": (terms_of_any_length, 200, 1000),
    "A chain of steps": (chain, 100, 500),
}


def first_gradient(build, n, is_ours, connection):
    with tempfile.TemporaryDirectory() as cache:
        os.environ["PYTENSOR_FLAGS"] = f"base_compiledir={cache},on_opt_error=raise"
        import pytensor
        import pytensor.tensor as pt

        import ofg
        from benchmarks.timing import warm_up

        warm_up()
        sys.setrecursionlimit(100_000)  # PyTensor's gradient recurses along a chain
        value = build(pt, x := pt.dvector(), n)
        outputs, start = [value, pytensor.grad(value, x)], time.perf_counter()
        with ofg.enable() if is_ours else ofg.disable():
            results = pytensor.function([x], outputs, mode="NUMBA")(np.linspace(-1, 1, 10))
        connection.send((time.perf_counter() - start, np.hstack(results)))


def measure(build, n, is_ours):
    context = get_context("fork")
    here, there = context.Pipe()
    process = context.Process(target=first_gradient, args=(build, n, is_ours, there))
    process.start()
    there.close()
    outcome = here.recv() if here.poll(LIMIT) else (None, None)
    process.join(5 * (outcome[0] is not None))
    process.kill()
    return outcome


def main():
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print("| Graph | Size | ofg | Stock |\n|---|---|---|---|")
    for name, (build, *sizes) in CASES.items():
        for n in sizes:
            # Stock is timed on the smaller graph only, as it takes many minutes over the larger.
            (ours, got), (stock, wanted) = (
                measure(build, n, True),
                measure(build, n, False) if n == sizes[0] else (0, None),
            )
            if wanted is not None:
                np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-12)
            cells = (
                f"over {LIMIT}" if seconds is None else two_digits(seconds) if seconds else ""
                for seconds in (ours, stock)
            )
            print(f"| {name} | {n:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
