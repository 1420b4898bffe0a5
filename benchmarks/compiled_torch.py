"""Value and gradient under Torch's compiler, beside the same formula written in Torch."""

from benchmarks.contenders import in_pytensor, in_torch, inputs_of, start_threads, warm_up
from benchmarks.formulas import COMPILED as CASES
from benchmarks.results import row
from benchmarks.timing import race
from ofg.backends.torch import mode

__all__ = ["CASES", "measure", "warm_up"]


def measure(name):
    case = CASES[name]
    ours = {
        "`OFG_TORCH`, compiled": in_pytensor(case, mode(compile=True), is_ours=True),
        "`to_torch`, compiled": in_torch(case, is_ours=True, is_compiled=True),
    }
    figures = race(
        ours | {"Torch compiled": in_torch(case, is_ours=False, is_compiled=True)},
        inputs_of(case),
        prepare=start_threads,
    )
    return [row(name, through, figures, through, ["Torch compiled"]) for through in ours]
