"""Emit plain arithmetic on looked-up rows, as of an embedding, one row at a time.

Lanes that went across such rows would check each index, and fetch each cache line, once for every column.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import and_

from ofg.backends.loops.codegen.arithmetic import Arithmetic
from ofg.backends.loops.codegen.reductions import COMBINE, across_lanes, identity
from ofg.backends.loops.codegen.streams import Segment
from ofg.backends.loops.ir.plan import LoopNest, Plan, Storage
from ofg.backends.loops.simd.builder import Code, Int, Integer
from ofg.backends.loops.simd.vectors import MutableVector, Vector


def may_go_by_rows(plan: Plan, nest: LoopNest) -> bool:
    """Not with a total, which needs compensating, nor with a tile that may be laid out by columns."""
    indices = [nest.operands[lookup.index] for operand in nest.operands for lookup in operand.lookups]
    if len(nest.dims) != 2 or not indices or any(index.along[1] or index.lookups for index in indices):
        return False
    has_tile = any(plan.buffers[o.buffer].storage is Storage.TILE and all(o.along) for o in nest.operands)
    stores = [(nest.operands[store.operand], store.combine) for store in nest.stores]
    is_simple = all(target.along[1] or (combine != "set" and not target.is_uniform) for target, combine in stores)
    return nest.is_cheap and is_simple and not has_tile and not nest.lane_calls


def are_dense(code: Code, nest: LoopNest, row: Sequence[Segment]) -> Int:
    moving = (segment for operand, segment in zip(nest.operands, row, strict=True) if operand.along[1])
    return reduce(and_, (code.int(segment.stride) == segment.dtype.itemsize for segment in moving), code.int(True))


def emit_row(steps: Arithmetic, row: Sequence[Segment], length: Integer) -> None:
    """`row` has each operand's segment along it, which must be dense if it moves."""
    nest, code, wide = steps.nest, steps.lanes.code, steps.lanes.target.tuning.row_lanes
    firsts, single = [segment.element(0) for segment in row], steps.lanes.on(code, 1)
    totals = [(store, row[store.operand].dtype) for store in nest.stores if not nest.operands[store.operand].along[1]]

    def emit_columns(width: int, start: Integer, stop: Integer) -> None:
        lanes = single.on(code, width)
        partials = {
            store: MutableVector(lanes.constant(identity(store.combine, dtype), dtype)) for store, dtype in totals
        }
        with code.loop(stop, width, start) as column:

            def address(operand: int) -> Integer:
                return firsts[operand] + column * row[operand].dtype.itemsize

            def load(operand: int) -> Vector:
                if nest.operands[operand].along[1]:
                    return lanes.load(address(operand), row[operand].dtype)
                return lanes.splat(single.load(firsts[operand], row[operand].dtype))

            values = replace(steps, lanes=lanes).emit(load, width, {})
            for store in nest.stores:
                value, combine = values[store.step].astype(row[store.operand].dtype), COMBINE[store.combine]
                if store in partials:
                    partials[store].set(combine(partials[store].get(), value))
                else:
                    combine(load(store.operand), value).store(address(store.operand))
        for store, partial in partials.items():
            before = single.load(firsts[store.operand], row[store.operand].dtype)
            COMBINE[store.combine](before, across_lanes(store.combine, partial.get())).store(firsts[store.operand])

    emit_columns(wide, 0, length & -wide)
    emit_columns(1, length & -wide, length)
