"""Once a model has failed at a point, find the term, the row of data and the op that are to blame."""

import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.logprob.utils import ParameterValueError
from pymc.pytensorf import rewrite_pregrad
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, toposort

from ofg.autodiff.reverse import graph_table
from ofg.autodiff.rules import Mode, describe
from ofg.composite.op_from_graph import OpFromGraph
from ofg.distributions.samplers import Point
from ofg.graph.body import HasBody
from ofg.graph.rebuilding import brief, source_lines
from ofg.testing.check import check_op
from ofg.testing.constraints import Constraint
from ofg.testing.derivative import Derivative, Seeds
from ofg.testing.findings import KINK, CheckFailed
from ofg.testing.numerical import NumericalJacobian
from ofg.testing.programs import is_trusted
from ofg.testing.provenance import Index, Place, Sources, first_index, name_of
from ofg.testing.routes import Route
from ofg.testing.subject import Subject, Tolerance
from ofg.testing.tape import Tape

_PYMC = str(Path(pm.__file__).parent) + os.sep
_FORMULAS = f"{_PYMC}distributions", f"{_PYMC}gp"  # the rest of PyMC only copies graphs
_NO_TERM = "each term is sound when Python evaluates it alone, so look to their sum or to the backend"


def _unchecked(graph: Any, *rewrites: str) -> Any:
    """With no checks of parameters, which would hide a NaN behind -inf."""
    return rewrite_graph(graph, include=("local_remove_check_parameter", *rewrites), clone=True)


def _stabilized(graph: Any) -> Any:
    return _unchecked(graph, "canonicalize", "stabilize")


def _masked(graph: Any) -> Any:
    """With the zeros of each untaken branch moved past the slopes that would make them NaN, as the compiler does."""
    return _unchecked(graph, "local_mul_switch_sink", "local_div_switch_sink")


def _own_lines(node: Apply) -> list[str]:
    """The user's, and then those of PyMC's formulas."""
    variables = [node.outputs[0], *(node.op.body.outputs if isinstance(node.op, HasBody) else ())]
    lines = [line for variable in variables for line in source_lines(variable)]
    return [line for line in lines if not line.startswith(_PYMC)] + [x for x in lines if x.startswith(_FORMULAS)]


def _gradient_route(subject: Subject, seeds: Any) -> list[Any]:
    cost = rewrite_pregrad((subject.outputs[0] * seeds[0]).sum())
    return [_stabilized(pytensor.grad(cost, subject.inputs[i], disconnected_inputs="ignore")) for i in subject.wrt]


_GRADIENT = Route("grad", Mode.REVERSE, _gradient_route)


