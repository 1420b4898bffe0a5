"""The `@op` decorator: trace a Python function into an op, once for each signature of its inputs."""

import reprlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, update_wrapper
from itertools import islice
from numbers import Number
from typing import Any, Protocol, overload
from uuid import uuid4

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.type import discrete_dtypes, float_dtypes

from ofg import compat
from ofg.autodiff import revisions
from ofg.autodiff.rules import Mode, Rule, signature_of
from ofg.composite.op_from_graph import OpFromGraph
from ofg.composite.trace_cache import Traces
from ofg.graph.advice import advising
from ofg.graph.generators import with_next_generators
from ofg.graph.python_values import Watch, has_python_value, stand_in, value_key
from ofg.graph.rebuilding import captured_variables, core_op, dtype_of, placeholder
from ofg.graph.trees import Tree, flatten, lowered
from ofg.pickling import HoldsFunctions, require_own_bytecode

_ROUNDING = (ps.Floor, ps.Ceil, ps.Trunc, ps.RoundHalfToEven, ps.RoundHalfAwayFromZero, ps.Sign, ps.IntDiv)


@dataclass(frozen=True)
class _Trace:
    op: OpFromGraph
    captured: list[Variable]
    result: Tree
    is_general: bool  # whether it holds for any values of the arguments


@dataclass(frozen=True)
class _Tracer:
    """A function, with what one of its traces tells its rules."""

    function: TracedOp
    static: Mapping[str, Any]
    from_python: Sequence[int]
    trees: tuple[Tree, Tree]

    def rules(self) -> dict[Mode, Rule]:
        rules = self.function._rules.items()
        return {mode: Rule(mode, rule, self.static, self.from_python, self.trees) for mode, rule in rules}


