"""The Torch backend: lowers a whole PyTensor graph to one `torch.fx` graph.

`fx` records a graph with the tables of `lowerings`, `link` calls the result on arrays, and `autograd` differentiates
it for Torch. Importing this package only registers it; Torch is loaded when a function first needs it.
"""

from collections.abc import Callable, Mapping
from typing import Any

from pytensor.compile.mode import Mode, register_mode
from pytensor.graph.rewriting.basic import dfs_rewriter

from ofg.backends.torch.link.linker import REWRITES, MarkForLowering, TorchLinker, require_torch
from ofg.backends.torch.link.rewrites import share_quotient, share_softmax, share_weights
from ofg.import_hook import import_after
from ofg.rewriting.positions import register_pass

__all__ = ["mode", "to_torch"]


def mode(*, device: Any = "cpu", compile: bool | Mapping[str, Any] = False) -> Mode:
    """A mode for `pytensor.function` that runs on Torch. Arguments and results are NumPy arrays.

    Parameters
    ----------
    device
        Where to compute: a `torch.device` or its name.
    compile
        Whether to pass the graph to `torch.compile`, or the keyword arguments to pass with it.
    """
    if not isinstance(compile, bool | Mapping):
        raise TypeError(f"compile must be a bool or a dict of arguments for torch.compile, not {compile!r}.")
    options = dict(compile) if isinstance(compile, Mapping) else {} if compile else None
    return Mode(TorchLinker(str(require_torch().device(device)), options), REWRITES)


def to_torch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turn an op, or a function of PyTensor variables, into a function of Torch tensors.

    Its derivatives, in both modes and at every order, are those of `ofg.vjp` and `ofg.jvp`.
    """
    require_torch()
    from ofg.backends.torch.autograd.function import TorchFunction

    return TorchFunction(function)


register_mode("OFG_TORCH", Mode(TorchLinker(), REWRITES))
# Only for the modes that name it.
register_pass("ofg_torch_sharing", dfs_rewriter(share_softmax, share_weights, share_quotient))
register_pass("ofg_torch", MarkForLowering(), "minimum_compile")
import_after("pytensor.link.pytorch.dispatch", f"{__name__}.link.pytorch_mode")
