"""Run the bytecode of Python 3.12 and 3.13. A stored function only builds a graph, so its speed does not matter."""

import builtins
import operator
import types
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from inspect import CO_GENERATOR
from typing import Any

from ofg.migration.bytecode import Bytecode

_NULL = object()  # an unbound variable, or the gap beside a callable that is no method
_BINARY = "add and_ floordiv lshift matmul mul mod or_ pow rshift sub truediv xor".split()  # noqa: SIM905
_OPERATORS = [getattr(operator, name) for name in [*_BINARY, *(f"i{name.rstrip('_')}" for name in _BINARY)]]
_COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge]
_CONVERSIONS: list[Callable[[Any], Any]] = [lambda value: value, str, repr, ascii]
_INTRINSICS: dict[int, Callable[[Any], Any]] = {3: lambda error: error, 5: operator.pos, 6: tuple}
_MATCH_THEMSELVES = (bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)


class Interpreted:
    """What a stand-in code object calls, and has among its constants."""

    def __init__(self, code: Bytecode) -> None:
        self.code = code
        for name, argument, _ in code.instructions.values():
            is_known = argument in _INTRINSICS if name == "CALL_INTRINSIC_1" else name in INSTRUCTIONS
            if not is_known:
                raise NotImplementedError(
                    f"The stored function {code.given.qualname} uses `async`, `except*` or type parameters ({name}), "
                    "which cannot be migrated."
                )

    @staticmethod
    def within(code: types.CodeType) -> Interpreted:
        return next(constant for constant in code.co_consts if isinstance(constant, Interpreted))

    def call(self, arguments: Sequence[Any], scope: Any) -> Any:
        """`scope` is a function with the globals and the closure to run in."""
        frame = _Frame(self.code, arguments, scope)
        return frame.generate() if self.code.given.flags & CO_GENERATOR else frame.resume()


class _Frame:
    def __init__(self, code: Bytecode, arguments: Sequence[Any], scope: Any, namespace: Any = None) -> None:
        self.code, self.names, self.consts = code, code.given.names, code.given.consts
        self.globals, self.namespace, self.is_312 = scope.__globals__, namespace, code.version == (3, 12)
        cells = scope.__closure__ or ()
        self.slots: list[Any] = [*arguments, *[_NULL] * (len(code.slots) - len(arguments) - len(cells)), *cells]
        self.stack, self.position = list[Any](), 0
        self.keywords: Sequence[str] = ()
        self.handled: Any = None
        self.stop: str | None = None

    def resume(self, error: BaseException | None = None) -> Any:
        """Run until the code returns or yields."""
        self.stop, at = None, self.position - 1
        while not self.stop:
            try:
                if error is not None:
                    raise error
                name, argument, following = self.code.instructions[at := self.position]
                self.position = following
                INSTRUCTIONS[name](self, argument)
            except BaseException as raised:
                error, handler = None, next((h for h in self.code.handlers if at in h.covers), None)
                if handler is None:
                    raise
                self.stack[handler.depth :] = [*[at] * handler.pushes_position, raised]
                self.position = handler.target
        return self.pop()

    def generate(self) -> Generator[Any, Any, Any]:
        value = self.resume()
        while self.stop == "yield":
            try:
                self.push((yield value))
            except BaseException as thrown:
                value = self._throw(thrown)
            else:
                value = self.resume()
        return value

    def _throw(self, error: BaseException) -> Any:
        is_delegating = self.code.instructions[self.position].argument & 3 == 2  # as the RESUME of `yield from` has
        if is_delegating and hasattr(self.stack[-1], "throw"):
            try:
                return self.stack[-1].throw(error)
            except BaseException as raised:
                error = raised
        self.push(None)
        return self.resume(error)

    def push(self, *values: Any) -> None:
        self.stack += values

    def pop(self) -> Any:
        return self.stack.pop()

    def take(self, n: int) -> list[Any]:
        return [self.pop() for _ in range(n)][::-1]

    def jump(self, distance: int, condition: object = True) -> None:
        self.position += distance if condition else 0

    def finish(self, how: str, *value: Any) -> None:
        self.push(*value)
        self.stop = how

    def store(self, *slots: int) -> None:
        for slot in slots:
            self.slots[slot] = self.pop()

    def bound(self, slot: int, value: Any) -> Any:
        if value is _NULL:
            raise UnboundLocalError(f"The variable {self.code.slots[slot]!r} has no value.")
        return value

    def look_up(self, name: str, *scopes: Mapping[str, Any]) -> Any:
        for scope in (*scopes, self.globals, vars(builtins)):
            if name in scope:
                return scope[name]
        raise NameError(f"name {name!r} is not defined")


