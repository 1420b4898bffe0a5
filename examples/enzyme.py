"""Michaelis-Menten kinetics from a progress curve, on simulated data.

The substrate follows Wright's omega function, which SciPy has and PyTensor lacks. One pullback gives it every
derivative.
"""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy import special

import ofg

TRUTH = {"top_rate": 1.2, "affinity": 3.0}
INITIAL, NOISE = 10.0, 0.1  # mmol/l


@pytensor.wrap_py([pt.dvector], [pt.dvector])
def from_scipy(x):
    return special.wrightomega(x)


@ofg.op
def wright_omega(x):
    """The w for which w + log(w) = x."""
    return from_scipy(x)


@wright_omega.pullback
def _(inputs, outputs, cotangents):
    (w,) = outputs
    return [cotangents[0] * w / (1 + w)]


def substrate(minutes, top_rate, affinity):
    return affinity * wright_omega(pt.log(INITIAL / affinity) + (INITIAL - top_rate * minutes) / affinity)


def main(draws=1000):
    minutes = np.linspace(0.5, 20, 40)
    measured = np.random.default_rng(0).normal(substrate(minutes, *map(np.float64, TRUTH.values())).eval(), NOISE)
    with pm.Model():
        top_rate, affinity = pm.LogNormal("top_rate", 0, 1), pm.LogNormal("affinity", 1, 1)
        pm.Normal("substrate", substrate(minutes, top_rate, affinity), NOISE, observed=measured)
        posterior = pm.sample(draws, tune=draws, chains=2, random_seed=0).posterior
    for name, value in TRUTH.items():
        print(f"{name}: {posterior[name].values.mean():.3f} +- {posterior[name].values.std():.3f}, truly {value}")
    return posterior


if __name__ == "__main__":
    main()