class TracedOp[**P, R](HoldsFunctions):
    """A function of PyTensor variables, each call of which becomes one `OpFromGraph` node. `op` makes one.

    Examples
    --------
    >>> import ofg
    >>> import pytensor.tensor as pt
    >>> isinstance(ofg.op(pt.tanh)(pt.dvector()).owner.op, ofg.OpFromGraph)
    True
    """

    revision = 0  # at which its rules last changed
    _is_in_use = _checkpoint = False

    def __init__(self, function: Callable[P, R], inline: bool | None = None, checkpoint: bool = False) -> None:
        if not callable(function):
            raise TypeError(f"@ofg.op decorates a function, not {type(function).__name__}.")
        update_wrapper(self, function, updated=())
        self._function: Callable[..., Any] = function
        self._inline, self._checkpoint = inline, checkpoint
        self._name = getattr(function, "__name__", type(function).__name__)
        self._signature = signature_of(function)
        if next(iter(self._signature.parameters), None) == "self":
            raise TypeError(
                f"@ofg.op cannot decorate the method {self._name}, as `self` is not a tensor. "
                f"Wrap the bound method instead, as in ofg.op(self.{self._name})."
            )
        self._token = uuid4()
        self._rules: dict[Mode, Callable[..., Any]] = {}
        self._traces = Traces[_Trace]()

    def pullback[F: Callable[..., Any]](self, rule: F) -> F:
        """Set the reverse rule. It gives forward mode too, unless that has its own.

        Parameters
        ----------
        rule : callable
            `rule(inputs, outputs, cotangents)` takes three lists, and any static setting that it names. It returns a
            cotangent for each input, or None for one that has no effect.

        Returns
        -------
        callable
            `rule`, so that this serves as a decorator.

        Examples
        --------
        >>> import ofg
        >>> import pytensor
        >>> import pytensor.tensor as pt
        >>> snap = ofg.op(lambda x: pt.round(x))
        >>> @snap.pullback
        ... def straight_through(inputs, outputs, cotangents):
        ...     return cotangents
        >>> x = pt.dscalar()
        >>> pytensor.grad(snap(x) * x, x).eval({x: 2.25}).item()
        4.25
        """
        return self._set_rule(Mode.REVERSE, rule)

    def pushforward[F: Callable[..., Any]](self, rule: F) -> F:
        """Set the forward rule. It gives reverse mode too, unless that has its own.

        Parameters
        ----------
        rule : callable
            `rule(inputs, tangents)` takes two lists, and also `outputs` and any static setting that it names.
            It returns a tangent for each output.

        Returns
        -------
        callable
            `rule`, so that this serves as a decorator.

        Examples
        --------
        >>> import ofg
        >>> import pytensor
        >>> import pytensor.tensor as pt
        >>> growth = ofg.op(lambda x: pt.expm1(x))
        >>> @growth.pushforward
        ... def _(inputs, tangents, outputs):
        ...     return (outputs[0] + 1) * tangents[0]
        >>> x = pt.dscalar()
        >>> pytensor.grad(growth(x), x).eval({x: 0.0}).item()
        1.0
        """
        return self._set_rule(Mode.FORWARD, rule)

    def made(self, op: Op) -> bool:
        """Whether `op` came from calling this function."""
        return getattr(op, "traced_from", None) == self._token

    def _set_rule[F: Callable[..., Any]](self, mode: Mode, rule: F) -> F:
        if not callable(rule):
            raise TypeError(f"The {mode} of {self._name} must be callable, not {type(rule).__name__}.")
        is_new, self._rules[mode] = self._rules.get(mode) is not rule, rule
        if is_new and self._is_in_use:
            self.revision = revisions.advance()
        return rule

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self._name}(): {error}") from None
        bound.apply_defaults()
        static = bound.kwargs
        leaves, tree = _leaves(bound.args)
        arguments, literals = self._as_variables(leaves, tree)
        from_python = {i: arg for i, arg in enumerate(leaves) if has_python_value(arg, arguments[i])}
        key: Any = (
            tuple(argument.type for argument in arguments),
            tuple((position, type(value), value) for position, value in literals.items()),
            tuple((name, self._static_key(name, value)) for name, value in static.items()),
            tuple(from_python),
            tree,
            bool(self._rules),
            pytensor.config.floatX,
        )
        trace = self._traces.get(key)
        if trace is not None and not trace.is_general:
            trace = self._traces.get((key, *map(value_key, from_python.values())))
        if trace is None:
            trace = self._trace(arguments, tree, from_python, literals, static)
            # A function that makes its own generator must draw anew in each call, as it would inline.
            draws = any(isinstance(root.type, RandomType) for root in graph_inputs(trace.captured))
            if not draws and not self._traces.add(key, trace).is_general:
                self._traces.add((key, *map(value_key, from_python.values())), trace)
        return trace.result.build(trace.op.make_node(*arguments, *trace.captured).outputs)

    def _as_variables(self, args: Sequence[Any], tree: Tree) -> tuple[list[Variable], dict[int, Any]]:
        """The arguments as variables, and those that the function is given as they are.

        A Python number must not widen float32 arithmetic. A float just takes the others' dtype. An
        int may be an index or a size, so it stays an int: a literal one wherever int64 would widen, and
        where the parameter's default shows it to be a setting, as in `axis=0`.
        """
        places = [position for position, child in enumerate(tree.children) for _ in range(child.size)]
        variables = {i: self._as_variable(places[i], arg) for i, arg in enumerate(args) if type(arg) is not float}
        floats = [dtype for dtype in map(dtype_of, variables.values()) if dtype in float_dtypes]
        dtype = np.result_type(*floats).name if floats else pytensor.config.floatX
        literals = {
            i: arg
            for i, arg in enumerate(args)
            if isinstance(arg, bool | str | None)
            or (type(arg) is int and (dtype != "float64" or self._is_setting(places[i])))
        }
        variables |= {i: pt.constant(arg, dtype=dtype) for i, arg in enumerate(args) if type(arg) is float}
        return [variables[i] for i in range(len(args))], literals

    def _is_setting(self, position: int) -> bool:
        positional = [p for p in self._signature.parameters.values() if p.kind is not p.KEYWORD_ONLY]
        return position < len(positional) and isinstance(positional[position].default, int | None)

    def _as_variable(self, position: int, argument: Any) -> Variable:
        if isinstance(argument, Variable):
            return argument
        if isinstance(argument, str | None):
            return pt.NoneConst
        if hasattr(argument, "requires_grad"):
            raise TypeError(
                f"Argument {position} of {self._name}() is a Torch tensor, and an op takes PyTensor variables. "
                f"Convert the op first, with ofg.backends.torch.to_torch({self._name})."
            )
        try:
            return pt.as_tensor_variable(np.bool_(argument) if isinstance(argument, bool) else argument)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise TypeError(
                f"Argument {position} of {self._name}() cannot be made a tensor: {reprlib.repr(argument)}. "
                "If it is a setting, make it keyword-only."
            ) from error

    def _static_key(self, name: str, value: Any) -> Hashable:
        if isinstance(value, list | tuple):
            return type(value), *(self._static_key(name, item) for item in value)
        if isinstance(value, Variable) or not isinstance(value, Hashable):
            raise TypeError(
                f"The keyword-only argument {name!r} of {self._name}() is static, so it must be a hashable "
                f"Python value, not {type(value).__name__}. Make it positional to pass a tensor."
            )
        # 1, 1.0 and True compare equal, as do 0.0 and -0.0, yet each may trace differently.
        return type(value), repr(value) if isinstance(value, float | np.floating) else value

    def _trace(
        self,
        arguments: list[Variable],
        tree: Tree,
        from_python: dict[int, Any],
        literals: dict[int, Any],
        static: Mapping[str, Any],
    ) -> _Trace:
        self._is_in_use, watch, start = True, Watch(), compat.serial_number(pt.dscalar())
        inputs = [
            stand_in(x, from_python[i], watch) if i in from_python and i not in literals else placeholder(x)
            for i, x in enumerate(arguments)
        ]
        given = tree.build(literals.get(i, variable) for i, variable in enumerate(inputs))
        unnamed = iter(inputs)
        for child, parameter in zip(tree.children, self._signature.parameters.values(), strict=False):
            if parameter.kind is parameter.VAR_POSITIONAL:
                break
            for variable, path in zip(islice(unnamed, child.size), child.paths, strict=True):
                variable.name = parameter.name + path
        advice = (
            f"@ofg.op called {self._name}() with symbolic variables for its positional arguments. Make a "
            "setting, such as an axis or a count, keyword-only, and choose by value with ofg.piecewise."
        )
        with advising((TypeError,), advice):
            result = self._function(*given, **static)
        outputs, structure = flatten(result)
        if not outputs or not all(isinstance(output, Variable) for output in outputs):
            raise TypeError(
                f"{self._name}() must return a PyTensor variable, or tuples, lists or dicts of them, got {result!r}."
            )
        outputs = lowered(outputs, inputs)
        captured = captured_variables(inputs, outputs, lambda node: bool(self._rules) and _is_new_jump(node, start))
        outputs = with_next_generators(outputs, [*inputs, *captured])
        op = OpFromGraph(
            [*inputs, *captured], outputs, inline=self._inline, name=self._name, checkpoint=self._checkpoint
        )
        # A rule gets a list, with an entry for each item of a result that is a list or a tuple.
        entries = structure.children if isinstance(result, list | tuple) else (structure,)
        tracer = _Tracer(self, static, tuple(from_python), (tree, Tree(list, children=entries)))
        op = op.redefined(replace(op.definition, rules=tracer.rules(), n_captured=len(captured)))
        op.traced_from, op.tracer = self._token, tracer
        return _Trace(op, captured, structure, is_general=not watch.has_looked)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        require_own_bytecode([self._function])

    def __repr__(self) -> str:
        return f"<ofg.op {self._name}{self._signature.format(quote_annotation_strings=False)}>"


