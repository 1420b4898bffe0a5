"""A plan as pseudocode.

`a0`, `r0` and `t0` are arguments, results and temporaries, `d0` is a dimension, and `n0` an integer that is known
before the loops start.
"""

from collections.abc import Iterator

import numpy as np

from ofg.backends.loops.ir.plan import Buffer, Compute, Constant, Extract, Load, LoopNest, Operand, Plan, Step, Storage

_ASSIGNMENTS = {"set": "=", "add": "+=", "multiply": "*=", "max": "max=", "min": "min="}


def format_plan(plan: Plan) -> str:
    return "\n".join(_Printer(plan).lines())


class _Printer:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._numbers, self._definitions = plan, list[str](), list[str]()
        for position, (kind, *operands) in enumerate(plan.numbers):
            text = self._expression(kind, operands)
            if kind not in ("constant", "length", "item"):
                self._definitions.append(f"n{position} = {text}")
                text = f"n{position}"
            self._numbers.append(text)
        own = [i for i, buffer in enumerate(plan.buffers) if buffer.storage in (Storage.TEMPORARY, Storage.TILE)]
        self._names = [f"t{own.index(i)}" if i in own else self._name(b) for i, b in enumerate(plan.buffers)]

    def _expression(self, kind: str, operands: list) -> str:
        if kind == "constant":
            return str(operands[0])
        if kind == "length":
            return "a{}.shape[{}]".format(*operands)
        if kind == "item":
            return f"a{operands[0]}" + ("" if operands[2] is None else f"[{operands[2]}]")
        # All but a wrapped index end with a step, which is a plain integer.
        step = [] if kind == "wrapped" else [str(operands.pop())]
        texts = ["None" if number is None else self._numbers[number] for number in operands]
        if kind == "advance":
            return " + ".join(texts) + ("" if step == ["1"] else f" * {step[0]}")
        return f"{kind}({', '.join(texts + step)})"

    def _name(self, buffer: Buffer) -> str:
        if buffer.storage is Storage.LITERAL:
            return _literal(buffer.data, buffer.dtype)
        if buffer.storage is Storage.NUMBER:
            return self._numbers[buffer.position]
        return f"{'a' if buffer.storage is Storage.ARGUMENT else 'r'}{buffer.position}"

    def lines(self) -> Iterator[str]:
        plan, numbers = self._plan, self._numbers
        yield from self._definitions
        for check in plan.checks:
            yield f"require {numbers[check.left]} {check.relation} {numbers[check.right]}, or {check.error.name}"
        yield from (f"d{dim} < {numbers[extent]}" for dim, extent in enumerate(plan.extents))
        for name, buffer in zip(self._names, plan.buffers, strict=True):
            if buffer.storage in (Storage.RESULT, Storage.TEMPORARY, Storage.TILE):
                dims = buffer.dims if buffer.storage is Storage.TILE else [None] * len(buffer.dims)
                pairs = zip(dims, buffer.shape, strict=True)
                shape = ", ".join(numbers[length] if dim is None else f"d{dim}" for dim, length in pairs)
                start = "" if buffer.starts_as == "set" else f", from the identity of {buffer.starts_as}"
                yield f"{name}: {buffer.storage.name.lower()} {buffer.dtype}[{shape}]{start}"
        for loop in plan.tile_loops:
            yield f"for each tile of {_dims(loop.tiled)}:" if loop.tiled else "once:"
            for nest in loop.nests:
                yield from [f"  for {_dims(nest.dims)}:"] if nest.dims else []
                yield from (("    " if nest.dims else "  ") + line for line in self._body(nest))

    def _body(self, nest: LoopNest) -> Iterator[str]:
        yield from (f"v{position} = {self._step(nest, step)}" for position, step in enumerate(nest.steps))
        for store in nest.stores:
            yield f"{self._element(nest, nest.operands[store.operand])} {_ASSIGNMENTS[store.combine]} v{store.step}"

    def _step(self, nest: LoopNest, step: Step) -> str:
        match step.action:
            case Constant(data):
                return _literal(data, step.dtype)
            case Load(operand):
                return self._element(nest, nest.operands[operand])
            case Extract(source, output):
                return f"v{source}[{output}]"
            case Compute(op, sources):
                return f"{type(op).__name__}({', '.join(f'v{source}' for source in sources)})"

    def _element(self, nest: LoopNest, operand: Operand) -> str:
        terms = [[start] if start != "0" else [] for start in map(self._numbers.__getitem__, operand.starts)]
        moves = [(*move, f"d{dim}") for dim, move in zip(nest.dims, operand.along, strict=True) if move]
        for lookup in operand.lookups:
            if lookup.axis is not None:
                moves.append((lookup.axis, lookup.step, self._element(nest, nest.operands[lookup.index])))
        for axis, step, index in moves:
            terms[axis].append(index if step == 1 else f"{step} * {index}")
        indices = ", ".join(" + ".join(parts) or "0" for parts in terms)
        return self._names[operand.buffer] + (f"[{indices}]" if terms else "")


def _dims(dims: tuple[int, ...]) -> str:
    return ", ".join(f"d{dim}" for dim in dims)


def _literal(data: bytes, dtype: str) -> str:
    return str(np.frombuffer(data, dtype)[0])
