"""Give stock's `PYTORCH` mode this lowering, for functions that get ofg's passes."""

from collections.abc import Callable
from typing import Any

import torch
from pytensor.graph.fg import AbstractFunctionGraph, FunctionGraph
from pytensor.link.pytorch.dispatch import pytorch_funcify

from ofg.backends.torch.lowerings.marker import LoweredByOfg


@pytorch_funcify.register(FunctionGraph)
def _funcify(fgraph: FunctionGraph, **settings: Any) -> Callable[..., Any]:
    if not any(isinstance(node.op, LoweredByOfg) for node in fgraph.apply_nodes):
        return pytorch_funcify.dispatch(AbstractFunctionGraph)(fgraph, **settings)
    from ofg.backends.torch.link.running import on_tensors

    run = on_tensors(fgraph, torch.get_default_device(), options={})
    # Stock compiles whatever it is handed, and this is compiled already. It leaves scalars as NumPy's.
    return torch.compiler.disable(lambda *arguments: run(*map(torch.as_tensor, arguments)))
