"""A default `check_op`, beside other tools set to check both modes to second order, as far as they can."""

from functools import partial

import jax
import numpy as np
import torch
from jax.test_util import check_grads

import ofg
from benchmarks.contenders import start_threads
from benchmarks.formulas import FEATURES, layer_norm, logaddexp
from benchmarks.libraries import JAX, OFG, TORCH
from benchmarks.results import row
from benchmarks.timing import race


def kalman_step(xp, mean, P, A, Q, H, R, y):
    mean, P = A @ mean, A @ P @ P.T @ A.T + Q @ Q.T
    S, innovation = H @ P @ H.T + R @ R.T, y - H @ mean
    gain = xp.linalg.solve(S, H @ P).T
    surprise = innovation @ xp.linalg.solve(S, innovation) + xp.log(xp.linalg.det(S))
    return mean + gain @ innovation, P - gain @ S @ gain.T, -surprise / 2


def kalman_shapes(n):
    k = {2: 2, 20: 4, 200: 8}[n]
    return [(k,), *[(k, k)] * 5, (k,)]


# Each formula, and its arrays' shapes for n rows.
CASES = {
    "`softmax`": (FEATURES["`softmax`, rows of 128"].formula, lambda n: [(n, 3)]),
    "`logaddexp`": (logaddexp, lambda n: [(n, 3), (n, 3)]),
    "`op`: layer norm": (layer_norm, lambda n: [(n, 3), (3,), (3,)]),
    "`op`: Kalman step": (kalman_step, kalman_shapes),
}


def with_check_op(formula, arrays):
    ofg.testing.check_op(ofg.op(lambda *arguments: formula(OFG, *arguments)), *arrays)
    return []


def with_jax(formula, arrays):
    jax.clear_caches()  # as in a test suite, where each op is checked once
    check_grads(partial(formula, JAX), arrays, order=2, rtol=0.1)  # its default tolerance fails a right layer norm
    return []


def with_torch(formula, arrays):
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    torch.autograd.gradcheck(partial(formula, TORCH), tensors, check_forward_ad=True)
    torch.autograd.gradgradcheck(partial(formula, TORCH), tensors, check_fwd_over_rev=True)
    return []


def warm_up():
    with_check_op(lambda xp, x: xp.sin(x), [np.ones(2)])


def warm_up_the_others():
    start_threads()
    for check in (with_jax, with_torch):
        check(lambda xp, x: xp.sin(x), [np.ones(2)])


def measure(name):
    (formula, shapes), rng = CASES[name], np.random.default_rng(0)
    inputs = {
        size: [rng.normal(size=s) for s in shapes(n)] for size, n in {"small": 2, "usual": 20, "large": 200}.items()
    }
    checks = {"ofg": with_check_op, "JAX": with_jax, "Torch": with_torch}
    figures = race(
        {key: partial(partial, check, formula) for key, check in checks.items()}, inputs, prepare=warm_up_the_others
    )
    return [row(name, "`check_op`", figures, "ofg", ["JAX", "Torch"])]
