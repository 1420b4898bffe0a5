"""What PyMC needs of ofg. This is the only package that imports PyMC."""

from ofg.distributions import logprob, unchanged  # noqa: F401  (these only register rewrites)
from ofg.distributions.censored_mixture import CensoredMixture, membership, uncensored

__all__ = ["CensoredMixture", "membership", "uncensored"]
