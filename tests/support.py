"""Evaluators and small ops that many tests share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytensor
from pytensor.compile.mode import JAX, Mode
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op

import ofg

ROOT = Path(__file__).parents[1]
PLAIN, REWRITTEN = Mode("py", None), Mode("py", "fast_run")
X, Y, T = np.array([0.4, 0.8, 1.5]), np.array([0.6, 1.1, 2.5]), np.array([1.0, -3.0, 0.25])
AWKWARD_NAME = "\"'\n\r\0 raise SystemExit # {0} %s \\ é漢²"


def compile_graph(inputs, outputs, mode=REWRITTEN):
    return pytensor.function(list(inputs), outputs, mode=mode, on_unused_input="ignore")


def compile_enabled(inputs, outputs, mode=REWRITTEN):
    with ofg.enable():
        return compile_graph(inputs, outputs, mode)


def evaluate(outputs, values, mode=REWRITTEN):
    return compile_graph(values, outputs, mode)(*values.values())


def jaxified(inputs, outputs):
    """A function for JAX to differentiate, made as PyMC makes one for NumPyro."""
    from pytensor.link.jax.dispatch import jax_funcify

    fgraph = FunctionGraph(inputs, outputs, clone=True)
    JAX.optimizer.rewrite(fgraph)
    return jax_funcify(fgraph)


def ops_of(function):
    return [node.op for node in function.maker.fgraph.toposort()]


def loops_of(function):
    from ofg.backends.loops.fusion.region import Region

    return [op for op in ops_of(function) if isinstance(op, Region)]


def plan_for_host(region):
    from ofg.backends.loops.simd.target import host_target

    return region.plan(host_target().tuning)


def variants_in(function):
    """Those that a function of one region calls. PyTensor wraps each node's Numba function, and the graph's."""
    graph = function.vm.jit_fn.py_func.__globals__["jitable_func"].py_func
    wrappers = (value.py_func for value in graph.__globals__.values() if hasattr(value, "py_func"))
    nodes = (wrapper.__globals__.get("jitable_func") for wrapper in wrappers)
    (variants,) = (node.variants for node in nodes if hasattr(node, "variants"))
    return variants


def fused(formula, *inputs):
    """The formula as an op, compiled for Numba, which must have given it a region."""
    compiled = compile_graph(inputs, ofg.op(formula)(*inputs), "NUMBA")
    assert loops_of(compiled)
    return compiled


def run_python(code, cwd=ROOT, **environment):
    """Run code in a fresh process, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Opaque(Op):
    """sinh as a black box that has no derivative, and counts its evaluations."""

    def __init__(self):
        self.calls = 0

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, storage):
        self.calls += 1
        storage[0][0] = np.sinh(inputs[0])

    def infer_shape(self, node, shapes):
        return shapes


class Counted(Opaque):
    def pullback(self, inputs, outputs, cotangents):
        return [cotangents[0] * (1 + outputs[0] ** 2) ** 0.5]
