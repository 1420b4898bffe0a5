"""Let objects that hold a user's lambdas and local functions go through plain pickle."""

import opcode
import pickle
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from types import FunctionType
from typing import Any, SupportsIndex

_SUSPENDED = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR
_inside_cloudpickle = ContextVar("inside_cloudpickle", default=False)


class HoldsFunctions:
    def _holds_functions(self) -> bool:
        return True

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # A rule may refer back to its op, so the whole object goes into one stream, not each function.
        if _inside_cloudpickle.get() or not self._holds_functions():
            return super().__reduce_ex__(protocol)
        import cloudpickle

        token = _inside_cloudpickle.set(True)
        try:
            return _loads, (cloudpickle.dumps(self), sys.version_info[:2])
        finally:
            _inside_cloudpickle.reset(token)


def _loads(data: bytes, version: tuple[int, int]) -> Any:
    if version != sys.version_info[:2] and b"CodeType" in data:
        raise pickle.UnpicklingError(f"This holds functions that only Python {version[0]}.{version[1]} can load.")
    return pickle.loads(data)


def is_written_in(
    opnames: Mapping[int, str], code: bytes, flags: int, free: Sequence[str], cells: Sequence[str]
) -> bool:
    """Whether bytecode is of the Python with these instructions. Versions number a function's first one differently."""
    found = next((name for number in code[::2] if (name := opnames.get(number)) != "EXTENDED_ARG"), None)
    if free or cells:
        return found == ("COPY_FREE_VARS" if free else "MAKE_CELL")
    return found == "RESUME" or (found == "RETURN_GENERATOR" and bool(flags & _SUSPENDED))


def require_own_bytecode(callables: Iterable[Any]) -> None:
    """The first release did not record its Python, and another's bytecode would run here as nonsense."""
    for each in callables:
        inner = getattr(each, "func", None) or getattr(each, "__func__", None) or each  # of a partial or a method
        function = inner if isinstance(inner, FunctionType) else vars(type(inner)).get("__call__")
        if isinstance(function, FunctionType):
            code = function.__code__
            facts = code.co_code, code.co_flags, code.co_freevars, code.co_cellvars
            if not is_written_in(dict(enumerate(opcode.opname)), *facts):
                raise pickle.UnpicklingError(
                    f"{code.co_qualname} was stored by another version of Python. If that was 3.12 or 3.13, load the "
                    "file with ofg.migration.load."
                )
