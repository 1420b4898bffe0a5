"""The formulas of the fusion benchmark, each written once for PyTensor, JAX and Torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
import torch


def library(source, **own):
    shared = ["exp", "log", "log1p", "tanh", "sin", "cos", "sqrt", "where"]
    return SimpleNamespace(**{name: getattr(source, name) for name in shared}, **own)


# Each library's own best spelling of each function.
PYTENSOR = library(
    pt,
    softmax=pt.special.softmax,
    log_softmax=pt.special.log_softmax,
    logsumexp=pt.logsumexp,
    softplus=pt.softplus,
    sigmoid=pt.sigmoid,
    erf=pt.erf,
    erfc=pt.erfc,
    gammaln=pt.gammaln,
    stack=pt.stack,
    diff=pt.diff,
    amax=pt.max,
)
JAX = library(
    jnp,
    softmax=jax.nn.softmax,
    log_softmax=jax.nn.log_softmax,
    logsumexp=jax.nn.logsumexp,
    softplus=jax.nn.softplus,
    sigmoid=jax.nn.sigmoid,
    erf=jax.lax.erf,
    erfc=jax.lax.erfc,
    gammaln=jax.lax.lgamma,
    stack=jnp.stack,
    diff=jnp.diff,
    amax=jnp.max,
)
TORCH = library(
    torch,
    softmax=torch.softmax,
    log_softmax=torch.log_softmax,
    logsumexp=torch.logsumexp,
    softplus=torch.nn.functional.softplus,
    sigmoid=torch.sigmoid,
    erf=torch.erf,
    erfc=torch.erfc,
    gammaln=torch.lgamma,
    stack=torch.stack,
    diff=torch.diff,
    amax=torch.amax,
)


@dataclass
class Case:
    """`formula(xp, *parameters, *data)` is differentiated in its parameters."""

    name: str
    formula: Callable
    parameters: list
    data: tuple = ()


def softmax_family(xp, x, *, name, axis):
    return getattr(xp, name)(x, axis)


def gelu(xp, x):
    return 0.5 * x * (1 + xp.erf(x * 0.5**0.5))


def layer_norm(xp, x, gain, bias):
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = (centred * centred).mean(axis=-1, keepdims=True)
    return xp.softplus(centred / xp.sqrt(variance + 1e-5) * gain + bias)


def logistic(xp, intercept, slope, x, y):
    logit = intercept + slope * x
    return (y * logit - xp.softplus(logit)).sum()


def student_t(xp, nu, mu, sigma, y):
    constant = xp.gammaln((nu + 1) / 2) - xp.gammaln(nu / 2) - xp.log(nu * np.pi) / 2 - xp.log(sigma)
    return (constant - (nu + 1) / 2 * xp.log1p(((y - mu) / sigma) ** 2 / nu)).sum()


def grouped_poisson(xp, effect, slope, group, x, counts):
    log_rate = effect[group] + slope * x
    return (counts * log_rate - xp.exp(log_rate) - xp.gammaln(counts + 1)).sum()


def stencil(xp, x):
    return ((x[2:] - 2 * x[1:-1] + x[:-2]) ** 2).sum()


def normal_mixture(xp, logits, mu, log_sigma, y):
    z = (y[:, None] - mu) * xp.exp(-log_sigma)
    return xp.logsumexp(xp.log_softmax(logits, 0) - log_sigma - z * z / 2, 1).sum()


def stacked_mixture(xp, a, b, y):
    return xp.logsumexp(xp.stack([a * y, -b * y * y, xp.log1p(y * y) * (a - b)], 1), 1).sum()


def negative_binomial(xp, alpha, log_mu, counts):
    total = xp.log(alpha + xp.exp(log_mu))
    choose = xp.gammaln(counts + alpha) - xp.gammaln(alpha)
    return (choose + alpha * (xp.log(alpha) - total) + counts * (log_mu - total)).sum()


def probit(xp, slope, x, sign):
    return xp.log(xp.erfc(-sign * slope * x * 0.5**0.5) / 2).sum()


def seasonal(xp, amplitude, frequency, t, y):
    return ((y - amplitude * xp.sin(frequency * t)) ** 2).sum()


def gated_rms_norm(xp, x, gate):
    return x / xp.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6) * gate * xp.sigmoid(gate)


def pooled(xp, x):
    return xp.amax(xp.tanh(x), 1)


def item_response(xp, ability, difficulty, person, item, sign):
    return -xp.softplus(sign * (difficulty[item] - ability[person])).sum()


def laplacian(xp, u):
    return ((u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]) ** 2).sum()


def nested_differences(xp, x):
    return (xp.diff(x, 2) ** 2).sum()


def cases():
    rng, n = np.random.default_rng(0), 100_000
    normal, number = rng.standard_normal, np.array

    def signs(size):
        return rng.choice([-1.0, 1.0], size)

    layouts = [((256, 128), 1), ((10_000, 4), 1), ((64, 1000), 1), ((256, 128), 0), ((2048, 1000), 1), ((2, 5), 1)]
    for shape, axis, dtype in [*((*layout, "float64") for layout in layouts), ((256, 128), 1, "float32")]:
        for name in ("softmax", "log_softmax", "logsumexp"):
            label = f"{name} {shape[0]:,} x {shape[1]:,}" + ", axis 0" * (axis == 0) + ", float32" * (dtype < "float64")
            yield Case(label, partial(softmax_family, name=name, axis=axis), [normal(shape, dtype)])
    yield Case("GELU", gelu, [normal(n)])
    yield Case("Layer norm with softplus", layer_norm, [normal((400, 256)), normal(256), normal(256)])
    yield Case("Logistic", logistic, [number(0.3), number(-1.2)], (normal(n), (signs(n) + 1) / 2))
    yield Case("Student-t", student_t, [number(4.5), number(0.2), number(1.3)], (normal(n),))
    rows = rng.integers(0, 100, n), normal(n), rng.poisson(3, n).astype(float)
    yield Case("Grouped Poisson", grouped_poisson, [normal(100), number(0.4)], rows)
    yield Case("Stencil", stencil, [normal(1_000_000)])

    # Further formulas and shapes.
    yield Case("Normal mixture, 50,000 x 5", normal_mixture, [normal(5), normal(5), normal(5)], (normal(50_000),))
    yield Case("Mixture of stacked columns", stacked_mixture, [number(0.7), number(0.4)], (normal(70_000),))
    yield Case("Negative binomial", negative_binomial, [number(2.5), normal(80_000)], (rng.poisson(6, 80_000) * 1.0,))
    yield Case("Probit", probit, [number(0.8)], (normal(120_000), signs(120_000)))
    yield Case("Seasonal fit", seasonal, [number(1.5), number(0.3)], (np.linspace(0, 900, 90_000), normal(90_000)))
    yield Case("Gated RMS norm, 30 x 50 x 70", gated_rms_norm, [normal((30, 50, 70)), normal((30, 50, 70))])
    yield Case("Max pooling, 700 x 9 x 20", pooled, [normal((700, 9, 20))])
    answers = rng.integers(0, 2000, n), np.sort(rng.integers(0, 50, n)), signs(n)
    yield Case("Item response", item_response, [normal(2000), normal(50)], answers)
    yield Case("Laplacian, 700 x 900", laplacian, [normal((700, 900))])
    yield Case("Nested differences", nested_differences, [normal(600_000)])
    for shape, axis in [((3001, 19), 1), ((1500, 700), 0), ((40, 10, 170), 1)]:
        label = f"softmax {' x '.join(f'{length:,}' for length in shape)}, axis {axis}"
        yield Case(label, partial(softmax_family, name="softmax", axis=axis), [normal(shape)])
