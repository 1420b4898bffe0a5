"""A user's derivative rule: its accepted forms, its tracing, and the checks on what it returns."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from typing import Any, NoReturn
from uuid import uuid4

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph as StockOpFromGraph
from pytensor.graph.basic import Variable
from pytensor.graph.op import Op
from pytensor.tensor.type import DenseTensorType, continuous_dtypes

from ofg.autodiff.links import disconnected, is_disconnected, is_live, is_null, mask_of, null, why_null
from ofg.autodiff.reverse import RuleError
from ofg.autodiff.symbolic_zeros import drop_terms
from ofg.graph.body import Body, HasBody
from ofg.graph.python_values import guard
from ofg.graph.rebuilding import dtype_of, substitute, term_dtype, term_placeholder
from ofg.graph.retyping import adapt_argument, retype
from ofg.graph.trees import Tree, lowered
from ofg.pickling import require_own_bytecode


class Mode(StrEnum):
    """A mode maps *seeds* to the terms of its *targets*: cotangents of outputs to inputs, or the reverse."""

    REVERSE = "pullback"
    FORWARD = "pushforward"

    @property
    def other(self) -> Mode:
        return Mode.FORWARD if self is Mode.REVERSE else Mode.REVERSE

    def sides[T](self, inputs: T, outputs: T) -> tuple[T, T]:
        """What belongs to the seeds, and what to the targets."""
        return (outputs, inputs) if self is Mode.REVERSE else (inputs, outputs)

    @property
    def target_noun(self) -> str:
        return self.sides("input", "output")[1]


class Rule:
    """A callable or an op that gives every target's term, or a list with an entry for each target."""

    from_python: Sequence[int] = ()  # the inputs that the op's caller gave as Python values
    trees: tuple[Tree, Tree] | None = None  # how a function of the rule sees the inputs, and the outputs

    def __init__(
        self,
        mode: Mode,
        source: Any,
        static: Mapping[str, Any] | None = None,
        from_python: Sequence[int] = (),
        trees: tuple[Tree, Tree] | None = None,
    ) -> None:
        self.mode, self.from_python, self.trees = mode, from_python, trees
        self.source = tuple(source) if isinstance(source, list | tuple) else source
        self.static = dict(static or {})
        # Pickling copies a local function, so identity alone would not tell that the copy is this rule.
        self._token = uuid4()
        if not isinstance(self.source, tuple) and not callable(source):
            raise RuleError(f"A {mode} must be a callable, an op or a list, not {type(source).__name__}.")

    def check_entries(self, n_targets: int) -> None:
        if not isinstance(self.source, tuple):
            return
        if len(self.source) != n_targets:
            raise RuleError(
                f"A {self.mode} list needs one entry per {self.mode.target_noun}: "
                f"expected {n_targets}, got {len(self.source)}."
            )
        for position, entry in enumerate(self.source):
            if is_live(entry) if isinstance(entry, Variable) else not (entry is None or callable(entry)):
                raise RuleError(
                    f"Entry {position} of the {self.mode} list must be None, a callable, an op, "
                    f"or a disconnected or null variable, not {entry!r}."
                )

    def stated(self, n_targets: int) -> int:
        """A mask of the targets that the rule does not leave to the default."""
        if isinstance(self.source, tuple):
            return mask_of(entry is not None for entry in self.source)
        return (1 << n_targets) - 1

    def _identity(self) -> Any:
        if not isinstance(self.source, tuple):
            return self.source
        return [entry.type if isinstance(entry, Variable) else entry for entry in self.source]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        require_own_bytecode(self.source if isinstance(self.source, tuple) else [self.source])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Rule) or self.mode != other.mode:
            return False
        if self._token == other._token:
            return True
        return not self.static and not other.static and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self.mode)

    def apply(
        self, owner: str, inputs: Sequence[Variable], outputs: Sequence[Variable], seeds: Sequence[Variable]
    ) -> dict[int, Variable]:
        """The terms of the stated targets, by position. Seeds are live or disconnected."""
        targets = range(len(self.mode.sides(inputs, outputs)[1]))
        if not isinstance(self.source, tuple):
            return _Call(self, self.source, owner, inputs, outputs, targets).terms(seeds)
        terms = {}
        for position, entry in enumerate(self.source):
            if isinstance(entry, Variable):
                terms[position] = _attributed(entry, f"The {self.mode} list of {owner}")
            elif entry is not None:
                terms |= _Call(self, entry, owner, inputs, outputs, [position]).terms(seeds)
        return terms


