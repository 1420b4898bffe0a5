"""Give an op leading batch axes.

If every node of the body has a batched form, the result is an ordinary op. Otherwise, or if there are rules, it
keeps the op of one row as its *core*, and each of its derivatives is the core's derivative, batched in turn.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.type import DenseTensorType

from ofg.autodiff.derivatives import Definition
from ofg.autodiff.links import is_live
from ofg.autodiff.overlap import roots_of
from ofg.autodiff.reverse import Shared
from ofg.autodiff.rules import Mode
from ofg.graph.body import Body
from ofg.graph.expansion import Expander
from ofg.graph.ragged import raggedness
from ofg.graph.rebuilding import captured_variables, is_stock, placeholder, term_placeholder
from ofg.graph.vectorizing import BatchShape, batch_rank, loop_over_rows, vectorize_body, with_static_lengths


def vectorize(op: Any, node: Apply, *arguments: Variable) -> list[Variable]:
    if not any(map(batch_rank, arguments, node.inputs, strict=True)):
        return op.make_node(*arguments).outputs
    results = batched_node(op, arguments).outputs
    # A constant argument may have fixed a length that the body does not know.
    shapes = [getattr(output.type, "shape", ()) for output in node.outputs]
    return list(map(with_static_lengths, results, shapes, strict=True))


def batched_node(op: Any, arguments: Sequence[Variable], keeps_core: bool = False) -> Apply:
    """A call of `op` on arguments that have extra leading axes."""
    arguments = [op.adapt(i, argument, batch_rank(argument, op.body.inputs[i])) for i, argument in enumerate(arguments)]
    core = core_for(op, arguments)
    inputs = list(map(placeholder, arguments))
    if core.has_own_derivatives:  # they are written for one row
        core = core.plain(core.body.inputs, core.make_node(*core.body.inputs).outputs)
        definition = definition_with_core(core, inputs)
    elif core.definition.rules or core.definition.core or keeps_core:
        definition = definition_with_core(core, inputs)
    else:
        definition = _plain_definition(core, inputs)
    batched = core.redefined(definition)
    batched.batched_from = core
    return batched.make_node(*arguments)


def core_for(op: Any, arguments: Sequence[Any]) -> Any:
    """The op, with the dtypes and static shapes of one row of these arguments."""
    rows = [
        argument.type.clone(shape=argument.type.shape[batch_rank(argument, own) :])()
        if isinstance(own.type, DenseTensorType)
        else own
        for argument, own in zip(arguments, op.body.inputs, strict=True)
    ]
    return op.specialized_for(rows)


def _varies(inputs: Sequence[Variable], body: Body) -> list[bool]:
    return [bool(BatchShape([given], [own]).full_axes) for given, own in zip(inputs, body.inputs, strict=True)]


def _vectorized(body: Body, inputs: Sequence[Variable]) -> list[Variable] | None:
    if not raggedness(body, _varies(inputs, body)).needs_loop:
        with suppress(NotImplementedError):  # how stock says that a node has no batched form
            return vectorize_body(body, inputs)
    return None


def _plain_definition(core: Any, inputs: list[Variable]) -> Definition:
    outputs = _vectorized(core.body, inputs)
    if outputs is not None and not any(map(_hides_its_derivative, toposort(outputs))):
        return replace(core.definition, body=Body(inputs, outputs))

    # Outputs that have different batch axes become different ops.
    body, given = core.body, dict(zip(core.body.inputs, inputs, strict=True))
    groups: dict[Any, list[Variable]] = defaultdict(list)
    for output in dict.fromkeys(body.outputs):
        used = _used(body.inputs, [output])
        shape = BatchShape([given[own] for own in used], used)
        groups[shape.ndim, shape.full_axes].append(output)
    whole = BatchShape(inputs, body.inputs)
    if list(groups) == [(whole.ndim, whole.full_axes)]:
        return definition_with_core(core, inputs, outputs)
    results: dict[Variable, Variable] = {}
    for group in groups.values():
        results |= zip(group, _batched_graph(core, group, given), strict=True)
    return replace(core.definition, body=Body(inputs, [results[output] for output in body.outputs]))


def _hides_its_derivative(node: Apply) -> bool:
    """Stock vectorizes a loop's pullback node by node, ragged or not, and would bypass our respellings."""
    if not isinstance(node.op, Blockwise):
        return False
    return not (is_stock(node.op.core_op) and hasattr(node.op.core_op, "gufunc_signature"))


