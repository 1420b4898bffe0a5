"""A plan as pseudocode.

`a0`, `c0`, `r0` and `t0` are arguments, constants, results and temporaries, `d0` is a dimension, and `n0` an integer.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ofg.backends.loops.ir import plan as ir
from ofg.backends.loops.ir.plan import LoopNest, Moves, Operand, Plan, Statement, Step, Storage, SymInt

_ASSIGNMENTS = {"set": "=", "add": "+=", "multiply": "*=", "max": "max=", "min": "min="}
_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "//", "cycle": "%", "less": "<", "equal": "=="}
_PREFIXES = {Storage.ARGUMENT: "a", Storage.CONSTANT: "c", Storage.RESULT: "r"}


def format_plan(plan: Plan) -> str:
    return "\n".join(_Printer(plan).lines(plan.body))


def _indented(lines: Iterator[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


class _Printer:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._lengths, self._temporaries = plan, dict[SymInt, str](), dict[int, str]()

    def _number(self, number: SymInt) -> str:
        return self._lengths.get(number, repr(number))

    def _numbers(self, numbers: Sequence[SymInt]) -> str:
        return ", ".join(map(self._number, numbers))

    def _name(self, position: int) -> str:
        buffer = self._plan.buffers[position]
        if buffer.storage in (Storage.LITERAL, Storage.INTEGERS):
            data = buffer.data
            return _literal(data, buffer.dtype) if isinstance(data, bytes) else f"({self._numbers(data)})"
        if buffer.storage is Storage.INDIRECT:
            return f"*{buffer.data[0]}"
        if buffer.storage in _PREFIXES:
            return f"{_PREFIXES[buffer.storage]}{buffer.position}"
        return self._temporaries.setdefault(position, f"t{len(self._temporaries)}")

    def lines(self, statements: Sequence[Statement]) -> Iterator[str]:
        for statement in statements:
            match statement:
                case ir.Define(symbol, "length" | "stride" as name, (position, axis)):
                    self._lengths[symbol] = f"a{position}.{'shape' if name == 'length' else 'strides'}[{axis}]"
                case ir.Define(symbol, name, operands) if name in _INFIX:
                    yield f"{symbol} = " + f" {_INFIX[name]} ".join(map(self._number, operands))
                case ir.Define(symbol, name, operands):
                    yield f"{symbol} = {name}({self._numbers(operands)})"
                case ir.Read(symbol, operand):
                    yield f"{symbol} = {self._element(operand, [])}"
                case ir.Check(left, relation, right, site):
                    condition = f"{self._number(left)} {relation} {self._number(right)}"
                    error = None if site is None else self._plan.sites[site].error.kind.__name__
                    yield f"require {condition}, or {error}" if error else f"assume {condition}"
                case ir.Allocate(buffers):
                    yield from map(self._declaration, buffers)
                case LoopNest():
                    yield from self._nest(statement, "unrolled ")
                case ir.TileLoop(tiled, nests):
                    yield f"for each tile of {', '.join(f'd{dim}' for dim in tiled)}:"
                    yield from _indented(line for nest in nests for line in self._nest(nest, ""))
                case ir.Loop(counter, count, body, until):
                    yield f"for {counter} in order, below {self._number(count)}:"
                    yield from _indented(self.lines(body))
                    yield from [f"  stop if {self._number(until)}"] * (until != 0)
                case ir.Branch(condition, if_true, if_false):
                    yield from [f"if {self._number(condition)}:", *_indented(self.lines(if_true))]
                    yield from ["else:", *_indented(self.lines(if_false))]
                case ir.Call(routine, windows, numbers):
                    arrays = (self._element(w.operand, [f"(:{self._number(n)})" for n in w.shape]) for w in windows)
                    yield f"{routine}({', '.join([*arrays, *map(self._number, numbers)])})"

    def _declaration(self, position: int) -> str:
        buffer = self._plan.buffers[position]
        pairs = zip(buffer.dims or [None] * len(buffer.shape), buffer.shape, strict=True)
        shape = ", ".join(self._number(length) if dim is None else f"d{dim}" for dim, length in pairs)
        start = "" if buffer.starts_as == "set" else f", from the identity of {buffer.starts_as}"
        return f"{self._name(position)}: {buffer.storage.name.lower()} {buffer.dtype}[{shape}]{start}"

    def _nest(self, nest: LoopNest, kind: str) -> Iterator[str]:
        dims = ", ".join(f"d{dim} < {self._number(self._plan.extents[dim])}" for dim in nest.dims)
        yield f"{kind}for {dims}:" if dims else "once:"
        yield from (f"  v{position} = {self._step(nest, step)}" for position, step in enumerate(nest.steps))
        for store in nest.stores:
            yield f"  {self._in_nest(nest, store.operand)} {_ASSIGNMENTS[store.combine]} v{store.step}"

    def _step(self, nest: LoopNest, step: Step) -> str:
        match step.action:
            case ir.Constant(data):
                return _literal(data, step.dtype)
            case ir.Load(operand):
                return self._in_nest(nest, operand)
            case ir.Extract(source, output):
                return f"v{source}[{output}]"
            case ir.Compute(op, sources):
                return f"{type(op).__name__}({', '.join(f'v{source}' for source in sources)})"

    def _in_nest(self, nest: LoopNest, position: int) -> str:
        operand = nest.operands[position]
        lookups = [(lookup.moves, self._in_nest(nest, lookup.index)) for lookup in operand.lookups]
        return self._element(operand, [f"d{dim}" for dim in nest.dims], lookups)

    def _element(self, operand: Operand, indices: Sequence[str], lookups: Sequence[tuple[Moves, str]] = ()) -> str:
        terms = [[self._number(start)] * (start != 0) for start in operand.starts]
        for moves, index in [*zip(operand.along, indices, strict=True), *lookups]:
            for axis, step in moves:
                terms[axis].append(index if step == 1 else f"{self._number(step)} * {index}")
        subscript = ", ".join(" + ".join(parts) or "0" for parts in terms)
        return self._name(operand.buffer) + (f"[{subscript}]" if terms else "")


def _literal(data: bytes, dtype: str) -> str:
    return str(np.frombuffer(data, dtype)[0])
