"""`split`, whose transpose is a join into one buffer."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any, Literal, overload

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorLike, TensorVariable
from pytensor.tensor.basic import MakeVector, Split
from pytensor.tensor.type import integer_dtypes

from ofg.autodiff.links import disconnected, is_live
from ofg.autodiff.patterns import ACTS_AS, Producer, respells
from ofg.composite.decorator import op

type Known = tuple[int | None, ...]

_require = CheckAndRaise(
    ValueError, "Split needs one size for each piece, none negative, that sum to the axis's length"
)


@overload
def split(x: TensorLike, splits_size: TensorLike, *, n_splits: Literal[1], axis: int = 0) -> TensorVariable: ...  # type: ignore[overload-overlap]
@overload
def split(
    x: TensorLike, splits_size: TensorLike, *, n_splits: int | None = None, axis: int = 0
) -> list[TensorVariable]: ...
def split(x: TensorLike, splits_size: TensorLike, *, n_splits: int | None = None, axis: int = 0) -> Any:
    """Cut an array along an axis. The gradient writes each element once, and makes no array for an unused piece.

    Parameters
    ----------
    x : tensor_like
    splits_size : vector of int
        The length of each piece. They may be symbolic, and zero.
    n_splits : int, optional
        Needed only if the length of `splits_size` is not known until run time.
    axis : int

    Returns
    -------
    list of TensorVariable
        Views of `x`. As with `pt.split`, a single piece is not put in a list.

    Raises
    ------
    ValueError
        If a size is negative, or they do not sum to the axis's length: at once if that is known, or else at run time.

    Examples
    --------
    >>> import ofg
    >>> head, tail = ofg.split([1.0, 2.0, 3.0], [1, 2])
    >>> tail.eval().tolist()
    [2.0, 3.0]
    """
    sizes = pt.as_tensor_variable(splits_size)
    if sizes.ndim != 1 or sizes.dtype not in integer_dtypes:
        raise TypeError(f"The split sizes must be a vector of integers, not {sizes.type}.")
    if n_splits is not None and sizes.type.shape[0] not in (None, n_splits):
        raise ValueError(f"There are {sizes.type.shape[0]} split sizes for {n_splits} pieces.")
    pieces = pt.split(x, sizes, n_splits=n_splits, axis=axis)
    node = (pieces[0] if isinstance(pieces, list) else pieces).owner
    if isinstance(sizes, Constant):
        length = node.inputs[0].type.shape[node.op.axis]
        if (sizes.data < 0).any():
            raise ValueError(f"Split sizes cannot be negative, but are {sizes.data.tolist()}.")
        if length not in (None, sizes.data.sum()):
            raise ValueError(f"Split sizes sum to {sizes.data.sum()}, but axis {axis} has length {length}.")
    ours = _as_our_op(node)
    return ours if isinstance(pieces, list) else ours[0]


@respells(Split)
def _from_stock(node: Apply, producer: Producer) -> list[Variable]:
    return _as_our_op(node)


def _as_our_op(node: Apply) -> list[Variable]:
    x, sizes = node.inputs
    # Sizes that are known are static, so that JAX can slice by them and the pieces keep their shapes.
    known = tuple(piece.type.shape[node.op.axis] for piece in node.outputs)
    if isinstance(sizes.owner_op, MakeVector) and len(sizes.owner.inputs) == len(known):
        # Stock's forward driver cannot get past a vector that is made of integers.
        return _split(x, *sizes.owner.inputs, axis=node.op.axis, known=known)
    return _split(x, sizes, axis=node.op.axis, known=known)


def _lengths(sizes: Sequence[Any], known: Known) -> list[Any]:
    """Each piece's length, from one vector or from a scalar for each."""
    if sizes[0].ndim:
        vector: Any = _require(sizes[0], pt.eq(sizes[0].shape[0], len(known)))
        sizes = [vector[i] for i in range(len(known))]
    return [size.astype("int64") if n is None else n for size, n in zip(sizes, known, strict=True)]


@op(inline=True)
def _split(x: Any, *sizes: Any, axis: int, known: Known) -> Any:
    whole = None in known and sizes[0].ndim
    return Split(len(known), axis)(x, sizes[0] if whole else _lengths(sizes, known), return_list=True)


ACTS_AS[_split] = Split


@_split.pullback
def _join(inputs: list[Any], outputs: list[Any], cotangents: list[Any], *, axis: int, known: Known) -> list[Any]:
    x, *sizes = inputs
    lengths = _lengths(sizes, known)
    edges, to_sizes = list(accumulate(lengths, initial=0)), [disconnected()] * len(sizes)
    # The gradient may be all that is computed, so it has to notice wrong sizes itself.
    conditions = [pt.eq(edges[-1], x.shape[axis]), *(pt.ge(length, 0) for length in lengths)]
    valid = reduce(pt.and_, conditions)  # one condition, as stock can vectorize no more
    # JAX, which takes only sizes that are known, drops assertions. But it does check a shape.
    checks_shape = None not in known and x.type.shape[axis] is None

    def as_long_as_x(total: Any) -> Any:
        wanted = [x.shape[i] if i == axis else None for i in range(x.ndim)]
        return pt.specify_shape(total, wanted) if checks_shape else total

    if all(map(is_live, cotangents)):
        return [as_long_as_x(_require(pt.join(axis, *cotangents), valid)), *to_sizes]

    length = pt.as_tensor(edges[-1]) if checks_shape else x.shape[axis]
    shape = [_require(length, valid) if i == axis else x.shape[i] for i in range(x.ndim)]
    (dtype,) = {cotangent.dtype for cotangent in filter(is_live, cotangents)}
    # Each element is written once: zeros go only where a piece is unused.
    total, zero = pt.specify_shape(pt.empty(shape, dtype), x.type.shape), pt.constant(0, dtype=dtype)
    cuts = [i for i, term in enumerate(cotangents) if not i or is_live(term) or is_live(cotangents[i - 1])]
    for first, after in pairwise([*cuts, len(cotangents)]):
        part = total[(slice(None),) * axis + (slice(edges[first], edges[after]),)]
        total = part.set(cotangents[first] if is_live(cotangents[first]) else zero)
    return [as_long_as_x(total), *to_sizes]
