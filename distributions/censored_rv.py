"""A censored variable, as PyMC sees it: its draws, log density, tails and quantiles."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import pytensor.tensor as pt
from pymc.distributions.dist_math import check_icdf_parameters, check_icdf_value
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point, support_point
from pymc.distributions.shape_utils import _change_dist_size, change_dist_size, rv_size_is_none
from pymc.logprob.abstract import _icdf, _logccdf, _logcdf, _logprob
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.random.utils import normalize_size_param
from pytensor.tensor.type import float_dtypes

from ofg.distributions.columns import is_data
from ofg.distributions.components import Group, mixture_of
from ofg.distributions.definitions import log_dtype
from ofg.distributions.likelihood import Likelihood
from ofg.distributions.marginal import INVALID, Marginal, log_probability, spread
from ofg.distributions.mixtures import Mixture
from ofg.distributions.rows import is_known_as
from ofg.distributions.study import Study
from ofg.distributions.validation import validate
from ofg.gradients.likelihoods.family import Event, Status, Window
from ofg.gradients.likelihoods.quantiles import quantile, truncated_draws
from ofg.gradients.likelihoods.restricted import Clipped, Truncated
from ofg.graph.rebuilding import captured_variables, placeholder, replay


class CensoredMixtureRV(SymbolicRandomVariable):
    """Inputs: the distribution before any limit, a column for each of `names`, and whatever truncated draws need.

    With a `weight` column, that distribution is the only component of a mixture.
    """

    ndim_supp = 0
    _print_name = ("CensoredMixture", "\\operatorname{CensoredMixture}")
    names: tuple[str, ...] = ("lower", "upper", "censoring", "interval_end")
    is_observed: bool | None = None  # when it joined a model; None for a `.dist`

    @classmethod
    def rv_op(cls, whole: Any, *columns: Any, names: Sequence[str], dtype: str, size: Any = None) -> Any:
        if rv_size_is_none(size := normalize_size_param(size)):
            size = pt.broadcast_shape(whole, *columns)
        outer = [whole := change_dist_size(whole, size), *columns]
        study, draws = Study.of(dict(zip(names, columns, strict=False)), of_counts=False), whole
        if study.truncation.columns:  # rejection could take for ever
            _, uniform = pt.random.uniform(size=size, rng=pt.random.shared_rng(seed=None), return_next_rng=True)
            draws = _recorded_quantile(mixture_of(whole), study, uniform)
            given = set(ancestors([*outer, uniform]))
            needed = captured_variables([], [draws], is_own=lambda node: given.isdisjoint(node.outputs))
            outer += [variable for variable in needed if variable not in outer]
        draws = pt.specify_shape(_clipped(draws, study).astype(dtype), whole.type.shape).copy()
        inner: list[Any] = [placeholder(variable) for variable in outer]
        outputs = replay(toposort([draws], outer), [draws], dict(zip(outer, inner, strict=True)))
        op = cls(inputs=inner, outputs=outputs, extended_signature=",".join(["()"] * len(inner)) + "->()")
        op.names = tuple(names[: len(columns)])
        return op(*outer)

    def update(self, node: Any) -> dict[Variable, Variable]:
        return {}

    def dist_params(self, node: Any) -> tuple[Variable, ...]:
        return tuple(node.inputs[: 1 + len(self.names)])

    def read(self, whole: Any, *columns: Any) -> tuple[Mixture, dict[str, Any]]:
        """The node's inputs as the arguments that they came from."""
        named = dict(zip(self.names, columns, strict=False))
        if "weight" in named:
            is_one = is_known_as(weight := named.pop("weight"), 1) and not weight.ndim
            return Mixture(pt.constant([1.0]) if is_one else weight[..., None], [whole], is_batched=False), named
        return mixture_of(whole), named

    def study(self, *inputs: Any) -> tuple[Mixture, Study]:
        mixture, columns = self.read(*inputs)
        return mixture, Study.of(columns, mixture.is_discrete)


