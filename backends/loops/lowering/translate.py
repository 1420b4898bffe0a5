"""Read a graph's nodes, one after another, as the arrays, views and writes of a scope."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Nonzero
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import Shape, Shape_i

from ofg.backends.loops.ir.dataflow import View
from ofg.backends.loops.lowering.fusible import MAX_NUMBERS, WRITES, is_literal, kind_of, may_be_numbers, number_inputs
from ofg.backends.loops.lowering.paired_products import paired_products
from ofg.backends.loops.lowering.scope import Scope

# From a scope, a node and a view of each input, to a view of each output.
type Reader = Callable[..., View | list[View]]
READERS: dict[type, Reader] = {}


def reads(*kinds: type) -> Callable[[Reader], Reader]:
    def register(reader: Reader) -> Reader:
        READERS.update(dict.fromkeys(kinds, reader))
        return reader

    return register


def translate(
    scope: Scope, inputs: Sequence[Variable], outputs: Sequence[Variable], given: Sequence[Any]
) -> list[View]:
    """A view of each output, from a view of each input."""
    # Writes come last, as they can be done in place once all else has read the old values.
    nodes = list(toposort(sorted(outputs, key=lambda output: not isinstance(output.owner_op, WRITES)), inputs))
    clients: dict[Variable, list[Apply | None]] = defaultdict(list)
    for client, variables in [*((node, node.inputs) for node in nodes), (None, outputs)]:
        for variable in variables:
            clients[variable].append(client)
    views: dict[Variable, Any] = {}

    def bind(variables: Sequence[Variable], made: Sequence[Any]) -> None:
        for variable, view in zip(variables, made, strict=True):
            views[variable] = view
            scope.uses[view and view.array] += len(clients[variable])

    def viewed(variables: Sequence[Variable]) -> list[Any]:
        for constant in (variable for variable in variables if variable not in views):
            bind([constant], [_constant(scope, constant, clients[constant])])
        return [views[variable] for variable in variables]

    bind(inputs, given)
    early, paired = _before_numbers(nodes), paired_products(nodes, max_vectors=1)
    around, outer = scope.program.origin, (scope.clients, scope.paired)
    for position, node in enumerate(sorted(nodes, key=lambda node: node not in early)):
        if scope.block.work and position == len(early) > 0:
            scope.barrier()
        scope.make_room()
        scope.program.origin, scope.clients, scope.paired = (*around, node), clients, paired
        operands = viewed(node.inputs)
        made = READERS[kind_of(node.op)](scope, node, *operands)
        bind(node.outputs, made if isinstance(made, list) else [made])
        scope.uses.subtract(view and view.array for view in operands)
    scope.program.origin, (scope.clients, scope.paired), results = around, outer, viewed(outputs)
    scope.uses.subtract(view.array for view in results)
    return results


def _constant(scope: Scope, constant: Any, readers: Sequence[Apply | None]) -> View | None:
    assert isinstance(constant, Constant)
    if constant.data is None:
        return None
    data = np.asarray(constant.data, constant.type.dtype)
    if is_literal(constant):
        return scope.literal(data.flat[0], data.dtype.name, data.shape)
    if np.can_cast(data.dtype, "int64") and data.size <= MAX_NUMBERS:
        return scope.integers(data.astype("int64").astype(object), data.dtype.name)
    tuning = scope.program.tuning
    is_narrow = data.ndim == 2 and data.shape[1] < tuning.long_axis and len(data) >= tuning.min_fixed
    # Lanes go across short rows, so in elementwise work a copy by columns needs no packing.
    is_by_columns = is_narrow and all(node and isinstance(node.op, Elemwise) for node in readers)
    return scope.table(np.asfortranarray(data) if is_by_columns else data)


def _before_numbers(nodes: Sequence[Apply]) -> set[Apply]:
    """The nodes that lengths and positions have to wait for. Doing them first leaves the rest in one block."""
    numbers = {variable for node in nodes for variable in number_inputs(node)}
    awaited, early = set[Variable](), set[Apply]()
    for node in reversed(nodes):
        is_number = not numbers.isdisjoint(node.outputs) and not isinstance(node.op, Shape | Shape_i)
        gives_a_length = isinstance(node.op, Nonzero) or (isinstance(node.op, Scan) and node.op.info.as_while)
        if is_number and all(map(may_be_numbers, node.inputs)):
            numbers.update(node.inputs)
        elif is_number:
            awaited.update(node.outputs)
        if gives_a_length or not awaited.isdisjoint(node.outputs):
            early.add(node)
            awaited.update(node.inputs)
    return early
