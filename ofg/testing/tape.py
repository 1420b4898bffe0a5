"""Evaluate graphs exactly as they are written, with no compilation, and at many points at once.

A tape numbers values across all the graphs that it is given, with each call opened. So graphs that differ only in
their variables or their calls become one list of steps, and need evaluating once.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from pytensor.compile.builders import OpFromGraph as StockOpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.utils import MissingInputError
from pytensor.tensor.blockwise import Blockwise

from ofg.graph.body import HasBody
from ofg.graph.rebuilding import constant_key, dtype_of, op_key, placeholder
from ofg.testing.batches import Batch, as_batch, direct_form
from ofg.testing.programs import Program, Step, copy_of

type Scope = dict[Variable, int]  # the number of each variable's value

_CALL, _IDENTITY = -1, -2  # kinds of op that are no step


class Tape:
    def __init__(self) -> None:
        self.steps: list[Step | None] = []  # what computes each value
        self.roots: dict[int, Variable] = {}  # constants and shared variables
        self.known: dict[int, Batch] = {}  # and their data
        self.largest = 1  # the most elements that a value has had at one point
        self._scope: Scope = {}
        self._numbers: dict[Hashable, int] = {}
        self._kinds: dict[int, tuple[Any, int]] = {}  # by identity, as hashing an op is slow
        self._equal_ops: dict[Hashable, int] = {}
        self._forms: dict[Hashable, Any] = {}
        self._calls: dict[Hashable, Scope] = {}
        self._programs: dict[Hashable, Program] = {}

    def program(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Program:
        """Equal graphs give the very same program."""
        for variable in inputs:
            if variable not in self._scope:
                self._scope[variable] = self._new_value()
        given = tuple(self._scope[variable] for variable in inputs)
        return self.program_of(given, tuple(map(self.number, outputs)))

    def program_of(self, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Program:
        if (key := (inputs, outputs)) not in self._programs:
            self._programs[key] = Program(self, inputs, outputs)
        return self._programs[key]

    def number(self, target: Variable, scope: Scope | None = None, call: Any = None) -> int:
        stack, scope = [target], self._scope if scope is None else scope
        while stack:
            variable = stack.pop()
            if variable in scope:
                continue
            if (node := variable.owner) is None:
                scope[variable] = self._root(variable)
            elif waiting := [operand for operand in node.inputs if operand not in scope]:
                stack += [variable, *waiting]
            else:
                scope[variable] = self._result(variable, tuple([scope[operand] for operand in node.inputs]), call)
        return scope[target]

    def _new_value(self) -> int:
        self.steps.append(None)
        return len(self.steps) - 1

    def _root(self, variable: Variable) -> int:
        if not isinstance(variable, Constant | SharedVariable):
            raise MissingInputError(f"The graph depends on {variable}, which is not among its inputs.")
        key = constant_key(variable) if isinstance(variable, Constant) else variable
        if key not in self._numbers:
            data = variable.data if isinstance(variable, Constant) else variable.get_value(borrow=True)
            value = self._numbers[key] = self._new_value()
            self.roots[value], self.known[value] = variable, as_batch(copy_of(data), variable.type)
        return self._numbers[key]

    def _result(self, variable: Any, operands: tuple[int, ...], call: Any) -> int:
        node, op = variable.owner, variable.owner.op
        if type(op) is Blockwise and isinstance(op.core_op, StockOpFromGraph) and not op.batch_ndim(node):
            node = Apply(op.core_op, node.inputs, list(map(placeholder, node.outputs)))
            op = node.op
        if (kind := self._kinds.get(id(op))) is None:
            kind = self._kinds[id(op)] = op, self._kind_of(op)
        if kind[1] == _IDENTITY:
            return operands[0]
        if kind[1] == _CALL:
            body = op.body if isinstance(op, HasBody) else op.fgraph
            if (scope := self._calls.get((id(body), operands))) is None:
                scope = self._calls[id(body), operands] = dict(zip(body.inputs, operands, strict=True))
            return self.number(body.outputs[variable.index], scope, (node, call))
        if (first := self._numbers.get((kind[1], operands))) is None:
            first = self._numbers[kind[1], operands] = len(self.steps)
            self.steps += [step := Step(self, node, operands, first, call)] * len(node.outputs)
            signature = kind[1], *[(dtype_of(v), getattr(v.type, "ndim", None)) for v in node.inputs]
            if signature not in self._forms:
                self._forms[signature] = direct_form(node)
            step.direct = self._forms[signature]
        return first + variable.index

    def _kind_of(self, op: Any) -> int:
        perform = getattr(type(op), "perform", None)
        if perform is StockOpFromGraph.perform:
            return _CALL
        if isinstance(op, ViewOp) and perform is ViewOp.perform:
            return _IDENTITY
        return self._equal_ops.setdefault(op_key(op), len(self._equal_ops))
