"""Call a lowered graph, as it is or compiled, on tensors or on NumPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from pytensor.graph.fg import FunctionGraph
from pytensor.scalar import ScalarType

from ofg.backends.torch.lowerings.tables import lower


def on_tensors(fgraph: FunctionGraph, device: torch.device, options: dict[str, Any] | None) -> Callable[..., Any]:
    if options is None:
        return lower(fgraph.inputs, fgraph.outputs, device, eager=True).forward
    compiled = torch.compile(lower(fgraph.inputs, fgraph.outputs, device, eager=False).forward, **options)

    def run(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        try:
            return compiled(*tensors)
        except torch._dynamo.exc.TorchDynamoException as error:
            failure = error
        # The compiler meets arguments of the wrong shape first, and reports them as a failure of its own.
        on_tensors(fgraph, device, None)(*tensors)
        raise failure

    return run


def on_arrays(fgraph: FunctionGraph, device: torch.device, options: dict[str, Any] | None) -> Callable[..., Any]:
    run = on_tensors(fgraph, device, options)
    scalars = [position for position, output in enumerate(fgraph.outputs) if isinstance(output.type, ScalarType)]
    is_remote = device.type != "cpu"

    def call(*arrays: Any) -> list[Any] | None:
        if is_remote:
            results = [result.numpy(force=True) for result in run(*(_as_tensor(a).to(device) for a in arrays))]
        else:
            results = [result.numpy() for result in run(*map(_as_tensor, arrays))]
        for position in scalars:
            results[position] = results[position][()]
        return results or None

    return call


def _as_tensor(array: Any) -> torch.Tensor:
    """Share the array's memory, unless Torch cannot: it is read-only, misaligned or has a negative stride."""
    if type(array) is np.ndarray and array.flags.behaved:
        try:
            return torch.from_numpy(array)
        except ValueError:
            pass
    return torch.from_numpy(np.array(array, order="C"))
