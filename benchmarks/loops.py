"""Value and gradient of scans on Numba, and of latent Gaussian processes in PyMC."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pymc as pm

import ofg
from benchmarks import models, timing
from benchmarks.contenders import in_jax, in_pytensor, start_threads
from benchmarks.formulas import Case, normal, rng
from benchmarks.results import row


def forward_algorithm(xp, transitions, first, emissions):
    def step(emitted, forward):
        return [xp.logsumexp(forward[:, None] + transitions, 0) + emitted]

    (forward,) = xp.scan(step, [first + emissions[0]], emissions[1:])
    return xp.logsumexp(forward[-1], 0)


def runge_kutta(xp, slope, start, observed, h=0.01):
    def step(_, y):
        k1 = slope(y)
        k2 = slope(y + h / 2 * k1)
        k3 = slope(y + h / 2 * k2)
        return [y + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + h * k3))]

    (path,) = xp.scan(step, [start], observed)
    return ((path - observed) ** 2).sum()


def predator_and_prey(xp, rates, start, observed):
    def slope(y):
        return xp.stack([rates[0] * y[0] - rates[1] * y[0] * y[1], rates[2] * y[0] * y[1] - rates[3] * y[1]])

    return runge_kutta(xp, slope, start, observed)


def competing_species(xp, growth, crowding, start, observed):
    return runge_kutta(xp, lambda y: y * (growth - crowding @ y), start, observed)


def kalman_filter(xp, A, Q, H, R, mean, covariance, observed):
    def step(y, m, P):
        m, P = A @ m, A @ P @ A.T + Q @ Q.T
        S, innovation = H @ P @ H.T + R @ R.T, y - H @ m
        L = xp.linalg.cholesky(S)
        gain = xp.linalg.cho_solve((L, True), H @ P).T
        z = xp.linalg.solve_triangular(L, innovation, lower=True)
        return [m + gain @ innovation, P - gain @ S @ gain.T, -(z**2).sum() / 2 - xp.log(xp.diagonal(L)).sum()]

    return xp.scan(step, [mean, covariance], observed)[2].sum()


def recurrent_cell(xp, W, U, bias, first, inputs):
    (states,) = xp.scan(lambda x, h: [xp.tanh(W @ h + U @ x + bias)], [first], inputs)
    return (states**2).sum()


@dataclass
class Loop(Case):
    """`make(n)` takes the length of the state, unless `sizes` says otherwise."""

    sizes: tuple = (2, 4, 8)

    def inputs(self):
        rng.bit_generator.state = np.random.PCG64(0).state
        return {name: (self.make(n), []) for name, n in zip(("small", "usual", "large"), self.sizes, strict=True)}


def positive(*shape):
    return rng.uniform(0.5, 1, shape)


def near_identity(n):
    return np.eye(n) + normal(n, n) / (4 * n)


SCANS = {
    "Forward algorithm": Loop(forward_algorithm, 3, lambda k: [normal(k, k), normal(k), normal(1000, k)]),
    "RK4, predator and prey": Loop(
        predator_and_prey,
        2,
        lambda n: [np.array([1.1, 0.4, 0.1, 0.4]), positive(2), normal(n, 2)],
        sizes=(250, 500, 5000),
    ),
    "RK4, competing species": Loop(
        competing_species, 3, lambda k: [positive(k), positive(k, k), positive(k), normal(500, k)]
    ),
    "Kalman filter": Loop(
        kalman_filter,
        5,
        lambda k: [near_identity(k) * 0.8, *(near_identity(k) for _ in range(3)), normal(k), np.eye(k), normal(200, k)],
    ),
    "Recurrent cell": Loop(
        recurrent_cell, 4, lambda k: [normal(k, k) / k, normal(k, 3), normal(k), normal(k), normal(400, 3)]
    ),
}


def latent_process(n):
    x = np.random.default_rng(0).uniform(0, 10, (n, 1))
    covariance = pm.HalfNormal("eta") ** 2 * pm.gp.cov.ExpQuad(1, pm.Gamma("ell", 2, 1))
    curve = pm.gp.Latent(cov_func=covariance).prior("curve", x, jitter=1e-4)
    pm.Poisson("y", pm.math.exp(curve), observed=np.random.default_rng(1).poisson(np.exp(np.sin(x[:, 0]))))


CASES = SCANS | {"Latent Gaussian process": latent_process}
warm_up = models.warm_up


def measure_scan(name, case, through):
    contenders = {
        "ofg": in_pytensor(case, "NUMBA", is_ours=True),
        "JAX": in_jax(case),
        "Stock Numba": in_pytensor(case, "NUMBA", is_ours=False),
    }
    figures = timing.race(contenders, case.inputs(), prepare=start_threads)
    return [row(name, through, figures, "ofg", ["JAX", "Stock Numba"], "Stock Numba")]


def measure(name):
    if name in SCANS:
        return measure_scan(name, SCANS[name], "Numba, scans")
    sizes = {"small": 10, "usual": 20, "large": 30}
    inputs = {size: models.prepared(partial(CASES[name], n)) for size, n in sizes.items()}
    contenders = {"Stock": models.gradient, "ofg": partial(models.gradient, switch=ofg.enable)}
    return [row(name, "PyMC, small matrices", timing.race(contenders, inputs, 1e-8), "ofg", ["Stock"])]
