"""Calls to the BLAS and LAPACK that SciPy exports. They take every argument by address, and matrices by columns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ofg.backends.loops.codegen.memory import reserve
from ofg.backends.loops.simd.builder import CELL, Int, Integer, MutableInt
from ofg.backends.loops.simd.vectors import Lanes

LIBRARIES = {"gemm": "blas", "gemv": "blas", "trsm": "blas", "trsv": "blas", "potrf": "lapack", "getrf": "lapack"}
PREFIX = "ofg_scipy_"
LARGEST = 2**31 - 1  # of a length or a stride


@dataclass(frozen=True)
class At:
    """An argument that is an address already."""

    address: Integer


def call(single: Lanes, name: str, dtype: np.dtype, *arguments: Any) -> None:
    code, addresses = single.code, list[Integer]()
    for argument in arguments:
        addresses.append(argument.address if isinstance(argument, At) else (cell := code.stack(CELL, CELL)))
        if isinstance(argument, float):
            single.constant(argument, dtype).store(cell)
        elif not isinstance(argument, At):  # in a little-endian word, a letter or a narrower integer comes first
            code.write(cell, 0, ord(argument) if isinstance(argument, str) else argument)
    code.call_external(f"{PREFIX}{'d' if dtype.itemsize == 8 else 's'}{name}", *addresses)


def letter(single: Lanes, condition: Int, letters: str) -> Integer:
    """The first of two letters if the condition holds."""
    return single.code.select(condition, *map(ord, letters))


def layout(single: Lanes, matrix: Any, block: Int) -> tuple[At, Int, Integer]:
    """Its address, whether it is stored by rows, and its leading dimension. Odd strides take a copy, in the block."""
    code, size = single.code, matrix.dtype.itemsize

    def leading(outer: int) -> tuple[Int, Integer]:
        (n, stride), (length, step) = ((matrix.shape[axis], matrix.strides[axis]) for axis in (outer, 1 - outer))
        elements = code.select(n == 1, length, stride // size)
        is_even = ((n == 1) | (elements * size == stride)) & ((length == 1) | (step == size))
        return is_even & (elements >= length) & (elements <= LARGEST) & (matrix.address & size - 1 == 0), elements

    (by_rows, row), (by_columns, column) = leading(0), leading(1)
    address, (n_rows, n_columns) = MutableInt(code, matrix.address), matrix.shape
    with code.when(~(by_rows | by_columns), likely=False):
        address.set(copy := reserve(single, block, n_rows * n_columns * size))
        with code.when(copy == 0):
            code.ret(1)
        with code.loop(n_rows) as i, code.loop(n_columns) as j:
            single.load(matrix.at(i, j), matrix.dtype).store(copy + (i * n_columns + j) * size)
    return (
        At(address.get()),
        by_rows | ~by_columns,
        code.select(by_rows, row, code.select(by_columns, column, n_columns)),
    )
