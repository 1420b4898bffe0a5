"""Run a scan whose step is all scalars as a plain loop over numbers.

Stock's loop allocates a 0-d array for each result of each step, and divides to find each tap in its circular buffer.
"""

from collections.abc import Callable, Iterator
from hashlib import sha256
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.compile.ops import DeepCopyOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.link.numba.dispatch.basic import numba_funcify_and_cache_key, register_funcify_and_cache_key
from pytensor.scan.op import Scan
from pytensor.tensor.basic import ScalarFromTensor, TensorFromScalar
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.type import DenseTensorType

from ofg.backends.numba.source import compile_source
from ofg.graph.rebuilding import core_op

_TRANSPARENT = (ScalarFromTensor, TensorFromScalar, DeepCopyOp)


class ScalarScan(Scan):
    """A scan that differs from stock's only in how Numba runs it."""


def is_all_scalars(step: Any) -> bool:
    types = [variable.type for variable in step.variables]
    return all(
        isinstance(type_, ps.ScalarType) or (isinstance(type_, DenseTensorType) and not type_.ndim) for type_ in types
    ) and all(
        type(node.op) is Elemwise or isinstance(node.op, (ps.ScalarOp, *_TRANSPARENT)) for node in step.apply_nodes
    )


def _on_numbers(step: Any) -> FunctionGraph:
    numbers: dict[Variable, Variable] = {v: ps.get_scalar_type(v.type.dtype)() for v in step.inputs}

    def number(v: Any) -> Variable:
        return ps.constant(np.asarray(v.data)[()], dtype=v.type.dtype) if isinstance(v, Constant) else numbers[v]

    for node in step.toposort():
        operands = list(map(number, node.inputs))
        results = operands if isinstance(node.op, _TRANSPARENT) else core_op(node).make_node(*operands).outputs
        # Numba computes in wider types, in which `True + True` is 2. Stock's 0-d arrays would cast that.
        casts = (ps.Cast(result.type).make_node(result) for result in results)
        numbers |= zip(node.outputs, (cast.outputs[0] for cast in casts), strict=True)
    return FunctionGraph(list(map(number, step.inputs)), list(map(number, step.outputs)), clone=False)


class _Source:
    """The loop's code. Its arguments are the scan's inputs, named by position."""

    def __init__(self, op: Any, node: Apply) -> None:
        names = [f"a{position}" for position in range(len(node.inputs))]
        self.before, self.after, self.cursors = ["n = a0.item()"], list[str](), list[tuple[str, str]]()
        self.reads, self.writes, self.results = list[str](), list[str](), list[str]()
        info, self._is_while = op.info, op.info.as_while
        for sequence in op.outer_seqs(names):
            self.before.append(f"if len({sequence}) < n: raise ValueError('A sequence is shorter than the scan.')")
            self.reads.append(f"{sequence}[i]")
        buffers = [*op.outer_mitmot(names), *op.outer_mitsot(names), *op.outer_sitsot(names)]
        for position, (buffer, taps) in enumerate(zip(buffers, info.tap_array, strict=True)):
            self.before.append(f"b{position} = {buffer}" + ".copy()" * (position not in op.destroy_map))
            written = info.mit_mot_out_slices[position] if position < info.n_mit_mot else None
            self._tap(f"b{position}", taps, written)
        dtypes = [output.type.dtype for output in node.outputs]
        for position, length in enumerate(op.outer_nitsot(names), start=len(buffers)):
            self.before.append(f"b{position} = np.empty({length}.item(), np.dtype('{dtypes[position]}'))")
            self._tap(f"b{position}", (), None)
        for position, state in enumerate(op.outer_untraced_sit_sot(names), start=len(self.results)):
            self.before.append(f"b{position} = np.full((), {state}.item(), np.dtype('{dtypes[position]}'))")
            self.reads.append(f"b{position}[()]")
            self.writes.append(f"b{position}[()]")
            self.results.append(f"b{position}")
        for constant in op.outer_non_seqs(names):
            self.before.append(f"c{constant} = {constant}.item()")
            self.reads.append(f"c{constant}")

    def _tap(self, buffer: str, taps: tuple[int, ...], written: tuple[int, ...] | None) -> None:
        """A circular buffer that starts with its past values. Unless `written` says where, each step adds one."""
        past = -min([0, *taps])
        self.before.append(f"if n > 0 and not len({buffer}): raise ValueError('A scan has no room for a result.')")
        self.reads += [self._element(buffer, past + tap) for tap in taps]
        self.writes += [self._element(buffer, past + tap) for tap in ((0,) if written is None else written)]
        self.results.append(buffer)
        if written is None:
            unused = f"{buffer} = {buffer}[: i + {past}]" if self._is_while else f"{buffer}[i + {past} :] = 0"
            self.after += [
                f"if len({buffer}) < i + {past}:",  # it has wrapped around, so the oldest value is moved to the front
                f"    {buffer}_old = {buffer}.copy()",
                f"    for j in range(len({buffer})): {buffer}[j] = {buffer}_old[(i + {past} + j) % len({buffer})]",
                f"else: {unused}",
            ]

    def _element(self, buffer: str, offset: int) -> str:
        cursor = f"{buffer}_{offset}"
        if (cursor, buffer) not in self.cursors:
            self.cursors.append((cursor, buffer))
            self.before.append(f"{cursor} = {offset} % max(len({buffer}), 1)")
        return f"{buffer}[{cursor}]"

    def _step(self) -> Iterator[str]:
        yield f"{', '.join([*self.writes, *['done'] * self._is_while])}, = step({', '.join(self.reads)})"
        yield from (f"{at} = 0 if {at} + 1 == len({buffer}) else {at} + 1" for at, buffer in self.cursors)
        yield "i += 1"
        yield from ["if done: break"] * self._is_while

    def lines(self) -> list[str]:
        loop = ["i = 0", "while i < n:", *(f"    {line}" for line in self._step())]
        return [*self.before, *loop, *self.after, f"return {', '.join(self.results)}"]


@register_funcify_and_cache_key(ScalarScan)
def _compile(op: ScalarScan, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], str | None]:
    step, step_key = numba_funcify_and_cache_key(_on_numbers(op.fgraph), fgraph_name="scalar_step")
    function, key = compile_source("scalar_scan", len(node.inputs), _Source(op, node).lines(), step=step)
    return function, step_key and sha256((key + step_key).encode()).hexdigest()
