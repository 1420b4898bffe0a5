"""Build a temporary in the memory of the result that is computed from it, element by element, as its last use."""

from collections import defaultdict
from dataclasses import replace

from ofg.backends.loops.ir.plan import Allocate, LoopNest, Plan, Storage, TileLoop, buffers_of


def with_donations(plan: Plan) -> Plan:
    """Only in the outermost statements, which run once."""
    # A batch's rows may be described to a later statement by their address.
    if any(buffer.storage is Storage.INDIRECT for buffer in plan.buffers):
        return plan
    buffers, users, allocations = list(plan.buffers), defaultdict[int, list[object]](list), dict[int, int]()
    for number, statement in enumerate(plan.body):
        if isinstance(statement, Allocate):
            allocations |= dict.fromkeys(statement.buffers, number)
        for position in buffers_of(statement):
            users[position].append(statement)

    def donating(loop: TileLoop, nest: LoopNest) -> LoopNest:
        used = [operand.buffer for other in loop.nests for operand in other.operands]
        stored = {store.operand for store in nest.stores}
        whole = [(i, o) for i, o in enumerate(nest.operands) if used.count(o.buffer) == 1 and not o.may_repeat]
        indices = {lookup.index for operand in nest.operands for lookup in operand.lookups}  # which are read late
        dying = [
            o
            for i, o in whole
            if i not in stored | indices
            and buffers[o.buffer].storage is Storage.TEMPORARY
            and users[o.buffer][-1] is loop
        ]
        overwriting = []
        for i, target in (pair for pair in whole if pair[0] in stored and users[pair[1].buffer][0] is loop):
            result = buffers[target.buffer]
            if result.storage is not Storage.RESULT or result.starts_as != "set" or target.lookups:
                continue
            for source in dying:
                own = buffers[source.buffer]
                is_alike = (own.dtype, own.shape) == (result.dtype, result.shape)
                is_alike &= replace(source, buffer=target.buffer) == target
                if is_alike and allocations[source.buffer] == allocations[target.buffer]:
                    buffers[source.buffer] = replace(own, donor=target.buffer)
                    dying.remove(source)
                    overwriting.append(i)
                    break
        return replace(nest, overwriting=tuple(overwriting))

    def rewritten(loop: TileLoop) -> TileLoop:
        if any(nest.products for nest in loop.nests):
            return loop
        return replace(loop, nests=tuple(donating(loop, nest) for nest in loop.nests))

    plan = plan.with_outer_loops(rewritten)  # which also sets the donors in `buffers`
    return replace(plan, buffers=tuple(buffers))
