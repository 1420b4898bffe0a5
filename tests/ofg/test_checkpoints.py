import pickle
import tracemalloc

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.compile.mode import Mode
from pytensor.gradient import grad

import ofg
from tests.support import REWRITTEN, Counted, T, X, compile_graph, evaluate, jaxified, loops_of

x = pt.dvector("x")


def block(v):
    for _ in range(6):
        v = pt.tanh(pt.cumsum(v) * 1e-5 + v)
    return v


def chain(step, v):
    for _ in range(6):
        v = step(v)
    return v


def looped(step, v):
    return pytensor.scan(step, None, [v], n_steps=6, return_updates=False)[-1]


@pytest.mark.parametrize("mode", [REWRITTEN, "NUMBA", "JAX", "OFG_TORCH"], ids=["python", "numba", "jax", "torch"])
@pytest.mark.parametrize("repeated", [chain, looped])
def test_a_checkpoint_changes_no_derivative(repeated, mode):
    def derivatives(checkpoint):
        step = ofg.op(lambda v: pt.sin(v.cumsum()), checkpoint=checkpoint)
        gradient = ofg.vjp(repeated(step, pt.specify_shape(x, 3)), x, T)
        return [gradient, ofg.jvp(gradient, x, T), ofg.vjp(gradient, x, T)]

    assert_allclose(evaluate(derivatives(True), {x: X}, mode), evaluate(derivatives(False), {x: X}), rtol=1e-10)


@pytest.mark.parametrize("inline", [None, False])
@pytest.mark.parametrize(("checkpoint", "calls"), [(False, 1), (True, 2)])
def test_only_a_checkpoint_computes_the_body_again(checkpoint, calls, inline):
    counted = Counted()
    op = ofg.OpFromGraph([x], [pt.sin(counted(x))], checkpoint=checkpoint, inline=inline)
    cost = (op(x) ** 2).sum()
    evaluate([cost, grad(cost, x)], {x: X})
    assert counted.calls == calls


def test_a_pickle_keeps_the_checkpoint():
    assert pickle.loads(pickle.dumps(ofg.OpFromGraph([x], [x * x], checkpoint=True))).definition.checkpoint


def gradient_of(repeated, checkpoint, mode):
    return compile_graph([x], ofg.vjp(repeated(ofg.op(block, checkpoint=checkpoint), x).sum(), x, 1.0), mode)


def peak_in_arrays(repeated, checkpoint):
    values, function = np.zeros(50_000), gradient_of(repeated, checkpoint, Mode("vm", "fast_run").excluding("fusion"))
    function(values)
    tracemalloc.start()
    function(values)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / values.nbytes


def test_a_chain_of_checkpoints_keeps_only_their_inputs():
    assert peak_in_arrays(chain, True) < 20 < 30 < peak_in_arrays(chain, False)


def test_a_scan_of_checkpoints_keeps_only_its_states():
    assert 7 < peak_in_arrays(looped, True) < 36


def test_each_checkpoint_has_a_kernel_of_its_own_which_frees_its_memory():
    assert len(loops_of(gradient_of(chain, True, "NUMBA"))) > 6


def test_xla_cannot_merge_the_second_pass_with_the_first():
    import jax

    function = jaxified([x], [chain(ofg.op(pt.sin, checkpoint=True), x).sum()])
    assert jax.jit(jax.grad(lambda v: function(v)[0])).lower(X).as_text().count("optimization_barrier") == 6