type _Action = Callable[[_Frame, int], Any]


def _applies(function: Callable[..., Any], n: int) -> _Action:
    return lambda frame, _: frame.push(function(*frame.take(n)))


def _builds(kind: Callable[[list[Any]], Any]) -> _Action:
    return lambda frame, n: frame.push(kind(frame.take(n)))


def _adds(method: str, n: int = 1) -> _Action:
    return lambda frame, depth: getattr(frame.stack[-depth - n], method)(*frame.take(n))


def _call(frame: _Frame, n: int) -> None:
    function, *given = (value for value in frame.take(n + 2) if value is not _NULL)
    keywords, frame.keywords = frame.keywords, ()
    split = len(given) - len(keywords)
    frame.push(function(*given[:split], **dict(zip(keywords, given[split:], strict=True))))


def _call_with_keywords(frame: _Frame, n: int) -> None:
    frame.keywords = frame.pop()
    _call(frame, n)


def _call_unpacking(frame: _Frame, has_keywords: int) -> None:
    function, given, *keywords = (value for value in frame.take(3 + has_keywords) if value is not _NULL)
    frame.push(function(*given, **keywords[0] if keywords else {}))


def _load_global(frame: _Frame, argument: int) -> None:
    pair = [frame.look_up(frame.names[argument >> 1]), *[_NULL] * (argument & 1)]
    frame.push(*reversed(pair) if frame.is_312 else pair)


def _load_super(frame: _Frame, argument: int) -> None:
    kind, *given = frame.take(3)
    frame.push(getattr(kind(*given), frame.names[argument >> 2]), *[_NULL] * (argument & 1))


def _load_cell(frame: _Frame, slot: int) -> None:
    is_empty = frame.slots[slot] == types.CellType()
    frame.push(frame.bound(slot, _NULL if is_empty else frame.slots[slot].cell_contents))


def _load_in_class(frame: _Frame, slot: int) -> None:
    namespace, name = frame.pop(), frame.code.slots[slot]
    frame.push(namespace[name]) if name in namespace else _load_cell(frame, slot)


def _load_and_clear(frame: _Frame, slot: int) -> None:
    frame.push(frame.slots[slot], _NULL)
    frame.store(slot)


def _store_and_load(frame: _Frame, slots: int) -> None:
    frame.store(slots >> 4)
    frame.push(frame.slots[slots & 15])


def _make_cell(frame: _Frame, slot: int) -> None:
    frame.slots[slot] = types.CellType(*[value] if (value := frame.slots[slot]) is not _NULL else [])


def _swap(frame: _Frame, depth: int) -> None:
    frame.stack[-1], frame.stack[-depth] = frame.stack[-depth], frame.stack[-1]


def _compare(frame: _Frame, argument: int) -> None:
    result = _COMPARISONS[argument >> (4 if frame.is_312 else 5)](*frame.take(2))
    frame.push(bool(result) if not frame.is_312 and argument & 16 else result)


def _unpack(frame: _Frame, before: int, after: int | None = None) -> None:
    values = list(frame.pop())
    if len(values) != before if after is None else len(values) < before + after:
        raise ValueError(f"Cannot unpack {len(values)} values into {before + (after or 0)} names.")
    if after is not None:
        values[before : len(values) - after] = [values[before : len(values) - after]]
    frame.push(*reversed(values))


