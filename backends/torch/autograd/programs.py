"""A PyTensor graph that runs on tensors, and the graphs of its derivatives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from pytensor.compile.mode import get_mode
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.basic import Alloc
from pytensor.tensor.type import float_dtypes
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor, is_legacy_batchedtensor

from ofg.autodiff.api import jvp, vjp
from ofg.autodiff.links import Links, Table, mask_of, positions, transpose_table
from ofg.autodiff.reverse import graph_table
from ofg.autodiff.rules import Mode
from ofg.backends.torch.lowerings.tables import lower
from ofg.backends.torch.runtime.memory import is_tracing
from ofg.graph.rebuilding import placeholder

_PLAIN_TYPES = Tensor, torch.nn.Parameter


def is_ordinary(tensors: Sequence[Tensor]) -> bool:
    """Whether these hold data of their own, and nothing is tracing or mapping over them."""
    for x in tensors:
        if type(x) not in _PLAIN_TYPES or x.is_meta or is_functorch_wrapped_tensor(x) or is_legacy_batchedtensor(x):
            return False
    return not is_tracing()


@dataclass(frozen=True, eq=False)
class Runner:
    """A rewritten graph, which is lowered once for each device and kind of tensor that it meets."""

    inputs: Sequence[Variable]
    outputs: Sequence[Variable]
    _lowered: dict[tuple[torch.device, bool], Any] = field(default_factory=dict)

    def __call__(self, tensors: Sequence[Tensor], is_eager: bool) -> tuple[Tensor, ...]:
        key = device, _ = tensors[0].device, is_eager
        if key not in self._lowered:
            self._lowered[key] = lower(self.inputs, self.outputs, *key).forward
        if not torch._C._is_any_autocast_enabled() or device.type == "meta":
            return self._lowered[key](*tensors)
        with torch.autocast(device.type, enabled=False):  # the dtypes are PyTensor's
            return self._lowered[key](*tensors)


def _rewritten(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Runner:
    fgraph = FunctionGraph(list(inputs), list(outputs), clone=True)
    get_mode("OFG_TORCH").optimizer.rewrite(fgraph)
    return Runner(fgraph.inputs, fgraph.outputs)


@dataclass(frozen=True)
class Derivative:
    """`program` takes the primal inputs and then the seeds at these positions, and gives these targets."""

    program: Program
    seeds: list[int]
    targets: list[int]


@dataclass(frozen=True)
class SharedPass:
    """The value and one pullback, cut from a single graph so that neither repeats the other's work."""

    pullback: Derivative
    forward: Runner  # gives the outputs, and then any other residuals
    backward: Runner  # takes the pullback's inputs, and then the residuals
    residuals: list[int]  # their positions among the results of `forward`


class Program:
    """Sets of inputs and of outputs are bit masks, as in `ofg.autodiff.links`."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.real_inputs, self.real_outputs = (
            mask_of(variable.type.dtype in float_dtypes for variable in side) for side in (inputs, outputs)
        )
        self._derivatives: dict[tuple[Mode, int, int], Derivative] = {}
        self._shared: dict[int, SharedPass | None] = {}

    @cached_property
    def runner(self) -> Runner:
        return _rewritten(self.inputs, self.outputs)

    @cached_property
    def by_output(self) -> Table:
        table = graph_table(self.inputs, self.outputs)
        return [row.only(self.real_inputs) if self.real_outputs >> j & 1 else Links() for j, row in enumerate(table)]

    @cached_property
    def by_input(self) -> Table:
        return transpose_table(self.by_output, len(self.inputs))

    @cached_property
    def nullable(self) -> list[int]:
        """The inputs that have a null link."""
        return [position for position, links in enumerate(self.by_input) if links.nulls]

    def derivative(self, mode: Mode, seeded: int, wanted: int) -> Derivative:
        """The wanted terms that these seeds reach, other than the null ones."""
        if (mode, seeded, wanted) in self._derivatives:
            return self._derivatives[mode, seeded, wanted]
        table = self.by_input if mode is Mode.REVERSE else self.by_output
        reached = {target: table[target].only(seeded) for target in positions(wanted)}
        targets = [target for target, links in reached.items() if links.mask and not links.nulls]
        seeds = [seed for seed in positions(seeded) if any(reached[target].mask >> seed & 1 for target in targets)]
        key = mode, sum(1 << seed for seed in seeds), sum(1 << target for target in targets)
        if key not in self._derivatives:
            self._derivatives[key] = self._differentiate(mode, seeds, targets)
        return self._derivatives.setdefault((mode, seeded, wanted), self._derivatives[key])

    def _differentiate(self, mode: Mode, seeds: list[int], targets: list[int]) -> Derivative:
        sides = mode.sides(self.inputs, self.outputs)
        seeded, wanted = [sides[0][seed] for seed in seeds], [sides[1][target] for target in targets]
        terms = list(map(placeholder, seeded))
        results = vjp(seeded, wanted, terms) if mode is Mode.REVERSE else jvp(wanted, seeded, terms)
        return Derivative(Program([*self.inputs, *terms], results), seeds, targets)

    def shared_pass(self, wanted: int) -> SharedPass | None:
        """For the pullback of every output to these inputs. None if that has nothing to compute."""
        if wanted not in self._shared:
            pullback = self.derivative(Mode.REVERSE, self.real_outputs, wanted)
            self._shared[wanted] = self._share(pullback) if pullback.targets else None
        return self._shared[wanted]

    def _share(self, pullback: Derivative) -> SharedPass:
        joint = _rewritten(pullback.program.inputs, [*self.outputs, *pullback.program.outputs])
        inputs, n_outputs = joint.inputs[: len(self.inputs)], len(self.outputs)
        values, gradients = list(joint.outputs[:n_outputs]), joint.outputs[n_outputs:]
        if not set(joint.inputs[len(inputs) :]).isdisjoint(ancestors(values)):
            # A rewrite has merged the two loops of a scan, or taken a length from a cotangent.
            return SharedPass(pullback, self.runner, pullback.program.runner, [])
        stored = {output for node in toposort(values) for output in node.outputs if _is_worth_storing(output)}
        residuals = [variable for variable in ancestors(gradients, stored) if variable in stored]
        results = values + [residual for residual in residuals if residual not in values]
        backward = Runner([*joint.inputs, *residuals], gradients)
        return SharedPass(pullback, Runner(inputs, results), backward, list(map(results.index, residuals)))


def _is_worth_storing(variable: Any) -> bool:
    """Whether to keep it for the backward pass. Views and broadcasts are free to redo, and sizes stay on the host."""
    op = variable.owner.op
    if op.view_map or isinstance(op, Alloc) or all(isinstance(x, Constant) for x in variable.owner.inputs):
        return False
    return variable.type.dtype in float_dtypes or None in getattr(variable.type, "shape", ())
