"""A cure model for a life test of 4,156 circuits, most of which will never fail. DATA.md credits the data."""

from pathlib import Path

import numpy as np
import pymc as pm
from matplotlib.figure import Figure

from ofg.distributions import CensoredMixture, survival


def main(picture="cure_model.png", draws=1000):
    hours, failed, count = np.loadtxt(Path(__file__).with_name("meeker_ic.csv"), delimiter=",", skiprows=1).T
    with pm.Model():
        fraction = pm.Beta("fraction", 1, 20)
        weibull = pm.Weibull.dist(pm.LogNormal("shape", 0, 1), pm.LogNormal("scale", 4, 1.5))
        components = [weibull, pm.DiracDelta.dist(np.inf)]
        y = CensoredMixture("hours", [fraction, 1 - fraction], components, event=failed, counts=count, observed=hours)
        times = hours[failed == 1]
        pm.Deterministic("failed", 1 - survival(y, times)[0])
        posterior = pm.sample(draws, tune=draws, chains=2, random_seed=0).posterior

    fraction, shape, scale = (posterior[name].values.reshape(-1, 1) for name in ("fraction", "shape", "scale"))
    print(f"fraction {fraction.mean():.4f}, shape {shape.mean():.2f}, median scale {np.median(scale):.0f} hours")
    low, fitted, high = np.percentile(posterior["failed"], [5, 50, 95], axis=(0, 1))
    observed = np.cumsum(count[failed == 1]) / count.sum()

    axes = Figure(layout="tight").subplots()
    axes.fill_between(times, low, high, alpha=0.3, label="90% of the posterior")
    axes.plot(times, fitted, label="posterior median")
    axes.plot(times, observed, "k.", label="observed")
    axes.set(xscale="log", xlabel="hours on test", ylabel="circuits failed", title="Only a small fraction ever fails")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter("{x:.1%}")
    axes.legend()
    axes.figure.savefig(picture)
    print(f"The plot is in {picture}")
    return observed, fitted


if __name__ == "__main__":
    main()