def _used(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> list[Variable]:
    reached = set(ancestors(outputs, inputs))
    return [variable for variable in inputs if variable in reached]


def _batched_graph(owner: Any, outputs: list[Variable], given: dict[Variable, Variable]) -> list[Variable]:
    """`outputs` with the keys of `given` replaced by their batched values."""
    used = _used(list(given), outputs)
    captured = captured_variables(used, outputs)
    op, arguments = owner.plain([*used, *captured], outputs), [*(given[own] for own in used), *captured]
    is_batched = any(map(batch_rank, arguments, op.body.inputs, strict=True))
    return (batched_node(op, arguments) if is_batched else op.make_node(*arguments)).outputs


def definition_with_core(core: Any, inputs: list[Variable], outputs: list[Variable] | None = None) -> Definition:
    """The definition of a batched op that takes its derivatives from its core. `outputs` are its vectorized body's."""
    core = core_for(core, inputs)
    body = core.body
    if any(getattr(node.op, "has_own_derivatives", False) for node in body.nodes):  # only their values are needed
        body = Body(body.inputs, Expander(lambda op: op.has_own_derivatives).expand(body.outputs))
    outputs = outputs or _vectorized(body, inputs)
    if outputs is None:
        outputs = loop_over_rows(core, inputs, raggedness(body, _varies(inputs, body)).outputs)
    # A pullback sums over its cotangents, which is right only if they all have the whole batch.
    outputs = list(map(BatchShape(inputs, core.body.inputs).spread, outputs, core.body.outputs, strict=True))
    return Definition(Body(inputs, outputs), {}, core=core)


def batched_derivative(
    core: Any,
    mode: Mode,
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    seeds: Sequence[Variable],
    shared: Shared = None,
) -> list[Variable]:
    core = core_for(core, inputs)
    core_inputs = list(map(placeholder, core.body.inputs))
    core_outputs = core.make_node(*core_inputs).outputs
    seed_primals, target_primals = mode.sides(core_inputs, core_outputs)
    core_seeds = [term_placeholder(p) if is_live(s) else s for p, s in zip(seed_primals, seeds, strict=True)]
    terms: list[Any] = core.derivative(mode, core_inputs, core_outputs, core_seeds, shared or roots_of(inputs))
    if not (live := [target for target, term in enumerate(terms) if is_live(term)]):
        return terms

    given = dict(zip([*core_inputs, *core_seeds], [*inputs, *seeds], strict=True))
    if outputs and _used(core_outputs, terms):
        # A rule that reads a ragged output computes it again, within the loop.
        ragged = raggedness(core.body, _varies(inputs, core.body)).outputs
        given |= {own: output for own, output, flag in zip(core_outputs, outputs, ragged, strict=True) if not flag}
    whole = BatchShape(inputs, core_inputs)
    for target, term in zip(live, _batched_graph(core, [terms[target] for target in live], given), strict=True):
        terms[target] = whole.spread(term, target_primals[target])
        if mode is Mode.REVERSE:
            terms[target] = _summed_over_broadcast(terms[target], whole, inputs[target], core_inputs[target])
    return terms


def _summed_over_broadcast(cotangent: Any, whole: BatchShape, primal: Variable, core: Variable) -> Variable:
    own = BatchShape([primal], [core])
    if axes := [whole.ndim + axis for axis in sorted(whole.full_axes - own.full_axes)]:
        cotangent = cotangent.sum(axes, keepdims=True)
    return cotangent.squeeze(tuple(range(whole.ndim - own.ndim))) if whole.ndim > own.ndim else cotangent


@dataclass(frozen=True)
class _BatchedRule:
    """Pickles from before `Definition.core` hold this as a batched op's rule."""

    op: Any
    mode: Mode

    def __call__(self, inputs: list[Variable], *rest: list[Variable]) -> list[Variable]:
        return batched_derivative(self.op, self.mode, inputs, rest[0] if len(rest) > 1 else [], rest[-1])
