"""A region as a loop: what is computed before it, for each element, and after it. Nothing here needs LLVM."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.scalar.basic import ScalarOp, identity
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum

from ofg.backends.numba.partition import is_uniform, space_of

# For each axis of the loop, the axis of an array that runs along it, or None where the array broadcasts.
type Axes = tuple[int | None, ...]


class Stage(IntEnum):
    BEFORE = 0
    LOOP = 1
    AFTER = 2


@dataclass(frozen=True)
class Literal:
    data: bytes


@dataclass(frozen=True)
class Load:
    argument: int
    axes: Axes


@dataclass(frozen=True)
class Compute:
    op: ScalarOp
    operands: tuple[int, ...]


@dataclass(frozen=True)
class Total:
    """The sum of an operand over the whole loop."""

    operand: int
    accumulator: str


@dataclass(frozen=True)
class PartialSum:
    """The sum of an operand over some axes. It is an array, so it can only be a result."""

    operand: int
    accumulator: str


@dataclass(frozen=True)
class Step:
    """One value. Steps refer to earlier ones by position."""

    action: Literal | Load | Compute | Total | PartialSum
    dtype: str
    stage: Stage


@dataclass(frozen=True)
class Result:
    """A new C-ordered array. Axes of it that the loop does not run along have length 1."""

    step: int
    ndim: int
    axes: Axes


@dataclass(frozen=True)
class LoopPlan:
    rank: int
    steps: tuple[Step, ...]
    results: tuple[Result, ...]

    def at(self, stage: Stage) -> dict[int, Step]:
        return {position: step for position, step in enumerate(self.steps) if step.stage is stage}

    def actions[A](self, kind: type[A], stage: Stage) -> dict[int, A]:
        return {i: step.action for i, step in self.at(stage).items() if isinstance(step.action, kind)}


def plan_loop(inputs: Sequence[Variable], nodes: Sequence[Apply], outputs: Sequence[Variable]) -> LoopPlan:
    """Plan a region, given as sorted nodes. Its arrays may come in through DimShuffles."""
    planner = _Planner(inputs, nodes)
    for node in nodes:
        planner.add(node)
    results = tuple(planner.result(output) for output in outputs)
    return LoopPlan(len(planner.loop_axes), tuple(planner.steps), results)


class _Planner:
    def __init__(self, inputs: Sequence[Variable], nodes: Sequence[Apply]) -> None:
        (space,) = {space for node in nodes if (space := space_of(node)) is not None and not all(space)}
        self.loop_axes = [axis for axis, broadcasts in enumerate(space) if not broadcasts]
        self.steps: list[Step] = []
        self.computed: dict[Variable, int] = {}
        # For each view of an argument: which argument, and which of its axes each of the view's is.
        self.views: dict[Variable, tuple[int, list[int | None]]] = {
            variable: (position, list(range(variable.type.ndim))) for position, variable in enumerate(inputs)
        }

    def add(self, node: Apply) -> None:
        op, (output,) = node.op, node.outputs
        if isinstance(op, DimShuffle) and node.inputs[0] in self.views:
            argument, axes = self.views[node.inputs[0]]
            self.views[output] = argument, [None if axis == "x" else axes[axis] for axis in op.new_order]
            return
        operands = tuple(map(self.step_of, node.inputs))
        if isinstance(op, DimShuffle):
            self.computed[output] = operands[0]
        elif not isinstance(op, Sum):
            stage = max(self.steps[operand].stage for operand in operands)
            self._append(output, Compute(op.scalar_op, operands), stage)
        elif is_uniform(node.inputs[0]):
            self._append(output, Compute(identity, operands), self.steps[operands[0]].stage)
        else:
            kind = Total if is_uniform(output) else PartialSum
            self._append(output, kind(operands[0], str(op.acc_dtype)), Stage.AFTER)

    def step_of(self, variable: Variable) -> int:
        if variable in self.computed:
            return self.computed[variable]
        if isinstance(variable, Constant):
            return self._append(variable, Literal(np.asarray(variable.data).tobytes()), Stage.BEFORE)
        argument, axes = self.views[variable]
        if is_uniform(variable):
            return self._append(variable, Load(argument, (None,) * len(self.loop_axes)), Stage.BEFORE)
        along = tuple(None if variable.type.broadcastable[axis] else axes[axis] for axis in self.loop_axes)
        return self._append(variable, Load(argument, along), Stage.LOOP)

    def result(self, output: Variable) -> Result:
        axes = [axis for axis, broadcasts in enumerate(output.type.broadcastable) if not broadcasts]
        summed = output.owner.op.axis if isinstance(output.owner_op, Sum) and axes else ()
        remaining = iter(axes)
        along = tuple(None if axis in summed else next(remaining, None) for axis in self.loop_axes)
        return Result(self.step_of(output), output.type.ndim, along)

    def _append(self, variable: Variable, action: Literal | Load | Compute | Total | PartialSum, stage: Stage) -> int:
        self.computed[variable] = len(self.steps)
        self.steps.append(Step(action, variable.type.dtype, stage))
        return self.computed[variable]
