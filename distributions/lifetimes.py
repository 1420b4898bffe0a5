"""Families of survival analysis that PyMC lacks."""

from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt

from ofg.distributions.definitions import Definition, FamilyDistribution
from ofg.gradients.likelihoods import families
from ofg.gradients.likelihoods.inverses import inverted

_POSITIVE = (0, np.inf)


def _draw_generalized_gamma(rng: Any, size: Any, a: Any, power: Any, scale: Any) -> tuple[Any, Any]:
    # A gamma draw is one of shape a + 1 times U ** (1 / a), which in log space cannot underflow.
    rng, larger = pt.random.gamma(a + 1.0, scale=1.0, size=size, rng=rng, return_next_rng=True)
    rng, uniform = pt.random.uniform(size=size, rng=rng, return_next_rng=True)
    return rng, scale * pt.exp((pt.log(larger) + pt.log(uniform) / a) / power)


class LogLogistic(FamilyDistribution):
    """P(X > x) = 1 / (1 + (x / scale) ** alpha), as in SciPy's `fisk`.

    Parameters
    ----------
    alpha
        The shape. Above 1, the hazard rises and then falls.
    scale
        The median.

    Examples
    --------
    >>> import pymc as pm
    >>> from ofg.distributions import LogLogistic
    >>> life = LogLogistic.dist(alpha=2.0, scale=5.0)
    >>> pm.math.exp(pm.logcdf(life, 5.0)).eval().round(4).item()
    0.5
    """

    definition = Definition(
        "LogLogistic",
        families.LOG_LOGISTIC,
        _POSITIVE,
        "alpha > 0, scale > 0",
        icdf=partial(inverted, families.LOG_LOGISTIC),
    )

    @classmethod
    def dist(cls, alpha: Any, scale: Any = 1.0, **kwargs: Any) -> Any:
        return super().dist([alpha, scale], **kwargs)


class Gompertz(FamilyDistribution):
    """P(X > x) = exp(-eta (exp(x / scale) - 1)), as in SciPy's `gompertz`.

    Parameters
    ----------
    eta
        The shape. The hazard starts at `eta / scale`.
    scale
        The time in which the hazard grows by a factor of e.

    Examples
    --------
    >>> import pymc as pm
    >>> from ofg.distributions import Gompertz
    >>> life = Gompertz.dist(eta=1.0, scale=1.0)
    >>> pm.math.exp(pm.logcdf(life, 1.0)).eval().round(4).item()
    0.8206
    """

    definition = Definition(
        "Gompertz", families.GOMPERTZ, _POSITIVE, "eta > 0, scale > 0", icdf=partial(inverted, families.GOMPERTZ)
    )

    @classmethod
    def dist(cls, eta: Any, scale: Any = 1.0, **kwargs: Any) -> Any:
        return super().dist([eta, scale], **kwargs)


class GeneralizedGamma(FamilyDistribution):
    """(X / scale) ** power has a gamma distribution of shape `a`, as in SciPy's `gengamma`.

    Parameters
    ----------
    a
        That shape. At 1 this is a Weibull distribution.
    power
        Any number but zero. At 1 this is a gamma distribution.
    scale
        The unit of X.

    Examples
    --------
    >>> import pymc as pm
    >>> from ofg.distributions import GeneralizedGamma
    >>> life = GeneralizedGamma.dist(a=1.0, power=2.0, scale=1.0)
    >>> pm.math.exp(pm.logcdf(life, 1.0)).eval().round(4).item()
    0.6321
    """

    definition = Definition(
        "GeneralizedGamma",
        families.GENERALIZED_GAMMA,
        _POSITIVE,
        "a > 0, power != 0, scale > 0",
        draw=_draw_generalized_gamma,
    )

    @classmethod
    def dist(cls, a: Any, power: Any, scale: Any = 1.0, **kwargs: Any) -> Any:
        return super().dist([a, power, scale], **kwargs)