def _iterate(frame: _Frame, distance: int) -> None:
    frame.push(value := next(frame.stack[-1], _NULL))
    frame.jump(distance, value is _NULL)


def _send(frame: _Frame, distance: int) -> None:
    value, receiver = frame.pop(), frame.stack[-1]
    try:
        frame.push(next(receiver) if value is None else receiver.send(value))
    except StopIteration as stop:
        frame.push(stop.value)
        frame.jump(distance)


def _end_throw(frame: _Frame, _: int) -> None:
    if not isinstance(error := frame.take(3)[-1], StopIteration):
        raise error
    frame.push(None, error.value)


def _with_part(function: Any, flag: int, part: Any) -> Any:
    if flag == 8:  # the closure, which comes first
        return types.FunctionType(function.__code__, function.__globals__, closure=part)
    name = {1: "__defaults__", 2: "__kwdefaults__", 4: "__annotations__"}[flag]
    setattr(function, name, dict(zip(part[::2], part[1::2], strict=True)) if flag == 4 else part)
    return function


def _make_function(frame: _Frame, flags: int) -> None:
    code = frame.pop()
    function = types.FunctionType(code, frame.globals, closure=tuple(types.CellType() for _ in code.co_freevars))
    for flag in (flag for flag in (8, 4, 2, 1) if flags & flag):
        function = _with_part(function, flag, frame.pop())
    frame.push(function)


def _build_class(body: Any, name: str, *bases: Any, **keywords: Any) -> type:
    frame = partial(_Frame, Interpreted.within(body.__code__).code, (), body)
    return types.new_class(name, bases, keywords, lambda namespace: frame(namespace).resume())


def _format(frame: _Frame, flags: int) -> None:
    spec = frame.pop() if flags & 4 else ""
    frame.push(format(_CONVERSIONS[flags & 3](frame.pop()), spec))


def _import_module(frame: _Frame, position: int) -> None:
    level, wanted = frame.take(2)
    frame.push(__import__(frame.names[position], frame.globals, None, wanted, level))


def _raise(frame: _Frame, n: int) -> None:
    error, *cause = frame.take(n) or [frame.handled]
    if cause:
        raise error from cause[0]
    raise error


def _begin_handling(frame: _Frame, _: int) -> None:
    frame.stack.insert(-1, frame.handled)
    frame.handled = frame.stack[-1]


def _enter(frame: _Frame, _: int) -> None:
    manager = frame.pop()
    frame.push(manager.__exit__, manager.__enter__())


def _exit(frame: _Frame, _: int) -> None:
    error = frame.stack[-1]
    frame.push(frame.stack[-4](type(error), error, error.__traceback__))


def _match_keys(frame: _Frame, _: int) -> None:
    subject, keys = frame.stack[-2:]
    frame.push(tuple(subject[key] for key in keys) if all(key in subject for key in keys) else None)


def _match_class(frame: _Frame, n: int) -> None:
    subject, kind, keywords = frame.take(3)
    if n and issubclass(kind, _MATCH_THEMSELVES) and not hasattr(kind, "__match_args__"):
        parts = [subject]
    else:
        parts = [getattr(subject, name, _NULL) for name in getattr(kind, "__match_args__", ())[:n]]
    parts += [getattr(subject, name, _NULL) for name in keywords]
    frame.push(tuple(parts) if isinstance(subject, kind) and all(part is not _NULL for part in parts) else None)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


