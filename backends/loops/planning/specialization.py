"""Which lengths a kernel is worth compiling again for: those that keep a sequential loop's body from being unrolled."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from pytensor.graph.traversal import walk as reachable

from ofg.backends.loops.ir.plan import Call, Loop, LoopNest, Parameter, Plan, Storage, Symbol, SymInt, buffers_of, walk
from ofg.backends.loops.ir.sizes import Sizes


def parameters_of(plan: Plan, sizes: Sizes, symbols: Mapping[SymInt, Parameter]) -> tuple[Parameter, ...]:
    lengths = list[Any]()
    for statement in (statement for loop in plan.every(Loop) for statement in walk(loop.body)):
        if isinstance(statement, LoopNest):
            lengths += [plan.extents[dim] for dim in statement.dims]
        elif isinstance(statement, Call):
            lengths += [length for window in statement.windows for length in window.shape]
    # The body may find a length to be constant, as for a state that it stacks. The rows around it need that too.
    used = (plan.buffers[position] for loop in plan.every(Loop) for position in buffers_of(loop))
    lengths += [length for buffer in used if buffer.storage is not Storage.ARGUMENT for length in buffer.shape[1:]]
    equal = defaultdict[SymInt, list[SymInt]](list)
    for a, b in sizes.equalities:
        equal[a].append(b)
        equal[b].append(a)

    def sources(number: Any) -> list[Any]:
        if not isinstance(number, Symbol):
            return []
        definition = sizes.definitions[number.number]
        return [*equal[number], *(definition.operands if definition else ())]

    return tuple(sorted((symbols[n] for n in reachable(lengths, sources) if n in symbols), key=repr))
