"""The orbit of a planet from its star's radial velocity, on simulated data.

Kepler's equation has no closed form. Newton's method solves it, and `ofg.implicit` differentiates the equation.
"""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

import ofg

TRUTH = {"amplitude": 40.0, "eccentricity": 0.45, "periastron": 0.8, "phase": 0.3}
PERIOD, NOISE = 17.0, 2.0  # days, and m/s


@ofg.op
def eccentric_anomaly(mean_anomaly, eccentricity):
    def residual(anomaly):
        return anomaly - eccentricity * pt.sin(anomaly) - mean_anomaly

    def newton(anomaly):
        return anomaly - residual(anomaly) / (1 - eccentricity * pt.cos(anomaly))

    start = mean_anomaly + 0.85 * eccentricity * pt.sign(pt.sin(mean_anomaly))  # Danby's
    return ofg.implicit(residual, pytensor.scan(newton, outputs_info=[start], n_steps=8, return_updates=False)[-1])


def radial_velocity(days, amplitude, eccentricity, periastron, phase):
    half = eccentric_anomaly(2 * np.pi * days / PERIOD - phase, eccentricity) / 2
    true_anomaly = 2 * pt.arctan2(pt.sqrt(1 + eccentricity) * pt.sin(half), pt.sqrt(1 - eccentricity) * pt.cos(half))
    return amplitude * (pt.cos(true_anomaly + periastron) + eccentricity * pt.cos(periastron))


def main(draws=1000):
    rng = np.random.default_rng(0)
    days = np.sort(rng.uniform(0, 100, 80))
    measured = rng.normal(radial_velocity(days, *map(np.float64, TRUTH.values())).eval(), NOISE)
    with pm.Model():
        amplitude, eccentricity = pm.LogNormal("amplitude", 3, 1), pm.Beta("eccentricity", 1.5, 3)
        periastron, phase = pm.Normal("periastron", 0, 1), pm.Normal("phase", 0, 1)
        pm.Normal(
            "velocity", radial_velocity(days, amplitude, eccentricity, periastron, phase), NOISE, observed=measured
        )
        posterior = pm.sample(draws, tune=draws, chains=2, random_seed=0).posterior
    for name, value in TRUTH.items():
        print(f"{name}: {posterior[name].values.mean():.3f} +- {posterior[name].values.std():.3f}, truly {value}")
    return posterior


if __name__ == "__main__":
    main()
