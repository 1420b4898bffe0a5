"""Value and gradient on Torch, beside stock's linker and the same formula written in Torch."""

import os
import tempfile
from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import torch

import ofg
from benchmarks.timing import duration, print_row, race, seconds
from ofg.backends.torch import mode, to_torch


class InPyTensor:
    exp, log, log1p, expm1, tanh, where = pt.exp, pt.log, pt.log1p, pt.expm1, pt.tanh, staticmethod(pt.where)
    softplus, logsumexp, log_softmax = pt.softplus, staticmethod(ofg.logsumexp), staticmethod(ofg.log_softmax)


class InTorch:
    exp, log, log1p, expm1, tanh, where = torch.exp, torch.log, torch.log1p, torch.expm1, torch.tanh, torch.where
    softplus, logsumexp, log_softmax = torch.nn.functional.softplus, torch.logsumexp, torch.log_softmax


def squares(xp, x, y):
    return ((x - y) ** 2).sum()


def logistic(xp, weights, features, signs):
    return xp.softplus(-signs * (features @ weights)).sum()


def schools(xp, effects, mean, log_scale, observed, errors):
    scale = xp.exp(log_scale)
    prior = -0.5 * (mean / 5) ** 2 - xp.log1p((scale / 5) ** 2) + log_scale - 0.5 * (effects**2).sum()
    return prior - 0.5 * (((observed - mean - scale * effects) / errors) ** 2).sum()


def mixture(xp, logits, means, log_scales, rows):
    z = (rows[:, None] - means) * xp.exp(-log_scales)
    return xp.logsumexp(xp.log_softmax(logits, 0) - 0.5 * z**2 - log_scales, 1).sum()


def groups(xp, effects, group, rows):
    return ((rows - effects[group]) ** 2).sum() + ((effects[1:] - effects[:-1]) ** 2).sum()


def network(xp, first, second, features, targets):
    return -(targets * xp.log_softmax(xp.tanh(features @ first) @ second, 1)).sum()


def make_arguments(formula, n):
    """The parameters, and the data for n rows."""
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.normal(size=shape)

    makers = {
        squares: lambda: ([normal(n)], [normal(n)]),
        logistic: lambda: ([normal(8) / 4], [normal(n, 8), np.sign(normal(n))]),
        schools: lambda: ([normal(n), normal(), normal()], [normal(n), rng.uniform(1, 2, n)]),
        mixture: lambda: ([normal(3), normal(3), normal(3)], [normal(n)]),
        groups: lambda: ([normal(n // 20 + 3)], [rng.integers(n // 20 + 3, size=n), normal(n)]),
        network: lambda: ([normal(16, 32), normal(32, 10)], [normal(n // 4, 16), rng.random((n // 4, 10))]),
    }
    return makers[formula]()


def through_pytensor(formula, parameters, data, mode):
    inputs = [pt.tensor(dtype=x.dtype, shape=(None,) * x.ndim) for x in [*parameters, *data]]
    cost = formula(InPyTensor, *inputs)
    function = pytensor.function(inputs, [cost, *pytensor.grad(cost, inputs[: len(parameters)])], mode=mode)
    return partial(function, *parameters, *data)


def through_autograd(cost, parameters, data):
    leaves, fixed = [torch.tensor(x, requires_grad=True) for x in parameters], list(map(torch.tensor, data))

    def call():
        value = cost(*leaves, *fixed)
        return value.detach(), *torch.autograd.grad(value, leaves)

    return call


def through_grad(cost, parameters, data):
    """Value and gradient as one compiled graph, with no autograd at run time."""
    function = torch.compile(torch.func.grad_and_value(cost, tuple(range(len(parameters)))), fullgraph=True)
    tensors = list(map(torch.tensor, [*parameters, *data]))

    def call():
        gradients, value = function(*tensors)
        return value, *gradients

    return call


def started(builders):
    """Each contender's call, and the time to build it and get a first result."""
    torch.compiler.reset()

    def start(build):
        call = build()
        call()
        return call

    built = {name: seconds(partial(start, build)) for name, build in builders.items()}
    return {name: call for name, (call, _) in built.items()}, {name: elapsed for name, (_, elapsed) in built.items()}


def small_calls():
    print_row("8 rows", "ofg", "ofg, compiled", "Stock", "ofg / stock", "Start: ofg, compiled, stock", header=True)
    modes = {"ofg": "OFG_TORCH", "compiled": mode(compile=True), "stock": "PYTORCH"}
    for formula in (squares, logistic, schools):
        arguments = make_arguments(formula, 8)
        calls, starts = started({key: partial(through_pytensor, formula, *arguments, modes[key]) for key in modes})
        times = race(calls)
        ratio, start = times["ofg"] / times["stock"], ", ".join(map(duration, starts.values()))
        print_row(formula.__name__, *map(duration, times.values()), f"{ratio:.2f}", start)


def large_calls(compiled):
    title = "Compiled" if compiled else "Not compiled"
    columns = ["Rows", "Mode", "`to_torch`", "Torch", "Its autograd", "Ratios", "Start: mode, Torch"]
    print_row(title, *columns, header=True)
    wrap = partial(torch.compile, fullgraph=True) if compiled else lambda function: function
    for formula in (logistic, schools, mixture, groups, network):
        for n in (400_000,) if compiled else (20_000, 400_000):
            arguments, native = make_arguments(formula, n), partial(formula, InTorch)
            converted = to_torch(partial(formula, InPyTensor))
            builders = {
                "mode": partial(through_pytensor, formula, *arguments, mode(compile=compiled)),
                "to_torch": partial(through_autograd, wrap(converted), *arguments),
                "autograd": partial(through_autograd, wrap(native), *arguments),
            }
            if compiled:
                builders["grad"] = partial(through_grad, native, *arguments)
            calls, starts = started(builders)
            times = race(calls)
            best = min(set(times) - {"mode", "to_torch"}, key=times.get)
            cells = [duration(times[key]) for key in ("mode", "to_torch", best, "autograd")]
            ratios = f"{times['mode'] / times[best]:.2f}, {times['to_torch'] / times['autograd']:.2f}"
            print_row(
                formula.__name__, f"{n:,}", *cells, ratios, ", ".join(duration(starts[k]) for k in ("mode", best))
            )


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        _, elapsed = seconds(lambda: torch.compile(torch.cos)(torch.ones(2)))
        print(f"Torch {torch.__version__}. Its compiler's first use took {duration(elapsed)}, charged to nobody.\n")
        through_pytensor(squares, *make_arguments(squares, 2), "OFG_TORCH")()
        for table in (small_calls, partial(large_calls, False), partial(large_calls, True)):
            table()
            print()
