"""Run the steps of a tape, on one point or on a batch of them."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
from pytensor.compile.ops import FromFunctionOp
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import Elemwise

from ofg.graph.rebuilding import core_op, is_stock
from ofg.testing.batches import Batch, as_batch, entry, performer, wide_form, widened, width_of
from ofg.testing.scans import run_scan

_MAX_ELEMENTS = 2**16  # in a batch, so that it stays in cache


class Step:
    """A node, on numbered values. `call` is the innermost opened call that it came from."""

    def __init__(self, tape: Any, node: Apply, operands: tuple[int, ...], first: int, call: Any) -> None:
        self.tape, self.node, self.operands, self.call = tape, node, operands, call
        self.results = range(first, first + len(node.outputs))
        self.direct: Callable[..., Batch] | None = None
        self.has_run = False  # by which PyTensor's own code has had the chance to refuse its shapes

    @cached_property
    def perform(self) -> Callable[..., list[Any]]:
        return performer(self.node)

    @cached_property
    def body(self) -> Program:
        """Of a scan."""
        step = self.node.op.fgraph
        return self.tape.program(step.inputs, step.outputs)

    @cached_property
    def is_trusted(self) -> bool:
        return is_trusted(self.node)


def is_trusted(node: Apply) -> bool:
    """Whether it runs only PyTensor's own code, which leaves its operands and earlier results alone."""
    core = core_op(node)
    wraps_a_function = isinstance(core, FromFunctionOp) or type(core).__module__.startswith("pytensor.link.")
    return is_stock(node.op) and is_stock(core) and not (wraps_a_function or node.op.destroy_map)


