"""The Torch backend: lowers a whole PyTensor graph to one `torch.fx` graph.

`fx` records a graph with the tables of `lowerings`, `link` calls the result on arrays, and `autograd` differentiates
it for Torch. Importing this package only registers it; Torch is loaded when a function first needs it.
"""

from collections.abc import Callable, Mapping
from typing import Any

from pytensor.compile.mode import Mode, register_mode
from pytensor.graph.rewriting.basic import dfs_rewriter

from ofg.backends.torch.link.linker import MarkForLowering, require_torch, torch_mode
from ofg.backends.torch.link.rewrites import share_quotient, share_softmax, share_weights
from ofg.import_hook import import_after
from ofg.rewriting.positions import register_pass

__all__ = ["mode", "to_torch"]


def mode(*, device: Any = "cpu", compile: bool | Mapping[str, Any] = False, kernels: bool = True) -> Mode:
    """A mode for `pytensor.function` that runs on Torch. Arguments and results are NumPy arrays.

    Parameters
    ----------
    device
        Where to compute: a `torch.device` or its name.
    compile
        Whether to pass the graph to `torch.compile`, or the keyword arguments to pass with it.
    kernels
        Whether a graph that is not compiled so runs as ofg's own loops on the CPU, or as one Torch call for each op.

    Returns
    -------
    Mode
        With the default arguments, it is also registered as "OFG_TORCH".

    Examples
    --------
    >>> import pytensor
    >>> import pytensor.tensor as pt
    >>> from ofg.backends.torch import mode
    >>> x = pt.dvector()
    >>> pytensor.function([x], (x**2).sum(), mode=mode(kernels=False))([1.0, 2.0]).item()
    5.0
    """
    if not isinstance(compile, bool | Mapping):
        raise TypeError(f"compile must be a bool or a dict of arguments for torch.compile, not {compile!r}.")
    options = dict(compile) if isinstance(compile, Mapping) else {} if compile else None
    return torch_mode(str(require_torch().device(device)), options, bool(kernels))


def to_torch(function: Callable[..., Any], *, kernels: bool = True) -> Callable[..., Any]:
    """Turn an op, or a function of PyTensor variables, into a function of Torch tensors.

    Its derivatives, in both modes and at every order, are those of `ofg.vjp` and `ofg.jvp`.

    Parameters
    ----------
    function
        It is called with PyTensor variables, once for each combination of dtypes, ranks and static arguments.
    kernels
        Whether it runs as ofg's own loops on CPU tensors, or as one Torch call for each op.

    Returns
    -------
    callable
        It takes tensors where `function` takes variables, and returns tensors.

    Examples
    --------
    >>> import ofg
    >>> import torch
    >>> from ofg.backends.torch import to_torch
    >>> total = to_torch(lambda x: ofg.logsumexp(x), kernels=False)
    >>> torch.func.grad(total)(torch.zeros(2)).tolist()
    [0.5, 0.5]
    """
    require_torch()
    from ofg.backends.torch.autograd.function import TorchFunction

    return TorchFunction(function, bool(kernels))


register_mode("OFG_TORCH", torch_mode())
# Only for the modes that name it.
register_pass("ofg_torch_sharing", dfs_rewriter(share_softmax, share_weights, share_quotient))
register_pass("ofg_torch", MarkForLowering(), "minimum_compile")
import_after("pytensor.link.pytorch.dispatch", f"{__name__}.link.pytorch_mode")
import_after("torch", f"{__name__}.autograd.exporting")  # so that exported programs load
