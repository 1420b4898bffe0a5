"""`pm.OrderedLogistic` and `pm.OrderedProbit` as what they are: a latent variable, censored between two cutpoints.

PyMC spells them as a `Categorical` of differences. The spelling is recognized by building it again.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.shape_utils import maybe_resize
from pymc.logprob.rewriting import logprob_rewrites_db
from pytensor.graph.basic import Apply, Variable, equal_computations
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.basic import CategoricalRV
from pytensor.tensor.variable import TensorConstant

from ofg.composite.decorator import op
from ofg.composite.op_from_graph import OpFromGraph
from ofg.distributions.definitions import log_dtype
from ofg.distributions.weights import unwrapped
from ofg.gradients.likelihoods.families import NORMAL
from ofg.gradients.likelihoods.family import log_complement
from ofg.gradients.likelihoods.slopes import with_finite_slopes
from ofg.graph.rebuilding import placeholder
from ofg.rewriting.enabling import is_enabled


class _Probabilities(OpFromGraph):
    """PyMC's spelling, kept from its rewrites. Inputs: eta, the cutpoints and, for a probit, sigma."""


def _probabilities(eta: Any, cutpoints: Any, *sigma: Any) -> Any:
    return (pm.OrderedProbit if sigma else pm.OrderedLogistic).compute_p(eta, cutpoints, *sigma)


def _before_shuffles(variable: Any, *path: int) -> Iterator[Any]:
    """The input at the end of a path, and what it was before each change of axes."""
    for position in path:
        if variable.owner is None or not -len(variable.owner.inputs) <= position < len(variable.owner.inputs):
            return
        variable = variable.owner.inputs[position]
    yield variable
    while isinstance(variable.owner_op, DimShuffle):
        yield (variable := variable.owner.inputs[0])


def _spellings(variable: Any) -> list[Any]:
    """A constant may have been a Python number, whose dtype depends on what it meets."""
    is_number = isinstance(variable, TensorConstant) and not variable.ndim and np.isfinite(variable.data)
    return [variable, float(variable.data), int(variable.data)] if is_number else [variable]


def _bare(p: Any) -> Any:
    while isinstance((p := unwrapped(p)).owner_op, DimShuffle) and p.owner.op.is_left_expand_dims:
        p = p.owner.inputs[0]
    return p


def _arguments(p: Any) -> list[Any] | None:
    """Those of `_probabilities`, if it made p."""
    if isinstance((p := _bare(p)).owner_op, _Probabilities):
        return list(p.owner.inputs)
    gaps, z = (0, 0, -2, 0), (0, -1, 0, 0, 0, 0)  # the way to `cutpoints - eta`, and to the probit's last quotient
    for paths in ([(*gaps, 1), (*gaps, 0)], [(*z, 0, 0, 0, 0), (*z, 0, 0, 0, 1), (*z, 1)]):
        for found in product(*(_before_shuffles(p, *path) for path in paths)):
            spellings = product(*map(_spellings, found[2:]))
            with suppress(TypeError, ValueError, IndexError):  # in another graph, the paths may lead to anything
                if any(equal_computations([_probabilities(*found[:2], *sigma)], [p]) for sigma in spellings):
                    return list(found)
    return None


@node_rewriter([CategoricalRV])
def keep_ordinal(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    rng, size, p = node.inputs
    if not is_enabled() or isinstance(_bare(p).owner_op, _Probabilities) or (arguments := _arguments(p)) is None:
        return None
    inputs = list(map(placeholder, arguments))
    kept = _Probabilities(inputs, [_probabilities(*inputs)], inline=True, name="ordinal")(*arguments)
    return node.op.make_node(rng, size, kept).outputs


@op(inline=True)
def _two_softplus(a: Any, b: Any) -> Any:
    """softplus(a) + softplus(b), with one logarithm."""
    u, v = pt.exp(-abs(a)), pt.exp(-abs(b))
    return pt.maximum(a, 0) + pt.maximum(b, 0) + pt.log1p(u + v + u * v)


@_two_softplus.pushforward
def _two_softplus_pushforward(inputs: list[Any], tangents: list[Any]) -> Any:
    return pt.sigmoid(inputs[0]) * tangents[0] + pt.sigmoid(inputs[1]) * tangents[1]


def ordinal_logp(categorical: Any, value: Any, rng: Any, size: Any, p: Any) -> Any | None:
    """None for any other `Categorical`."""
    if (arguments := _arguments(p)) is None:
        return None
    eta, cutpoints, *sigma = (argument.astype("float64") for argument in arguments)
    ends = pt.full_like(cutpoints[..., 0], np.inf)[..., None]
    starts, stops = pt.concatenate([-ends, cutpoints], -1), pt.concatenate([cutpoints, ends], -1)
    category = pt.clip(value, 0, last := cutpoints.shape[-1]).astype("int64")

    def of_rows(table: Any) -> Any:
        if table.ndim == 1:
            return table[category]
        table, index = (pt.atleast_Nd(v, n=max(table.ndim, value.ndim + 1)) for v in (table, category[..., None]))
        return pt.specify_shape(pt.take_along_axis(table, index, -1)[..., 0], (table[..., 0] + category).type.shape)

    if sigma:
        result = NORMAL.log_between(of_rows(starts), of_rows(stops), eta, *sigma)
    else:  # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b))
        gaps = with_finite_slopes(log_complement, starts - stops)
        result = of_rows(gaps) - _two_softplus(eta - of_rows(stops), of_rows(starts) - eta)
    result = pt.switch((value < 0) | (value > last), -np.inf, result)
    result = check_parameters(result, starts <= stops, *(s > 0 for s in sigma), msg="ordered cutpoints, sigma > 0")
    return maybe_resize(result.astype(log_dtype(value)), size)


# Before PyMC's first rewrite, and ours.
logprob_rewrites_db.register("ofg_keep_ordinal", in2out(keep_ordinal), "basic", position=-22)
