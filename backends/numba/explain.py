"""`explain`: what a compiled function fused, what it left to PyTensor, and why."""

from typing import Any

from pytensor.compile import Function
from pytensor.link.numba.linker import NumbaLinker

from ofg.rewriting import compilation


class Explanation(str):
    """Text that reads the same whether it is printed or echoed."""

    __repr__ = str.__str__


def explain(function: Any) -> str:
    """Say which parts of a compiled function became ofg's loops, and why any other part did not.

    Parameters
    ----------
    function : Function or pymc.Model
        From `pytensor.function`, or from one of PyMC's `compile_` methods. For a model, the log density and gradient
        that NUTS calls are compiled, with or without `enable()` as it is now.

    Returns
    -------
    str

    Examples
    --------
    >>> import ofg
    >>> import pytensor
    >>> import pytensor.tensor as pt
    >>> x = pt.dvector()
    >>> with ofg.enable():
    ...     total = pytensor.function([x], pt.exp(pt.sort(x)), mode="NUMBA")
    >>> ofg.explain(total)
    Fused: Exp
    ...
    Left to PyTensor, as ...: SortOp
    """
    if hasattr(function, "logp_dlogp_function"):
        function = function.logp_dlogp_function(ravel_inputs=True)
    function = getattr(function, "_pytensor_function", getattr(function, "f", function))  # PyMC's two wrappers
    if not isinstance(function, Function):
        raise TypeError(
            f"explain takes a function from pytensor.function or a PyMC model, not {type(function).__name__}."
        )
    fgraph, linker = function.maker.fgraph, function.maker.linker
    if not isinstance(linker, NumbaLinker):
        return Explanation(f"Nothing is fused: regions are made for Numba, and this uses {type(linker).__name__}.")
    if not compilation.was_applied(fgraph):
        return Explanation("Nothing is fused: the function holds no ofg op, and was not compiled under ofg.enable().")
    # Not at the top, or `import ofg` would load the planner and Numba.
    from ofg.backends.loops.fusion.report import describe
    from ofg.backends.loops.simd.target import host_target

    return Explanation("\n".join(describe(fgraph, host_target().tuning)))
