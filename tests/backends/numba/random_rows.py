"""Random likelihoods on rows of data, whose kernels rearrange those: `python -m ... FIRST LAST` sweeps the seeds.

Each is checked with the data as constants and as shared variables, against the graph as it was written.
"""

import sys
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.testing import assert_allclose

import ofg
from ofg.backends.loops.ir.tuning import TUNINGS
from ofg.backends.loops.rewriting import rows
from ofg.backends.loops.runtime.launch import Launcher
from ofg.backends.loops.simd.target import host_target
from ofg.backends.numba.calling import variants_of
from tests.backends.loops.guard_pages import Interpreter
from tests.support import PLAIN, compile_graph

N_GROUPS, WIDTH = 7, 11


class Study:
    """Data that are drawn on demand, and the parameters."""

    def __init__(self, seed, is_shared):
        self.rng, self.is_shared = np.random.default_rng(seed), is_shared
        self.n, self.is_coarse = int(self.rng.choice([256, 301, 1000, 2500])), self.rng.random() < 0.4
        self.table, self.slopes = pt.vector(shape=(N_GROUPS,)), pt.vector(shape=(WIDTH,))
        self.grid, self.scale = pt.matrix(shape=(N_GROUPS, 3)), pt.dscalar()
        self.parameters = [self.table, self.slopes, self.grid, self.scale]
        self.group = self.index(N_GROUPS)

    def given(self, array):
        return pytensor.shared(array) if self.is_shared else pt.constant(array)

    def reals(self, *trailing):
        shape = (self.n, *trailing)
        kinds = self.rng.normal(size=(2, *trailing))[self.rng.integers(2, size=self.n)]
        return self.given(np.asarray(kinds if self.is_coarse else self.rng.normal(size=shape), order=self.pick("CCF")))

    def index(self, length):
        dtype, low = self.pick([("int64", -length), ("int8", -length), ("uint8", 0), ("int32", 1)])
        return self.given(self.rng.integers(low, length, self.n).astype(dtype))

    def pick(self, options):
        return options[self.rng.integers(len(options))]


def by_status(study, x):
    status = study.given(study.rng.choice(3, study.n, p=study.pick([[0.3, 0.3, 0.4], [0.5, 0, 0.5]])))
    total, scatter = pt.zeros_like(x), study.pick([pt.inc_subtensor, pt.inc_subtensor, pt.set_subtensor])
    for code, function in enumerate([pt.sin, pt.softplus]):
        positions = pt.flatnonzero(pt.eq(status, code))
        total = scatter(total[positions], function(x[positions]) * study.scale)
    return total


SOURCES = [
    lambda s: s.table[s.group],
    lambda s: s.table[s.group] * s.reals() - s.table[s.index(N_GROUPS)],
    lambda s: s.grid[s.group, s.index(3)],
    lambda s: ofg.logsumexp(s.grid[s.group] * s.reals(3), 1),
    lambda s: s.reals(WIDTH) @ s.slopes,
    lambda s: s.reals(3) @ s.slopes[:3] + s.scale,
    lambda s: pt.tanh(s.reals(N_GROUPS) @ s.grid).prod(1),
    lambda s: pt.gammaln(abs(s.reals()) + 1) * s.scale,
    lambda s: ((s.reals()[:, None] - s.table) ** 2).min(1),
]
MOVES = [
    lambda s, x: (x - s.reals()) / s.scale,
    lambda s, x: pt.switch(s.reals() > 0, pt.tanh(x), x / 2),
    lambda s, x: x - x.mean(),
    lambda s, x: x * pt.all(x < 100) + x.max() + (x > 0).sum() / x.shape[0],
    lambda s, x: x + pt.zeros(N_GROUPS)[s.group].inc(x)[s.group] / s.n + pt.zeros(N_GROUPS)[s.group].inc(1)[0] / s.n,
    lambda s, x: x.astype("float32").astype("float64") * 0 + pt.stack([x, 2 * x], 1).sum(1),
    lambda s, x: x + s.pick([x[::-1], x[3], pt.cumsum(x) / s.n, x[s.rng.integers(s.n, size=s.n)]]),
    by_status,
    by_status,
]
TOTALS = [
    lambda s, x: (-0.5 * x**2 - 1).sum(),
    lambda s, x: pt.softplus(x).sum(),
    lambda s, x: x @ pt.sin(x),
    lambda s, x: (pt.zeros(N_GROUPS)[s.group].inc(x / s.scale) ** 2).sum(),
    lambda s, x: pt.outer(x, x)[:, :5].sum() + ofg.logsumexp(x),
]


def likelihood(study):
    x = sum(study.pick(SOURCES)(study) for _ in range(study.rng.integers(1, 3)))
    for _ in range(study.rng.integers(3)):
        x = study.pick(MOVES)(study, x)
    total = study.pick(TOTALS)(study, x)
    return [total, *ofg.vjp(total, study.parameters, pt.ones_like(total))]


def check(seed):
    """Counts what was done to the rows. Every loop is cut into chunks, however small."""
    done, rearrange, target = Counter(), rows._Moved.__init__, host_target()

    def counted(self, space, layout):
        done["split" if len(layout.parts) > 1 else "sorted" if layout.counts is None else "counted"] += 1
        rearrange(self, space, layout)

    eager = {target.register_bytes: replace(target.tuning, min_shared_work=2048, tile_size=256)}
    with patch.object(rows._Moved, "__init__", counted), patch.dict(TUNINGS, eager if seed % 2 else {}):
        for is_shared in (False, True):
            study = Study(seed, is_shared)
            outputs = likelihood(study)
            point = [study.rng.uniform(0.3, 0.9, parameter.type.shape) for parameter in study.parameters]
            with ofg.enable(threads=1 + seed % 3):
                function = compile_graph(study.parameters, outputs, "NUMBA")
            run = Interpreter(function)
            run.launchers = {node: Launcher(variants_of(node.op, target)) for node in run.launchers}
            results = run(*point, *(shared.get_value(borrow=True) for shared in function.get_shared()))
            done["prepared"] += any(own.variants.guard and own.variants.guard.variant for own in run.launchers.values())
            for got, wanted in zip(results, compile_graph(study.parameters, outputs, PLAIN)(*point), strict=True):
                assert_allclose(got, wanted, rtol=1e-9, atol=1e-9 * (1 + abs(wanted).max()), err_msg=f"seed {seed}")
    return done


if __name__ == "__main__":
    print(sum(map(check, range(*map(int, sys.argv[1:]))), Counter()))
