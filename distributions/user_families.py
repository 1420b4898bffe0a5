"""`define_family`: a PyMC distribution from a user's log density and tails."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors, toposort

from ofg.distributions.definitions import Definition, FamilyDistribution, Formula
from ofg.gradients.likelihoods.family import Formulas, within
from ofg.gradients.likelihoods.tails import Tails
from ofg.graph.rebuilding import brief, is_elementwise_op


@dataclass(frozen=True)
class _UserFormulas:
    """A user's formulas, which need only hold inside the support."""

    logp: Formula
    logcdf: Formula | None
    logccdf: Formula | None
    support: tuple[float, float]
    is_discrete: bool

    def density(self, x: Any, *parameters: Any) -> Any:
        low, high = self.support
        return pt.switch((x < low) | (x > high) | pt.isinf(x), -np.inf, self.logp(x, *parameters))

    def tails(self, x: Any, *parameters: Any) -> Tails:
        (low, high), x = self.support, pt.floor(x) if self.is_discrete else x
        lower, upper = (tail and tail(x, *parameters) for tail in (self.logcdf, self.logccdf))
        inside = pt.log1mexp(upper) if lower is None else lower, pt.log1mexp(lower) if upper is None else upper
        return within((x < low) | pt.eq(x, -np.inf) if self.is_discrete else x <= low, x >= high, inside)


def define_family(
    name: str,
    logp: Formula,
    logcdf: Formula | None = None,
    logccdf: Formula | None = None,
    *,
    support: tuple[float | None, float | None] = (None, None),
    positive: Sequence[str] = (),
    discrete: bool = False,
    icdf: Formula | None = None,
) -> Any:
    """A new PyMC distribution, which is censored and truncated as fast as the families that ofg knows.

    Parameters
    ----------
    name
        What the distribution is printed as.
    logp, logcdf, logccdf
        Elementwise functions of `x, *parameters`, for the log density, log P(X <= x) and log P(X > x). The names in
        `logp` become the distribution's arguments. They need only hold inside the support. A tail that is left out is
        the complement of the other, and so ends where that one rounds to zero.
    support
        The least and the greatest value, or None where there is none.
    positive
        The parameters that must be above zero.
    discrete
        Whether the values are whole numbers.
    icdf
        A function of `probability, *parameters`. Without it, draws and quantiles are found by bisection.

    Returns
    -------
    type
        A subclass of `pm.Distribution`.

    Examples
    --------
    >>> import pymc as pm
    >>> from ofg.distributions import define_family
    >>> Rayleigh = define_family(
    ...     "Rayleigh",
    ...     logp=lambda x, scale: pm.math.log(x / scale**2) - (x / scale) ** 2 / 2,
    ...     logccdf=lambda x, scale: -((x / scale) ** 2) / 2,
    ...     support=(0, None),
    ...     positive=["scale"],
    ... )
    >>> pm.logccdf(Rayleigh.dist(scale=1.0), 40.0).eval().item()
    -800.0
    """
    if logcdf is None and logccdf is None:
        raise TypeError(f"{name} needs a tail: give logcdf, logccdf or both.")
    _, *parameters = inspect.signature(logp).parameters.values()
    names = [parameter.name for parameter in parameters]
    if not names or any(parameter.kind is not parameter.POSITIONAL_OR_KEYWORD for parameter in parameters):
        raise TypeError(f"The logp of {name} must take x, and then one or more parameters, each by its name.")
    positive = [positive] if isinstance(positive, str) else positive
    if unknown := [wanted for wanted in positive if wanted not in names]:
        raise ValueError(f"positive names {unknown[0]!r}, but the parameters of {name} are {names}.")
    low, high = (far if end is None else float(end) for end, far in zip(support, (-np.inf, np.inf), strict=True))
    if not low < high:
        raise ValueError(f"The support of {name} runs from {low} to {high}, which is reversed or empty.")
    for role, formula in {"logp": logp, "logcdf": logcdf, "logccdf": logccdf, "icdf": icdf}.items():
        _check_elementwise(f"The {role} of {name}", formula, 1 + len(names))
    formulas = _UserFormulas(logp, logcdf, logccdf, (low, high), discrete)
    family = Formulas(formulas.density, formulas.tails, tuple(map(names.index, positive)), discrete)
    definition = Definition(name, family, (low, high), ", ".join(f"{own} > 0" for own in positive), icdf)

    def dist(cls: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.Signature(parameters).bind(*args, **{own: kwargs.pop(own) for own in names if own in kwargs})
        given.apply_defaults()
        return super(FamilyDistribution, cls).dist(list(given.args), **kwargs)

    return type(name, (FamilyDistribution,), {"definition": definition, "dist": classmethod(dist)})


def _check_elementwise(what: str, formula: Formula | None, n_arguments: int) -> None:
    """Rows are sorted by status, so a formula that mixed them would be wrong in silence."""
    if formula is None:
        return
    arguments = [pt.dmatrix() for _ in range(n_arguments)]
    result = formula(*arguments)
    if not isinstance(result, pt.TensorVariable):
        raise TypeError(f"{what} must return a tensor, not {type(result).__name__}.")
    for node in toposort([result]):
        if not is_elementwise_op(node.op) and not set(arguments).isdisjoint(ancestors(node.inputs)):
            raise ValueError(f"{what} must be elementwise, and {brief(node.op)} is not.")