class _Call:
    """One function of a rule, on symbolic arguments, for some of the targets."""

    def __init__(
        self,
        rule: Rule,
        function: Callable[..., Any],
        owner: str,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        targets: Sequence[int],
    ) -> None:
        self.mode, self.static, self.function, self.targets = rule.mode, rule.static, function, targets
        self.from_python, self.trees = rule.from_python, rule.trees
        self.reads_outputs = rule.mode is Mode.REVERSE or _asks_for_outputs(function)
        self.primals = [inputs, outputs] if self.reads_outputs else [inputs]
        self.rank = max(getattr(variable.type, "ndim", 0) for variable in [*inputs, *outputs])
        self.seed_primals, self.target_primals = rule.mode.sides(inputs, outputs)
        self.title = f"The {rule.mode} of {owner} ({describe(function)})"

    def terms(self, seeds: Sequence[Variable]) -> dict[int, Variable]:
        try:
            results = self._trace(seeds)
        except NotImplementedError as error:
            results = [null(f"NotImplementedError: {error}")] * len(self.targets)
        return {
            target: self._fit(term, target, seeds) if is_live(term) else _attributed(term, self.title)
            for target, term in zip(self.targets, results, strict=True)
        }

    def _trace(self, seeds: Sequence[Variable]) -> list[Variable]:
        absent = {
            position: term_placeholder(primal)
            for position, (seed, primal) in enumerate(zip(seeds, self.seed_primals, strict=True))
            if is_disconnected(seed) and (dtype_of(primal) or isinstance(self.function, Op))
        }
        if not absent:
            return self._run(seeds)
        if not isinstance(self.function, Op):
            # A rule written for stock tests for disconnected seeds itself, and may act on the answer.
            # One that does arithmetic on them raises, and has them taken out of its graph instead.
            try:
                return self._run(seeds)
            except TypeError, AttributeError, ValueError, AssertionError, NotImplementedError:
                pass
        results = self._run([absent.get(position, seed) for position, seed in enumerate(seeds)])
        primals = {term: self.seed_primals[position] for position, term in absent.items() if dtype_of(term)}
        return drop_terms(results, primals)

    def _run(self, seeds: Sequence[Variable]) -> list[Variable]:
        groups = [list(group) for group in (*self.primals, seeds)]
        guards = {}
        for position in self.from_python:
            given = groups[0][position]
            groups[0][position] = guard(
                given,
                f"Input {position} is symbolic in a rule, so Python cannot compare it. Use pt.eq, or make it a "
                "keyword-only argument of the op and of the rule.",
            )
            guards[groups[0][position]] = given
        results = self._run_op(self.function, groups) if isinstance(self.function, Op) else self._run_python(groups)
        if results is None:
            self._refuse("returned None, as a function without `return` does. For no dependence, return [None]")
        results = self._flat(list(results) if isinstance(results, list | tuple) else [results], groups)
        if len(results) != len(self.targets):
            noun = self.mode.target_noun
            self._refuse(f"must return one term per {noun}: expected {len(self.targets)}, got {len(results)}")
        for target, term in zip(self.targets, results, strict=True):
            if not isinstance(term, Variable):
                self._refuse_term(target, type(term).__name__, "For no dependence, return None")
        return substitute(results, guards, [v for group in groups for v in group]) if guards else results

    def _flat(self, results: list[Any], groups: list[list[Variable]]) -> list[Any]:
        if self.trees is not None and len(results) == len((tree := self.mode.sides(*self.trees)[1]).children):
            try:
                results = tree.leaves(results)
            except ValueError as error:
                self._refuse(f"must return terms in the structure of its {self.mode.target_noun}s: {error}")
            results += [None] * (len(self.targets) - len(results))  # for the generators that the op passes on
        results = [disconnected() if term is None else term for term in results]
        if not all(isinstance(term, Variable) for term in results):
            return results
        return lowered(results, [variable for group in groups for variable in group])

    def _run_python(self, groups: list[list[Variable]]) -> Any:
        signature = signature_of(self.function)
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        static = {name: value for name, value in self.static.items() if takes_all or name in signature.parameters}
        expected = "(inputs, outputs, cotangents)" if self.mode is Mode.REVERSE else "(inputs, [outputs,] tangents)"
        if self.trees is not None:
            trees = [*self.trees[: len(groups) - 1], self.mode.sides(*self.trees)[0]]
            groups = [tree.build(group) for tree, group in zip(trees, groups, strict=True)]
        if self.mode is Mode.FORWARD and self.reads_outputs and list(signature.parameters).index("outputs") != 1:
            static["outputs"] = groups.pop(1)
        try:
            signature.bind(*groups, **static)
        except TypeError as error:
            self._refuse(f"must take {expected}, but takes {signature}: {error}")
        try:
            return self.function(*groups, **static)
        except (TypeError, AttributeError) as error:
            error.add_note(f"{self.title} raised this. Each of {expected} is a list of variables, even if of one.")
            raise

    def _run_op(self, op: Any, groups: list[list[Variable]]) -> Any:
        arguments = [variable for group in groups for variable in group]
        if not isinstance(op, StockOpFromGraph):
            return op(*arguments, return_list=True)
        if len(arguments) != len(op.input_types):
            self._refuse(f"has the wrong number of inputs: expected {len(arguments)}, got {len(op.input_types)}")
        for position, declared in enumerate(op.input_types):
            given = arguments[position]
            try:
                arguments[position] = adapt_argument(given, declared)
            except TypeError:
                self._refuse(f"has the wrong type at input {position}: expected {given.type}, got {declared}")
        if isinstance(op, HasBody) or type(op) is not StockOpFromGraph or _has_stock_rules(op):
            return op(*arguments, return_list=True)
        return retype(Body(op.inner_inputs, op.inner_outputs), arguments).bind(arguments)

    def _fit(self, term: Any, target: int, seeds: Sequence[Variable]) -> Variable:
        primal: Any = self.target_primals[target]
        expected, actual = term_dtype(primal), dtype_of(term)
        if expected is None or actual not in continuous_dtypes:
            self._refuse_term(target, term.type, "A derivative is floating-point")
        # A float64 term for a float32 primal is what mixed arithmetic gives; the reverse loses digits.
        given = filter(None, map(dtype_of, [*seeds, primal]))
        if np.finfo(actual).bits < min(np.finfo(d).bits if d in continuous_dtypes else 0 for d in given):
            self._refuse_term(target, term.type, "It has lost precision")
        if isinstance(primal.type, DenseTensorType) and isinstance(term.type, DenseTensorType):
            term = self._at_rank(term, primal.type.ndim)
        if term.type.ndim != primal.type.ndim:
            self._refuse_term(target, term.type, "Sum or broadcast it to the right rank")
        if not isinstance(primal.type, DenseTensorType) or not isinstance(term.type, DenseTensorType):
            return term
        lengths = list(zip(primal.type.shape, term.type.shape, strict=True))
        if any(len({wanted, found} - {None, 1}) > 1 for wanted, found in lengths):
            self._refuse_term(target, term.type, "Their static shapes differ")
        spread = [axis for axis, (wanted, found) in enumerate(lengths) if wanted == 1 != found]
        if spread and self.mode is Mode.REVERSE:
            term = term.sum(axis=spread, keepdims=True)
        return pt.second(primal, term) if any(found == 1 != wanted for wanted, found in lengths) else term

    def _at_rank(self, term: Any, rank: int) -> Any:
        """The term, summed or broadcast over the axes that NumPy's rule would have put in front."""
        if self.mode is Mode.REVERSE and rank < term.ndim <= self.rank:
            return term.sum(tuple(range(term.ndim - rank)))
        return pt.atleast_Nd(term, n=rank) if self.mode is Mode.FORWARD else term

    def _refuse_term(self, target: int, actual: object, advice: str) -> NoReturn:
        primal = self.target_primals[target]
        expected = term_placeholder(primal).type if dtype_of(primal) else "a disconnected or null variable"
        where = f"{self.mode.target_noun} {target}"
        self._refuse(f"returned the wrong type for {where}: expected {expected}, got {actual}. {advice}")

    def _refuse(self, complaint: str) -> NoReturn:
        raise RuleError(f"{self.title} {complaint}.") from None


def signature_of(function: Any) -> inspect.Signature:
    """Its annotations stay text, as they may name what exists only for a type checker."""
    return inspect.signature(function, annotation_format=Format.STRING)


def _asks_for_outputs(function: Any) -> bool:
    return not isinstance(function, Op) and "outputs" in signature_of(function).parameters


def _has_stock_rules(op: StockOpFromGraph) -> bool:
    return op.pullback_overrides is not None or op.pushforward_overrides is not None


def _attributed(term: Variable, author: str) -> Variable:
    return null(f"{author}: {why_null(term).strip()}") if is_null(term) else term


def describe(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return str(function) if code is None else f"{function.__name__} at {code.co_filename}:{code.co_firstlineno}"