def _is_new_jump(node: Apply, start: int) -> bool:
    """Whether the function itself rounds or compares here. Left outside, that would hide a null link as a zero."""
    op, output = core_op(node), node.outputs[0]
    is_jump = isinstance(op, _ROUNDING) or (isinstance(node.op, Elemwise) and dtype_of(output) in discrete_dtypes)
    return is_jump and compat.serial_number(output) > start and any(dtype_of(v) in float_dtypes for v in node.inputs)


def _leaves(args: Sequence[Any]) -> tuple[list[Any], Tree]:
    parts = [flatten(argument, _is_array) for argument in args]
    return [leaf for leaves, _ in parts for leaf in leaves], Tree(list, children=tuple(tree for _, tree in parts))


def _is_array(value: Any) -> bool:
    """Whether a list or a tuple is the way to write one array: it holds only numbers, in rows of one length."""

    def shape(part: Any) -> tuple[int, ...] | None:
        if isinstance(part, Number | np.generic | np.ndarray):
            return np.asarray(part).shape
        rows = set(map(shape, part)) if type(part) in (list, tuple) else {None}
        return None if len(rows) > 1 or None in rows else (len(part), *next(iter(rows), ()))  # type: ignore[misc]

    return shape(value) is not None


class _Decorator(Protocol):
    def __call__[**P, R](self, function: Callable[P, R], /) -> TracedOp[P, R]: ...


@overload
def op[**P, R](
    function: Callable[P, R], /, *, inline: bool | None = None, checkpoint: bool = False
) -> TracedOp[P, R]: ...
@overload
def op(*, inline: bool | None = None, checkpoint: bool = False) -> _Decorator: ...
def op(function: Any = None, /, *, inline: bool | None = None, checkpoint: bool = False) -> Any:
    """Turn a function of PyTensor variables into an op that takes any dtype, rank and static shape.

    Parameters
    ----------
    function : callable
        Its positional arguments are the op's inputs, and its keyword-only arguments are static settings. Arguments and
        results may be nested lists, tuples and dicts.
    inline, checkpoint : bool, optional
        As for `OpFromGraph`.

    Returns
    -------
    TracedOp
        It is called as `function` is. Its `pullback` and `pushforward` methods set rules.

    Examples
    --------
    >>> import ofg
    >>> import pytensor
    >>> import pytensor.tensor as pt
    >>> @ofg.op
    ... def scaled_norm(x, *, scale=1.0):
    ...     return scale * pt.sqrt((x**2).sum())
    >>> x = pt.dvector()
    >>> pytensor.grad(scaled_norm(x, scale=5.0), x).eval({x: [3.0, 4.0]}).round(6).tolist()
    [3.0, 4.0]
    """
    return (
        partial(TracedOp, inline=inline, checkpoint=checkpoint)
        if function is None
        else TracedOp(function, inline, checkpoint)
    )