class CensoredRV(CensoredMixtureRV):
    _print_name = ("Censored", "\\operatorname{Censored}")


def unscaled(rv: Any) -> Any:
    """Past the mark that `total_size` puts on a variable."""
    return rv.owner.inputs[0] if isinstance(getattr(rv, "owner_op", None), MinibatchRandomVariable) else rv


def _clipped(draws: Any, study: Study) -> Any:
    for limit, clip in ((study.censoring.lower, pt.maximum), (study.censoring.upper, pt.minimum)):
        draws = draws if limit is None else clip(draws, limit)
    return draws


def _recorded(mixture: Mixture, study: Study) -> Group:
    return study.truncation.condition(Group(Marginal(mixture), []))


def _recorded_quantile(mixture: Mixture, study: Study, probability: Any) -> Any:
    group = study.truncation.condition(Marginal(mixture).as_group())
    return truncated_draws(cast("Truncated", group.family), probability, *group.parameters)


@_logprob.register(CensoredMixtureRV)
def _logp(op: CensoredMixtureRV, values: Sequence[Any], *inputs: Any, **kwargs: Any) -> Any:
    (value,), (mixture, columns) = values, op.read(*inputs)
    study = Study.of(columns, mixture.is_discrete)
    # Only a model passes `use_jacobian`. It may have been given new data by `set_data` or `observe`.
    if op.is_observed or (op.is_observed is False and "use_jacobian" in kwargs):
        mixture.check_weights()
        validate(value, columns, mixture.is_discrete)
        if not op.is_observed and not is_data(value):
            _check_can_be_sampled(mixture, study, value)
    return Likelihood(value, mixture, study).logp(mixture.checking_lengths(pt.constant(True)))


def _check_can_be_sampled(mixture: Mixture, study: Study, value: Any) -> None:
    if study.describes_rows:
        raise ValueError(
            f"censoring, event, interval_end and counts describe observed rows, but {value} is not observed."
        )
    if value.dtype in float_dtypes and (mixture.is_discrete or mixture.has_point_mass):
        raise ValueError(
            f"{value} is not observed, and a sampler would never land on its point masses: "
            "it has a DiracDelta among floats, or counts with a fractional limit."
        )


def _log_tail(event: Event, op: CensoredMixtureRV, value: Any, *inputs: Any) -> Any:
    mixture, study = op.study(*inputs)
    group = _recorded(mixture, study).between(Clipped, study.censoring.lower, study.censoring.upper)
    return mixture.checking_lengths(spread(log_probability(group, event, pt.as_tensor(value)), mixture.rows()))


_logcdf.register(CensoredMixtureRV, partial(_log_tail, Status.LEFT))
_logccdf.register(CensoredMixtureRV, partial(_log_tail, Window.ABOVE))


@_icdf.register(CensoredMixtureRV)
def _quantile(op: CensoredMixtureRV, value: Any, *inputs: Any) -> Any:
    mixture, study = op.study(*inputs)
    group = _recorded(mixture, study)
    root = quantile(group.family, spread(value, [*study.columns, *mixture.rows()]), *group.parameters)
    root = check_icdf_value(_clipped(root, study), value).astype(log_dtype(value))
    return check_icdf_parameters(mixture.checking_lengths(root), *group.conditions, msg=INVALID)


@_change_dist_size.register(CensoredMixtureRV)
def _resized(op: CensoredMixtureRV, dist: Any, new_size: Any, expand: bool = False) -> Any:
    size = (*new_size, *dist.shape) if expand else new_size
    return op.rv_op(*op.dist_params(dist.owner), names=op.names, dtype=dist.dtype, size=size)


@_support_point.register(CensoredMixtureRV)
def _typical_value(op: CensoredMixtureRV, rv: Any, *inputs: Any) -> Any:
    (mixture, study), typical = op.study(*inputs), support_point(inputs[0])
    if study.truncation.columns:
        typical = _recorded_quantile(mixture, study, pt.full_like(typical, 0.5, dtype="float64"))
    return _clipped(typical, study).astype(rv.dtype)