class Diagnosis:
    def __init__(self, model: pm.Model, point: Point) -> None:
        self._model, self._tape = model, Tape()
        self._names = [variable.name for variable in model.value_vars]
        self._point = [np.asarray(point[name]) for name in self._names]
        self._inputs: list[Any] = [pt.tensor(v.name, dtype=v.dtype, shape=v.type.shape) for v in model.value_vars]
        with pytensor.config.change_flags(traceback__limit=8):
            terms: Any = [pt.as_tensor(term, allow_xtensor_conversion=True) for term in model.logp(sum=False)]
        pairs = zip(model.value_vars, self._inputs, strict=True)
        given = {
            old: pm.dims.math.as_xtensor(new, dims=old.dims) if hasattr(old, "dims") else new for old, new in pairs
        }
        owners = [*model.free_RVs, *model.observed_RVs, *model.potentials]
        self._terms = dict(zip((v.name for v in owners), graph_replace(terms, given, strict=False), strict=True))
        self._pregrad = cache(rewrite_pregrad)

    def _terms_of(self, i: int) -> Iterator[tuple[str, Any]]:
        return ((name, term) for name, term in self._terms.items() if self._inputs[i] in ancestors([term]))

    def _parameter(self, i: int) -> str:
        return self._model.values_to_rvs[self._model.value_vars[i]].name

    def _line_of(self, node: Apply) -> str | None:
        """PyMC's rewrites drop many lines. Then these are the lines where the model has an op of this kind."""
        if lines := _own_lines(node):
            return lines[0]
        written = toposort([*self._model.basic_RVs, *self._model.potentials])
        lines = [line for other in written if name_of(other) == name_of(node) for line in _own_lines(other)[:1]]
        return " or ".join(list(dict.fromkeys(lines))[:3]) or None

    def _place(self, output: Variable) -> Place:
        program = self._tape.program(self._inputs, [output])
        values = program.evaluated(self._point)
        if isinstance(error := values[program.outputs[0]], Exception):
            raise error
        return Place(program, values, program.outputs[0], ())

    def bad_value(self, logp: float) -> CheckFailed:
        failure = CheckFailed("value", f"the log density is {logp}")
        for name, term in self._terms.items():
            sources = Sources(stable := _stabilized(term), self._line_of)
            place = self._place(stable)
            if (bad := ~np.isfinite(place.array)).any():
                found = sources.blame(replace(place, index=first_index(bad)), place.program)[0]
                failure = replace(failure, term=name, row=_row(first_index(bad)), **found)
            try:
                self._place(self._pregrad(term))
            except ParameterValueError as error:
                failure = replace(failure, term=name, hint=f"a parameter is outside its range: {error}")
            if failure.term is not None:
                return failure
        return replace(failure, hint=_NO_TERM)

    def non_finite_gradient(self, gradient: np.ndarray) -> CheckFailed:
        positions = [self._names.index(variable.name) for variable in self._model.continuous_value_vars]
        parts = np.split(gradient, np.cumsum([self._point[i].size for i in positions])[:-1])
        i, part = next((i, part) for i, part in zip(positions, parts, strict=True) if not np.isfinite(part).all())
        index = first_index(~np.isfinite(part := part.reshape(self._point[i].shape)))
        failure = CheckFailed("structure", "the gradient is not finite", actual=part[index])
        failure.parameter, failure.element = self._parameter(i), f"{self._names[i]}{list(index) or ''}"
        # The compiler's rewrites cure some NaNs. JAX's gradient gets none of them.
        for finish in (_stabilized, _unchecked):
            for name, term in self._terms_of(i):
                if (found := self._traced(self._pregrad(term), finish, i, index)) is not None:
                    # Rewrites blur which line each node came from, so we prefer the same NaN in a graph with fewer.
                    plainer = (self._traced(graph, _masked, i, index) for graph in (term, self._pregrad(term)))
                    found = next((other for other in plainer if other and other["row"] == found["row"]), found)
                    return replace(failure, term=name, **found)
        return replace(failure, hint=_NO_TERM)

    def _traced(self, term: Any, finish: Callable[[Any], Any], i: int, index: Index) -> dict[str, Any] | None:
        """Where this element of the term's gradient went wrong, if it is not finite."""
        sources = Sources(cost := _unchecked(term).sum(), self._line_of)
        place = replace(self._place(finish(sources.gradient(self._inputs[i]))), index=index)
        if np.isfinite(place.array[index]):
            return None
        found, path = sources.blame(place, self._place(finish(cost)).program)
        shape = self._place(_stabilized(term)).array.shape
        rows = [at.index[: len(shape)] for at in path if at.array.shape[: len(shape)] == shape]
        return found | {"row": _row(rows[-1] if rows else ())}

    def missing_gradient(self) -> CheckFailed | None:
        for name, term in self._terms.items():
            (links,) = graph_table(self._inputs, [self._pregrad(term)])
            for i, variable in enumerate(self._inputs):
                if variable.dtype.startswith("float") and (why := links.reason(i)) is not None:
                    failure = CheckFailed("structure", f"there is no gradient. {why}")
                    failure.term, failure.parameter = name, self._parameter(i)
                    return failure
        return None

    def wrong_gradient(self, found: CheckFailed, tolerance: Tolerance, rng: np.random.Generator) -> CheckFailed:
        i, details = self._names.index(found.input), dict[str, Any](hint=_NO_TERM)
        for name, term in self._terms_of(i):
            graph = self._inputs, [rewrite_pregrad(_unchecked(term))]
            constraints = [Constraint(least_size=1)] * len(self._inputs)
            subject = Subject(
                *graph, self._point, self._names, [name], [i], [0], constraints, tolerance, tape=self._tape
            )
            derivative = Derivative(subject, _GRADIENT, Seeds(subject, Mode.REVERSE, rng))
            jacobian = NumericalJacobian(subject, rng)
            try:
                jacobian.check(derivative)
            except CheckFailed as in_term:
                if in_term.looks_like == KINK != found.looks_like:  # and so not what went wrong
                    continue
                op, source = self._wrong_op(subject.outputs[0], self._inputs[i], tolerance)
                row = _row(jacobian.first_wrong_element(derivative, i, 0))
                details = {"term": name, "row": row, "op": op, "source": source, "looks_like": in_term.looks_like}
                break
        index = re.match(r"input (\[[\d, ]+\])", found.element or "")
        failure = CheckFailed(found.check, "the gradient disagrees with finite differences", **details)
        failure.parameter, failure.element = self._parameter(i), self._names[i] + (index[1] if index else "")
        failure.expected, failure.actual = found.expected, found.actual
        return failure

    def _wrong_op(self, term: Variable, wrt: Variable, tolerance: Tolerance) -> tuple[str | None, str | None]:
        """The first op of the user's that fails `check_op` on the operands that it gets."""
        moving = {wrt}
        for node in toposort([term]):
            positions = [i for i, operand in enumerate(node.inputs) if operand in moving]
            moving.update(v for v in node.outputs if positions and getattr(v.type, "dtype", "").startswith("float"))
            if positions and (isinstance(node.op, HasBody) or not is_trusted(node)):
                operands = [self._place(operand).array for operand in node.inputs]
                options: dict[str, Any] = {"order": 1, "modes": "reverse", "checks": "finite_differences"}
                try:
                    with warnings.catch_warnings(action="ignore"):
                        check_op(node.op, *operands, wrt=positions, rtol=tolerance.rtol, **options)
                except CheckFailed:
                    rules = node.op.definition.rules.values() if isinstance(node.op, OpFromGraph) else ()
                    return brief(node.op), next((describe(rule.source) for rule in rules), None) or self._line_of(node)
                except TypeError, ValueError:  # it takes or gives something other than real arrays
                    continue
        return None, None


def _row(index: Sequence[int]) -> Any:
    return index[0] if len(index) == 1 else tuple(index) or None
