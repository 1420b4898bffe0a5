"""Integers, loops and branches over llvmlite's builder, so that emitting code reads like running it.

Addresses are plain integers. A Python integer stands for itself, and is folded where that is free.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

WORD = ir.IntType(64)
CELL = 8  # bytes in a word
CACHE_LINE = 64

type Integer = Int | int


def as_value(number: Integer) -> ir.Value:
    if isinstance(number, Int):
        return number.value
    return ir.IntType(1)(number) if isinstance(number, bool) else WORD(int(number))


def _operation(name: str, neutral: int | None = None, swap: bool = False) -> Callable[[Int, Integer], Int]:
    def method(self: Int, other: Integer) -> Int:
        if type(other) is int and other == neutral:
            return self
        operands = self.value, as_value(other)
        return Int(self.builder, getattr(self.builder, name)(*(reversed(operands) if swap else operands)))

    return method


def _comparison(symbol: str) -> Callable[[Int, Integer], Any]:
    return lambda self, other: Int(self.builder, self.builder.icmp_signed(symbol, self.value, as_value(other)))


@dataclass(frozen=True, eq=False)
class Int:
    """A signed word, or the truth value of a comparison."""

    builder: Any
    value: ir.Value

    __add__ = __radd__ = _operation("add", 0)
    __mul__ = __rmul__ = _operation("mul", 1)
    __sub__, __rsub__ = _operation("sub", 0), _operation("sub", swap=True)
    __floordiv__, __rfloordiv__ = _operation("sdiv", 1), _operation("sdiv", swap=True)  # rounds toward zero
    __and__ = __rand__ = _operation("and_")
    __or__ = __ror__ = _operation("or_")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __invert__(self) -> Int:
        return Int(self.builder, self.builder.not_(self.value))

    def is_outside(self, length: Integer) -> Int:
        """Whether this is negative, or not below the length."""
        return Int(self.builder, self.builder.icmp_unsigned(">=", self.value, as_value(length)))

    def __bool__(self) -> bool:
        raise TypeError("This is not known until the code runs.")


class MutableInt:
    """An integer that changes as the code runs."""

    def __init__(self, code: Code, initial: Integer) -> None:
        self._builder = code.builder
        with self._builder.goto_entry_block():
            self._pointer = self._builder.alloca(WORD)
        self.set(initial)

    def get(self) -> Int:
        return Int(self._builder, self._builder.load(self._pointer))

    def set(self, number: Integer) -> None:
        self._builder.store(as_value(number), self._pointer)


class Scratch:
    """Hands out consecutive parts of a block of working memory, whose size is known once the code is complete."""

    def __init__(self, address: Int) -> None:
        self._address, self.size = address, 0

    def take(self, n_bytes: int) -> Int:
        start, self.size = self.size, self.size + (n_bytes + CACHE_LINE - 1 & -CACHE_LINE)
        return self._address + start


class Code:
    """Appends instructions to one LLVM function."""

    scratch: Scratch  # in the functions that need any

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def int(self, number: Integer) -> Int:
        return Int(self.builder, as_value(number))

    def select(self, condition: Int | bool, if_true: Integer, if_false: Integer) -> Integer:
        if isinstance(condition, bool):
            return if_true if condition else if_false
        return Int(self.builder, self.builder.select(condition.value, as_value(if_true), as_value(if_false)))

    def min(self, a: Integer, b: Integer) -> Integer:
        return self.select(a < b, a, b)

    def max(self, a: Integer, b: Integer) -> Integer:
        return self.select(a > b, a, b)

    def pointer(self, address: Integer, type_: ir.Type) -> ir.Value:
        return self.builder.inttoptr(as_value(address), type_.as_pointer())

    def address(self, pointer: ir.Value) -> Int:
        return Int(self.builder, self.builder.ptrtoint(pointer, WORD))

    def read(self, table: Integer, cell: Integer = 0) -> Int:
        return Int(self.builder, self.builder.load(self.pointer(table + cell * CELL, WORD)))

    def write(self, table: Integer, cell: Integer, *numbers: Integer) -> None:
        for offset, number in enumerate(numbers):
            self.builder.store(as_value(number), self.pointer(table + (cell + offset) * CELL, WORD))

    def add_atomically(self, address: Integer, term: Integer) -> Int:
        """Gives what the word was before."""
        return Int(self.builder, self.builder.atomic_rmw("add", self.pointer(address, WORD), as_value(term), "seq_cst"))

    def prefetch(self, address: Integer) -> None:
        pointer, flag = self.pointer(address, ir.IntType(8)), ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, flag, flag, flag])
        function = cgutils.get_or_insert_function(self.builder.module, signature, "llvm.prefetch.p0")
        self.builder.call(function, [pointer, flag(0), flag(3), flag(1)])  # data, to be read, into the first cache

    def stack(self, n_bytes: Any, align: Any = CACHE_LINE) -> Int:
        with self.builder.goto_entry_block():
            room = self.builder.alloca(ir.ArrayType(ir.IntType(8), n_bytes))
            room.align = align
            return self.address(room)

    @contextmanager
    def loop(self, stop: Integer, step: Integer = 1, start: Integer = 0) -> Iterator[Int]:
        builder, first = self.builder, self.builder.block
        body, end = builder.append_basic_block("loop"), builder.append_basic_block("done")
        builder.cbranch((self.int(start) < stop).value, body, end)
        builder.position_at_end(body)
        counter = builder.phi(WORD)
        counter.add_incoming(as_value(start), first)
        yield Int(builder, counter)
        following = Int(builder, counter) + step
        counter.add_incoming(following.value, builder.block)
        builder.cbranch((following < stop).value, body, end)
        builder.position_at_end(end)

    @contextmanager
    def while_(self, condition: Callable[[], Int]) -> Iterator[None]:
        test, body, end = (self.builder.append_basic_block(name) for name in ("test", "loop", "done"))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().value, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(end)

    def when(self, condition: Int | bool, likely: bool | None = None) -> Any:
        return self.builder.if_then(as_value(condition), likely)

    def either(self, condition: Int | bool, likely: bool | None = None) -> Any:
        """Gives two contexts: for where the condition holds, and for where it does not."""
        return self.builder.if_else(as_value(condition), likely)

    def ret(self, number: Integer) -> None:
        self.builder.ret(as_value(number))

    def call(self, function: ir.Function, *arguments: Integer) -> Int:
        return Int(self.builder, self.builder.call(function, [as_value(argument) for argument in arguments]))

    def call_external(self, name: str, *arguments: Integer) -> Int:
        """Call a function that takes and returns words."""
        signature = ir.FunctionType(WORD, [WORD] * len(arguments))
        return self.call(cgutils.get_or_insert_function(self.builder.module, signature, name), *arguments)

    def call_address(self, function: Integer, *arguments: Integer) -> Int:
        return self.call(self.pointer(function, ir.FunctionType(WORD, [WORD] * len(arguments))), *arguments)

    def call_shared(self, name: str, define: Callable[..., Integer | None], *arguments: Integer) -> Int:
        """Call a function that `define(code, *parameters)` emits, the first time that this name is used."""
        module = self.builder.module
        if name not in module.globals:
            function = define_function(module, name, len(arguments), define)
            function.linkage = "internal"
        return self.call(module.globals[name], *arguments)


def define_function(module: ir.Module, name: str, n_parameters: int, define: Callable[..., Any]) -> ir.Function:
    function = ir.Function(module, ir.FunctionType(WORD, [WORD] * n_parameters), name)
    for attribute in ("noinline", "nounwind"):
        function.attributes.add(attribute)
    function.attributes.alignstack = CACHE_LINE  # or each vector that spills would straddle two lines
    entry, start = function.append_basic_block("entry"), function.append_basic_block("start")
    code = Code(ir.IRBuilder(entry))
    code.builder.branch(start)
    code.builder.position_at_end(start)
    result = define(code, *(Int(code.builder, parameter) for parameter in function.args))
    code.ret(0 if result is None else result)
    return function


def dot(a: Sequence[Integer], b: Sequence[Integer]) -> Integer:
    """The sum of products, without those that are known to be zero."""
    pairs = [pair for pair in zip(a, b, strict=True) if not any(type(factor) is int and not factor for factor in pair)]
    return sum((x * y for x, y in pairs), start=0)
