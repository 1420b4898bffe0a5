"""Give a function that is lowered to JAX our derivatives, for when JAX differentiates it, as NumPyro and BlackJAX do.

Nothing is built until then. Each derivative is lowered as a function of the same kind, so this holds at every order.
On the CPU, the value and gradient of a large cost come from one kernel of ours.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from jax.custom_derivatives import SymbolicZero
from pytensor.compile.mode import JAX
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import AbstractFunctionGraph, FunctionGraph
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.link.jax.ops import JAXOp
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.type import DenseTensorType, float_dtypes

from ofg import compat
from ofg.autodiff.api import jvp, vjp
from ofg.autodiff.reverse import node_table
from ofg.backends.jax import Source, keep_source
from ofg.backends.jax.lengths import lowered_with_numbers
from ofg.backends.jax.linear import Function, LinearMap, replaced
from ofg.backends.jax.shortcut import Shortcut
from ofg.graph.body import Body
from ofg.graph.rebuilding import copy_node, dtype_of, is_elementwise_op, placeholder
from ofg.graph.retyping import retype

# JAX knows each array's shape, but not one that is inferred through an `ifelse`.
_MODE = JAX.excluding("ShapeOpt")
# Nodes, times the elements of the largest array. Below this, a sampler's run would not repay the kernel's compile time.
MIN_KERNEL_WORK = 5_000


@jax_funcify.register(FunctionGraph)
def _lower_graph(fgraph: FunctionGraph, **kwargs: Any) -> Callable[..., Any]:
    source = next((node.op.body for node in fgraph.apply_nodes if isinstance(node.op, Source)), None)
    if source is None:
        return jax_funcify.dispatch(AbstractFunctionGraph)(fgraph, **kwargs)
    return _with_our_derivatives(lowered_with_numbers(fgraph, **kwargs), source)


jax_funcify.register(Source, lambda op, **_: lambda x: x)


def _is_real(variable: Variable) -> bool:
    return dtype_of(variable) in float_dtypes


def _with_our_derivatives(function: Callable[..., Any], source: Body) -> Callable[..., Any]:
    derivatives = cache(partial(_Derivatives, source))

    def call(*arguments: Any) -> Any:
        # Any other argument may be a length, which has to stay a Python number.
        traced = [i for i, x in enumerate(arguments) if any(isinstance(y, jax.core.Tracer) for y in jax.tree.leaves(x))]
        all_of = partial(replaced, arguments, traced)
        custom = jax.custom_jvp(lambda *values: tuple(function(*all_of(values))))

        @partial(custom.defjvp, symbolic_zeros=True)
        def _(values: Sequence[Any], tangents: Sequence[Any]) -> Any:
            pairs = zip(traced, tangents, strict=True)
            live = {i: t for i, t in pairs if _is_real(source.inputs[i]) and not isinstance(t, SymbolicZero)}
            real = [j for j, output in enumerate(source.outputs) if _is_real(output)]
            shapes = tuple(map(_shape_of, source.inputs, all_of(values), strict=True))
            graphs, n = derivatives(shapes, tuple(live)), len(values)
            value: Function = custom
            forward, reverse = (partial(_at_point, graph, all_of, n) for graph in (graphs.forward, graphs.reverse))
            transpose: Function = reverse
            types = [jax.typeof(tangent) for tangent in live.values()]
            if live and _suits_a_kernel(source, all_of(values)):
                # Both make the same call, and XLA merges the two.
                cost = jax.ShapeDtypeStruct((), dtype_of(source.outputs[0]))
                value = Shortcut(custom, graphs.kernel, lambda kernel, *given: kernel(*all_of(given))[:1], [cost])
                transpose = Shortcut(reverse, graphs.kernel, partial(_scaled_gradients, all_of), types)
            results = tuple(value(*values))
            linear = LinearMap(forward, transpose, types, [jax.typeof(results[j]) for j in real])
            point, unflatten = jax.tree.flatten(values)
            linear = _on_leaves(linear, unflatten)
            found = dict(zip(real, linear(*point, *live.values()), strict=True)) if live and real else {}
            return results, tuple(found.get(j, jax.tree.map(_no_tangent, y)) for j, y in enumerate(results))

        return custom(*(arguments[position] for position in traced)) if traced else function(*arguments)

    return call


def _at_point(graph: Callable[[], Function], all_of: Any, n: int, *given: Any) -> Sequence[Any]:
    """Of the n arguments that are traced, and then the tangents or cotangents."""
    return graph()(*all_of(given[:n]), *given[n:])


def _suits_a_kernel(source: Body, arguments: Sequence[Any]) -> bool:
    """Whether the function is a cost, such as a log density, that is large enough."""
    variables = [*source.inputs, *source.outputs]
    if not all(isinstance(v.type, DenseTensorType) for v in variables) or len(source.outputs) != 1:
        return False
    cost: Any = source.outputs[0]
    dtypes = [*(jax.typeof(x).dtype for x in arguments), jax.dtypes.canonicalize_dtype(cost.dtype)]
    is_large = source.size * max(source.largest_constant, *map(np.size, arguments)) >= MIN_KERNEL_WORK
    return is_large and dtypes == list(map(dtype_of, variables)) and _is_real(cost) and not cost.ndim


def _scaled_gradients(all_of: Any, kernel: Function, *given: Any) -> list[Any]:
    *point, cotangent = given
    gradients = kernel(*all_of(point))[1:]
    return [jnp.where(cotangent == 0, 0, cotangent * gradient).astype(gradient.dtype) for gradient in gradients]


def _on_leaves(linear: LinearMap, structure: Any) -> LinearMap:
    """A primitive takes arrays, and a generator is a dict of them."""

    def wrapped(function: Any, *given: Any) -> Any:
        return function(*jax.tree.unflatten(structure, given[: structure.num_leaves]), *given[structure.num_leaves :])

    return LinearMap(
        partial(wrapped, linear.function), partial(wrapped, linear.transpose), linear.arguments, linear.results
    )


def _no_tangent(value: Any) -> Any:
    is_real = jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact)
    return jnp.zeros_like(value) if is_real else np.zeros(jnp.shape(value), jax.dtypes.float0)


def _shape_of(variable: Variable, value: Any) -> tuple[int, ...] | None:
    return jnp.shape(value) if isinstance(variable.type, DenseTensorType) else None


class _Derivatives:
    """For arguments of these shapes, of which these move. JAX needs static shapes in most of a gradient's writes."""

    def __init__(self, source: Body, shapes: Sequence[Any], moving: Sequence[int]) -> None:
        pairs = zip(source.inputs, shapes, strict=True)
        body = retype(source, [v if shape is None else v.type.clone(shape=shape)() for v, shape in pairs])
        self._inputs = list(map(placeholder, body.inputs))
        self._outputs = list(filter(_is_real, body.bind(self._inputs, _with_a_derivative)))
        self._moving = [self._inputs[position] for position in moving]
        self.forward = cache(partial(self._lowered, jvp, self._moving))
        self.reverse = cache(partial(self._lowered, vjp, self._outputs))
        self.kernel = cache(self._value_and_gradient)

    def _value_and_gradient(self) -> Callable[..., Any] | None:
        from ofg.backends.jax.kernels import as_one_kernel  # and with it the loop compiler

        (cost,) = self._outputs
        try:
            gradients = vjp([cost], self._moving, [pt.ones((), dtype_of(cost))])
        except NullTypeGradError:  # which JAX may never ask for
            return None
        return as_one_kernel(self._inputs, [cost, *gradients], [(), *(x.type.shape for x in self._moving)])

    def _lowered(self, product: Any, primals: Sequence[Variable]) -> Callable[..., Any]:
        seeds = list(map(placeholder, primals))
        fgraph = FunctionGraph([*self._inputs, *seeds], product(self._outputs, self._moving, seeds), clone=True)
        keep_source(fgraph)
        compat.set_active_mode(fgraph, _MODE)
        _MODE.optimizer.rewrite(fgraph)
        return jax_funcify(fgraph)


def _with_a_derivative(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    """An op that has a JAX lowering and no pullback gets JAX's own, as it would without ofg."""
    outputs, real = copy_node(node, inputs), sum(1 << i for i, variable in enumerate(inputs) if _is_real(variable))
    is_dense = all(isinstance(variable.type, DenseTensorType) for variable in [*inputs, *outputs])
    is_opaque = compat.inner_graph(node.op) is None and (
        isinstance(node.op, Elemwise) or not is_elementwise_op(node.op)
    )
    if not (is_dense and is_opaque and real and all(map(_is_real, outputs))):
        return outputs
    node = outputs[0].owner
    if not any(links.null_mask & real for links in node_table(node)):
        return outputs
    function = jax_funcify(node.op, node=node)

    def as_tuple(*arguments: Any) -> tuple[Any, ...]:
        return tuple(function(*arguments)) if len(outputs) > 1 else (function(*arguments),)

    return (
        JAXOp([v.type for v in inputs], [v.type for v in outputs], as_tuple, name=str(node.op))
        .make_node(*inputs)
        .outputs
    )
