"""A kernel's name changes whenever its machine code would."""

import itertools
import shutil
from dataclasses import replace

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.tensor.elemwise import Elemwise

from ofg.backends.loops.codegen.kernel import emit_kernel
from ofg.backends.loops.runtime import cache
from ofg.backends.loops.runtime.cache import kernel_name
from ofg.backends.loops.simd.target import host_target
from tests.backends.loops.support import plan_of
from tests.backends.loops.user_ops import JittedShift, shifted
from tests.support import ROOT

x, y = pt.dvectors("xy")


def test_plans_with_one_name_have_one_kernel():
    M, at = pt.dmatrix(), pt.lvector()
    inner = [pytensor.scalar.float64() for _ in range(2)]
    composites = [
        inner[0] - inner[1],
        inner[1] - inner[0],
        inner[0] * 2.0,
        inner[0] * 3.0,
        pytensor.scalar.tan(inner[0]),
    ]
    outputs = [
        *(shifted(JittedShift, amounts, x) for amounts in itertools.product([1, 2], repeat=3)),
        *(Elemwise(pytensor.scalar.Composite(inner, [result]))(x, y) for result in composites),
        *(pt.tan(x.astype(dtype)) + pt.tan(y) for dtype in ("float32", "float64", "int8", "uint8")),
        *(x * constant for constant in (0.0, -0.0, 1.5)),
        *(reduce(M, axis) for reduce in (pt.sum, pt.prod, pt.max) for axis in (0, 1, None)),
        *(pt.exp(x[index]) for index in (np.s_[1:], np.s_[2:], np.s_[:-1], np.s_[::2], np.s_[::-1], at)),
        *(pt.exp(part) for part in (M[at], M[:, at], M[0], M[:, 0], M.T)),
    ]
    kernels = {}
    for output in outputs:
        plan = plan_of([x, y, M, at], [output])
        kernels.setdefault(kernel_name(plan, host_target()), set()).add(str(emit_kernel(plan, "kernel", host_target())))
    assert all(len(texts) == 1 for texts in kernels.values())
    assert len(kernels) < len(outputs)  # as instances that only swap their places share a kernel


@pytest.mark.parametrize("changes", [{"cpu": "another"}, {"features": "+another"}, {"triple": "another"}], ids=str)
def test_each_target_has_its_own_name(changes):
    plan = plan_of([x], [pt.exp(x)])
    assert kernel_name(plan, replace(host_target(), **changes)) != kernel_name(plan, host_target())


def test_a_change_to_any_file_of_the_compiler_changes_the_name(tmp_path, monkeypatch):
    plan, sources = plan_of([x], [pt.exp(x)]), tmp_path / "backends"
    names = [kernel_name(plan, host_target())]
    ignore = shutil.ignore_patterns("__pycache__", "torch", "jax")
    shutil.copytree(ROOT / "backends", sources, ignore=ignore, copy_function=shutil.copyfile)  # Wine lacks the default
    monkeypatch.setattr(cache, "_SOURCES", sources)
    assert kernel_name(plan, host_target()) == names[0]
    for path in sources.glob("*/**/*.py"):
        path.write_bytes(path.read_bytes() + b"\n")
        cache._version.cache_clear()
        names.append(kernel_name(plan, host_target()))
    assert len(set(names)) == len(names) > 50
