"""The op that stands for one loop: how it enters a graph, and how Numba compiles and caches it."""

from collections.abc import Callable, Sequence
from functools import cache
from hashlib import sha256
from importlib.resources import files
from typing import Any

import numba
from numba.core import cgutils
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.link.numba.dispatch.basic import (
    numba_njit,
    register_funcify_and_cache_key,
)
from pytensor.tensor.elemwise import DimShuffle

from ofg import compat
from ofg.backends.numba.emit import LoopEmitter
from ofg.backends.numba.lane_functions import lane_function
from ofg.backends.numba.partition import is_uniform, partition, space_of
from ofg.backends.numba.plan import Compute, LoopPlan, plan_loop
from ofg.backends.numba.scalar_ops import ELEMENTARY, vector_form
from ofg.backends.numba.vectors import numba_type
from ofg.body import Body
from ofg.graphs import copy_if_changed, replace_outputs


class Loop(compat.FinalizedOpFromGraph):
    """A region of a graph that Numba runs as one loop. Its inner graph says what it computes."""

    def __str__(self) -> str:
        return "Loop"

    @property
    def plan(self) -> LoopPlan:
        return plan_loop(self.fgraph.inputs, self.fgraph.toposort(), self.fgraph.outputs)


def fuse_regions(fgraph: FunctionGraph) -> None:
    compat.open_fusible_stock_ops(fgraph)
    new: dict[Variable, Variable] = {}
    in_loops: set[Apply] = set()
    for run in partition(fgraph.toposort()):
        if any(map(_needs_vector_maths, run)):
            in_loops.update(run)
            inputs, outputs, loop = _as_loop(run, fgraph, in_loops)
            new |= zip(outputs, loop.make_node(*(new.get(v, v) for v in inputs)).outputs, strict=True)
            continue
        for node in run:
            new |= zip(node.outputs, copy_if_changed(node, [new.get(v, v) for v in node.inputs]), strict=True)
    replace_outputs(fgraph, [new.get(output, output) for output in fgraph.outputs], reason="ofg_loops")


def _needs_vector_maths(node: Apply) -> bool:
    """Plain arithmetic is left to PyTensor, whose loops LLVM vectorizes well as long as they call nothing."""
    space = space_of(node)
    if space is None or all(space):
        return False
    return type(getattr(node.op, "scalar_op", None)) in ELEMENTARY and "float" in node.outputs[0].type.dtype


def _as_loop(
    run: Sequence[Apply], fgraph: FunctionGraph, in_loops: set[Apply]
) -> tuple[list[Variable], list[Variable], Loop]:
    members = set(run)
    outputs = [v for node in run for v in node.outputs if any(c not in members for c, _ in fgraph.clients[v])]
    inputs: dict[Variable, None] = {}
    for variable in (variable for node in run for variable in node.inputs if variable.owner not in members):
        # A loop reads any strides, so it needs no view made for it.
        while isinstance(variable.owner_op, DimShuffle) and variable.owner not in in_loops:
            variable = variable.owner.inputs[0]
        if not (isinstance(variable, Constant) and is_uniform(variable)):
            inputs[variable] = None
    body = Body(list(inputs), outputs)
    return list(inputs), outputs, Loop(body.inputs, body.outputs, fgraph=body.freeze())


@cache
def _emitter_version() -> str:
    """Changes whenever the code that generates loops does, so that no stale machine code is loaded."""
    sources = sorted(
        (file.name, file.read_bytes()) for file in files(__package__).iterdir() if file.name.endswith(".py")
    )
    return sha256(repr(sources).encode()).hexdigest()


@register_funcify_and_cache_key(Loop)
def _compile_loop(op: Loop, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], str | None]:
    plan = op.plan
    lane_functions, identities = {}, []
    for position, step in enumerate(plan.steps):
        identity: Any = step.action
        if isinstance(step.action, Compute):
            scalar_op, dtypes = step.action.op, [plan.steps[i].dtype for i in step.action.operands]
            key: str | None = type(scalar_op).__name__
            if vector_form(scalar_op, dtypes, step.dtype) is None:
                lane_functions[position], key = lane_function(scalar_op, dtypes)
            identity = key and (key, step.action.operands)
        identities.append(identity and (identity, step.dtype))

    types = [numba.types.Array(numba_type(plan.steps[r.step].dtype), r.ndim, "C") for r in plan.results]
    returned = types[0] if len(types) == 1 else numba.types.Tuple(types)

    @numba.extending.intrinsic
    def run_loop(typing_context: Any, arrays: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            unpacked = zip(arrays, cgutils.unpack_tuple(builder, values[0]), strict=True)
            arguments = [context.make_array(type_)(context, builder, value) for type_, value in unpacked]
            results = LoopEmitter(context, builder, plan, arguments, lane_functions).emit()
            return results[0] if len(results) == 1 else context.make_tuple(builder, returned, results)

        return returned(arrays), generate

    # With fastmath, Numba would put its flags on every instruction of the loop.
    @numba_njit(fastmath=False)
    def ofg_loop(*arrays: Any) -> Any:
        return run_loop(arrays)

    if None in identities:
        return ofg_loop, None
    return ofg_loop, sha256(repr((_emitter_version(), identities, plan.results)).encode()).hexdigest()
