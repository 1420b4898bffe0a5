"""Arithmetic on shapes, which stays on the host."""

import numpy as np
import pytensor.tensor as pt
import pytest
import torch

from ofg.backends.torch.lowerings.tables import lower
from tests.backends.torch.support import EAGER, TRACED, assert_same, unrewritten
from tests.support import PLAIN, compile_graph

A = pt.dmatrix()
n, m, shape = A.shape[0], A.shape[1], A.shape
INTEGERS = [
    *(n + m + 1, n - m, -n * m, abs(n - m), pt.sign(n - m), pt.sqr(n), (n - 9) // m, (n - 9) % m, n // (m - m)),
    *(pt.maximum(n, m), pt.minimum(n, 3), n & m, n | m, n ^ m, ~n, pt.switch(n > m, n, 7), (n > m) + m),
    *((n * 100).astype("int8"), (n - 9).astype("uint8") + 1, (n - 2).astype("bool"), pt.eq(n, m), ~(n <= m)),
    *((n > 2) & (m >= 3), (n < 3) | pt.neq(m, 3), (n > 2) ^ (m > 2), shape.prod(), shape.sum(), shape.max()),
    *((shape > 2).all(), (shape > 2).any(), (shape > 2).sum(), shape[::-1][0], shape[[1, 1]][0], shape[0].set(5).sum()),
    *(shape[1:].inc(n).prod(), pt.concatenate([shape, [4], n[None]]).prod(), pt.alloc(n, 2).sum()),
    *(pt.clip(n, 3, 4), pt.clip(n, m, 2)),
]


@pytest.mark.parametrize("how", [EAGER, TRACED], ids=["eager", "traced"])
def test_it_matches_python(how):
    function, reference = (compile_graph([A], INTEGERS, mode) for mode in (unrewritten(how), PLAIN))
    for lengths in ((2, 3), (5, 2), (3, 3)):
        with np.errstate(all="ignore"):
            assert_same(function(np.ones(lengths)), reference(np.ones(lengths)))


def test_it_reads_no_tensor():
    arrays = [pt.zeros(abs(integer.astype("int64"))) for integer in INTEGERS]
    assert not lower([A], arrays, torch.device("cpu"), eager=False).meta["has_data_dependent_shapes"]
    assert lower([A], [pt.zeros(A.sum().astype("int64"))], torch.device("cpu"), False).meta["has_data_dependent_shapes"]
