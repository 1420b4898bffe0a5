"""A JAX primitive for a linear map that comes with its own transpose.

JAX gets reverse mode by transposing the tangent's computation step by step, which would turn an exact zero into NaN,
and cannot go through a loop that stops early. Its `custom_vjp` has no forward mode.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

type Function = Callable[..., Sequence[Any]]


@dataclass(frozen=True, eq=False)
class LinearMap:
    """Both functions take the point that the map is taken at, and then the terms."""

    function: Function
    transpose: Function
    arguments: Sequence[Any]  # the shape and dtype of each term that it takes
    results: Sequence[Any]

    def __call__(self, *operands: Any) -> Sequence[Any]:
        return _linear.bind(*operands, linear=self)

    @property
    def transposed(self) -> LinearMap:
        return LinearMap(self.transpose, self.function, self.results, self.arguments)


def _apply(*operands: Any, linear: LinearMap) -> list[Any]:
    results = zip(linear.function(*operands), linear.results, strict=True)
    return [jnp.broadcast_to(jnp.asarray(result, like.dtype), like.shape) for result, like in results]


def replaced(operands: Sequence[Any], positions: Sequence[int], values: Sequence[Any]) -> list[Any]:
    given = dict(zip(positions, values, strict=True))
    return [given.get(position, operand) for position, operand in enumerate(operands)]


def jvp_in_moving(function: Function, operands: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """As `jax.jvp`, with no derivative asked for in an operand whose tangent is a symbolic zero."""
    moving = [position for position, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    point, direction = ([side[i] for i in moving] for side in (operands, tangents))
    return jax.jvp(lambda *values: list(function(*replaced(operands, moving, values))), point, direction)


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], linear: LinearMap) -> Any:
    return linear(*operands), jvp_in_moving(partial(_apply, linear=linear), operands, tangents)[1]


def _transpose(cotangents: Sequence[Any], *operands: Any, linear: LinearMap) -> list[Any]:
    point, terms = operands[: -len(linear.arguments)], operands[-len(linear.arguments) :]
    results = linear.transposed(*point, *map(ad.instantiate_zeros, cotangents))
    return [
        *[None] * len(point),
        *(r if ad.is_undefined_primal(t) else None for t, r in zip(terms, results, strict=True)),
    ]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], linear: LinearMap) -> Any:
    size = next(operand.shape[axis] for operand, axis in zip(operands, axes, strict=True) if axis is not None)
    n = len(operands) - len(linear.arguments)
    terms = [batching.bdim_at_front(term, axis, size) for term, axis in zip(operands[n:], axes[n:], strict=True)]

    def batched(row: LinearMap) -> Function:
        return jax.vmap(lambda *given: _apply(*given, linear=row), (*axes[:n], *[0] * len(row.arguments)))

    shapes = (
        [jax.ShapeDtypeStruct((size, *x.shape), x.dtype) for x in side] for side in (linear.arguments, linear.results)
    )
    whole = LinearMap(batched(linear), batched(linear.transposed), *shapes)
    return whole(*operands[:n], *terms), [0] * len(linear.results)


_linear = Primitive("ofg_linear")
_linear.multiple_results = True
_linear.def_impl(_apply)
_linear.def_abstract_eval(lambda *_, linear: [jax.core.ShapedArray(x.shape, x.dtype) for x in linear.results])
mlir.register_lowering(_linear, mlir.lower_fun(_apply, multiple_results=True))
ad.primitive_jvps[_linear] = _jvp
ad.primitive_transposes[_linear] = _transpose
batching.primitive_batchers[_linear] = _batch
