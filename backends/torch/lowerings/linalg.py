"""Lower linear algebra. Torch's routines take leading batch axes, so `Blockwise` uses this table as it is.

As in PyTensor, a factorization or a solve that fails gives NaN, and reads only the triangle that it is told to.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.blas import BatchedDot
from pytensor.tensor.linalg.constructors import BlockDiagonal
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.decomposition.eigen import Eigh, Eigvalsh
from pytensor.tensor.linalg.decomposition.qr import QR
from pytensor.tensor.linalg.decomposition.svd import SVD
from pytensor.tensor.linalg.inverse import MatrixInverse, MatrixPinv
from pytensor.tensor.linalg.products import Expm
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.linalg.summary import Det, SLogDet
from pytensor.tensor.math import Dot
from torch import linalg

from ofg.backends.torch.fx.builder import Builder, Table, lowers, unsupported, with_lengths
from ofg.backends.torch.fx.checks import require, require_same_length
from ofg.backends.torch.runtime.memory import squeezed, unpack
from ofg.graph.rebuilding import brief, core_op

BATCHED: Table = {}


def _lowers_batched[F: Callable[..., Any]](*op_classes: type) -> Callable[[F], F]:
    return lambda lowering: lowers(*op_classes)(lowers(*op_classes, table=BATCHED)(lowering))


def _register_wrapped[F](register: Callable[..., Any], wrapper: Callable[..., Any], function: F) -> F:
    register(partial(wrapper, function))
    return function


def _routine(*op_classes: type) -> Callable[[Callable[..., Any]], Any]:
    """Register `routine(builder, op, *tensors)`, for floating-point tensors of one dtype."""

    def lowering(routine: Callable[..., Any], builder: Builder, node: Apply, *operands: Variable) -> list[Any]:
        dtype = np.result_type("float32", *(v.type.dtype for v in [*operands, *node.outputs])).name
        results = routine(builder, core_op(node), *(builder.tensor(x, dtype) for x in operands))
        results = results if isinstance(results, list) else [results]
        return [
            builder.cast(result, dtype, output.type.dtype) for result, output in zip(results, node.outputs, strict=True)
        ]

    return partial(_register_wrapped, _lowers_batched(*op_classes), lowering)


@_lowers_batched(Dot, BatchedDot)
def _dot(builder: Builder, node: Apply, x: Variable, y: Variable) -> Any:
    wanted = node.outputs[0].type.dtype
    dtype = wanted if np.dtype(wanted).kind in "fc" else "int64"
    inner = (x, x.type.ndim - 1), (y, max(y.type.ndim - 2, 0))
    require_same_length(builder, *inner, "Cannot multiply {} columns by {} rows.")
    left, right = builder.tensor(x, dtype), builder.tensor(y, dtype)
    # PyTensor writes vectors as matrices, for which Torch has no fast path.
    if x.type.ndim == y.type.ndim == 2 and y.type.shape[1] == 1:
        product = torch.mv(left, squeezed(right, 1)).unsqueeze(1)
    elif x.type.ndim == y.type.ndim == 2 and x.type.shape[0] == 1:
        product = torch.mv(right.transpose(0, 1), squeezed(left, 0)).unsqueeze(0)
    else:
        product = torch.matmul(left, right)
    if x.type.ndim == y.type.ndim == 2:
        lengths = [builder.length_key(x, 0), builder.length_key(y, 1)]
        return with_lengths(builder.cast(product, dtype, wanted), lengths)
    return builder.cast(product, dtype, wanted)


def _nan_where(failed: Any, matrix: Any) -> Any:
    return matrix.masked_fill(failed[..., None, None], math.nan)


def _adjoint(matrix: Any) -> Any:
    return matrix.transpose(-1, -2).conj_physical()


def _mirrored(matrix: Any, lower: bool, hermitian: bool = True) -> Any:
    """The symmetric matrix that one triangle stands for."""
    whole, strict = (matrix.tril(), matrix.tril(-1)) if lower else (matrix.triu(), matrix.triu(1))
    return whole + (_adjoint(strict) if hermitian else strict.transpose(-1, -2))


def _factor(matrix: Any, lower: bool) -> Any:
    factor, info = unpack(linalg.cholesky_ex(matrix, upper=not lower), 2)
    return _nan_where(info != 0, factor)


@_routine(Cholesky)
def _cholesky(builder: Builder, op: Any, matrix: Any) -> Any:
    return _factor(matrix, op.lower)


def _solver(*op_classes: type) -> Callable[[Callable[..., Any]], Any]:
    """Register `solve(op, a, b)`, where `b` is always a matrix."""

    def routine(solve: Callable[..., Any], builder: Builder, op: Any, a: Any, b: Any) -> Any:
        return solve(op, a, b.unsqueeze(-1)).squeeze(-1) if op.b_ndim == 1 else solve(op, a, b)

    return partial(_register_wrapped, _routine(*op_classes), routine)


@_solver(SolveTriangular)
def _solve_triangular(op: Any, a: Any, b: Any) -> Any:
    x = linalg.solve_triangular(a, b, upper=not op.lower, unitriangular=op.unit_diagonal)
    return x if op.unit_diagonal else _nan_where((a.diagonal(0, -2, -1) == 0).any(-1), x)


@_solver(CholeskySolve)
def _solve_factored(op: Any, factor: Any, b: Any) -> Any:
    return torch.cholesky_solve(b, factor, upper=not op.lower)


@_solver(Solve)
def _solve(op: Any, a: Any, b: Any) -> Any:
    if op.assume_a == "pos":
        return _solve_factored(op, _factor(a, op.lower), b)
    if op.assume_a in ("sym", "her"):
        a = _mirrored(a, op.lower, hermitian=op.assume_a == "her")
    elif op.assume_a == "tridiagonal":
        a = a.tril(1).triu(-1)
    x, info = unpack(linalg.solve_ex(a, b), 2)
    return _nan_where(info != 0, x)


@_routine(MatrixInverse)
def _inverse(builder: Builder, op: Any, matrix: Any) -> Any:
    inverse, info = unpack(linalg.inv_ex(matrix), 2)
    require(builder, (info == 0).all(), np.linalg.LinAlgError, "Singular matrix")
    return inverse


@_routine(MatrixPinv)
def _pseudoinverse(builder: Builder, op: Any, matrix: Any) -> Any:
    return linalg.pinv(matrix, rtol=1e-15, hermitian=op.hermitian)


@_routine(Det)
def _determinant(builder: Builder, op: Any, matrix: Any) -> Any:
    return linalg.det(matrix)


@_routine(SLogDet)
def _log_determinant(builder: Builder, op: Any, matrix: Any) -> Any:
    return unpack(linalg.slogdet(matrix), 2)


@_routine(Expm)
def _exponential(builder: Builder, op: Any, matrix: Any) -> Any:
    return linalg.matrix_exp(matrix.contiguous())


@_routine(Eigh, Eigvalsh)
def _eigen(builder: Builder, op: Any, matrix: Any, metric: Any = None) -> Any:
    if metric is not None:
        raise unsupported(f"the op {brief(op)} with two matrices")
    triangle = "L" if op.lower else "U"
    return unpack(linalg.eigh(matrix, triangle), 2) if isinstance(op, Eigh) else linalg.eigvalsh(matrix, triangle)


@_routine(SVD)
def _svd(builder: Builder, op: Any, matrix: Any) -> Any:
    return unpack(linalg.svd(matrix, full_matrices=op.full_matrices), 3) if op.compute_uv else linalg.svdvals(matrix)


@_routine(QR)
def _qr(builder: Builder, op: Any, matrix: Any) -> Any:
    if op.pivoting or op.mode == "raw":
        raise unsupported(f"the op {brief(op)}")
    q, r = unpack(linalg.qr(matrix, "reduced" if op.mode == "economic" else "complete"), 2)
    return r if op.mode == "r" else [q, r]


@lowers(BlockDiagonal)
def _block_diagonal(builder: Builder, node: Apply, *blocks: Variable) -> Any:
    return torch.block_diag(*(builder.tensor(block, node.outputs[0].type.dtype) for block in blocks))
