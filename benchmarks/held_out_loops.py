"""Loops that were written after the compiler was tuned."""

import numpy as np

from benchmarks.formulas import normal, rng
from benchmarks.loops import Loop, measure_scan, positive, warm_up

__all__ = ["CASES", "measure", "warm_up"]


def gated_cell(xp, W, U, bias, first, inputs):
    def sigmoid(x):
        return 1 / (1 + xp.exp(-x))

    def step(x, h):
        update, reset = (sigmoid(W[i] @ h + U[i] @ x + bias[i]) for i in (0, 1))
        return [(1 - update) * h + update * xp.tanh(W[2] @ (reset * h) + U[2] @ x + bias[2])]

    return (xp.scan(step, [first], inputs)[0] ** 2).sum()


def epidemic(xp, contacts, recovery, infected, cases):
    def step(_, susceptible, infected):
        new = susceptible * -xp.expm1(-(contacts @ infected) / 10)
        return [susceptible - new, infected + new - recovery * infected, new]

    expected = xp.scan(step, [1 - infected, infected], cases)[2] * 1000 + 0.1
    return (cases * xp.log(expected) - expected).sum()


def conditional_covariance(xp, C, A, B, first, returns):
    def step(r, S):
        L = xp.linalg.cholesky(S)
        z, shock = xp.linalg.solve_triangular(L, r, lower=True), A @ r
        following = C @ C.T + shock[:, None] * shock[None, :] + B @ S @ B.T
        return [following, -(z**2).sum() / 2 - xp.log(xp.diagonal(L)).sum()]

    return xp.scan(step, [first], returns)[1].sum()


def switching_regimes(xp, logits, means, log_scales, first, observed):
    transitions = xp.softmax(logits, 1)

    def step(y, weights):
        joint = (weights @ transitions) * xp.exp(-(((y - means) * xp.exp(-log_scales)) ** 2) / 2 - log_scales)
        return [joint / joint.sum(), xp.log(joint.sum())]

    return xp.scan(step, [first], observed)[1].sum()


CASES = {
    "Gated recurrent cell": Loop(
        gated_cell, 4, lambda k: [normal(3, k, k) / k, normal(3, k, 5), normal(3, k), normal(k), normal(300, 5)]
    ),
    "Epidemic by age group": Loop(
        epidemic,
        3,
        lambda k: [positive(k, k) * 3 / k, positive(k) / 10, positive(k) / 1000, rng.poisson(3, (365, k)) * 1.0],
    ),
    "Multivariate GARCH": Loop(
        conditional_covariance,
        3,
        lambda k: [*(np.eye(k) * scale + normal(k, k) / 50 for scale in (0.3, 0.3, 0.8)), np.eye(k), normal(500, k)],
    ),
    "Regime switching": Loop(
        switching_regimes, 3, lambda k: [normal(k, k), normal(k), normal(k) / 4, np.ones(k) / k, normal(800)]
    ),
}


def measure(name):
    return measure_scan(name, CASES[name], "Numba, held-out scans")
