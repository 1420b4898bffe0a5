"""Let a function compute its lengths. JAX needs them as numbers, and stock accepts only a few ways to spell one."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from pytensor.conditional.op import IfElse, LazyIfElse
from pytensor.graph.basic import Apply
from pytensor.graph.fg import AbstractFunctionGraph
from pytensor.graph.op import HasInnerGraph
from pytensor.link.jax.dispatch import jax_funcify, jax_typify
from pytensor.link.utils import fgraph_to_python
from pytensor.tensor.basic import Alloc, AllocEmpty, ARange
from pytensor.tensor.shape import Reshape
from pytensor.tensor.type import integer_dtypes

from ofg.graph.rebuilding import dtype_of

_has_numbers = ContextVar("has_numbers", default=False)
_as_stock_does = jax_funcify.dispatch(AbstractFunctionGraph)


def lowered_with_numbers(fgraph: AbstractFunctionGraph, **kwargs: Any) -> Callable[..., Any]:
    """A function in which a length that depends only on shapes and constants is computed as it is traced."""
    token = _has_numbers.set(True)
    try:
        with jax.ensure_compile_time_eval():  # as its constants outlive the trace that first needs them
            return _lower_graph(fgraph, **kwargs)
    finally:
        _has_numbers.reset(token)


@jax_funcify.register(AbstractFunctionGraph)
def _lower_graph(fgraph: Any, node: Any = None, fgraph_name: str = "jax_funcified_fgraph", **kwargs: Any) -> Any:
    if not _has_numbers.get():
        return _as_stock_does(fgraph, node, fgraph_name, **kwargs)
    return fgraph_to_python(fgraph, _lower_node, type_conversion_fn=jax_typify, fgraph_name=fgraph_name, **kwargs)


def _lower_node(op: Any, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    if op in (pt.add, pt.mul) and len(node.inputs) == 1:  # which stock's folding of constants can leave
        return lambda x: x
    function = _WITH_NUMBERS[type(op)](node) if type(op) in _WITH_NUMBERS else jax_funcify(op, node=node, **kwargs)
    # Arrays of floats must not become constants of the program. An inner graph decides for each of its own nodes.
    stays_traced = isinstance(op, HasInnerGraph) or (isinstance(op, Alloc | AllocEmpty) and not _has_integers(node))
    return (
        (lambda *given: function(*map(_on_host, given))) if stays_traced else jax.ensure_compile_time_eval()(function)
    )


def _on_host(value: Any) -> Any:
    """Even comparing one of JAX's own integers would be traced."""
    is_count = (
        isinstance(value, jax.Array) and not _is_traced(value) and str(value.dtype) in integer_dtypes and not value.ndim
    )
    return np.asarray(value) if is_count else value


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


_WITH_NUMBERS: dict[type, Callable[[Apply], Any]] = {
    IfElse: _branch,
    LazyIfElse: _lazy_branch,
    Reshape: lambda node: lambda x, shape: jnp.reshape(x, tuple(map(int, np.asarray(shape)))),
    ARange: lambda node: partial(jnp.arange, dtype=node.op.dtype),
}
