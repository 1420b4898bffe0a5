"""Each library's own best spelling of the functions that the formulas use."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytensor
import pytensor.tensor as pt
import torch
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import pushforward
from torch.utils.checkpoint import checkpoint

import ofg

NEWTON_STEPS = 6


def library(source, **own):
    shared = ["exp", "expm1", "log", "log1p", "tanh", "sin", "sqrt", "where", "diff", "logaddexp"]
    return SimpleNamespace(**{name: getattr(source, name) for name in shared} | own)


def twice_masked(where, condition, if_true, if_false, x, *others):
    """The usual way to keep an untaken branch's NaN out of a gradient."""
    return where(condition, if_true(where(condition, x, 1.0), *others), if_false(x, *others))


def pytensor_scan(step, states, sequence):
    """`step(row, *states)` gives the new states, and then anything else to collect. Each comes back for every step."""
    n_results = len(step(sequence[0], *states))
    traces = pytensor.scan(step, [sequence], [*states, *[None] * (n_results - len(states))], return_updates=False)
    return traces if n_results > 1 else [traces]


def jax_scan(step, states, sequence):
    def carrying(states, row):
        results = step(row, *states)
        return list(results[: len(states)]), results

    return jax.lax.scan(carrying, list(states), sequence)[1]


def torch_scan(step, states, sequence):
    rows = []
    for row in sequence:
        rows.append(results := step(row, *states))
        states = results[: len(states)]
    return list(map(torch.stack, zip(*rows, strict=True)))


def our_root(residual, slope, start):
    steps = pytensor.scan(
        lambda z: z - residual(z) / slope(z), None, [start], n_steps=NEWTON_STEPS, return_updates=False
    )
    return ofg.implicit(residual, steps[-1])


def their_root(stop, residual, slope, z):
    """One more step from a constant root has the implicit derivative."""
    for _ in range(NEWTON_STEPS):
        z = stop(z - residual(z) / slope(z))
    return z - residual(z) / stop(slope(z))


def in_pytensor(functions, **own):
    """`functions` is stock's module or ofg, which share these names."""
    return library(
        pt,
        **{name: getattr(pt, name) for name in ("softplus", "erf", "gammaln")},
        amax=pt.max,
        scan=pytensor_scan,
        stack=pt.stack,
        diagonal=pt.diagonal,
        linalg=pt.linalg,
        logsumexp=functions.logsumexp,
        logaddexp=functions.logaddexp,
        quarters=lambda x: functions.split(x, [x.shape[0] // 4] * 4),
        add_at=lambda x, positions, y: functions.inc_subtensor(x[positions], y),
        set_odd=lambda x, y: functions.set_subtensor(x[1::2], y),
        **own,
    )


def stock_call(function):
    x = pt.dvector()
    return OpFromGraph([x], [function(x)])


@ofg.op
def hypot(x, y):
    return pt.sqrt(x * x + y * y)


@hypot.pullback
def _(inputs, outputs, cotangents):
    return [side * (cotangents[0] / outputs[0]) for side in inputs]


OFG = in_pytensor(
    ofg,
    softmax=ofg.softmax,
    log_softmax=ofg.log_softmax,
    piecewise=ofg.piecewise,
    hypot=hypot,
    call=ofg.op(inline=False),
    jvp=lambda f, x, direction: ofg.jvp(f(x), x, direction),
    root=our_root,
    checkpoint=ofg.op(checkpoint=True),
)
STOCK = in_pytensor(
    pt,
    softmax=pt.special.softmax,
    log_softmax=pt.special.log_softmax,
    piecewise=partial(twice_masked, pt.where),
    hypot=lambda x, y: pt.sqrt(x * x + y * y),
    call=stock_call,
    jvp=lambda f, x, direction: pushforward(f(x), x, direction),
)
JAX = library(
    jnp,
    **{name: getattr(jax.nn, name) for name in ("softmax", "log_softmax", "logsumexp", "softplus")},
    erf=jax.lax.erf,
    gammaln=jax.lax.lgamma,
    amax=jnp.max,
    scan=jax_scan,
    stack=jnp.stack,
    diagonal=jnp.diagonal,
    linalg=SimpleNamespace(
        cholesky=jnp.linalg.cholesky,
        det=jnp.linalg.det,
        **{name: getattr(jax.scipy.linalg, name) for name in ("cho_solve", "solve_triangular", "solve")},
    ),
    quarters=lambda x: jnp.split(x, 4),
    add_at=lambda x, positions, y: x.at[positions].add(y),
    set_odd=lambda x, y: x.at[1::2].set(y),
    piecewise=partial(twice_masked, jnp.where),
    hypot=lambda x, y: jnp.sqrt(x * x + y * y),
    call=lambda function: function,
    jvp=lambda f, x, direction: jax.jvp(f, [x], [direction])[1],
    root=partial(their_root, jax.lax.stop_gradient),
    checkpoint=jax.checkpoint,
)
TORCH = library(
    torch,
    **{name: getattr(torch, name) for name in ("softmax", "log_softmax", "logsumexp", "erf", "amax")},
    softplus=torch.nn.functional.softplus,
    gammaln=torch.lgamma,
    scan=torch_scan,
    stack=torch.stack,
    linalg=torch.linalg,
    quarters=lambda x: x.chunk(4),
    add_at=lambda x, positions, y: x.index_add(0, positions, y),
    set_odd=lambda x, y: x.slice_scatter(y, start=1, step=2),
    piecewise=partial(twice_masked, torch.where),
    hypot=lambda x, y: torch.sqrt(x * x + y * y),
    call=lambda function: function,
    jvp=lambda f, x, direction: torch.func.jvp(f, (x,), (direction,))[1],
    root=partial(their_root, torch.detach),
    checkpoint=lambda f: partial(checkpoint, f, use_reentrant=False),
)