class Program:
    """Some values of a tape, as a function of others."""

    def __init__(self, tape: Any, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> None:
        self.tape, self.inputs, self.outputs = tape, inputs, outputs
        needed, waiting = set(outputs), list(outputs)
        while waiting:
            if (step := tape.steps[waiting.pop()]) is not None:
                waiting += [operand for operand in step.operands if operand not in needed]
                needed.update(step.operands)
        self.steps: list[Step] = list(dict.fromkeys(filter(None, map(tape.steps.__getitem__, sorted(needed)))))
        last_uses = {operand: position for position, step in enumerate(self.steps) for operand in step.operands}
        self.dying: list[list[int]] = [[] for _ in self.steps]
        for value in last_uses.keys() - outputs:
            self.dying[last_uses[value]].append(value)
        self.constants = {value: tape.known[value] for value in needed if value in tape.known}

    @property
    def max_width(self) -> int:
        return max(1, _MAX_ELEMENTS // self.tape.largest)

    def all_steps(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            yield from step.body.all_steps() if isinstance(step.node.op, Scan) else ()

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [result[..., 0].copy() for result in self.batch([np.asarray(array)[..., None] for array in arrays])]

    def batch(self, arguments: Sequence[Batch], forgiving: bool = False) -> list[Batch]:
        """If `forgiving`, a point at which an op raises gives NaN, unless it is the first."""
        run = Run(forgiving)
        with np.errstate(all="ignore"):
            results = run.results(self, arguments)
        if run.lost:
            is_lost = np.isin(np.arange(width_of(arguments)), list(run.lost))
            results = [np.where(is_lost, np.nan, result) for result in results]
        return results

    def evaluated(self, arrays: Sequence[np.ndarray]) -> dict[int, Any]:
        """Each value at one point, as a batch, or the exception that prevented it."""
        with np.errstate(all="ignore"):
            return Run().values(self, [np.asarray(array)[..., None] for array in arrays])

    def call_in_place(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run on these very arrays. As in a compiled function, only results that are declared views get copied."""
        with np.errstate(all="ignore"):
            batches = Run(isolates=False).results(self, [array[..., None] for array in arrays])
        results, taken = [], {*self.inputs, *self.constants}
        for value, batch in zip(self.outputs, batches, strict=True):
            root = value
            while (step := self.tape.steps[root]) and (viewed := step.node.op.view_map.get(root - step.results[0])):
                root = step.operands[viewed[0]]
            results.append(batch[..., 0].copy() if root in taken else batch[..., 0])
            taken.add(root)
        return results


class Run:
    """One evaluation. Unless it `isolates` them, an op that misuses memory can spoil others' values."""

    def __init__(self, forgiving: bool = False, isolates: bool = True) -> None:
        self._forgiving, self._isolates = forgiving, isolates
        self.lost: set[int] = set()

    def results(self, program: Program, arguments: Sequence[Batch]) -> list[Batch]:
        values = self.values(program, arguments, keeps=False)
        results = [values[value] for value in program.outputs]
        if errors := [result for result in results if isinstance(result, Exception)]:
            raise errors[0]
        return results

    def values(self, program: Program, arguments: Sequence[Batch], keeps: bool = True) -> dict[int, Any]:
        """An exception takes the place of each value that it prevents, as a branch that is not taken may raise."""
        values: dict[int, Any] = program.constants | dict(zip(program.inputs, arguments, strict=True))
        has_errors, is_single, largest = False, width_of(arguments) == 1, program.tape.largest
        for step, dying in zip(program.steps, program.dying, strict=True):
            operands = [values[operand] for operand in step.operands]
            try:
                for operand in operands if has_errors and not isinstance(step.node.op, IfElse) else ():
                    if isinstance(operand, Exception):
                        raise operand
                if (direct := step.direct) is None:
                    values.update(zip(step.results, self._apply(step, operands), strict=True))
                    size = values[step.results[0]].size
                else:
                    if not step.has_run:
                        _refuse_runtime_broadcast(step, operands)
                    size = (result := direct(*operands)).size
                    values[step.results[0]] = result
                largest = size if is_single and size > largest else largest
            except Exception as error:
                values.update(dict.fromkeys(step.results, error))
                has_errors = True
            for value in () if keeps else dying:
                del values[value]
        program.tape.largest = max(largest, program.tape.largest)
        return values

    def _apply(self, step: Step, operands: list[Any]) -> list[Batch]:
        op = step.node.op
        if isinstance(op, IfElse):
            return _chosen(*operands)
        if isinstance(op, Scan):
            if width_of(operands if op.info.as_while else operands[:1]) == 1:  # all points take as many steps
                return run_scan(op, operands, lambda arguments: self.results(step.body, arguments))
        elif step.is_trusted and width_of(operands) > 1:
            try:
                if not step.has_run:
                    self._at(step, operands, 0)
                if (results := wide_form(step.node, operands, step.perform)) is not None:
                    return results
            except Exception:  # the loop finds the points that are to blame
                pass
        return self._looped(step, operands)

    def _at(self, step: Step, operands: Sequence[Batch], point: int) -> list[Batch]:
        node = step.node
        given = [entry(batch, point, variable.type) for batch, variable in zip(operands, node.inputs, strict=True)]
        if isinstance(node.op, Scan):
            return self._apply(step, [as_batch(x, v.type) for x, v in zip(given, node.inputs, strict=True)])
        if step.is_trusted or not (self._isolates or node.op.destroy_map):
            results = step.perform(*given)
        else:
            results = list(map(copy_of, step.perform(*map(copy_of, given))))
        step.has_run = True
        return [as_batch(result, variable.type) for result, variable in zip(results, node.outputs, strict=True)]

    def _looped(self, step: Step, operands: Sequence[Batch]) -> list[Batch]:
        first, width = self._at(step, operands, 0), width_of(operands)
        if width == 1:
            return first
        results = [np.array(widened(result, width)) for result in first]
        for point in (point for point in range(1, width) if point not in self.lost):
            try:
                found = self._at(step, operands, point)
            except Exception:
                if not self._forgiving:
                    raise
                self.lost.add(point)
                continue
            for result, own in zip(results, found, strict=True):
                if own.shape[:-1] != result.shape[:-1]:
                    raise ValueError("These points cannot share a batch, as a shape differs between them.")
                result[..., point] = own[..., 0]
        return results


def copy_of(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else deepcopy(value)


def _refuse_runtime_broadcast(step: Step, operands: Sequence[Batch]) -> None:
    if isinstance(step.node.op, Elemwise) and len({operand.shape[:-1] for operand in operands}) > 1:
        Elemwise._check_runtime_broadcast(step.node, operands)
    step.has_run = True


def _chosen(condition: Any, *branches: Any) -> list[Batch]:
    if isinstance(condition, Exception):
        raise condition
    sides = branches[: len(branches) // 2], branches[len(branches) // 2 :]
    taken = [side for side, is_taken in zip(sides, (condition.any(), not condition.all()), strict=True) if is_taken]
    for value in (value for side in taken for value in side if isinstance(value, Exception)):
        raise value
    return [pair[0].copy() if len(pair) == 1 else np.where(condition, *pair) for pair in zip(*taken, strict=True)]
