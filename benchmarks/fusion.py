"""Value and gradient of composite formulas on the Numba backend."""

import sys
from functools import partial

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
import torch

import ofg
from benchmarks.formulas import JAX, PYTENSOR, TORCH, cases
from benchmarks.timing import duration, print_row, race, seconds, warm_up


def with_cotangent(case):
    """The case's arrays, followed by a cotangent unless its value is a scalar."""
    arrays = [*case.parameters, *case.data]
    value = case.formula(TORCH, *map(torch.from_numpy, arrays)).numpy()
    return arrays + [np.random.default_rng(1).standard_normal(value.shape, value.dtype)] * (value.ndim > 0)


def in_pytensor(case, arrays, mode, wrap=lambda formula: formula):
    inputs = [pt.tensor(dtype=array.dtype.name, shape=(None,) * array.ndim) for array in arrays]
    n_arguments = len(case.parameters) + len(case.data)
    value = wrap(lambda *arguments: case.formula(PYTENSOR, *arguments))(*inputs[:n_arguments])
    seed = inputs[-1] if value.ndim else pt.ones_like(value)
    gradients = pytensor.grad(None, inputs[: len(case.parameters)], known_grads={value: seed})
    return partial(pytensor.function(inputs, [value, *gradients], mode=mode), *arrays)


def enabled(case, arrays):
    with ofg.enable():
        return in_pytensor(case, arrays, "NUMBA")


def in_jax(case, arrays):
    @jax.jit
    def both(*arrays):
        parameters, rest = arrays[: len(case.parameters)], arrays[len(case.parameters) :]
        value, pullback = jax.vjp(lambda *p: case.formula(JAX, *p, *rest[: len(case.data)]), *parameters)
        return value, *pullback(rest[-1] if value.ndim else 1.0)

    placed = jax.device_put(arrays)
    return lambda: jax.block_until_ready(both(*placed))


def in_torch(case, arrays, compiler=lambda formula: formula):
    tensors = [torch.tensor(array, requires_grad=i < len(case.parameters)) for i, array in enumerate(arrays)]
    torch.compiler.reset()
    formula = compiler(lambda *arguments: case.formula(TORCH, *arguments))
    arguments, parameters = tensors[: len(case.parameters) + len(case.data)], tensors[: len(case.parameters)]

    def both():
        value = formula(*arguments)
        return value.detach(), *torch.autograd.grad(value, parameters, tensors[-1] if value.ndim else None)

    return both


OURS = {"ofg": partial(in_pytensor, mode="NUMBA", wrap=ofg.op), "enable()": enabled}
PEERS = {
    "Stock Numba": partial(in_pytensor, mode="NUMBA"),
    "Stock C": partial(in_pytensor, mode="CVM"),
    "JAX": in_jax,
    "Torch": in_torch,
    "Torch compiled": partial(in_torch, compiler=partial(torch.compile, dynamic=False)),
}


def first_call(build, case, arrays):
    call = build(case, arrays)
    call()
    return call


def main(wanted=""):
    torch.set_num_threads(1)
    warm_up()
    print_row("Work", *OURS, *PEERS, "vs stock", "vs best", "First call", "Stock's", header=True)
    compiled_before = set()
    for case in (case for case in cases() if wanted in case.name):
        arrays = with_cotangent(case)
        built = {name: seconds(partial(first_call, build, case, arrays)) for name, build in (OURS | PEERS).items()}
        tolerance = 1e-8 if arrays[0].dtype == np.float64 else 1e-4
        times = race({name: call for name, (call, _) in built.items()}, rtol=tolerance, atol=tolerance)
        stock, best = min(times["Stock Numba"], times["Stock C"]), min(times[name] for name in PEERS)
        # A formula that comes again at another size finds its code in the cache.
        signature = repr(case.formula), arrays[0].dtype, arrays[0].ndim
        first = [duration(built[name][1]) * (signature not in compiled_before) for name in ("ofg", "Stock Numba")]
        compiled_before.add(signature)
        ratios = (f"{peer / times['ofg']:.2f}x" for peer in (stock, best))
        print_row(case.name, *map(duration, times.values()), *ratios, *first)


if __name__ == "__main__":
    main(*sys.argv[1:])
