"""Time contenders side by side, after checking that they agree."""

import time
import timeit

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.testing import assert_allclose

import ofg


def seconds(action):
    """What `action` returns, and how long it took."""
    start = time.perf_counter()
    result = action()
    return result, time.perf_counter() - start


def race(calls, unchecked=None, rounds=15, rtol=1e-9, atol=0):
    """The best time of each call, and of any `unchecked` yardsticks, interleaved so that drift hits all alike."""
    expected, *others = (call() for call in calls.values())
    for results in others:
        for got, wanted in zip(results, expected, strict=True):
            assert_allclose(np.asarray(got), wanted, rtol=rtol, atol=atol)
    calls = calls | (unchecked or {})
    for call in calls.values():
        call()
    counts = {name: max(1, int(0.02 / seconds(call)[1])) for name, call in calls.items()}
    times = [{name: timeit.timeit(calls[name], number=n) / n for name, n in counts.items()} for _ in range(rounds)]
    return {name: min(trial[name] for trial in times) for name in calls}


def warm_up():
    """Pay the one-off imports, so that they are charged to nobody's first call."""
    x = pt.dvector()
    for function in (pt.cos, ofg.op(lambda x: pt.tanh(x))):
        pytensor.function([x], function(x).prod(), mode="NUMBA")(np.ones(2))


def duration(value):
    scale, unit = next(pair for pair in ((1, "s"), (1e-3, "ms"), (1e-6, "us"), (0, "")) if value >= pair[0])
    return f"{value / scale:.3g} {unit}"


def print_row(*cells, header=False):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if header:
        print("|" + "---|" * len(cells))
