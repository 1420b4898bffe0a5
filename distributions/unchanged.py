"""Under `ofg.enable()`, give stock's two spellings of a censored mixture our log density.

This runs after PyMC has made the graph measurable, and swaps an op for a subclass with the same inputs. So PyMC
still derives whatever is built on top, and every function but the log density is still its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.mixture import MixtureRV, mixture_logprob
from pymc.logprob.abstract import _logprob
from pymc.logprob.censoring import MeasurableClip, clip_logprob
from pymc.logprob.rewriting import logprob_rewrites_db
from pytensor.graph.basic import Apply, Variable, equal_computations
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.tensor.type import discrete_dtypes

from ofg.distributions.censoring import Censoring, Split
from ofg.distributions.columns import is_data
from ofg.distributions.components import Other, read_components
from ofg.distributions.likelihood import Likelihood
from ofg.distributions.mixtures import Mixture
from ofg.distributions.other_families import can_be_gated
from ofg.gradients.likelihoods.families import Status
from ofg.rewriting.enabling import is_enabled


class ClipOfMixture(MeasurableClip):
    pass


class MixtureOfClips(MixtureRV):
    pass


@dataclass(frozen=True)
class _Clipping(Censoring):
    """PyMC's reading: a row is censored only if it equals its limit, and at the lower one if it equals both."""

    def is_at(self, value: Any, limit: Any) -> Any:
        return pt.constant(np.False_) if limit is None else pt.eq(value, limit)

    def split(self, value: Any) -> Iterator[Split]:
        at_lower, at_upper = self.is_at(value, self.lower), self.is_at(value, self.upper)
        yield Status.NONE, ~(at_lower | at_upper), value
        for status, mask, limit in (
            (Status.LEFT, at_lower, self.lower),
            (Status.RIGHT, at_upper & ~at_lower, self.upper),
        ):
            if limit is not None:
                # PyMC takes the tail at the value. The two differ in their gradients, unless both are data.
                yield status, mask, limit if is_data(value, limit) else value


def _limits(base: Any, *limits: Any) -> list[Any]:
    """From the inputs of a clip, where the base itself stands for no limit."""
    return [None if limit is base else limit for limit in limits]


def _shared_limits(mixture: Mixture) -> list[Any] | None:
    first, *rest = (_limits(*component.owner.inputs) for component in mixture.components)
    if mixture.is_batched:
        is_shared = all(limit is None or limit.type.broadcastable[-1] for limit in first)
        return [limit if limit is None else limit[..., 0] for limit in first] if is_shared else None
    pairs = (pair for limits in rest for pair in zip(first, limits, strict=True))
    return first if all(a is b or (None not in (a, b) and equal_computations([a], [b])) for a, b in pairs) else None


def _our_logp(value: Any, mixture: Mixture, lower: Any, upper: Any) -> Any | None:
    """None where it might differ from PyMC's, or have a NaN slope that PyMC's has not."""
    is_single = mixture.is_batched and mixture.components[0].type.broadcastable[-1]
    if mixture.weights.type.broadcastable[-1] and not is_single:  # PyMC gives that one weight to every component
        return None
    for dist in (group.dist for group in read_components(mixture) if isinstance(group, Other)):
        if not can_be_gated(dist) or (dist.dtype in discrete_dtypes and value.dtype not in discrete_dtypes):
            return None
    conditions = [] if lower is None or upper is None else [lower <= upper]
    return Likelihood(value, mixture, _Clipping(lower, upper)).logp(*conditions)


@_logprob.register(ClipOfMixture)
def _clip_logp(op: ClipOfMixture, values: Sequence[Any], *inputs: Any, **kwargs: Any) -> Any:
    ours = _our_logp(values[0], Mixture.of(inputs[0].owner.inputs), *_limits(*inputs))
    return clip_logprob(op, values, *inputs, **kwargs) if ours is None else ours


@_logprob.register(MixtureOfClips)
def _mixture_logp(op: MixtureOfClips, values: Sequence[Any], *inputs: Any, **kwargs: Any) -> Any:
    clips, ours = Mixture.of(inputs), None
    if (limits := _shared_limits(clips)) is not None:
        bases = [clip.owner.inputs[0] for clip in clips.components]
        ours = _our_logp(values[0], Mixture(clips.weights, bases, clips.is_batched), *limits)
    return mixture_logprob(op, values, *inputs, **kwargs) if ours is None else ours


@node_rewriter([MeasurableClip])
def clip_of_mixture(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    op, base_op = node.op, node.inputs[0].owner_op
    if is_enabled() and type(op) is MeasurableClip and isinstance(base_op, MixtureRV) and not base_op.ndim_supp:
        return ClipOfMixture(op.scalar_op).make_node(*node.inputs).outputs
    return None


@node_rewriter([MixtureRV])
def mixture_of_clips(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    op: Any = node.op
    if not is_enabled() or type(op) is not MixtureRV or op.ndim_supp:
        return None
    if not all(isinstance(component.owner_op, MeasurableClip) for component in Mixture.of(node.inputs).components):
        return None
    inner = [given() for given in op.input_types]
    ours = MixtureOfClips(inputs=inner, outputs=list(op.fgraph.bind(inner)), extended_signature=op.extended_signature)
    return ours.make_node(*node.inputs).outputs


# After PyMC's last canonicalization, at 4.
logprob_rewrites_db.register("ofg_censored_mixtures", in2out(clip_of_mixture, mixture_of_clips), "basic", position=4.5)
