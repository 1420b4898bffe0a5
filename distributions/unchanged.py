"""Under `ofg.enable()`, read stock's two spellings of a censored mixture as a `CensoredMixture`."""

from pymc.distributions.censored import CensoredRV
from pymc.distributions.mixture import MixtureRV
from pymc.logprob.rewriting import logprob_rewrites_db
from pytensor.graph.basic import Apply, Variable, equal_computations
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import node_rewriter, out2in

from ofg.distributions.censored_mixture import CensoredMixtureRV
from ofg.switch import is_enabled


@node_rewriter([CensoredRV])
def censored_of_mixture(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    if is_enabled() and isinstance(node.inputs[0].owner_op, MixtureRV):
        return [CensoredMixtureRV.around(*node.inputs, like=node.outputs[0].type)]
    return None


@node_rewriter([MixtureRV])
def mixture_of_censored(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    _, weights, *components = node.inputs
    if not is_enabled() or not all(isinstance(component.owner_op, CensoredRV) for component in components):
        return None
    _, *limits = components[0].owner.inputs
    if len(components) == 1:
        if not all(limit.type.broadcastable[-1] for limit in limits if limit.ndim):
            return None
        limits = [limit[..., 0] if limit.ndim else limit for limit in limits]
    elif not all(equal_computations(component.owner.inputs[1:], limits) for component in components[1:]):
        return None
    mixture = MixtureRV.rv_op(weights, *(component.owner.inputs[0] for component in components))
    fgraph.import_var(mixture, import_missing=True)  # it has generators of its own
    return [mixture.owner.outputs[0], CensoredMixtureRV.around(mixture, *limits, like=node.outputs[1].type)]


# Before PyMC opens each Censored into a clip.
logprob_rewrites_db.register(
    "ofg_censored_mixtures", out2in(censored_of_mixture, mixture_of_censored), "basic", position=-22
)
