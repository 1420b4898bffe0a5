"""The Torch backend: lowers a whole PyTensor graph to one `torch.fx` graph.

`builder` walks a graph with the tables that `lowering` gathers, `running` calls the result on arrays, and
`function` differentiates it for Torch's autograd. Importing this package only registers it; Torch is loaded
when a function first needs it.
"""

from collections.abc import Callable, Mapping
from typing import Any

from pytensor.compile.mode import Mode, optdb, register_mode
from pytensor.graph.rewriting.basic import dfs_rewriter

from ofg.backends.torch.linker import REWRITES, MarkForLowering, TorchLinker, require_torch
from ofg.backends.torch.sharing import share_quotient, share_softmax
from ofg.import_hook import import_after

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
    from ofg.backends.torch.function import TorchFunction

    return TorchFunction(function)


register_mode("OFG_TORCH", Mode(TorchLinker(), REWRITES))
# Only for the modes that name it, and ahead of the next merge.
optdb.register("ofg_torch_sharing", dfs_rewriter(share_softmax, share_quotient), position=48)
optdb.register("ofg_torch", MarkForLowering(), "minimum_compile", position=99)
import_after("pytensor.link.pytorch.dispatch", f"{__name__}.stock")
