"""Let a derivative compute its lengths. JAX needs them as numbers, and stock accepts only a few ways to spell one."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.compile.mode import JAX
from pytensor.conditional.op import IfElse, LazyIfElse
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.tensor.basic import ARange
from pytensor.tensor.shape import Reshape
from pytensor.tensor.type import integer_dtypes

from ofg import compat
from ofg.graph.rebuilding import dtype_of

# JAX knows each array's shape, but not one that is inferred through an `ifelse`.
_MODE = JAX.excluding("ShapeOpt")
_has_numbers = ContextVar("has_numbers", default=False)


def lowered_with_numbers(fgraph: FunctionGraph) -> Callable[..., Any]:
    """A function in which whatever depends only on shapes and constants is computed as it is traced."""
    compat.set_active_mode(fgraph, _MODE)
    _MODE.optimizer.rewrite(fgraph)
    token = _has_numbers.set(True)
    try:
        with jax.ensure_compile_time_eval():  # as its constants outlive the trace that first needs them
            return jax.ensure_compile_time_eval()(jax_funcify(fgraph))
    finally:
        _has_numbers.reset(token)


def _choose(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any], has_lengths: bool) -> Any:
    """`lax.cond`, except that a length on which both branches agree stays a number."""
    results = jax.lax.cond(condition, if_true, if_false)
    if has_lengths:
        triples = zip(results, if_true(), if_false(), strict=True)
        results = [a if not any(map(_is_traced, (a, b))) and np.array_equal(a, b) else y for y, a, b in triples]
    return tuple(results) if len(results) > 1 else results[0]


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _has_integers(node: Apply) -> bool:
    return any(dtype_of(output) in integer_dtypes for output in node.outputs)


def _branch(node: Apply) -> Callable[..., Any]:
    n = len(node.outputs)
    return lambda condition, *given: _choose(condition, lambda: given[:n], lambda: given[n:], _has_integers(node))


def _lazy_branch(node: Apply) -> Callable[..., Any]:
    def lowered(graph: Any) -> Callable[..., Any]:
        function = jax_funcify(graph)
        return function if len(node.outputs) > 1 else lambda *given: [function(*given)]

    first, second = lowered(node.op.true_branch), lowered(node.op.false_branch)
    return lambda c, *given: _choose(c, partial(first, *given), partial(second, *given), _has_integers(node))


def _register(kind: type, lower: Callable[[Apply], Any]) -> None:
    stock = jax_funcify.dispatch(kind)
    jax_funcify.register(kind, lambda op, **given: lower(given["node"]) if _has_numbers.get() else stock(op, **given))


_register(IfElse, _branch)
_register(LazyIfElse, _lazy_branch)
_register(Reshape, lambda node: lambda x, shape: jnp.reshape(x, tuple(map(int, shape))))
_register(ARange, lambda node: partial(jnp.arange, dtype=node.op.dtype))
