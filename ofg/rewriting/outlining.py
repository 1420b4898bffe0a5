"""The compiler pass that lets calls share work, and drops what they compute in vain, without inlining them.

It value-numbers the steps of all call bodies together, and then drops dead values. A step belongs to the first
call that computes it. The calls are rebuilt from their live steps: a value that a later call wants, such as a
residual, becomes an output of one and an input of the other. Calls that end up alike share one op.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.graph.traversal import toposort
from pytensor.graph.type import Type

from ofg import compat
from ofg.composite.op_from_graph import OpFromGraph
from ofg.graph.equivalence import structural_key
from ofg.graph.rebuilding import copy_if_changed, copy_node, replace_outputs
from ofg.rewriting import compilation
from ofg.rewriting.call_masks import is_kept_call
from ofg.rewriting.positions import register_pass


class Call(OpFromGraph, compat.FinalizedOpFromGraph):
    """A call that stays in the compiled function, cut to what that function needs of it."""

    is_rigid = True


@dataclass(eq=False, slots=True)
class _Value:
    type: Type
    step: _Step | None = None
    constant: Constant | None = None  # one of a body's own; the outer graph's constants are arguments

    @property
    def is_rematerialized(self) -> bool:
        """Whether each call makes it for itself, as it does a constant or a view."""
        return self.constant is not None or (self.step is not None and self.step.home is None)


@dataclass(eq=False, slots=True)
class _Step:
    node: Apply
    inputs: Sequence[_Value]
    # None for a view, which each call takes for itself: returning one would mean copying it.
    home: _Frame | None
    outputs: Sequence[_Value] = ()
    is_live: bool = False


@dataclass(eq=False, slots=True)
class _Frame:
    """One call, or the outer graph."""

    path: tuple[_Frame, ...] = ()
    items: list[_Step | _Frame] = field(default_factory=list)
    inputs: dict[_Value, None] = field(default_factory=dict)
    outputs: dict[_Value, None] = field(default_factory=dict)


# Sorted work: a node or a call's op, with its operands and its results.
type _Program = list[tuple[Any, Sequence[_Value], Sequence[_Value]]]


class _Outliner:
    def __init__(self, fgraph: FunctionGraph, state: compilation.Compilation) -> None:
        self.fgraph, self.state, self.root = fgraph, state, _Frame()
        self.op_numbers: dict[Op, int] = {}
        self.node_numbers: dict[Apply, int] = {}
        self.numbered: dict[Hashable, Sequence[_Value]] = {}
        self.constants: dict[Hashable, _Value] = {}
        self.ops: dict[Hashable, Call] = {}

    def rebuilt_outputs(self) -> list[Variable]:
        # Earlier outputs first: a value is usually listed before its gradient, and should own what they share.
        nodes = toposort(reversed(self.fgraph.outputs))
        values = {variable: _Value(variable.type) for variable in self.fgraph.variables if variable.owner is None}
        variables = {value: variable for variable, value in values.items()}
        for node in nodes:
            inputs = [values[variable] for variable in node.inputs]
            shares = is_kept_call(node) or not (node.op.view_map or node.op.destroy_map)
            results = (self._take if shares else self._add)(node, inputs, self.root)
            values.update(zip(node.outputs, results, strict=True))
        wanted = [values[output] for output in self.fgraph.outputs]
        self._route(wanted)
        return self._write(self._program(self.root, wanted), variables, wanted, self.root)

    # Numbering

    def _number(self, what: Apply | Call) -> Hashable:
        """Stands for a node's op, which is slow to hash and compare."""
        if isinstance(what, Call):
            return what
        if what not in self.node_numbers:
            self.node_numbers[what] = self.op_numbers.setdefault(what.op, len(self.op_numbers))
        return self.node_numbers[what]

    def _take(self, node: Apply, inputs: Sequence[_Value], frame: _Frame) -> Sequence[_Value]:
        key = (self._number(node), *inputs)
        if key not in self.numbered:
            if is_kept_call(node):
                self.numbered[key] = self._open(node, inputs, frame)
            else:
                self._add(node, inputs, None if node.op.view_map else frame)
        return self.numbered[key]

    def _add(self, node: Apply, inputs: Sequence[_Value], home: _Frame | None) -> Sequence[_Value]:
        step = _Step(node, inputs, home)
        step.outputs = [_Value(output.type, step) for output in node.outputs]
        if home is not None:
            home.items.append(step)
        self.numbered.setdefault((self._number(node), *inputs), step.outputs)
        return step.outputs

    def _open(self, node: Apply, inputs: Sequence[_Value], caller: _Frame) -> list[_Value]:
        frame = _Frame()
        frame.path = (*caller.path, frame)
        caller.items.append(frame)
        body = self.state.stabilized(node.op.body_for(node.inputs))
        values: dict[Variable, _Value] = dict(zip(body.inputs, inputs, strict=True))
        for constant, key in body.constants.items():
            values[constant] = self.constants.setdefault(key, _Value(constant.type, constant=constant))
        for inner in body.nodes:
            results = self._take(inner, [values[variable] for variable in inner.inputs], frame)
            values.update(zip(inner.outputs, results, strict=True))
        return [values[output] for output in body.outputs]

    # Pruning and sharing

    def _route(self, wanted: Iterable[_Value]) -> None:
        """Mark the live steps, and pass each value out of the calls that hold it and into those that use it."""
        uses, seen = [(value, self.root) for value in wanted], set()
        while uses:
            value, user = use = uses.pop()
            if use in seen or value.constant is not None:
                continue
            seen.add(use)
            step = value.step
            if step is not None and (step.home is None or not step.is_live):
                step.is_live = True
                uses.extend((operand, step.home or user) for operand in step.inputs)
            if not value.is_rematerialized:
                source = step.home.path if step is not None and step.home is not None else ()
                common = sum(a is b for a, b in zip(source, user.path, strict=False))
                for frame in source[common:]:
                    frame.outputs[value] = None
                for frame in user.path[common:]:
                    frame.inputs[value] = None

    # Rebuilding

    def _program(self, frame: _Frame, outputs: Iterable[_Value]) -> _Program:
        """The frame's live work, with the views that it and `outputs` need."""
        program: _Program = []
        taken: set[_Step] = set()

        def take_views(values: Iterable[_Value]) -> None:
            for step in (value.step for value in values if value.is_rematerialized):
                if step is not None and step not in taken:
                    taken.add(step)
                    take_views(step.inputs)
                    program.append((step.node, step.inputs, step.outputs))

        for item in frame.items:
            if isinstance(item, _Step) and item.is_live:
                take_views(item.inputs)
                program.append((item.node, item.inputs, item.outputs))
            elif isinstance(item, _Frame) and item.outputs:
                program.append(self._call(item))
        take_views(outputs)
        return program

    def _call(self, frame: _Frame) -> tuple[Call, list[_Value], list[_Value]]:
        program = self._program(frame, ())
        # Ordered by the program alone, so that alike calls get alike signatures.
        inputs = list(dict.fromkeys(v for _, operands, _ in program for v in operands if v in frame.inputs))
        made = [value for _, _, results in program for value in results]
        outputs = [value for value in made if value in frame.outputs]
        steps = ((self._number(what), operands, results) for what, operands, results in program)
        signature = tuple(value.type for value in inputs), structural_key(inputs, steps, outputs, lambda value: value)
        if signature not in self.ops:
            variables = {value: value.type() for value in inputs}
            roots = list(variables.values())
            inner = FunctionGraph(roots, self._write(program, variables, outputs, frame), clone=False)
            self.state.finish(inner)
            self.ops[signature] = Call(inner.inputs, inner.outputs, inline=False, fgraph=inner)
        return self.ops[signature], inputs, outputs

    def _write(
        self,
        program: _Program,
        variables: dict[_Value, Variable],
        outputs: Sequence[_Value],
        frame: _Frame,
    ) -> list[Variable]:
        def variable_of(value: _Value) -> Variable:
            return variables[value] if value.constant is None else value.constant

        for what, operands, results in program:
            arguments = [variable_of(value) for value in operands]
            if isinstance(what, Call):
                made = what.make_node(*arguments).outputs
            else:
                arguments = [old.type.filter_variable(new) for old, new in zip(what.inputs, arguments, strict=True)]
                # A body's nodes are always copied, or the new graph would change them.
                is_outer = frame is self.root and what in self.fgraph.apply_nodes
                made = (copy_if_changed if is_outer else copy_node)(what, arguments)
            variables.update(zip(results, made, strict=True))
        return [variable_of(value) for value in outputs]


class OutlineCalls(GraphRewriter):
    def apply(self, fgraph: FunctionGraph) -> None:
        if (state := compilation.current(fgraph)) and any(map(is_kept_call, fgraph.apply_nodes)):
            replace_outputs(fgraph, _Outliner(fgraph, state).rebuilt_outputs(), reason="ofg_outline")


register_pass("ofg_outline", OutlineCalls(), "minimum_compile")
