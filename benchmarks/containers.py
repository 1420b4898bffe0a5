"""Each model with its data in `pm.Data`, against the same with constants: `python -m benchmarks.containers`."""

import sys
from functools import partial
from statistics import geometric_mean

from benchmarks.setting import empty_caches


def main(interfaces):
    import ofg
    from benchmarks import censored, held_out_models, models, survival, timing

    def start(gradient, which, both):
        return gradient(both[which], ofg.enable)

    cases = {name: define for name, define in models.CASES.items() if "containers" not in name}
    cases |= {name: survival.CASES[name] for name in ("Censored Weibull", "Censored Normal", "Late entry")}
    cases |= {"Normal experts": partial(censored.experts, censored.ours)} | held_out_models.CASES
    models.warm_up()
    for through in interfaces:
        ratios = {}
        for name, define in cases.items():
            define = partial(define, 300 if name == "Gaussian process" else 30_000)
            both = {"usual": [models.prepared(define, in_containers) for in_containers in (False, True)]}
            starts = {i: partial(start, models.THROUGH[through], i) for i in (0, 1)}
            constants, containers = (own.seconds["usual"] for own in timing.race(starts, both).values())
            ratios[name] = constants / containers
            print(f"{through}: {ratios[name]:.2f}x {name}", flush=True)
        print(f"{through}: {geometric_mean(ratios.values()):.2f}x in the geometric mean of {len(ratios)}")


if __name__ == "__main__":
    with empty_caches():
        main(sys.argv[1:] or ["PyMC", "nutpie"])
