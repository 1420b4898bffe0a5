"""The routines that a plan calls. Linear algebra runs in loops of our own when it is small, and otherwise in LAPACK.

Each routine is one function for all of a kernel's calls. Its first array is its result, which is in C order. It returns
0 unless it ran out of memory.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from ofg.backends.loops.codegen import blas
from ofg.backends.loops.codegen.blas import At
from ofg.backends.loops.codegen.registers import power_of_two
from ofg.backends.loops.codegen.tiling import product
from ofg.backends.loops.simd.builder import CELL, Code, Int, Integer, MutableInt, dot
from ofg.backends.loops.simd.vectors import Lanes, MutableVector, Vector, where


@dataclass(frozen=True)
class Strided:
    dtype: np.dtype
    address: Any
    shape: Sequence[Any]
    strides: Sequence[Any]

    def at(self, *indices: Integer) -> Integer:
        return self.address + dot(indices, self.strides[: len(indices)])


ROUTINES: dict[str, Callable[..., Int]] = {}


def _routine(body: Callable[..., None]) -> None:
    """The body takes lanes that suit a row of its result, two blocks to copy matrices into, and the arguments."""

    def call(single: Lanes, block: Callable[[Any], Int], *arguments: Any) -> Int:
        result, per_register = arguments[0], single.target.register_bytes // 8
        columns = result.shape[-1]
        width = min(power_of_two(columns), 4 * per_register) if isinstance(columns, int) else 2 * per_register
        width = width if body in (_cholesky, _solve_triangular) else 1

        def define(code: Code, *parameters: Int) -> None:
            rest = iter(parameters[2:])

            def rebuilt(given: Any) -> Any:
                if not isinstance(given, Strided):
                    return next(rest)
                return Strided(given.dtype, next(rest), *(list(islice(rest, len(given.shape))) for _ in range(2)))

            body(single.on(code, width), parameters[:2], *map(rebuilt, arguments))

        words = (w for a in arguments for w in ([a.address, *a.shape, *a.strides] if isinstance(a, Strided) else [a]))
        ranks = "".join(str(len(argument.shape)) for argument in arguments if isinstance(argument, Strided))
        name = f"{body.__name__[1:]}_{result.dtype.name}_{ranks}_{width}"
        return single.code.call_shared(name, define, block("left"), block("right"), *words)

    ROUTINES[body.__name__[1:]] = call


def _swap(single: Lanes, dtype: np.dtype, first: Integer, second: Integer) -> None:
    a, b = single.load(first, dtype), single.load(second, dtype)
    a.store(second)
    b.store(first)


def _fail_if(code: Code, condition: Int, result: Strided) -> None:
    with code.when(condition, likely=False):
        code.call_external("memset", result.address, 0xFF, product([result.dtype.itemsize, *result.shape]))  # NaN
        code.ret(0)


@contextmanager
def _vectors(lanes: Lanes, stop: Integer) -> Iterator[tuple[Int, Vector]]:
    """Loop over columns. Gives the first of each vector, and which lanes are before `stop`."""
    with lanes.code.loop(stop, lanes.width) as first:
        remaining = lanes.code.min(stop - first, lanes.width)
        yield first, lanes.constant(range(lanes.width), "int32") < lanes.of_int(remaining, "int32")


def _less_earlier_rows(
    first: Vector, i: Int, factor: Callable[[Integer], Vector], row: Callable[[Integer], Vector]
) -> Vector:
    """`first`, less the sum of `factor(k) * row(k)` below `i`. Odd and even terms add up apart, to wait less."""
    code, sums = first.lanes.code, [MutableVector(first), MutableVector(first.like(0))]

    def subtract(total: MutableVector, k: Integer) -> None:
        total.set(row(k).multiply_add(first.lanes.splat(-factor(k)), total.get()))

    with code.loop(i - 1, 2) as k:
        subtract(sums[1], k)
        subtract(sums[0], k + 1)
    with code.when(i & 1 != 0):
        subtract(sums[0], i - 1)
    return sums[0].get() + sums[1].get()


def _iota(single: Lanes, blocks: Any, result: Strided) -> None:
    with single.code.loop(result.shape[0]) as i:
        single.code.write(result.address, i, i)


def _nonzero(single: Lanes, blocks: Any, positions: Strided, mask: Strided) -> None:
    """Each position is written, and kept only if it is true, so that no branch is mispredicted."""
    code, i, n_found = single.code, MutableInt(single.code, 0), MutableInt(single.code, 0)
    with code.while_(lambda: (n_found.get() < positions.shape[0]) & (i.get() < mask.shape[0])):
        code.write(positions.address, n_found.get(), i.get())
        n_found.set(n_found.get() + single.load(mask.at(i.get()), mask.dtype).as_int())
        i.set(i.get() + 1)


def _describe(single: Lanes, blocks: Any, cells: Strided, array: Strided) -> None:
    single.code.write(cells.address, 0, array.address, *array.shape)


def _finish_trace(single: Lanes, blocks: Any, trace: Strided, n_written: Int, zeroes_rest: Int) -> None:
    """Rotate a trace that has gone round, by three reversals, or else zero the rows that were not reached."""
    code, size, length = single.code, trace.dtype.itemsize, trace.shape[0]
    row, bits = product([size, *trace.shape[1:]]), np.dtype(f"u{size}")
    with code.when((n_written < length) & (zeroes_rest != 0)):
        code.call_external("memset", trace.address + n_written * row, 0, (length - n_written) * row)
    with code.when((n_written > length) & (length > 1)):
        oldest = n_written - n_written // length * length
        for start, stop in [(0, oldest), (oldest, length), (0, length)]:
            with code.loop((stop - start) * row // (2 * size)) as i:
                _swap(single, bits, trace.address + start * row + i * size, trace.address + stop * row - (i + 1) * size)


def _dot(single: Lanes, blocks: Sequence[Int], c: Strided, a: Strided, b: Strided) -> None:
    code, dtype, (m, k), (_, n) = single.code, c.dtype, a.shape, b.shape
    is_small = (code.max(m * n, k) <= blas.LARGEST) & (m * n * k <= single.target.tuning.small_product)
    with code.when(is_small | (k == 0) | (m * n == 0) | (code.max(code.max(m, n), k) > blas.LARGEST)):
        with code.loop(m) as i, code.loop(n) as j:
            total = MutableVector(single.constant(0, dtype))
            with code.loop(k) as p:
                total.set(single.load(a.at(i, p), dtype).multiply_add(single.load(b.at(p, j), dtype), total.get()))
            total.get().store(c.at(i, j))
        code.ret(0)
    (left, a_by_rows, lda), (right, b_by_rows, ldb) = (
        blas.layout(single, *pair) for pair in zip((a, b), blocks, strict=True)
    )

    def by_vector(matrix: At, by_rows: Int, leading: Integer, n_rows: Int, vector: At, step: Integer) -> None:
        stored = code.select(by_rows, k, n_rows), code.select(by_rows, n_rows, k)
        turn = blas.letter(single, by_rows, "TN")
        blas.call(single, "gemv", dtype, turn, *stored, 1.0, matrix, leading, vector, step, 0.0, At(c.address), 1)
        code.ret(0)

    with code.when(n == 1):
        by_vector(left, a_by_rows, lda, m, right, code.select(b_by_rows, ldb, 1))
    with code.when(m == 1):
        by_vector(right, ~b_by_rows, ldb, n, left, code.select(a_by_rows, 1, lda))
    # By columns, the result is the product of the transposes in the other order.
    turns = (blas.letter(single, by_rows, "NT") for by_rows in (b_by_rows, a_by_rows))
    blas.call(single, "gemm", dtype, *turns, n, m, k, 1.0, right, ldb, left, lda, 0.0, At(c.address), n)


def _cholesky(lanes: Lanes, blocks: Any, u: Strided) -> None:
    """The upper triangle becomes U with U.T @ U = A, and the lower one zero."""
    code, single, n, size = lanes.code, lanes.on(lanes.code, 1), u.shape[0], u.dtype.itemsize
    u = replace(u, strides=[n * size, size])
    with code.when(n > lanes.target.tuning.small_triangle):
        code.write(info := code.stack(CELL, CELL), 0, 0)
        blas.call(single, "potrf", u.dtype, "L", n, At(u.address), n, At(info))
        _fail_if(code, code.read(info) != 0, u)
        with code.loop(n) as i:
            code.call_external("memset", u.at(i), 0, i * size)
        code.ret(0)
    with code.loop(n) as i:

        def above(k: Integer) -> Vector:
            return single.load(u.at(k, i), u.dtype)

        square = _less_earlier_rows(above(i), i, above, above)
        _fail_if(code, (square <= 0).any(), u)
        root = square.intrinsic("sqrt")
        with _vectors(lanes, n) as (j, valid):

            def row(k: Integer) -> Vector:
                return lanes.load_where(valid, u.at(k, j), u.dtype)

            scaled = _less_earlier_rows(
                row(i), code.int(code.select(j + lanes.width > i, i, 0)), above, row
            ) * lanes.splat(1 / root)
            column, diagonal = lanes.constant(range(lanes.width), "int32"), lanes.of_int(i - j, "int32")
            where(column > diagonal, scaled, where(column < diagonal, 0, lanes.splat(root))).store_where(
                valid, u.at(i, j)
            )


def _solve_triangular(
    lanes: Lanes, blocks: Sequence[Int], x: Strided, a: Strided, lower: Int, is_unit: Int, checks: Int
) -> None:
    code, single, (n, n_columns), size = lanes.code, lanes.on(lanes.code, 1), x.shape, x.dtype.itemsize
    with code.loop(n * checks) as i:
        _fail_if(code, single.load(a.at(i, i), a.dtype).equals(0).any(), x)
    with code.when((n > lanes.target.tuning.small_triangle) & (n_columns > 0) & (n_columns <= blas.LARGEST)):
        matrix, by_rows, leading = blas.layout(single, a, blocks[0])
        stored = blas.letter(single, by_rows == (lower != 0), "UL")
        diagonal = blas.letter(single, is_unit != 0, "UN")
        with code.when(n_columns == 1):
            turn = blas.letter(single, by_rows, "TN")
            blas.call(single, "trsv", x.dtype, stored, turn, diagonal, n, matrix, leading, At(x.address), 1)
            code.ret(0)
        # By columns, x is its transpose, which is solved for from the right.
        options = "R", stored, blas.letter(single, by_rows, "NT"), diagonal
        blas.call(single, "trsm", x.dtype, *options, n_columns, n, 1.0, matrix, leading, At(x.address), n_columns)
        code.ret(0)
    # Read backward, an upper triangle is a lower one.
    sign, skipped = code.select(lower != 0, 1, -1), code.select(lower != 0, 0, n - 1)
    a = replace(a, address=a.at(skipped, skipped), strides=[stride * sign for stride in a.strides])
    x = replace(x, address=x.address + skipped * n_columns * size, strides=[n_columns * size * sign, size])
    # Two rows at a time, which share the loads of the rows before them.
    with _vectors(lanes, n_columns) as (j, valid), code.loop(n, 2) as i:

        def row(k: Integer) -> Vector:
            return lanes.load_where(valid, x.at(k, j), x.dtype)

        def less(rest: Vector, own: Integer, k: Integer, solved: Vector) -> Vector:
            return solved.multiply_add(lanes.splat(-single.load(a.at(own, k), a.dtype)), rest)

        def solve(own: Integer, rest: Vector) -> Vector:
            pivot = where(single.of_int(is_unit, "bool"), 1, single.load(a.at(own, own), a.dtype))
            # As in BLAS, several columns share one reciprocal.
            (solved := rest / pivot if lanes.width == 1 else rest * lanes.splat(1 / pivot)).store_where(
                valid, x.at(own, j)
            )
            return solved

        pair = [(own, MutableVector(row(own))) for own in (i, code.min(i + 1, n - 1))]
        with code.loop(i) as k:
            earlier = row(k)
            for own, rest in pair:
                rest.set(less(rest.get(), own, k, earlier))
        first = solve(i, pair[0][1].get())
        with code.when(i + 1 < n):
            solve(i + 1, less(pair[1][1].get(), i + 1, i, first))


def _lu(single: Lanes, blocks: Any, a: Strided, pivots: Strided) -> None:
    """With partial pivoting, as LAPACK's. `a` holds the matrix by columns."""
    code, n, dtype, int32 = single.code, a.shape[0], a.dtype, pivots.dtype
    with code.when(n > single.target.tuning.small_lu):
        blas.call(single, "getrf", dtype, n, n, At(a.address), n, At(pivots.address), 0)
        with code.loop(n) as i:
            (single.load(pivots.at(i), int32) - 1).store(pivots.at(i))
        code.ret(0)

    def element(row: Integer, column: Integer) -> Vector:
        return single.load(a.at(column, row), dtype)

    with code.loop(n) as k:
        best = MutableInt(code, k)
        with code.loop(n, start=k + 1) as i:
            best.set(code.select((abs(element(i, k)) > abs(element(best.get(), k))).any(), i, best.get()))
        single.of_int(best.get(), int32).store(pivots.at(k))
        with code.loop(n) as j:
            _swap(single, dtype, a.at(j, k), a.at(j, best.get()))
        with code.when(element(k, k).differs(0).any()), code.loop(n, start=k + 1) as i:
            (factor := element(i, k) / element(k, k)).store(a.at(k, i))
            with code.loop(n, start=k + 1) as j:
                (element(i, j) - factor * element(k, j)).store(a.at(j, i))


for _body in (_iota, _nonzero, _describe, _finish_trace, _dot, _cholesky, _solve_triangular, _lu):
    _routine(_body)
