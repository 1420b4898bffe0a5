"""Emit a plan as one LLVM function, statement by statement."""

from collections.abc import Mapping, Sequence

from llvmlite import ir

from ofg.backends.loops.codegen import integers
from ofg.backends.loops.codegen.chunks import ChunkedLoop
from ofg.backends.loops.codegen.context import KernelContext
from ofg.backends.loops.codegen.routines import ROUTINES
from ofg.backends.loops.codegen.tile_loop import TileLoopEmitter
from ofg.backends.loops.codegen.unrolled import UnrolledNest
from ofg.backends.loops.ir.plan import (
    Allocate,
    Branch,
    Call,
    Check,
    Chunks,
    Define,
    Loop,
    LoopNest,
    Plan,
    Read,
    Statement,
    Storage,
    TileLoop,
    Window,
    buffers_of,
    walk,
)
from ofg.backends.loops.planning.placement import shared_slots
from ofg.backends.loops.simd.builder import Int, Integer, MutableInt, define_function
from ofg.backends.loops.simd.target import Target


def emit_kernel(plan: Plan, name: str, target: Target) -> ir.Module:
    """`name(frame, constants)` returns a status. `abi.py` describes both."""
    module = ir.Module(name)
    define_function(module, name, 2, lambda code, frame, table: _Kernel(plan, target, code, frame).emit(table))
    return module


class _Kernel(KernelContext):
    def emit(self, constants: Int) -> Integer:
        self.constants = constants
        with self.function():
            self.blocks.place_inputs(constants)
            self._statements(self.plan.body)
            for window, cell in zip(self.plan.results, self.frame.results, strict=True):
                result = self.strided(window)
                self.code.write(self.frame_address, cell + 1, result.address, *result.shape, *result.strides)
        return self.status.get()

    def _statements(self, statements: Sequence[Statement]) -> None:
        code, slots = self.code, shared_slots(self.plan, statements)
        for statement in statements:
            if isinstance(statement, LoopNest | Loop | Branch):
                self.fill(self.first_touch(buffers_of(statement)))
            match statement:
                case Define(symbol, "length" | "stride" as name, (int(argument), int(axis))):
                    skipped = self.plan.arguments[argument][1] if name == "stride" else 0
                    cell = self.frame.arguments[argument] + 1 + skipped + axis
                    self.numbers[symbol] = code.read(self.frame_address, cell)
                case Define(symbol, name, operands):
                    values = (code.int(self.number(operand)) for operand in operands)
                    self.numbers[symbol] = integers.OPERATIONS[name](code, *values)
                case Read(symbol, operand):
                    element = self.strided(Window(operand, ()))
                    self.numbers[symbol] = self.single.load(element.address, element.dtype).as_int()
                case Check(left, relation, right, site):
                    compared = code.int(self.number(left)), code.int(self.number(right))
                    self.fail_if(integers.VIOLATIONS[relation](*compared), site, *compared * (site is not None))
                case Allocate(buffers):
                    self._allocate(buffers, {position: slots[position] for position in buffers if position in slots})
                case LoopNest():
                    UnrolledNest(self, statement).emit()
                case TileLoop(_, _, Chunks() as chunks):
                    ChunkedLoop(self, statement, chunks).emit()
                case TileLoop():
                    TileLoopEmitter(self, statement).emit()
                case Loop():
                    self._loop(statement)
                case Branch():
                    self._branch(statement)
                case Call(routine, windows, numbers):
                    arguments = [*map(self.strided, windows), *map(self.number, numbers)]
                    self.fail_if(ROUTINES[routine](self.single, self.blocks.block, *arguments) != 0, 0, 0)

    def _allocate(self, buffers: Sequence[int], slots: Mapping[int, int]) -> None:
        self.blocks.place_wholes(buffers, slots)
        for position in buffers:
            if (storage := self.plan.buffers[position].storage) is Storage.REGISTERS:
                self.registers.contents[position] = {}
            elif storage is not Storage.TILE:
                self.unfilled.add(position)

    def _changed_registers(self, statement: Loop | Branch) -> list[int]:
        """Those from outside it that it writes to."""
        nests = (part for part in walk([statement]) if isinstance(part, LoopNest))
        written = {nest.operands[store.operand].buffer for nest in nests for store in nest.stores}
        return sorted(written & self.registers.contents.keys())

    def _loop(self, loop: Loop) -> None:
        code, changed = self.code, self._changed_registers(loop)
        taken, count = MutableInt(code, 0), MutableInt(code, self.number(loop.count))
        self.registers.save(changed)
        with code.while_(lambda: taken.get() < count.get()):
            self.numbers[loop.counter] = taken.get()
            self.registers.restore(changed)
            self._statements(loop.body)
            self.registers.save(changed)
            taken.set(taken.get() + 1)
            count.set(code.select(self.number(loop.until) != 0, 0, count.get()))
        self.registers.restore(changed)
        self.numbers[loop.n_taken] = taken.get()

    def _branch(self, branch: Branch) -> None:
        changed = self._changed_registers(branch)
        self.registers.save(changed)
        with self.code.either(self.number(branch.condition) != 0) as sides:
            for side, statements in zip(sides, (branch.if_true, branch.if_false), strict=True):
                with side:
                    self.registers.restore(changed)
                    self._statements(statements)
                    self.registers.save(changed)
        self.registers.restore(changed)
