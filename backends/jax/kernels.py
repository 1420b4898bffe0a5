"""A graph of static shapes as one kernel of the loop compiler's, for XLA to call on the CPU."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import jax
import numpy as np
import pytensor.tensor as pt
from pytensor.compile.mode import NUMBA
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.type import float_dtypes, integer_dtypes

from ofg import compat
from ofg.backends.jax.ffi import CustomCall
from ofg.backends.loops.fusion.preparation import prepare
from ofg.backends.loops.lowering.fusible import inner_graphs
from ofg.backends.loops.planning.planner import plan_region
from ofg.backends.loops.runtime.launch import Launcher
from ofg.backends.loops.runtime.variants import Variants
from ofg.backends.loops.simd.target import host_target
from ofg.graph.rebuilding import core_op, dtype_of
from ofg.rewriting import compilation
from ofg.rewriting.enabling import n_threads
from ofg.rewriting.positions import register_pass


@node_rewriter([CheckAndRaise])
def _skip_check(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """As JAX skips it, unless it is known to fail. A sampler may well step where a parameter is not valid."""
    value, *conditions = node.inputs
    return None if any(isinstance(x, Constant) and not x.data for x in conditions) else [value]


register_pass("ofg_skip_checks", dfs_rewriter(_skip_check))
_MODE = NUMBA.including("ofg_skip_checks")


def as_one_kernel(
    inputs: Sequence[Any], outputs: Sequence[Any], shapes: Sequence[tuple[int, ...]]
) -> Callable[..., list[Any]] | None:
    """A function of JAX's arrays, whose results have these shapes. None if no kernel can hold the whole graph."""
    joined = pt.concatenate([pt.specify_shape(y, shape).ravel() for y, shape in zip(outputs, shapes, strict=True)])
    fgraph, target = FunctionGraph(list(inputs), [joined], clone=True), host_target()
    compat.set_active_mode(fgraph, _MODE)
    compilation.begin(fgraph).rewrite_before("ofg_loops", fgraph)
    held = prepare(fgraph, target.tuning, lambda node: True)
    if not held or held != fgraph.apply_nodes or _may_raise(fgraph):
        return None
    planner = partial(plan_region, fgraph.inputs, fgraph.outputs, target.tuning, in_c_order=True)
    launcher = Launcher(Variants(planner, target, n_threads=n_threads()))
    if launcher.python_calls or launcher.variants.plan.parameters:
        return None
    ends = np.cumsum([prod(shape) for shape in shapes])
    call = CustomCall(launcher, [x.type.shape for x in inputs], jax.ShapeDtypeStruct((int(ends[-1]),), joined.dtype))
    types = [(shape, y.dtype) for shape, y in zip(shapes, outputs, strict=True)]

    def function(*arrays: Any) -> list[Any]:
        parts = zip(jax.numpy.split(call(*arrays), ends[:-1]), types, strict=True)
        return [part.reshape(shape).astype(dtype) for part, (shape, dtype) in parts]

    return function


def _may_raise(graph: Any) -> bool:
    """At some points only, where JAX would go on: it gives NaN for a singular matrix, and clamps an index."""
    moving = {x for x in graph.inputs if dtype_of(x) in float_dtypes}
    for node in graph.toposort():
        is_arithmetic = isinstance(node.op, Elemwise | CAReduce | DimShuffle)
        if not is_arithmetic and any(x in moving and dtype_of(x) in integer_dtypes for x in node.inputs):
            return True
        if isinstance(core_op(node), CheckAndRaise | MatrixInverse) or any(map(_may_raise, inner_graphs(node))):
            return True
        if not isinstance(node.op, Shape | Shape_i) and not moving.isdisjoint(node.inputs):
            moving.update(node.outputs)
    return False
