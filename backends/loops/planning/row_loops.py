"""Run work on short rows, as of a scan's trace or a small matrix, as a loop over rows with an unrolled body.

A tile loop would go across the rows, and pack each column first. That pays only for costly functions of many rows, or
where the rows follow each other in every operand and so are one long row.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from ofg.backends.loops.ir.op_traits import weight_of
from ofg.backends.loops.ir.plan import (
    Allocate,
    Branch,
    Define,
    Loop,
    LoopNest,
    Operand,
    Plan,
    Statement,
    Storage,
    Symbol,
    SymInt,
    TileLoop,
    buffers_of,
)
from ofg.backends.loops.ir.tuning import Tuning


def with_row_loops(plan: Plan, tuning: Tuning, new_symbol: Callable[[], Symbol]) -> Plan:
    buffers = list(plan.buffers)

    def rewritten(statements: Sequence[Statement]) -> tuple[Statement, ...]:
        done = list[Statement]()
        for statement in (part for whole in statements for part in _over_batches(plan, whole, tuning, new_symbol)):
            if isinstance(statement, Loop):
                statement = replace(statement, body=rewritten(statement.body))
            elif isinstance(statement, Branch):
                statement = Branch(statement.condition, rewritten(statement.if_true), rewritten(statement.if_false))
            elif isinstance(statement, TileLoop) and (dim := _row_dim(plan, statement, tuning)) is not None:
                tiles = [i for i in buffers_of(statement) if buffers[i].storage is Storage.TILE]
                for i in tiles:
                    shape = tuple(
                        1 if own == dim else n for own, n in zip(buffers[i].dims, buffers[i].shape, strict=True)
                    )
                    buffers[i] = replace(buffers[i], storage=Storage.TEMPORARY, shape=shape, dims=())
                done = [
                    Allocate(tuple(i for i in s.buffers if i not in tiles)) if isinstance(s, Allocate) else s
                    for s in done
                ]
                statement = _row_loop(plan, statement, dim, tiles, new_symbol)
            done.append(statement)
        return tuple(s for s in done if s != Allocate(()))

    return replace(plan, body=rewritten(plan.body), buffers=tuple(buffers))


def _over_batches(plan: Plan, loop: Statement, tuning: Tuning, new_symbol: Callable[[], Symbol]) -> list[Statement]:
    """Where short rows lie along two long dimensions, as in a batch of traces, two loops take those."""
    if not isinstance(loop, TileLoop) or any(plan.buffers[i].storage is Storage.TILE for i in buffers_of(loop)):
        return [loop]

    def peeled(nest: LoopNest) -> Loop | None:
        long = [dim for dim in nest.dims if not isinstance(n := plan.extents[dim], int) or n > tuning.short_row]
        size = prod(plan.extents[dim] for dim in nest.dims if dim not in long)  # type: ignore[misc]
        if len(long) != 2 or not 1 < size <= tuning.short_row or not _is_plain(nest):
            return None
        # For each operand, the dimensions that it moves along, in the order of its memory.
        orders = [
            [
                dim
                for _, dim in sorted((moves[0][0], dim) for dim, moves in zip(nest.dims, o.along, strict=True) if moves)
            ]
            for o in nest.operands
        ]
        if any(order != sorted(order, key=lambda dim: dim not in long) for order in orders):
            return None
        if not _has_gaps(nest) and len({tuple(order) for order in orders if order}) == 1:
            return None
        outer = _row_loop(plan, TileLoop((), (nest,)), long[0], [], new_symbol)
        *definitions, inner = outer.body
        assert isinstance(inner, LoopNest)
        return replace(outer, body=(*definitions, _row_loop(plan, TileLoop((), (inner,)), long[1], [], new_symbol)))

    loops = list(map(peeled, loop.nests))
    return (
        [new or TileLoop(nest.dims, (nest,)) for new, nest in zip(loops, loop.nests, strict=True)]
        if any(loops)
        else [loop]
    )


def _row_loop(plan: Plan, loop: TileLoop, dim: int, tiles: Sequence[int], new_symbol: Callable[[], Symbol]) -> Loop:
    counter = new_symbol()
    return Loop(counter, plan.extents[dim], tuple(_body(loop, dim, tiles, counter, new_symbol)), 0, new_symbol())


def _row_dim(plan: Plan, loop: TileLoop, tuning: Tuning) -> int | None:
    """The dimension to loop over, if that is the better way."""
    if any(nest.products for nest in loop.nests):
        return None
    lengths: dict[int, Any] = {dim: plan.extents[dim] for nest in loop.nests for dim in nest.dims}
    dims = [dim for dim in loop.tiled if all(isinstance(n, int) for other, n in lengths.items() if other != dim)]
    for dim in sorted(dims, key=lambda dim: sum(len(_across(nest, dim)) for nest in loop.nests)):
        sizes = [prod(lengths[other] for other in nest.dims if other != dim) for nest in loop.nests]
        if not 1 < max(sizes) <= tuning.short_row:
            continue
        if isinstance(lengths[dim], int) and lengths[dim] <= tuning.few_rows:
            weight = sum(weight_of(op, tuning) for nest in loop.nests for op in nest.ops)
            return dim if max(sizes) * weight <= tuning.unrolled_ops else None
        is_plain = all(_is_plain(nest) and not _across(nest, dim) for nest in loop.nests)
        if min(sizes) > 1 and is_plain and any(map(_has_gaps, loop.nests)):
            return dim
    return None


def _across(nest: LoopNest, dim: int) -> list[Operand]:
    """The operands whose rows do not lie along memory."""
    first = [min((axis for moves in operand.along for axis, _ in moves), default=0) for operand in nest.operands]
    row = nest.dims.index(dim)
    return [o for o, least in zip(nest.operands, first, strict=True) if any(axis > least for axis, _ in o.along[row])]


def _is_plain(nest: LoopNest) -> bool:
    # A total is compensated only in a tile loop.
    has_total = any(nest.operands[store.operand].is_uniform for store in nest.stores)
    is_cheap = nest.is_cheap and not nest.lane_calls
    return is_cheap and not has_total and not any(o.lookups for o in nest.operands)


def _has_gaps(nest: LoopNest) -> bool:
    moving = (operand for operand in nest.operands if not operand.is_uniform)
    return any([step for _, step in moves] != [1] for operand in moving for moves in operand.along)


def _body(
    loop: TileLoop, dim: int, tiles: Sequence[int], counter: Symbol, new_symbol: Callable[[], Symbol]
) -> Iterator[Statement]:
    definitions: dict[Any, Define] = {}

    def define(name: str, *operands: SymInt) -> Symbol:
        return definitions.setdefault((name, operands), Define(new_symbol(), name, operands)).symbol

    def in_row(operand: Operand, row: int) -> Operand:
        starts = list(operand.starts)
        for source, step in () if operand.buffer in tiles else operand.along[row]:
            offset = counter if step == 1 else define("multiply", counter, step)
            starts[source] = offset if starts[source] == 0 else define("add", starts[source], offset)
        return replace(operand, starts=tuple(starts), along=operand.along[:row] + operand.along[row + 1 :])

    nests = [
        LoopNest(
            tuple(other for other in nest.dims if other != dim),
            tuple(in_row(operand, nest.dims.index(dim)) for operand in nest.operands),
            nest.steps,
            nest.stores,
        )
        for nest in loop.nests
    ]
    yield from definitions.values()
    yield from [Allocate(tuple(tiles))] * bool(tiles)
    yield from nests
