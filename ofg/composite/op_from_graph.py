"""The op: a body, with optional rules and a declared pattern, that PyTensor can call and differentiate."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from enum import Enum
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
from pytensor.compile.builders import OpFromGraph as StockOpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FrozenFunctionGraph, FunctionGraph
from pytensor.graph.type import Type
from pytensor.tensor.type import DenseTensorType, TensorType, discrete_dtypes

from ofg import compat
from ofg.autodiff import revisions
from ofg.autodiff.derivatives import Definition, Derivatives
from ofg.autodiff.links import Links, Table, keep_terms, mask_of
from ofg.autodiff.overlap import overlaps
from ofg.autodiff.reverse import Shared
from ofg.autodiff.rules import Mode, Rule
from ofg.composite.batching import batched_derivative, definition_with_core, vectorize
from ofg.composite.derivative_ops import DerivativeCall
from ofg.composite.elementwise import node_at_higher_rank
from ofg.composite.renewal import Renewal
from ofg.graph.body import Body, HasBody
from ofg.graph.rebuilding import cast_term, dtype_of, is_elementwise_op, is_zeros, placeholder, rebuild_node
from ofg.graph.retyping import adapt_argument, retype, shapes_follow_values
from ofg.pickling import HoldsFunctions

# What an op works out for itself, and so neither pickles nor hands on to an altered copy.
_DERIVED = (
    *("fgraph", "_fn", "_inner_shape_template", "_inner_shape_frozen"),
    *("_derivatives", "_renewed", "_specialize", "_shapes_follow_values"),
)
# What ties an op to the functions of this process that may yet get new rules.
_UNPICKLED = (*_DERIVED, "tracer", "batched_from", "_revision")
_NO_GRAPH = compat.freeze([], [], [])


class Inlining(Enum):
    """The first three have the values of the `inline` argument."""

    ALWAYS = True
    UNLESS_REPEATED = None
    CALLED = False  # kept as a call, which shares its work with others
    OPAQUE = "opaque"  # left exactly as it is


class OpFromGraph(HoldsFunctions, HasBody, StockOpFromGraph):
    """Make one op of a graph, with derivatives that are right in both modes and at every order.

    Parameters
    ----------
    inputs, outputs
        The graph. Every variable that it depends on, shared ones included, must be among `inputs`.
    inline
        By default, and if true, the body is written out when a function is compiled, so that it is
        optimized and fused with its neighbours. If false, it is compiled once and called.
    pullback, pushforward
        Optional rules, `pullback(inputs, outputs, cotangents)` and `pushforward(inputs, tangents)`.
        Either gives both modes. A rule is a callable, an op, or a list with one entry per result: a
        callable, an op, a disconnected or null variable, or None for the default.
    connection_pattern
        `connection_pattern[i][j]` is false if no derivative may pass between input i and output j.
    name
        For printing.
    checkpoint
        If true, the pullback keeps only the inputs, and computes the body again.
    **stock_arguments
        The other arguments of PyTensor's `OpFromGraph`, such as `lop_overrides`.

    Examples
    --------
    >>> import ofg
    >>> import pytensor
    >>> import pytensor.tensor as pt
    >>> a, b = pt.dvectors("a", "b")
    >>> product = ofg.OpFromGraph([a, b], [a * b], connection_pattern=[[True], [False]])
    >>> x = pt.dvector()
    >>> pytensor.grad(product(x, x).sum(), x).eval({x: [3.0]}).tolist()
    [3.0]
    """

    # Whether the body must be left exactly as it is: with work done in place, its order matters.
    is_rigid = False
    traced_from: Hashable = None  # identifies the function, if @op made this op
    tracer: Any = None  # gives that function's latest rules
    batched_from: Any = None  # the op of one row
    _revision = 0  # of the rules, when this op was built
    _renewed: tuple[int, Any] | None = None
    _derivatives: Derivatives | None = None

    def __init__(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        *,
        inline: bool | None = None,
        pullback: Any = None,
        pushforward: Any = None,
        connection_pattern: Sequence[Sequence[bool]] | None = None,
        name: str | None = None,
        checkpoint: bool = False,
        **stock_arguments: Any,
    ) -> None:
        for noun, variables in (("inputs", inputs), ("outputs", outputs)):
            if not isinstance(variables, list | tuple) or not all(isinstance(v, Variable) for v in variables):
                raise TypeError(f"The {noun} must be a list of PyTensor variables, got {variables!r}.")
        if not outputs:
            raise ValueError("An op needs at least one output.")
        if not isinstance(inline, bool | None):
            raise TypeError(f"inline must be True, False or None, not {inline!r}.")
        if not isinstance(checkpoint, bool):
            raise TypeError(f"checkpoint must be True or False, not {checkpoint!r}.")
        prebuilt = stock_arguments.pop("fgraph", None)
        body = Body(inputs, outputs) if prebuilt is None else _body_of(prebuilt)
        super().__init__(
            list(inputs),
            list(outputs),
            pullback=pullback,
            pushforward=pushforward,
            name=name,
            fgraph=_NO_GRAPH,
            **stock_arguments,
        )
        del self.fgraph  # most derivatives are opened, and never frozen
        self.inline, self.is_rigid = inline, self.is_rigid or bool(self.destroy_map)
        if not self.is_rigid and (writers := [node.op for node in body.nodes if node.op.destroy_map]):
            raise TypeError(
                f"The body holds the in-place op {writers[0]}, which could overwrite a caller's array. "
                "Use its ordinary form: the compiler works in place wherever that is safe."
            )
        rules = {}
        for mode, source in zip(Mode, (self.pullback_overrides, self.pushforward_overrides), strict=True):
            if source is not None:
                rules[mode] = Rule(mode, source)
                rules[mode].check_entries(len(mode.sides(inputs, outputs)[1]))
        self._revision = revisions.latest()
        self.input_names = [variable.name for variable in inputs]
        declared = _declared_masks(connection_pattern, len(inputs), len(outputs))
        self._define(Definition(body, rules, declared, checkpoint=checkpoint))

    def _define(self, definition: Definition) -> None:
        self.definition, self.body = definition, definition.body
        self.input_types = [variable.type for variable in self.body.inputs]
        self.output_types = [variable.type for variable in self.body.outputs]
        is_special = definition.rules or definition.declared or definition.core or definition.checkpoint
        self.is_plain = not (is_special or self.has_own_derivatives)
        # Stock inlines on this flag even before a gradient is taken, which would lose the rules.
        self.is_inline = self.is_plain and self.inlining is Inlining.ALWAYS

    @property
    def inlining(self) -> Inlining:
        """What the compiler does with a call. A subclass may have rewrites that look for it."""
        if self.is_rigid or (type(self) is not OpFromGraph and not self.inline):
            return Inlining.OPAQUE
        return Inlining(self.inline)

    @property
    def is_transparent(self) -> bool:  # type: ignore[override]
        is_inlined = self.inlining in (Inlining.ALWAYS, Inlining.UNLESS_REPEATED)
        return self.is_plain and is_inlined and not self.definition.keeps_dtypes

    def redefined(self, definition: Definition) -> Self:
        """An op of the same class, name and settings, with another definition."""
        new = self.__copy__()
        new._define(definition)
        return new

    def plain(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> OpFromGraph:
        """An op of the same name for another graph, which is always inlined."""
        return OpFromGraph(inputs, outputs, inline=True, name=self.name)

    @cached_property
    def fgraph(self) -> FrozenFunctionGraph:  # type: ignore[override]
        return self.body.freeze()

    def clone_with_inner_graph(self, inner_fgraph: FunctionGraph | FrozenFunctionGraph) -> Self:
        new = self.redefined(replace(self.definition, body=_body_of(inner_fgraph)))
        new.is_rigid = self.is_rigid or any(node.op.destroy_map for node in new.body.nodes)
        return new

    def __eq__(self, other: Any) -> bool:
        return self is other or (type(self) is type(other) and self._identity() == other._identity())

    def _identity(self) -> tuple[Any, ...]:
        # A scan may swap an op for an equal one, and two functions may yet be given different rules.
        return self.definition, self.inline, self.destroy_map, self.is_rigid, self.traced_from

    def __hash__(self) -> int:
        return hash(self.body)

    def __str__(self) -> str:
        return self.name or type(self).__name__

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in self.__dict__.items() if key not in _UNPICKLED}

    def __copy__(self) -> Self:
        new = object.__new__(type(self))
        new.__dict__.update((key, value) for key, value in self.__dict__.items() if key not in _DERIVED)
        return new

    def _holds_functions(self) -> bool:
        return bool(self.definition.rules)

    # Calls

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        """A new call gets the rules that the ops in the body have been given since this one was built."""
        if (latest := revisions.latest()) == self._revision:
            return super().__call__(*inputs, **options)
        if self._renewed is None or self._renewed[0] != latest:
            self._renewed = latest, Renewal(self._revision)(self)
        return super(OpFromGraph, self._renewed[1]).__call__(*inputs, **options)

    def make_node(self, *inputs: Any) -> Apply:
        if len(inputs) != len(self.input_types):
            raise ValueError(f"Expected {len(self.input_types)} input(s) to {self}, got {len(inputs)}.")
        if self.is_rigid:
            return super().make_node(*inputs)
        if self._broadcasts_over(inputs):
            return node_at_higher_rank(self, inputs)
        arguments = [self.adapt(position, argument) for position, argument in enumerate(inputs)]
        specialized = self.specialized_for(arguments)
        outputs = specialized.body.outputs
        if self._shapes_follow_values and any(_may_be_known(argument) for argument in arguments):
            outputs = specialized.body.bind(arguments, rebuild_node)
        # Known lengths only sharpen the types, so the node keeps the op that the caller holds.
        same_meaning = list(map(_meaning, specialized.input_types)) == list(map(_meaning, self.input_types))
        return Apply(self if same_meaning else specialized, arguments, list(map(placeholder, outputs)))

    def body_for(self, arguments: Sequence[Variable]) -> Body:
        return self.specialized_for(arguments).body

    def adapt(self, position: int, argument: Any, n_batch_axes: int = 0) -> Variable:
        """The argument, converted for the input at this position."""
        declared = self.input_types[position]
        if n_batch_axes:
            declared = TensorType(declared.dtype, (None,) * n_batch_axes + declared.shape)
        if isinstance(argument, Variable) and argument.type == declared:
            return argument
        try:
            return adapt_argument(argument, declared)
        except TypeError as error:
            actual = argument.type if isinstance(argument, Variable) else type(argument).__name__
            raise TypeError(f"Input {position} of {self} is {declared}, but got {actual}. {error}") from None

    def _broadcasts_over(self, inputs: Sequence[Any]) -> bool:
        if not all(isinstance(getattr(variable, "type", None), DenseTensorType) for variable in inputs):
            return False
        extra = [new.ndim - getattr(old, "ndim", 0) for new, old in zip(inputs, self.input_types, strict=True)]
        return any(extra) and min(extra) >= 0 and is_elementwise_op(self)

    def specialized_for(self, arguments: Sequence[Variable]) -> Self:
        types = [argument.type for argument in arguments]
        return self if self.is_rigid or types == self.input_types else self._specialize(*types)

    @cached_property
    def _specialize(self) -> Callable[..., Any]:
        @lru_cache(maxsize=64)
        def specialize(*types: Type) -> OpFromGraph:
            inputs = [type_() for type_ in types]
            if self.definition.core:
                return self.redefined(definition_with_core(self.definition.core, inputs))
            return self.redefined(replace(self.definition, body=retype(self.body, inputs)))

        return specialize

    @cached_property
    def _shapes_follow_values(self) -> bool:
        """Whether a constant argument, such as a size, can make an output's static shape known."""
        return any(shapes_follow_values(node.op) for node in self.body.nodes)

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        # Folding would run the body before the rewrites that make it stable.
        return False

    # Derivatives

    @property
    def has_own_derivatives(self) -> bool:
        """Whether a subclass has replaced the methods that the table describes."""
        methods = ("pullback", "pushforward", "connection_pattern")
        return any(getattr(type(self), method) is not getattr(OpFromGraph, method) for method in methods)

    @property
    def derivatives(self) -> Derivatives:
        if self.definition.core:
            return self.definition.core.derivatives
        # A rule may call an op that has had a new rule since.
        if self._derivatives is None or self._derivatives.revision != revisions.latest():
            self._derivatives = Derivatives(self.definition, str(self))
        return self._derivatives

    @property
    def link_table(self) -> Table | None:
        """For each output, which inputs it is connected to, and which of those links are null."""
        return None if self.has_own_derivatives else self.derivatives.table

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return self.derivatives.connection_pattern

    def pullback(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
        shared: Shared = None,
    ) -> list[Variable]:
        return self.derivative(Mode.REVERSE, inputs, outputs, cotangents, shared)

    def pushforward(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        tangents: Sequence[Variable],
        shared: Shared = None,
    ) -> list[Variable]:
        return self.derivative(Mode.FORWARD, inputs, outputs, self._without_unasked(tangents), shared)

    def _without_unasked(self, tangents: Sequence[Variable]) -> list[Variable]:
        """Stock's driver gives zeros to inputs that it is not differentiating; they must not meet a null."""
        has_null = Links()
        for links in self.derivatives.table:
            has_null |= links
        return keep_terms(tangents, ~(has_null.null_mask & mask_of(map(is_zeros, tangents))))

    def derivative(
        self,
        mode: Mode,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        seeds: Sequence[Variable],
        shared: Shared = None,
    ) -> list[Variable]:
        """The pullback or the pushforward, for any mix of live, disconnected and null seeds.

        `shared` says which inputs may move together, as for the drivers. By default those with a common root do.
        """
        primals = mode.sides(inputs, outputs)[0]
        if len(seeds) != len(primals):
            raise ValueError(f"The {mode} of {self} needs {len(primals)} term(s), got {len(seeds)}.")
        if self.definition.core:
            return batched_derivative(self.definition.core, mode, inputs, outputs, seeds, shared)
        state = Links.of(seeds)
        decided = [links.outcome(state) for links in self.derivatives.by_target[mode]]
        computed = {}
        if None in decided:
            seeds = [cast_term(seed, primal) for seed, primal in zip(seeds, primals, strict=True)]
            computed = self._derivative_call(mode, state.live_mask, overlaps(self, inputs, shared))(
                [*inputs, *outputs, *seeds]
            )
        return [computed[target] if term is None else term for target, term in enumerate(decided)]

    def _derivative_call(self, mode: Mode, live: int, shared: Shared) -> DerivativeCall:
        if self.derivatives.is_transposing(mode):  # this is the body's derivative, which no other caller may get
            return DerivativeCall(self, mode, live, shared, OpFromGraph)
        if (key := (mode, live, shared)) not in (calls := self.derivatives.calls):
            calls.setdefault(key, DerivativeCall(self, mode, live, shared, OpFromGraph))
        return calls[key]


def _body_of(fgraph: FunctionGraph | FrozenFunctionGraph) -> Body:
    return Body(fgraph.inputs, fgraph.outputs, fgraph.toposort())


def _meaning(type_: Type) -> Any:
    return (type_.dtype, type_.broadcastable) if isinstance(type_, DenseTensorType) else type_


def _may_be_known(argument: Variable) -> bool:
    return dtype_of(argument) in discrete_dtypes and (argument.owner is not None or hasattr(argument, "data"))


def _declared_masks(pattern: Any, n_inputs: int, n_outputs: int) -> tuple[int, ...] | None:
    if pattern is None:
        return None
    if len(pattern) != n_inputs or any(np.ndim(row) != 1 or len(row) != n_outputs for row in pattern):
        raise ValueError(
            f"connection_pattern needs a row for each of {n_inputs} input(s), "
            f"holding a bool for each of {n_outputs} output(s); got {pattern!r}."
        )
    return tuple(mask_of(row[output] for row in pattern) for output in range(n_outputs))


compat.vectorize_node.register(OpFromGraph, vectorize)
