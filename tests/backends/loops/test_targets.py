"""Kernels for the processors and systems that the suite may not be running on."""

import functools
import re

import llvmlite.binding as llvm
import pytensor
import pytensor.tensor as pt
import pytest

from ofg.backends.loops.codegen.abi import Frame
from ofg.backends.loops.simd.builder import CELL
from ofg.backends.loops.simd.target import Target
from tests.backends.loops.support import optimized_module, plans_of
from tests.support import run_python

AVX512 = Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx2,+fma,+avx512f")
# For each: the target, the start of its object files, and a fused multiply-add on its widest vectors.
TARGETS = {
    "windows": (Target("x86_64-pc-windows-msvc", "haswell", "+avx,+avx2,+fma"), b"\x7fELF", r"vfmadd\d+pd.*ymm"),
    "apple silicon": (Target("arm64-apple-darwin", "apple-m1", "+neon"), b"\xcf\xfa\xed\xfe", r"fmla\.2d"),
    "arm linux": (Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), b"\x7fELF", r"fmla\s+v\d+\.2d"),
    "avx-512": (AVX512, b"\x7fELF", r"vfmadd\d+pd.*zmm"),
}
C_LIBRARY = {"malloc", "free", "sin", "cos", "log", "lgamma"}


@pytest.fixture(autouse=True, scope="module")
def every_architecture():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@functools.cache
def varied_plans():
    M, x, narrow, at = pt.dmatrix(), pt.dvector(), pt.fvector(), pt.vector(dtype="int16")
    special = pt.gammaln(x) + pt.erfc(x) * pt.sin(x) ** x + pt.arctan(x)
    outputs = [
        pt.special.softmax(M / x.sum(), axis=1)[at],
        pt.zeros_like(x)[at].inc(special[at]),
        pt.concatenate([pt.tanh(narrow), narrow[::-2]]).max(),
        (narrow > 0).any(),
    ]
    return plans_of(outputs)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", TARGETS)
def test_kernels_verify_and_assemble_and_need_only_the_c_library(name):
    target, magic, instruction = TARGETS[name]
    modules = [optimized_module(plan, target) for plan in varied_plans()]
    needed = {f.name for module in modules for f in module.functions if f.is_declaration and "llvm." not in f.name}
    assert {"malloc", "lgamma"} <= needed <= C_LIBRARY | ({"madvise"} if "linux" in target.triple else set())
    assert re.search(instruction, "".join(target.machine().emit_assembly(module.clone()) for module in modules))
    for module in modules:
        module.verify()
        assert target.machine().emit_object(module).startswith(magic)


def test_vectors_spill_to_an_aligned_stack_and_constants_need_no_address_register():
    (plan,) = plans_of([functools.reduce(lambda x, _: pt.softplus(x) / pt.dscalar(), range(20), pt.dvector())])
    assembly = AVX512.machine().emit_assembly(optimized_module(plan, AVX512))
    spills = re.findall(r"vmov([au])p[sd]\s+%zmm\d+, \d*\(%rsp\)", assembly)
    assert set(spills) == {"a"}
    assert re.search(r"\.LCPI\w+\(%rip\)", assembly)
    assert "$.LCPI" not in assembly


def many_operands():
    return [pt.exp(functools.reduce(pt.maximum, (pt.tanh(pt.dtensor4()) for _ in range(110))))]


def many_sums():
    M = pt.exp(pt.dmatrix())
    return [abs(M - k).sum(1) for k in range(250)]


def many_live_values():
    x = y = pt.fvector()
    for _ in range(90):
        y = pt.softplus(y) / pt.fscalar()
    return [pytensor.grad(y.sum(), x)]


def many_scalars():
    x = pt.exp(pt.dvector())
    for _ in range(420):
        x = abs(x) / pt.tensor(shape=(1,))
    return [x]


@pytest.mark.slow
@pytest.mark.parametrize("build", [many_operands, many_sums, many_live_values, many_scalars])
def test_a_kernel_s_stack_stays_under_64_kb(build):
    """On the target with the widest registers. A kernel calls one loop nest at a time, which calls small helpers."""
    plan = max(plans_of(build()), key=lambda plan: sum(len(nest.steps) for nest in plan.nests))
    assert sum(len(nest.operands) for nest in plan.nests) > 90
    assembly = AVX512.machine().emit_assembly(optimized_module(plan, AVX512))
    frames = sorted(map(int, re.findall(r"subq\s+\$(\d+), %rsp", assembly)))
    assert 8000 < Frame(plan).size * CELL + sum(frames[-3:]) < 64 * 1024


@pytest.mark.slow
def test_a_thread_with_a_small_stack_runs_a_kernel_of_many_strided_operands():
    code = """
        import threading, numpy as np, pytensor.tensor as pt
        from tests.support import fused
        compiled = fused(lambda x: sum(pt.tanh(x[k::60]) for k in range(60)), pt.dvector())
        compiled(np.ones(60_000))
        threading.stack_size(128 * 1024)
        threading.Thread(target=lambda: print(compiled(np.full(60_000, np.inf)).min())).start()
    """
    assert float(run_python(code)) == 60
