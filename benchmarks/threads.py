"""Two threads against one, on 1,000,000 rows: `python -m benchmarks.threads`."""

from functools import partial

from benchmarks.setting import empty_caches

NAMES = ["Linear", "Logistic", "Negative binomial", "Categorical", "Varying intercepts and slopes", "Item response"]
NAMES += ["Normal mixture", "Approximate Gaussian process", "Stochastic volatility"]


def main():
    import ofg
    from benchmarks import models, timing
    from benchmarks.results import duration

    models.warm_up()
    for name in NAMES:
        starts = {n: partial(models.gradient, switch=partial(ofg.enable, threads=n)) for n in (1, 2)}
        inputs = {"usual": models.prepared(partial(models.CASES[name], 1_000_000))}
        # Long rounds, as a sampler's are. After a pause, the system may wake a helper on its caller's core.
        figures = timing.race(starts, inputs, tolerance=0, round_seconds=0.25)
        one, two = (own.seconds["usual"] for own in figures.values())
        print(f"| {name} | {duration(one)} | {one / two:.2f}x |", flush=True)


if __name__ == "__main__":
    with empty_caches(n_cores=2):
        main()
