"""Every way of asking PyTensor or ofg for a derivative."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytensor import gradient
from pytensor.compile.ops import view_op
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, toposort

from ofg.autodiff.api import jvp, vjp
from ofg.autodiff.forward import propagate
from ofg.autodiff.links import disconnected
from ofg.autodiff.reverse import exact_table
from ofg.autodiff.rules import Mode
from ofg.graph.rebuilding import is_sparse, is_stock, substitute
from ofg.testing.subject import Subject

type Seeds = Mapping[int, Variable]


def _pick(variables: Sequence[Any], positions: Any) -> list[Any]:
    return [variables[position] for position in positions]


def _apart(outputs: Sequence[Variable]) -> list[Any]:
    """Stock's drivers lose terms when one output depends on another, or is another."""
    return [view_op(output) for output in outputs]


def _by_grad(subject: Subject, seeds: Seeds) -> Any:
    outputs, wrt = _apart(_pick(subject.outputs, seeds)), _pick(subject.inputs, subject.wrt)
    return gradient.pullback(outputs, wrt, list(seeds.values()), disconnected_inputs="ignore")


def _by_vjp(subject: Subject, seeds: Seeds) -> Any:
    return vjp(_pick(subject.outputs, seeds), _pick(subject.inputs, subject.wrt), list(seeds.values()))


def _by_pushforward(subject: Subject, seeds: Seeds) -> Any:
    if any(is_sparse(variable) for variable in ancestors(subject.outputs)):
        raise NotImplementedError("It takes a pullback at zero, where a sparse matrix has no entries to move.")
    # This is the pullback of a pullback, whose outputs must also be apart. A scale of 1 gives each its own node.
    wrt = _pick(subject.inputs, seeds)
    scaled = {variable: gradient.grad_scale(variable, 1) for variable in wrt if len(wrt) > 1}
    outputs = _apart(substitute(_pick(subject.outputs, subject.of), scaled))
    return gradient.pushforward(outputs, wrt, list(seeds.values()), disconnected_outputs="ignore")


def _by_direct_pushforward(subject: Subject, seeds: Seeds) -> Any:
    outputs, wrt = _pick(subject.outputs, subject.of), _pick(subject.inputs, seeds)
    return gradient.pushforward(outputs, wrt, list(seeds.values()), "ignore", use_op_pushforward=True)


def _by_jvp(subject: Subject, seeds: Seeds) -> Any:
    return jvp(_pick(subject.outputs, subject.of), _pick(subject.inputs, seeds), list(seeds.values()))


def _by_forward_rules(subject: Subject, seeds: Seeds) -> Any:
    pairs = [(subject.inputs[i], seed) for i, seed in seeds.items()]
    return propagate(pairs, _pick(subject.outputs, subject.of), prefer_own_rules=True)


def _by_l_op(subject: Subject, seeds: Seeds) -> Any:
    node: Any = subject.node
    cotangents = [seeds.get(j, disconnected()) for j in range(len(node.outputs))]
    return _pick(node.op.L_op(node.inputs, node.outputs, cotangents), subject.wrt)


def _by_r_op(subject: Subject, seeds: Seeds) -> Any:
    node: Any = subject.node
    return _pick(node.op.R_op(node.inputs, [seeds.get(i) for i in range(len(node.inputs))]), subject.of)


@dataclass(frozen=True)
class Route:
    name: str
    mode: Mode
    build: Callable[[Subject, Seeds], Any]
    # Many stock ops lack what this route needs, so its absence is no fault.
    optional: bool = False
    keeps_dtypes: bool = True  # stock's default pushforward works in floatX whatever the graph's dtype


def routes_for(subject: Subject) -> list[Route]:
    """The first of each mode that is available is the one that the others are compared with."""
    others = [node.op for node in toposort(subject.outputs) if exact_table(node) is None]
    routes = [Route("grad, pullback and Lop", Mode.REVERSE, _by_grad), Route("ofg.vjp", Mode.REVERSE, _by_vjp)]
    if not all(map(is_stock, others)):
        routes.append(Route("each op's own forward rule", Mode.FORWARD, _by_forward_rules))
    routes.append(Route("ofg.jvp", Mode.FORWARD, _by_jvp))
    # This one builds the whole next order, to use a part. Of our ops, it asks for no rule that `jvp` does not.
    if subject.order == 1 or others:
        routes.append(Route("pushforward and Rop", Mode.FORWARD, _by_pushforward, optional=True, keeps_dtypes=False))
    # On a derivative's graph, this one would report the faults of whichever stock ops that graph holds.
    if subject.order == 1:
        routes.append(
            Route("pushforward(use_op_pushforward=True)", Mode.FORWARD, _by_direct_pushforward, optional=True)
        )
    if subject.node is not None:
        routes += [Route("L_op", Mode.REVERSE, _by_l_op), Route("R_op", Mode.FORWARD, _by_r_op, optional=True)]
    return routes
