"""What the tests for exact zeros cost, at the usual size: `python -m benchmarks.exact_zeros`."""

from functools import partial
from statistics import geometric_mean

from benchmarks.setting import empty_caches


def without_tests(start):
    """The same contender, whose terms are masked only by the branch that they come from."""
    from ofg.autodiff import exact_zeros

    def along(term, raw, slope, is_forward):
        return exact_zeros.Term(None, exact_zeros.either(term.pending, slope.untaken)).with_raw(raw)

    def patched(inputs):
        exact_zeros.along = along  # in the contender's own process
        return start(inputs)

    return patched


def cases():
    import ofg
    from benchmarks import contenders, held_out_loops, kernels, loops, models

    models.warm_up()
    for name, define in models.CASES.items():
        inputs = models.prepared(partial(define, 300 if name == "Gaussian process" else 30_000))
        yield name, partial(models.gradient, switch=ofg.enable), inputs
    for name, case in (loops.SCANS | held_out_loops.CASES | kernels.CASES).items():
        inputs = contenders.inputs_of(case) if name in kernels.CASES else case.inputs()
        yield name, contenders.in_pytensor(case, "NUMBA", is_ours=True), inputs["usual"]


def main():
    from benchmarks import timing

    ratios = {}
    for name, start, inputs in cases():
        figures = timing.race({"with": start, "without": without_tests(start)}, {"usual": inputs}, 1e-7)
        ratios[name] = figures["with"].seconds["usual"] / figures["without"].seconds["usual"]
    print(f"{geometric_mean(ratios.values()):.3f} times as long, in the geometric mean of {len(ratios)} cases")
    print(*(f"{ratio:.2f} {name}" for name, ratio in ratios.items() if ratio > 1.03), sep="\n")


if __name__ == "__main__":
    with empty_caches():
        main()
