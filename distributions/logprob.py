"""Let `pm.logp` see through an op that transforms or draws a random variable, without losing its rules.

PyMC inverts the body of an op with rules, which gives the values. The derivatives then come from the rules: the inverse
solves `op(z) == value`, and the density has the slopes of `-log|d op / d z|`. Where that cannot be done they are null.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pytensor.tensor as pt
from pymc.distributions.distribution import inline_symbolic_random_variable
from pymc.logprob import abstract, basic
from pymc.logprob.abstract import MeasurableOp
from pymc.logprob.rewriting import logprob_rewrites_db, measurable_ir_rewrites_db
from pymc.logprob.utils import check_potential_measurability, filter_measurable_variables
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.type import float_dtypes

from ofg.autodiff.api import jvp
from ofg.autodiff.links import is_live
from ofg.composite.decorator import op
from ofg.composite.op_from_graph import OpFromGraph
from ofg.gradients.implicit import implicit
from ofg.graph.rebuilding import copy_if_changed, dtype_of, is_elementwise_op, placeholder, replay


@op(inline=True)
def _held(x: Any) -> Any:
    return x


@op(inline=True)
def _zero_with_slopes_of(x: Any) -> Any:
    return pt.zeros_like(x)


@op(inline=True)
def _without_derivative(x: Any, *, owner: str) -> Any:
    return x


@_held.pullback
def _held_pullback(inputs: Any, outputs: Any, cotangents: Any) -> Any:
    return [None]


@_zero_with_slopes_of.pullback
def _passed_on(inputs: Any, outputs: Any, cotangents: Any) -> Any:
    return cotangents


@_without_derivative.pullback
def _refusal(inputs: Any, outputs: Any, cotangents: Any, *, owner: str) -> Any:
    raise NotImplementedError(
        f"The rules of {owner} hold in a log density only if it is elementwise, has one result, and is given one "
        "random variable, which is drawn outside it. Nor do they hold in a quantile."
    )


def _has_own_rules(call: OpFromGraph) -> bool:
    """Those of ofg's own functions agree with their bodies, whose stock spellings get them too."""
    definition = (call.definition.core or call).definition
    modules = [str(getattr(rule.source, "__module__", "")) for rule in definition.rules.values()]
    is_ours = all(module.startswith("ofg.gradients") and not module.endswith("implicit") for module in modules)
    return not is_ours or definition.declared is not None or call.has_own_derivatives


def _if_real(function: Callable[[Any], Any], variable: Any) -> Any:
    return function(variable) if dtype_of(variable) in float_dtypes else variable


@node_rewriter([OpFromGraph])
def open_random_op(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    # An op on parameters or on valued variables stays closed, and so keeps its rules for the gradient.
    draws = any(isinstance(variable.type, RandomType) for variable in node.inputs)
    is_random = [check_potential_measurability([variable]) for variable in node.inputs]
    if not draws and not any(is_random):
        return None
    body = node.op.body_for(node.inputs)
    if not _has_own_rules(node.op):
        return body.bind(node.inputs)
    if not draws and sum(is_random) == len(node.outputs) == 1:
        return None  # until that variable has become measurable
    refused = partial(_if_real, partial(_without_derivative, owner=str(node.op)))
    return list(
        map(refused, body.bind([v if own else refused(v) for v, own in zip(node.inputs, is_random, strict=True)]))
    )


class MeasurableCall(MeasurableOp, OpFromGraph):
    """Its body is one call of an op with rules, and the input at `position` is the random variable."""

    position: int


@node_rewriter([OpFromGraph])
def find_measurable_call(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    measurable = filter_measurable_variables(node.inputs)
    if isinstance(node.op, MeasurableOp) or len(measurable) != 1 or len(node.outputs) != 1:
        return None
    inputs = list(map(placeholder, node.inputs))
    call = MeasurableCall(inputs, node.op.make_node(*inputs).outputs, inline=True, name=node.op.name)
    call.position = node.inputs.index(measurable[0])
    return call.make_node(*node.inputs).outputs


class _Probe(MeasurableOp, Op):
    """A random variable that answers each question with a `_Question`, which shows where PyMC evaluates it."""

    def __init__(self, base: Variable) -> None:
        self.base = base

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [inputs[0].type()])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        raise NotImplementedError


class _Question(Op):
    def __init__(self, answer: Callable[[Any, Any], Any], like: Any) -> None:
        self.answer, self.like = answer, like

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [self.answer(self.like, inputs[0]).type()])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        raise NotImplementedError


def _through_rules(ask: Any, call: MeasurableCall, value: Any, *inputs: Any) -> Any:
    (value,) = value if isinstance(value, Sequence) else [value]
    ruled, base = call.body.nodes[0].op, inputs[call.position]

    def applied(z: Any, others: Sequence[Any] = inputs) -> list[Any]:
        return [z if position == call.position else other for position, other in enumerate(others)]

    stand_ins, point, probe = list(map(placeholder, inputs)), placeholder(value), _Probe(base)
    body = ruled.body_for(inputs).bind(applied(probe(stand_ins[call.position]), stand_ins))
    formula = ask(body[0], point)
    is_derived = is_elementwise_op(ruled) and ask is not basic.icdf

    def remake(node: Apply, given: list[Any]) -> Sequence[Variable]:
        if not isinstance(node.op, _Question):
            return copy_if_changed(node, given)
        (z,), answer = given, node.op.answer
        if not is_derived or {z.dtype, base.dtype, value.dtype} - set(float_dtypes):
            return [answer(base, z)]
        z = implicit(lambda z: ruled(*applied(z)) - value, z)
        if answer is not abstract._logprob_helper:
            return [answer(base, z)]
        slope = jvp(ruled(*applied(z)), z, pt.ones_like(z), null_gradients="return")
        density, change = answer(base, z), -pt.log(abs(slope)) if is_live(slope) else z
        change = change.sum(tuple(range(density.ndim - change.ndim, 0)))
        return [density + _zero_with_slopes_of(change)]

    pairs = zip([*stand_ins, point], [*inputs, value], strict=True)
    held = {own: _if_real(_held, given) if is_derived else given for own, given in pairs}
    (result,) = replay(toposort([formula]), [formula], held, remake)
    return result if is_derived else _without_derivative(result, owner=str(ruled))


for _dispatch, _answer, _ask in [
    (abstract._logprob, abstract._logprob_helper, basic.logp),
    (abstract._logcdf, abstract._logcdf_helper, basic.logcdf),
    (abstract._logccdf, abstract._logccdf_helper, basic.logccdf),
    (abstract._icdf, abstract._icdf_helper, basic.icdf),
]:
    _dispatch.register(MeasurableCall, lambda call, *given, ask=_ask, **_: _through_rules(ask, call, *given))
    _dispatch.register(
        _Probe,
        lambda probe, at, *_, answer=_answer, **__: _Question(answer, probe.base)(
            *at if isinstance(at, Sequence) else [at]
        ),
    )

# In place of PyMC's next step, as a symbolic random variable may hold an op, and an op may hold one of those.
logprob_rewrites_db.register(
    "ofg_open_random_op", in2out(open_random_op, inline_symbolic_random_variable), "basic", position=-21
)
measurable_ir_rewrites_db.register("ofg_find_measurable_call", find_measurable_call, "basic")
