"""What PyMC needs of ofg. This is the only package that imports PyMC."""

from ofg.distributions import differentiation, latent, logprob, unchanged  # noqa: F401  (these only register with PyMC)
from ofg.distributions.censored_mixture import CensoredMixture
from ofg.distributions.derived import membership, uncensored

__all__ = ["CensoredMixture", "membership", "uncensored"]
