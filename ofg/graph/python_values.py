"""Inputs that the caller gave as Python or NumPy values, which a traced function may go on to compare.

PyTensor's variables compare by identity, so `n == 2`, `n in (1, 2)` and `table.get(n)` would be wrong without a word.
A stand-in answers them from its value, and tells its trace that it holds for that value alone. Without a value, it
raises. To PyTensor itself, which keeps variables in lists and dicts, a stand-in is a variable like any other.
"""

import operator
import sys
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.type import DenseTensorType
from pytensor.tensor.type_other import NoneConst
from pytensor.tensor.variable import TensorConstant, TensorVariable

from ofg.graph.rebuilding import placeholder

_GRAPH_LIBRARIES = ("ofg", "pymc", "pytensor")
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OTHER = ("neg", "abs", "invert", "lt", "le", "gt", "ge", "getitem")


@dataclass(eq=False)
class Watch:
    """Whether a trace has looked at the value of any stand-in."""

    has_looked: bool = False


@dataclass(frozen=True)
class _Origin:
    value: Any
    watches: frozenset[Watch]
    refusal: str | None = None  # if the value is not known


class _StandIn(Variable):
    origin: _Origin

    def __eq__(self, other: object) -> Any:
        if self is other or not self._has_to_answer(other):
            return self is other
        return _look_at(self) == (_look_at(other) if isinstance(other, _StandIn) else other)

    def __ne__(self, other: object) -> Any:
        if self is other or not self._has_to_answer(other):
            return self is not other
        return _look_at(self) != (_look_at(other) if isinstance(other, _StandIn) else other)

    def _has_to_answer(self, other: object) -> bool:
        return (isinstance(other, _StandIn) or not isinstance(other, Variable)) and _user_is_asking()

    def __hash__(self) -> int:
        if self.origin.refusal is None:
            with suppress(TypeError):
                # A lookup that misses compares nothing, so hashing is looking too.
                return hash(_look_at(self) if _user_is_asking() else self.origin.value)
        return object.__hash__(self)

    def clone(self, **_: Any) -> Variable:
        plain = placeholder(self)
        plain.name = self.name
        plain.tag.__update__(self.tag)
        return plain


class _TensorStandIn(_StandIn, TensorVariable):
    """Arithmetic on stand-ins and Python values gives a stand-in, for the sake of `n % 2 == 0`."""


def _user_is_asking() -> bool:
    """Whether the nearest caller outside this module and the standard library is not one that builds graphs."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module != __name__ and (package := module.partition(".")[0]) not in sys.stdlib_module_names:
            return package not in _GRAPH_LIBRARIES
        frame = frame.f_back
    return False


def _tracked(name: str, compute: Callable[..., Any]) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        result = getattr(TensorVariable, name)(*operands)
        is_new = type(result) is TensorVariable and result.owner is not None and result.owner.nout == 1
        if not is_new or any(isinstance(x, Variable) and not isinstance(x, _StandIn) for x in operands):
            return result
        origins = [x.origin for x in operands if isinstance(x, _StandIn)]
        value, refusal = None, next((origin.refusal for origin in origins if origin.refusal), None)
        if refusal is None:
            first, *rest = (x.origin.value if isinstance(x, _StandIn) else x for x in operands)
            try:
                with np.errstate(all="ignore"):
                    value = compute(np.asarray(first), *rest)
            except ArithmeticError, IndexError, TypeError, ValueError:
                return result
        derived = _new(result, _Origin(value, frozenset().union(*(origin.watches for origin in origins)), refusal))
        derived.tag.__update__(result.tag)
        return Apply(result.owner.op, result.owner.inputs, [derived]).out

    return method


for _name in (*_BINARY, *_OTHER):
    setattr(_TensorStandIn, f"__{_name}__", _tracked(f"__{_name}__", getattr(operator, f"__{_name}__")))
for _name in _BINARY:
    _forward = getattr(operator, f"__{_name}__")
    setattr(_TensorStandIn, f"__r{_name}__", _tracked(f"__r{_name}__", lambda x, y, apply=_forward: apply(y, x)))


def has_python_value(argument: Any, converted: Variable) -> bool:
    if isinstance(argument, Variable):
        return isinstance(argument, _StandIn)
    return isinstance(converted, TensorConstant) or converted is NoneConst


def stand_in(variable: Variable, argument: Any, watch: Watch) -> Variable:
    """A root like `variable`, for an argument that is a Python value or an outer trace's stand-in."""
    outer = argument.origin if isinstance(argument, _StandIn) else _Origin(argument, frozenset())
    return _new(variable, _Origin(outer.value, outer.watches | {watch}, outer.refusal))


def guard(variable: Variable, refusal: str) -> Variable:
    """A root like `variable`, which raises if it is compared with a Python value."""
    return _new(variable, _Origin(None, frozenset(), refusal))


def _new(like: Variable, origin: _Origin) -> Variable:
    root = (_TensorStandIn if isinstance(like.type, DenseTensorType) else _StandIn)(like.type, None)
    root.origin = origin
    return root


def _look_at(variable: _StandIn) -> Any:
    if variable.origin.refusal is not None:
        raise TypeError(variable.origin.refusal)
    for watch in variable.origin.watches:
        watch.has_looked = True
    return variable.origin.value


def value_key(argument: Any) -> Hashable:
    """Identifies a Python value or a stand-in's. The stand-in's own trace then holds for that value alone."""
    if isinstance(argument, _StandIn):
        return argument.origin.refusal or value_key(_look_at(argument))
    array = np.asarray(argument)
    return type(argument).__name__, array.dtype, array.shape, array.tobytes()
