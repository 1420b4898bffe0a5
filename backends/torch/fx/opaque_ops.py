"""Run a loop or a branch as one opaque Torch op, so that a compiler neither unrolls it nor breaks the graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from secrets import randbits
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ofg.backends.torch.fx.builder import Builder
from ofg.backends.torch.runtime.memory import is_tracing, unpack

type Run = Callable[[Sequence[Tensor], Sequence[int]], Sequence[Tensor]]


@dataclass(frozen=True, eq=False)
class Kernel:
    """Functions of a list of tensors and a list of integers, which return new tensors."""

    run: Run
    sketch: Run  # gives only the results' shapes and dtypes, on tensors that have no data
    run_mapped: Run | None = None  # works under vmap, which otherwise takes one member at a time
    is_elementwise: bool = False


_kernels: WeakValueDictionary[int, Kernel] = WeakValueDictionary()
_traced: set[Kernel] = set()  # compiled code may outlive the graph that it came from


def call_kernel(builder: Builder, kernel: Kernel, tensors: list[Any], integers: list[Any], count: int) -> list[Any]:
    if builder.eager:
        return unpack(builder.call(kernel.run, tensors, integers), count)
    # Torch caches compiled graphs on disk, where a serial number would stand for another process's kernel.
    number = randbits(62)
    _kernels[number], is_meta = kernel, builder.device.type == "meta"

    def call(tensors: list[Tensor], integers: list[int]) -> Sequence[Tensor]:
        if kernel.run_mapped is None or is_tracing() or is_meta:
            return torch.ops.ofg.kernel.default(tensors, integers, number)
        return kernel.run_mapped(tensors, integers)

    return unpack(builder.call(call, tensors, integers), count)


@torch.library.custom_op("ofg::kernel", mutates_args=(), schema="(Tensor[] x, SymInt[] n, int number) -> Tensor[]")
def _run(tensors: list[Tensor], n: list[int], number: int) -> list[Tensor]:
    return [result.contiguous() for result in _kernels[number].run(tensors, n)]


@_run.register_fake
def _sketch(tensors: list[Tensor], n: list[int], number: int) -> list[Tensor]:
    _traced.add(kernel := _kernels[number])
    return [result.new_empty(result.shape) for result in kernel.sketch(tensors, n)]


@_run.register_vmap
def _run_on_batch(info: Any, in_dims: Any, tensors: list[Tensor], n: list[int], number: int) -> Any:
    kernel, axes = _kernels[number], in_dims[0]
    batches = [x[None] if axis is None else x.movedim(axis, 0) for x, axis in zip(tensors, axes, strict=True)]
    if kernel.is_elementwise:
        ndim = max(x.ndim for x in batches)
        results = _run([x[(slice(None), *[None] * (ndim - x.ndim))] for x in batches], n, number)
    else:
        members = zip(*(x.expand(info.batch_size, *x.shape[1:]) for x in batches), strict=True)
        results = map(torch.stack, zip(*(_run(list(member), n, number) for member in members), strict=True))
    results = list(results)
    return results, [0] * len(results)
