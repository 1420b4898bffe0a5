"""Two log-normal sources of ammonium in rain, read by instruments with four detection limits. See DATA.md."""

from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from matplotlib.dates import DateFormatter, YearLocator
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from ofg.distributions import CensoredMixture, membership, uncensored


def main(picture="ammonium.png", draws=1000):
    readings = pd.read_csv(Path(__file__).with_name("nh4.csv"), parse_dates=["date"])
    level, is_below = readings["nh4_mg_per_l"], readings["below_limit"] == 1
    with pm.Model():
        sources = pm.LogNormal.dist(pm.Normal("mu", [-5.5, -3], 0.7), pm.Gamma("sigma", mu=0.8, sigma=0.3, shape=2))
        w, status = pm.Dirichlet("w", [4, 4]), np.where(is_below, "left", "none")
        y = CensoredMixture("y", w, sources, censoring=status, observed=level)
        pm.Deterministic("source", membership(y))
        trace = pm.sample(draws, tune=draws, chains=2, target_accept=0.9, random_seed=0)
        uncensored("level", y)
        predicted = pm.sample_posterior_predictive(trace, var_names=["level"], random_seed=0).posterior_predictive

    # Above the highest limit, the share of readings below a level is known exactly.
    grid = np.geomspace(level[is_below].max(), level.max(), 30)
    observed, fitted = ((np.reshape(x, (-1, 1)) <= grid).mean(0) for x in (level.values, predicted["level"].values))

    figure = Figure(figsize=(10, 4), layout="tight")
    fit, by_date = figure.subplots(1, 2)
    fit.plot(grid, observed, "k.", grid, fitted)
    fit.set(
        xscale="log", xlabel="ammonium, mg/l", ylabel="share of readings below", title="Fit above the highest limit"
    )
    fit.legend(["observed", "fitted"])
    is_high = trace.posterior["source"].mean(("chain", "draw")).values[:, 1]
    for rows, marker in ((is_below, "v"), (~is_below, "o")):
        points = by_date.scatter(readings["date"][rows], level[rows], c=is_high[rows], marker=marker, vmin=0, vmax=1)
    by_date.set(yscale="log", ylabel="ammonium, mg/l", title="Readings (triangles: below that limit)")
    by_date.xaxis.set_major_locator(YearLocator())
    by_date.xaxis.set_major_formatter(DateFormatter("%Y"))
    for axis in (fit.xaxis, by_date.yaxis):
        axis.set(major_locator=LogLocator(subs=[1, 2, 5]), major_formatter="{x:g}", minor_formatter="")
    figure.colorbar(points, label="probability of the higher source")
    figure.savefig(picture)
    print(f"The plot is in {picture}")
    return observed, fitted


if __name__ == "__main__":
    main()
