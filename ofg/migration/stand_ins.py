"""Make a code object of this Python that has an older one's signature, and interprets it."""

import opcode
import pickle
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import CodeType
from typing import Any

from ofg.migration.bytecode import Bytecode, CodeArguments
from ofg.migration.interpreter import Interpreted
from ofg.migration.opcodes import OPNAMES
from ofg.pickling import is_written_in


def code_from_pickle(*arguments: Any) -> CodeType:
    given = CodeArguments(*arguments)
    facts = given.code, given.flags, given.freevars, given.cellvars
    if is_written_in(dict(enumerate(opcode.opname)), *facts):
        return CodeType(*given)
    for version, opnames in OPNAMES.items():
        if is_written_in(opnames, *facts):
            return _stand_in(Bytecode.decode(version, given))
    raise pickle.UnpicklingError(f"{given.qualname} was stored by neither this Python, nor 3.12 or 3.13.")


def _global_names(code: Bytecode) -> list[str]:
    shifts = {"LOAD_GLOBAL": 1, "STORE_GLOBAL": 0, "LOAD_NAME": 0}
    own = (code.given.names[i >> shifts[name]] for name, i, _ in code.instructions.values() if name in shifts)
    inner = (Interpreted.within(constant).code for constant in code.given.consts if isinstance(constant, CodeType))
    return list(dict.fromkeys([*own, *(name for each in inner for name in _global_names(each))]))


def _stand_in(code: Bytecode) -> CodeType:
    """Its source has only numbered names. The lambda makes a later pickle hold the closure and the globals."""
    given, global_names = code.given, _global_names(code)
    n_positional, n_named = given.argcount, given.argcount + given.kwonlyargcount
    has_rest, has_keywords = (bool(given.flags & flag) for flag in (CO_VARARGS, CO_VARKEYWORDS))
    names = [f"a{i}" for i in range(n_named + has_rest + has_keywords)]
    parameters = names[:n_positional]
    parameters[given.posonlyargcount : given.posonlyargcount] = ["/"] * bool(given.posonlyargcount)
    parameters += [f"*{names[n_named]}"] if has_rest else ["*"] * bool(given.kwonlyargcount)
    parameters += [*names[n_positional:n_named], *([f"**{names[-1]}"] if has_keywords else [])]
    cells = [f"c{i:06}" for i in range(len(given.freevars))]  # a closure is sorted by name
    scope = [*cells, *(f"g{i}" for i in range(len(global_names)))]
    source = (
        f"def outer({', '.join(cells)}):\n"
        f"    return lambda {', '.join(parameters)}: 'code'.call([{', '.join(names)}], lambda: [{', '.join(scope)}])"
    )
    template = _inner(_inner(compile(source, "<stored>", "exec")))
    consts = [
        each.replace(co_names=tuple(global_names))
        if isinstance(each, CodeType)
        else Interpreted(code)
        if each
        else each
        for each in template.co_consts
    ]
    return template.replace(
        co_consts=tuple(consts),
        co_varnames=given.varnames[: len(names)],
        co_freevars=given.freevars,
        co_filename=given.filename,
        co_name=given.name,
        co_qualname=given.qualname,
        co_firstlineno=given.firstlineno,
    )


def _inner(code: CodeType) -> CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))
