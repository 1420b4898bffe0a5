"""The words through which a kernel and its caller talk."""

from itertools import accumulate

from pytensor.scalar.basic import ScalarOp

from ofg.backends.numba.plan import Compute, Plan, Step, Sweep
from ofg.backends.numba.scalar_ops import vector_form

type Signature = tuple[ScalarOp, tuple[str, ...], str]


def signature_of(sweep: Sweep, step: Step) -> Signature:
    assert isinstance(step.action, Compute)
    return step.action.op, tuple(sweep.steps[operand].dtype for operand in step.action.steps), step.dtype


class Frame:
    """The cell at which each part starts.

    An argument has its address, its shape and its strides. The kernel writes each result's shape after the
    cell for its address. An op without a vector form has the address of a function that computes it.
    """

    EXCEPTION = 0  # where such a function describes what it raised

    def __init__(self, plan: Plan) -> None:
        steps = [(sweep, step) for sweep in plan.sweeps for step in sweep.steps if isinstance(step.action, Compute)]
        by_lane = [s for s in dict.fromkeys(signature_of(*pair) for pair in steps) if vector_form(*s) is None]
        sizes = [*(1 + 2 * rank for rank in plan.argument_ranks), *(1 + len(result.shape) for result in plan.results)]
        *starts, end = accumulate(sizes, initial=1)
        self.arguments, self.results = starts[: len(plan.argument_ranks)], starts[len(plan.argument_ranks) :]
        self.lane_functions = {signature: end + position for position, signature in enumerate(by_lane)}
        self.size = end + len(by_lane)
