"""Fit a defective-fraction Weibull model to a life test of 4,156 integrated circuits.

A fraction of the circuits is defective and has Weibull lifetimes; the rest never fail. The data are from
W. Q. Meeker (1987), Technometrics 29(1), 51-65: see DATA.md.
"""

import timeit
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
from scipy.optimize import minimize
from scipy.special import expit, logit

import ofg


def formula(hours, failed, fraction, shape, scale):
    """A failure contributes its density. A survivor is either sound, or defective and still running."""
    log_age = pt.log(hours / scale)
    hazard = pt.exp(shape * log_age)
    log_density = pt.log(fraction * shape / scale) + (shape - 1) * log_age - hazard
    log_survival = pt.log1p(fraction * pt.expm1(-hazard))
    return pt.switch(failed, log_density, log_survival).sum()


log_likelihood = ofg.op(formula)


def load_circuits():
    """One row for each circuit: its hours on test, and whether it failed."""
    hours, failed, count = np.loadtxt(Path(__file__).with_name("meeker_ic.csv"), delimiter=",", skiprows=1).T
    return np.repeat(hours, count.astype(int)), np.repeat(failed == 1, count.astype(int))


def compile_value_and_gradient(likelihood):
    """A function of (hours, failed, fraction, shape, scale), for the value and its three derivatives."""
    data = [pt.dvector("hours"), pt.vector("failed", dtype="bool")]
    parameters = pt.dscalars("fraction", "shape", "scale")
    value = likelihood(*data, *parameters)
    return pytensor.function([*data, *parameters], [value, *pytensor.grad(value, parameters)], mode="NUMBA")


def fit(value_and_gradient, hours, failed, start=(0.1, 2.0, 30.0)):
    """The maximum-likelihood (fraction, shape, scale), and the log-likelihood there."""

    def constrain(free):
        return expit(free[0]), *np.exp(free[1:])

    def objective(free):
        fraction, shape, scale = constrain(free)
        value, *gradient = value_and_gradient(hours, failed, fraction, shape, scale)
        return -value, -np.array(gradient) * [fraction * (1 - fraction), shape, scale]

    result = minimize(objective, [logit(start[0]), *np.log(start[1:])], jac=True, method="BFGS")
    if not result.success:
        raise RuntimeError(f"The fit did not converge: {result.message}")
    return constrain(result.x), -result.fun


def microseconds(function, arguments):
    return min(timeit.repeat(lambda: function(*arguments), number=100, repeat=7)) * 1e6 / 100


def main():
    hours, failed = load_circuits()
    ours = compile_value_and_gradient(log_likelihood)
    (fraction, shape, scale), best = fit(ours, hours, failed)
    print(f"{len(hours):,} circuits, of which {failed.sum()} failed\n")
    print(f"defective fraction  {fraction:.7f}")
    print(f"Weibull shape       {shape:.5f}")
    print(f"Weibull scale       {scale:.3f} hours")
    print(f"log-likelihood      {best:.5f}\n")

    _, *gradient = ours(hours, failed, fraction, 2.0, 30.0)
    print("gradient at shape 2, scale 30:", ", ".join(f"{term:.6g}" for term in gradient), "\n")

    stock = compile_value_and_gradient(formula)
    point = [np.asarray(argument) for argument in (hours, failed, fraction, shape, scale)]
    np.testing.assert_allclose(ours(*point), stock(*point), atol=1e-7)
    our_time, stock_time = microseconds(ours, point), microseconds(stock, point)
    print("time per value and gradient")
    print(f"ofg                 {our_time:.0f} us")
    print(f"stock PyTensor      {stock_time:.0f} us ({stock_time / our_time:.1f}x)")


if __name__ == "__main__":
    main()
