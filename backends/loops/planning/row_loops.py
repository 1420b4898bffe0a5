"""Run plain arithmetic on short rows, such as those of a scan's trace, as a loop over rows with an unrolled body.

A tile loop would go across the rows, and pack each column first. That pays only for costly functions, or where the
rows follow each other in every operand and so are one long row.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from ofg.backends.loops.ir.op_traits import CHEAP
from ofg.backends.loops.ir.plan import (
    Allocate,
    Branch,
    Compute,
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
        for statement in statements:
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
                body = _body(statement, dim, tiles, counter := new_symbol(), new_symbol)
                statement = Loop(counter, plan.extents[dim], tuple(body), 0, new_symbol())
            done.append(statement)
        return tuple(s for s in done if s != Allocate(()))

    return replace(plan, body=rewritten(plan.body), buffers=tuple(buffers))


def _row_dim(plan: Plan, loop: TileLoop, tuning: Tuning) -> int | None:
    """The dimension to loop over, if that is the better way."""
    lengths: dict[int, Any] = {dim: plan.extents[dim] for nest in loop.nests for dim in nest.dims}
    dim = max(lengths, key=lambda dim: lengths[dim] if isinstance(lengths[dim], int) else 2**63)
    if dim not in loop.tiled or not all(isinstance(n, int) for other, n in lengths.items() if other != dim):
        return None
    has_gaps = False
    for nest in loop.nests:
        row, size = nest.dims.index(dim), prod(lengths[other] for other in nest.dims if other != dim)
        is_plain = all(type(step.action.op) in CHEAP for step in nest.steps if isinstance(step.action, Compute))
        # A total is compensated only in a tile loop.
        has_total = any(nest.operands[store.operand].is_uniform for store in nest.stores)
        if not 1 < size <= tuning.short_row or not is_plain or has_total or nest.lane_calls:
            return None
        for operand in (operand for operand in nest.operands if not operand.is_uniform):
            sources = [source for moves in operand.along for source, _ in moves]
            if operand.lookups or any(source > min(sources) for source, _ in operand.along[row]):
                return None
            has_gaps |= any([step for _, step in moves] != [1] for moves in operand.along)
    return dim if has_gaps else None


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
        return Operand(operand.buffer, tuple(starts), operand.along[:row] + operand.along[row + 1 :])

    nests = [
        LoopNest(
            tuple(other for other in nest.dims if other != dim),
            tuple(in_row(operand, nest.dims.index(dim)) for operand in nest.operands),
            nest.steps,
            nest.stores,
        )
        for nest in loop.nests
    ]
    yield from [*definitions.values(), *[Allocate(tuple(tiles))] * bool(tiles), *nests]
