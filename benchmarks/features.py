"""A solver, checkpoints and a wide scan: on Numba beside JAX, and through `to_torch` beside Torch."""

from benchmarks.contenders import in_jax, in_pytensor, in_torch, inputs_of, start_threads, warm_up
from benchmarks.formulas import Case, normal, rng
from benchmarks.results import row
from benchmarks.timing import race

__all__ = ["CASES", "measure", "warm_up"]


def solver(xp, target, rate):
    return xp.root(lambda z: z + rate * xp.tanh(z) - target, lambda z: 1 + rate * (1 - xp.tanh(z) ** 2), target)


def blocks(xp, x):
    @xp.checkpoint
    def block(x):
        for _ in range(4):
            x = xp.tanh(x - x.mean())
        return x

    return block(block(block(x)))


def recurrent_layer(xp, weights, start, inputs):
    return xp.scan(lambda x, h: [xp.tanh(x + h @ weights)], [start], inputs)[0][-1].sum()


CASES = {
    "`implicit`": Case(solver, 2, lambda n: [normal(n), rng.uniform(0, 0.5, n)]),
    "Checkpoints": Case(blocks, 1, lambda n: [normal(n)]),
    "A recurrent layer of 50": Case(
        recurrent_layer, 2, lambda n: [normal(50, 50) / 10, normal(k := n // 5000 + 2, 50), normal(100, k, 50)]
    ),
}


def measure(name):
    case = CASES[name]
    contenders = {
        "Numba": in_pytensor(case, "NUMBA", is_ours=True),
        "JAX": in_jax(case),
        "`to_torch`": in_torch(case, is_ours=True),
        "Torch": in_torch(case, is_ours=False),
    }
    figures = race(contenders, inputs_of(case), prepare=start_threads)
    peers = {"Numba": ["JAX", "Torch"], "`to_torch`": ["Torch"]}
    return [row(name, f"{ours}, features", figures, ours, peers[ours]) for ours in peers]
