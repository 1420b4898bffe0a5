"""The frame: an array of 64-bit words, called cells, through which a kernel gets its arguments and gives its shapes."""

from itertools import accumulate

from ofg.backends.loops.ir.plan import Plan


class Frame:
    """The cell at which each part starts.

    An argument has its address, its shape and its strides. The kernel writes each result's shape after the
    cell for its address. An op without a vector form has the address of a function that computes it.
    """

    EXCEPTION = 0  # where such a function describes what it raised

    def __init__(self, plan: Plan) -> None:
        by_lane, n_arguments = plan.lane_calls, len(plan.arguments)
        sizes = [*(1 + 2 * rank for _, rank in plan.arguments), *(1 + len(result.shape) for result in plan.results)]
        *starts, end = accumulate(sizes, initial=1)
        self.arguments, self.results = starts[:n_arguments], starts[n_arguments:]
        self.lane_functions = {signature: end + position for position, signature in enumerate(by_lane)}
        self.size = end + len(by_lane)
