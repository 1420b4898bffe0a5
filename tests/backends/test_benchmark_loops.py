"""The scans of the benchmarks, against JAX."""

import jax
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.gradient import grad

import ofg
from benchmarks import held_out_loops, libraries, loops
from ofg.backends.loops.ir.plan import LoopNest, TileLoop
from tests.backends.loops.guard_pages import Interpreter
from tests.backends.numba.test_scans import in_steps, one_kernel

SCANS = loops.SCANS | held_out_loops.CASES


@pytest.mark.sampled(9)
@pytest.mark.parametrize("name", SCANS)
def test_the_benchmark_s_loops_agree_with_jax_and_run_in_registers(name):
    case = SCANS[name]
    arrays, _ = case.inputs()["usual"]
    inputs = [pt.tensor(shape=[None] * array.ndim) for array in arrays]
    value = ofg.op(lambda *given: case.formula(libraries.OFG, *given))(*inputs)
    ours = Interpreter(one_kernel(inputs, [value, *grad(value, inputs[: case.n_parameters])]))
    with jax.enable_x64():
        theirs = jax.value_and_grad(lambda *given: case.formula(libraries.JAX, *given), range(case.n_parameters))
        wanted, gradients = jax.jit(theirs)(*arrays)
    for got, expected in zip(ours(*arrays), [wanted, *gradients], strict=True):
        assert_allclose(got, expected, rtol=1e-9, atol=1e-11)
    ((plan,),) = (kernel.variants.compiled.values() for kernel in ours.launchers.values())
    assert in_steps(plan, LoopNest)
    assert not in_steps(plan, TileLoop)
