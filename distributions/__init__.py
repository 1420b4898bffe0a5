"""What PyMC needs of ofg. This is the only package that imports PyMC."""

from ofg.distributions import checking, differentiation, latent, logprob, unchanged  # noqa: F401  (these only register with PyMC)
from ofg.distributions.censored_mixture import Censored, CensoredMixture
from ofg.distributions.derived import hazard, membership, survival, uncensored
from ofg.distributions.lifetimes import GeneralizedGamma, Gompertz, LogLogistic
from ofg.distributions.user_families import define_family
from ofg.import_hook import import_after as _import_after

__all__ = [
    "Censored",
    "CensoredMixture",
    "GeneralizedGamma",
    "Gompertz",
    "LogLogistic",
    "define_family",
    "hazard",
    "membership",
    "survival",
    "uncensored",
]

_import_after("nutpie.compile_pymc", f"{__name__}.nutpie_data")
