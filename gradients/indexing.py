"""`inc_subtensor` and `set_subtensor`, whose transpose is indexing."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import SymbolicOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.tensor import TensorLike, TensorVariable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor, unflatten_index_variables

from ofg import compat
from ofg.autodiff.patterns import ACTS_AS, Producer, respells
from ofg.composite.decorator import op
from ofg.rewriting import compilation
from ofg.rewriting.positions import register_pass


def inc_subtensor(
    x: TensorVariable,
    y: TensorLike,
    inplace: bool = False,
    set_instead_of_inc: bool = False,
    tolerate_inplace_aliasing: bool = False,
    ignore_duplicates: bool = False,
) -> TensorVariable:
    """Add to a part of an array.

    Parameters
    ----------
    x : TensorVariable
        The part, as `a[index]`. The index may be basic, advanced or boolean.
    y : tensor_like
        What to add. It broadcasts to the part.
    inplace, tolerate_inplace_aliasing : bool
        Accepted and ignored, as the compiler works in place wherever that is safe.
    set_instead_of_inc : bool
        As `set_subtensor`.
    ignore_duplicates : bool
        Whether a repeated index adds only its last value. The others then get a zero derivative.

    Returns
    -------
    TensorVariable
        A copy of `a`, with the sum in that part.

    Examples
    --------
    >>> import ofg
    >>> import pytensor.tensor as pt
    >>> ofg.inc_subtensor(pt.zeros(3)[[0, 0]], [1.0, 2.0]).eval().tolist()
    [3.0, 0.0, 0.0]
    """
    written = pt.inc_subtensor(x, y, set_instead_of_inc=set_instead_of_inc, ignore_duplicates=ignore_duplicates)
    return _as_our_op(written.owner)


def set_subtensor(
    x: TensorVariable, y: TensorLike, inplace: bool = False, tolerate_inplace_aliasing: bool = False
) -> TensorVariable:
    """Set a part of an array. Where an index repeats, the last value is kept, and the others get a zero derivative.

    Parameters
    ----------
    x : TensorVariable
        The part, as `a[index]`. The index may be basic, advanced or boolean.
    y : tensor_like
        Its new value, which broadcasts.
    inplace, tolerate_inplace_aliasing : bool
        Accepted and ignored, as the compiler works in place wherever that is safe.

    Returns
    -------
    TensorVariable
        A copy of `a`, with `y` in that part.

    Examples
    --------
    >>> import ofg
    >>> import pytensor
    >>> import pytensor.tensor as pt
    >>> y = pt.dvector()
    >>> written = ofg.set_subtensor(pt.zeros(3)[[0, 0]], y)
    >>> pytensor.grad((written**2).sum(), y).eval({y: [5.0, 7.0]}).tolist()
    [0.0, 14.0]
    """
    return inc_subtensor(x, y, set_instead_of_inc=True)


def _as_our_op(node: Apply) -> Any:
    if isinstance(node.op, DimShuffle):  # as stock spells a write to a transposed selection
        return node.op(_as_our_op(node.inputs[0].owner))
    return (_write_last if _may_drop_values(node) else _write)(*node.inputs, stock=node.op)


def _may_drop_values(node: Apply) -> bool:
    stock = node.op
    if not isinstance(stock, AdvancedIncSubtensor) or not (stock.set_instead_of_inc or stock.ignore_duplicates):
        return False
    indices = [node.inputs[2 + entry] for entry in stock.idx_list if isinstance(entry, int)]
    arrays = [index for index in indices if index.type.ndim]
    if len(arrays) != 1:
        return bool(arrays)
    if isinstance(arrays[0], Constant) and ((data := arrays[0].data) >= 0).all() and data.dtype != bool:
        return np.unique(data).size < data.size
    return arrays[0].type.dtype != "bool"


@op(inline=True)
def _write(x: Any, y: Any, *indices: Any, stock: Any) -> Any:
    """A write in which every value lands. Stock's pullback is right, and its transpose is the forward mode."""
    return stock(x, y, *indices)


class _SealedWrite(SymbolicOp):
    """Hides a write from PyTensor's algebraic rewrites, which take `x[i].set(y)[i]` to be `y` even if `i` repeats."""

    __props__ = ("stock",)
    stock: AdvancedIncSubtensor

    def build_inner_graph(self, *inputs: Variable) -> list[Variable]:
        return self.stock.make_node(*inputs).outputs


@node_rewriter([AdvancedIncSubtensor])
def seal_write(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Stock's spelling needs the seal too, where the graph reads by the same indices and those may repeat."""
    if not (node.op.set_instead_of_inc and compilation.current(fgraph)) or node.op.inplace:
        return None
    indices = node.inputs[2:]
    readers = (client for client, _ in fgraph.clients[indices[0]] if isinstance(client.op, AdvancedSubtensor))
    if not any(reader.inputs[1:] == indices for reader in readers):
        return None
    if compat.indices_are_unique(unflatten_index_variables(indices, node.op.idx_list), fgraph):
        return None
    return _SealedWrite(stock=node.op)(*node.inputs, return_list=True)


@node_rewriter([_SealedWrite])
def unseal_write(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    return node.op.build_inner_graph(*node.inputs)


register_pass("ofg_seal_writes", dfs_rewriter(seal_write), "fast_run", "fast_compile")
register_pass("ofg_unseal_writes", dfs_rewriter(unseal_write), "minimum_compile")


@op(inline=True)
def _write_last(x: Any, y: Any, *indices: Any, stock: Any) -> Any:
    """A write in which only the last value for each element lands."""
    return _SealedWrite(stock=stock)(x, y, *indices)


ACTS_AS[_write_last] = AdvancedIncSubtensor


@_write_last.pullback
def _write_last_pullback(inputs: list[Any], outputs: list[Any], cotangents: list[Any], *, stock: Any) -> Any:
    (x, _, *indices), read = inputs, AdvancedSubtensor(stock.idx_list)
    overwrite = _SealedWrite(stock=AdvancedIncSubtensor(stock.idx_list, set_instead_of_inc=True))
    # Number the values and write the numbers, so that the backend itself says which ones land. The ones
    # are read, not made from a shape, which would become an `arange` that JAX cannot trace.
    marked = overwrite(pt.zeros_like(x, dtype="int64"), pt.constant(1, dtype="int64"), *indices)
    ones: Any = read(marked, *indices)
    numbers = ones.ravel().cumsum().reshape(ones.shape, ndim=ones.ndim)
    lands = pt.eq(read(overwrite(marked, numbers, *indices), *indices), numbers)

    to_x, _, *to_indices = stock.pullback(inputs, outputs, cotangents)
    to_y = pt.switch(lands, read(cotangents[0], *indices), 0)
    return [to_x, to_y.sum(tuple(range(to_y.ndim - inputs[1].ndim))), *to_indices]


@respells(AdvancedIncSubtensor)
def _from_stock(node: Apply, producer: Producer) -> list[Variable] | None:
    return [_as_our_op(node)] if _may_drop_values(node) and not node.op.inplace else None
