"""An older Python's code object as plain data, which any version can store and interpret."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from typing import Any, NamedTuple

from ofg.migration.opcodes import OPNAMES


class CodeArguments(NamedTuple):
    """Those of `types.CodeType`, which a pickle calls."""

    argcount: int
    posonlyargcount: int
    kwonlyargcount: int
    nlocals: int
    stacksize: int
    flags: int
    code: bytes
    consts: tuple[Any, ...]
    names: tuple[str, ...]
    varnames: tuple[str, ...]
    filename: str
    name: str
    qualname: str
    firstlineno: int
    linetable: bytes
    exceptiontable: bytes
    freevars: tuple[str, ...]
    cellvars: tuple[str, ...]


class Instruction(NamedTuple):
    name: str
    argument: int
    next: int  # past its cache, which is where jumps count from


class Handler(NamedTuple):
    covers: range
    target: int
    depth: int
    pushes_position: bool


@dataclass(frozen=True, eq=False)
class Bytecode:
    version: tuple[int, int]
    given: CodeArguments
    instructions: dict[int, Instruction]  # by position, in words of two bytes
    handlers: list[Handler]

    @classmethod
    def decode(cls, version: tuple[int, int], given: CodeArguments) -> Bytecode:
        words = [(i, *word) for i, word in enumerate(batched(given.code, 2, strict=True)) if word[0]]
        ends = [*(position for position, _, _ in words[1:]), len(given.code) // 2]
        instructions, extension = {}, 0
        for (position, number, low), end in zip(words, ends, strict=True):
            instructions[position] = instruction = Instruction(OPNAMES[version][number], extension | low, end)
            extension = instruction.argument << 8 if instruction.name == "EXTENDED_ARG" else 0
        handlers = [
            Handler(range(start, start + size), target, packed >> 1, bool(packed & 1))
            for start, size, target, packed in batched(_numbers(given.exceptiontable), 4, strict=True)
        ]
        return cls(version, given, instructions, handlers)

    @property
    def slots(self) -> list[str]:
        """The names of a frame's variables, in the order that instructions number them."""
        given = self.given
        return [*given.varnames, *(name for name in given.cellvars if name not in given.varnames), *given.freevars]


def _numbers(table: bytes) -> Iterator[int]:
    """Each byte has six bits of a number, and a seventh that says whether more follow."""
    number = 0
    for byte in table:
        number = number << 6 | byte & 63
        if not byte & 64:
            yield number
            number = 0
