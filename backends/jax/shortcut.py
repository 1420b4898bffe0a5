"""A JAX primitive for a function that a kernel can also compute. Only when it is lowered is the device known."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ofg.backends.jax.linear import Function, jvp_in_moving


@dataclass(frozen=True, eq=False)
class Shortcut:
    plain: Function  # in JAX's own ops, for other devices, for export and for derivatives
    kernel: Callable[[], Any]  # compiles it, or gives None
    by_kernel: Function  # of that kernel, and then the operands
    results: Sequence[Any]  # the shape and dtype of each

    def __call__(self, *operands: Any) -> Sequence[Any]:
        return _shortcut.bind(*operands, shortcut=self)


def _run(*operands: Any, shortcut: Shortcut) -> Sequence[Any]:
    if jax.default_backend() == "cpu" and (kernel := shortcut.kernel()):
        return jax.block_until_ready(shortcut.by_kernel(kernel, *operands))  # while the kernel is sure to exist
    return shortcut.plain(*operands)


def _lower(context: Any, *operands: Any, shortcut: Shortcut) -> Any:
    module, function = context.module_context, shortcut.plain
    if (
        tuple(module.platforms) == ("cpu",)
        and not module.lowering_parameters.for_export
        and (kernel := shortcut.kernel())
    ):
        # XLA keeps a callback for as long as its program may run.
        module.add_host_callback(kernel)
        function = partial(shortcut.by_kernel, kernel)
    return mlir.lower_fun(function, multiple_results=True)(context, *operands)


def _batch(operands: Sequence[Any], axes: Sequence[int | None], shortcut: Shortcut) -> Any:
    size = next(operand.shape[axis] for operand, axis in zip(operands, axes, strict=True) if axis is not None)
    whole = Shortcut(
        jax.vmap(shortcut.plain, tuple(axes)),
        shortcut.kernel,
        lambda kernel, *given: jax.vmap(partial(shortcut.by_kernel, kernel), tuple(axes))(*given),
        [jax.ShapeDtypeStruct((size, *x.shape), x.dtype) for x in shortcut.results],
    )
    return whole(*operands), [0] * len(whole.results)


_shortcut = Primitive("ofg_shortcut")
_shortcut.multiple_results = True
_shortcut.def_impl(_run)
_shortcut.def_abstract_eval(lambda *_, shortcut: [jax.core.ShapedArray(x.shape, x.dtype) for x in shortcut.results])
mlir.register_lowering(_shortcut, _lower)
ad.primitive_jvps[_shortcut] = lambda operands, tangents, shortcut: jvp_in_moving(shortcut.plain, operands, tangents)
batching.primitive_batchers[_shortcut] = _batch
