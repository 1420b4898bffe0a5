"""Forward and backward through `to_torch`, beside the same formula in Torch, eager and compiled."""

from functools import partial
from types import SimpleNamespace

import torch

from benchmarks import loops
from benchmarks.contenders import in_pytensor, in_torch, inputs_of, start_threads, warm_up
from benchmarks.formulas import COMPILED, FEATURES, FORMULAS, Case, normal, rng
from benchmarks.libraries import TORCH, torch_scan
from benchmarks.results import row
from benchmarks.timing import race
from ofg.backends.torch import mode

__all__ = ["CASES", "measure", "warm_up"]


def focal_loss(xp, logits, signs):
    surprise = xp.softplus(-signs * logits)
    return (xp.expm1(-surprise) ** 2 * surprise).sum()


def gated_rms_norm(xp, x, gate, gain):
    return x / xp.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6) * gain * gate / (1 + xp.exp(-gate))


def negative_binomial(xp, log_mean, log_size, counts):
    size, gap = xp.exp(log_size), log_mean - log_size
    return (xp.gammaln(counts + size) - xp.gammaln(size) + counts * gap - (counts + size) * xp.softplus(gap)).sum()


def factorization(xp, users, items, user, item, signs):
    return xp.softplus(-signs * (users[user] * items[item]).sum(1)).sum()


def signs(n):
    return rng.choice([-1.0, 1.0], n)


HELD_OUT = {
    "Focal loss": Case(focal_loss, 1, lambda n: [normal(n), signs(n)]),
    "Gated RMS norm": Case(gated_rms_norm, 3, lambda n: [*normal(2, n // 100, 100), normal(100)]),
    "Negative binomial": Case(negative_binomial, 2, lambda n: [normal(n), normal(n), rng.poisson(4, n) * 1.0]),
    "Matrix factorization": Case(
        factorization, 2, lambda n: [*normal(2, 300, 10), *rng.integers(300, size=(2, n // 10)), signs(n // 10)]
    ),
}
SCANS = {
    "Forward algorithm": loops.Loop(loops.forward_algorithm, 3, lambda k: [normal(k, k), normal(k), normal(500, k)]),
    "RK4, competing species": loops.SCANS["RK4, competing species"],
}
CASES = COMPILED | HELD_OUT | SCANS
# Given a whole loop, Torch's compiler writes out every step.
WITH_COMPILED_STEPS = SimpleNamespace(
    **vars(TORCH) | {"scan": lambda step, *rest: torch_scan(torch.compile(step, dynamic=False), *rest)}
)


def contenders(case):
    compiled = partial(in_torch, case, is_ours=False)
    return {
        "`to_torch`": in_torch(case, is_ours=True),
        "Torch": in_torch(case, is_ours=False),
        "Torch compiled": compiled(library=WITH_COMPILED_STEPS)
        if isinstance(case, loops.Loop)
        else compiled(is_compiled=True),
    }


def measure(name):
    case, peers = CASES[name], ["Torch", "Torch compiled"]
    starts = contenders(case)
    if name in COMPILED:
        starts["`to_torch`, compiled"] = in_torch(case, is_ours=True, is_compiled=True)
        starts["`OFG_TORCH`, compiled"] = in_pytensor(case, mode(compile=True), is_ours=True)
    figures = race(starts, case.inputs() if name in SCANS else inputs_of(case), prepare=start_threads)
    kind = ", held out" if name in HELD_OUT else ", scans" if name in SCANS else ""
    omitted = [*peers, *["`to_torch`"] * (name in FEATURES | FORMULAS)]  # `kernels` has that row
    return [row(name, ours + kind, figures, ours, peers, "Torch compiled") for ours in starts if ours not in omitted]