INSTRUCTIONS: dict[str, _Action] = {
    **dict.fromkeys(["NOP", "RESUME", "EXTENDED_ARG", "COPY_FREE_VARS"], lambda f, _: None),
    # The stack
    "POP_TOP": lambda f, _: f.pop(),
    "PUSH_NULL": lambda f, _: f.push(_NULL),
    "COPY": lambda f, depth: f.push(f.stack[-depth]),
    "SWAP": _swap,
    "LOAD_CONST": lambda f, i: f.push(f.consts[i]),
    # Variables
    **dict.fromkeys(["LOAD_FAST", "LOAD_CLOSURE"], lambda f, i: f.push(f.slots[i])),
    "LOAD_FAST_CHECK": lambda f, i: f.push(f.bound(i, f.slots[i])),
    "LOAD_FAST_AND_CLEAR": _load_and_clear,
    "LOAD_FAST_LOAD_FAST": lambda f, i: f.push(f.slots[i >> 4], f.slots[i & 15]),
    "STORE_FAST": lambda f, i: f.store(i),
    "STORE_FAST_STORE_FAST": lambda f, i: f.store(i >> 4, i & 15),
    "STORE_FAST_LOAD_FAST": _store_and_load,
    "DELETE_FAST": lambda f, i: operator.setitem(f.slots, i, _NULL),
    "MAKE_CELL": _make_cell,
    "LOAD_DEREF": _load_cell,
    "STORE_DEREF": lambda f, i: setattr(f.slots[i], "cell_contents", f.pop()),
    "DELETE_DEREF": lambda f, i: delattr(f.slots[i], "cell_contents"),
    "LOAD_GLOBAL": _load_global,
    "STORE_GLOBAL": lambda f, i: operator.setitem(f.globals, f.names[i], f.pop()),
    "DELETE_GLOBAL": lambda f, i: f.globals.pop(f.names[i]),
    "IMPORT_NAME": _import_module,
    "IMPORT_FROM": lambda f, i: f.push(getattr(f.stack[-1], f.names[i])),
    # Attributes and items
    "LOAD_ATTR": lambda f, i: f.push(getattr(f.pop(), f.names[i >> 1]), *[_NULL] * (i & 1)),
    "LOAD_SUPER_ATTR": _load_super,
    "STORE_ATTR": lambda f, i: setattr(f.pop(), f.names[i], f.pop()),
    "DELETE_ATTR": lambda f, i: delattr(f.pop(), f.names[i]),
    "BINARY_SUBSCR": _applies(operator.getitem, 2),
    "BINARY_SLICE": _applies(lambda x, start, stop: x[start:stop], 3),
    "STORE_SUBSCR": lambda f, _: operator.setitem(f.stack.pop(-2), f.pop(), f.pop()),
    "STORE_SLICE": lambda f, _: operator.setitem(f.stack.pop(-3), slice(*f.take(2)), f.pop()),
    "DELETE_SUBSCR": lambda f, _: operator.delitem(*f.take(2)),
    # Operators
    "BINARY_OP": lambda f, i: f.push(_OPERATORS[i](*f.take(2))),
    "COMPARE_OP": _compare,
    "IS_OP": lambda f, is_negated: f.push((f.pop() is f.pop()) != is_negated),
    "CONTAINS_OP": lambda f, is_negated: f.push(operator.contains(f.pop(), f.pop()) != is_negated),
    "UNARY_NEGATIVE": _applies(operator.neg, 1),
    "UNARY_INVERT": _applies(operator.invert, 1),
    "UNARY_NOT": _applies(operator.not_, 1),
    "TO_BOOL": _applies(bool, 1),
    "CALL_INTRINSIC_1": lambda f, i: f.push(_INTRINSICS[i](f.pop())),
    # Containers and text
    "BUILD_TUPLE": _builds(tuple),
    "BUILD_LIST": _builds(list),
    "BUILD_SET": _builds(set),
    "BUILD_STRING": _builds("".join),
    "BUILD_SLICE": _builds(lambda parts: slice(*parts)),
    "BUILD_MAP": lambda f, n: f.push(dict([f.take(2) for _ in range(n)][::-1])),
    "BUILD_CONST_KEY_MAP": lambda f, n: f.push(dict(zip(f.pop(), f.take(n), strict=True))),
    "LIST_APPEND": _adds("append"),
    "LIST_EXTEND": _adds("extend"),
    "SET_ADD": _adds("add"),
    "MAP_ADD": _adds("__setitem__", 2),
    **dict.fromkeys(["SET_UPDATE", "DICT_UPDATE", "DICT_MERGE"], _adds("update")),
    "UNPACK_SEQUENCE": _unpack,
    "UNPACK_EX": lambda f, counts: _unpack(f, counts & 255, counts >> 8),
    "FORMAT_VALUE": _format,
    "FORMAT_SIMPLE": _applies(format, 1),
    "FORMAT_WITH_SPEC": _applies(format, 2),
    "CONVERT_VALUE": lambda f, i: f.push(_CONVERSIONS[i](f.pop())),
    # Jumps and loops
    "JUMP_FORWARD": _Frame.jump,
    **dict.fromkeys(["JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"], lambda f, n: f.jump(-n)),
    "POP_JUMP_IF_TRUE": lambda f, n: f.jump(n, f.pop()),
    "POP_JUMP_IF_FALSE": lambda f, n: f.jump(n, not f.pop()),
    "POP_JUMP_IF_NONE": lambda f, n: f.jump(n, f.pop() is None),
    "POP_JUMP_IF_NOT_NONE": lambda f, n: f.jump(n, f.pop() is not None),
    **dict.fromkeys(["GET_ITER", "GET_YIELD_FROM_ITER"], _applies(iter, 1)),
    "FOR_ITER": _iterate,
    "END_FOR": lambda f, _: f.take(1 + f.is_312),
    # Functions and generators
    "MAKE_FUNCTION": _make_function,
    "SET_FUNCTION_ATTRIBUTE": lambda f, flag: f.push(_with_part(f.pop(), flag, f.pop())),
    "KW_NAMES": lambda f, i: setattr(f, "keywords", f.consts[i]),
    "CALL": _call,
    "CALL_KW": _call_with_keywords,
    "CALL_FUNCTION_EX": _call_unpacking,
    "RETURN_VALUE": lambda f, _: f.finish("return"),
    "RETURN_CONST": lambda f, i: f.finish("return", f.consts[i]),
    "RETURN_GENERATOR": lambda f, _: f.push(None),
    "YIELD_VALUE": lambda f, _: f.finish("yield"),
    "SEND": _send,
    "END_SEND": lambda f, _: f.stack.pop(-2),
    # Exceptions
    "RAISE_VARARGS": _raise,
    "RERAISE": lambda f, _: _raise(f, 1),
    "CLEANUP_THROW": _end_throw,
    "LOAD_ASSERTION_ERROR": lambda f, _: f.push(AssertionError),
    "PUSH_EXC_INFO": _begin_handling,
    "CHECK_EXC_MATCH": lambda f, _: f.push(isinstance(f.stack[-2], f.pop())),
    "POP_EXCEPT": lambda f, _: setattr(f, "handled", f.pop()),
    "BEFORE_WITH": _enter,
    "WITH_EXCEPT_START": _exit,
    # Classes
    "LOAD_BUILD_CLASS": lambda f, _: f.push(_build_class),
    "LOAD_LOCALS": lambda f, _: f.push(f.namespace),
    "LOAD_NAME": lambda f, i: f.push(f.look_up(f.names[i], f.namespace)),
    "STORE_NAME": lambda f, i: operator.setitem(f.namespace, f.names[i], f.pop()),
    "DELETE_NAME": lambda f, i: f.namespace.pop(f.names[i]),
    "LOAD_FROM_DICT_OR_DEREF": _load_in_class,
    "SETUP_ANNOTATIONS": lambda f, _: f.namespace.setdefault("__annotations__", {}),
    # Patterns
    "GET_LEN": lambda f, _: f.push(len(f.stack[-1])),
    "MATCH_SEQUENCE": lambda f, _: f.push(_is_sequence(f.stack[-1])),
    "MATCH_MAPPING": lambda f, _: f.push(isinstance(f.stack[-1], Mapping)),
    "MATCH_KEYS": _match_keys,
    "MATCH_CLASS": _match_class,
}
