"""A whole `pm.sample` with its defaults, from an empty cache and in a new process: `python -m benchmarks.sampling`."""

import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

from numpy.testing import assert_array_less

from benchmarks.setting import empty_caches

NAMES = ["Linear", "Varying intercepts and slopes", "Negative binomial", "Ordinal", "Correlated effects"]


def sample(name, is_ours):
    """The seconds, and each parameter's posterior mean and standard deviation. Only importing PyMC is not counted."""
    with empty_caches(n_cores=2):
        import pymc as pm

        from benchmarks.ordinary_models import MODELS

        began = time.perf_counter()
        if is_ours:
            import ofg

            ofg.enable()
        with pm.Model() as model:
            next(define for define in MODELS if define.__name__ == name.lower().replace(" ", "_"))(1000)
            posterior = pm.sample(random_seed=0, quiet=True).posterior
        seconds = time.perf_counter() - began
    draws = [posterior[variable.name] for variable in model.free_RVs]
    return seconds, [(own.mean(("chain", "draw")).values, own.std(("chain", "draw")).values) for own in draws]


def main():
    for name in NAMES:
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as processes:
            (stock, expected), (ours, found) = processes.map(partial(sample, name), [False, True])
        for (mean, _), (wanted, deviation) in zip(found, expected, strict=True):
            assert_array_less(abs(mean - wanted), 0.3 * deviation)
        print(f"| {name} | {ours:.1f} | {stock:.1f} | {stock / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
