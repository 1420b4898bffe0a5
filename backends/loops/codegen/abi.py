"""The frame: an array of 64-bit words, called cells, through which a kernel takes arguments and gives results."""

from itertools import accumulate

from ofg.backends.loops.ir.plan import Plan

# Beside the frame, a kernel takes a table of constants: the pool of threads or 0, and then each array's address.
POOL, FIRST_CONSTANT = range(2)


class Frame:
    """The cell at which each part starts.

    An argument has its address, its shape and its strides. A result has those after a cell for what owns its memory.
    An op without a vector form has the address of a function that computes it.
    """

    EXCEPTION = 0  # where such a function describes what it raised
    ALLOCATE = 1  # a function of the address of an owner's cell and a number of bytes, which gives memory or 0
    COMPARED = 2  # and the next: the numbers of a check that has failed

    def __init__(self, plan: Plan) -> None:
        n_arguments = len(plan.arguments)
        sizes = [*(1 + 2 * rank for _, rank in plan.arguments), *(2 + 2 * len(view.shape) for view in plan.results)]
        *starts, end = accumulate(sizes, initial=4)
        self.arguments, self.results = starts[:n_arguments], starts[n_arguments:]
        self.lane_functions = {signature: end + position for position, signature in enumerate(plan.lane_calls)}
        self.size = end + len(plan.lane_calls)
