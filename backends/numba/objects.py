"""Compile a plan's kernel to machine code once, keep that on disk, and make its name callable from Numba.

Numba would optimize and compile the kernel again for each function that it is linked into, and again for
each layout of the arguments. As an object file it is compiled once, at a low level of optimization.
"""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import llvmlite.binding as llvm
from numba.core.compiler_lock import global_compiler_lock
from pytensor import config
from pytensor.link.numba.cache import NUMBA_CACHE_PATH

from ofg.backends.numba.frame import Frame, signature_of
from ofg.backends.numba.kernel import emit_kernel
from ofg.backends.numba.plan import Compute, Plan, Step, Sweep
from ofg.backends.numba.scalar_ops import structure_of
from ofg.backends.numba.target import Target, numba_target

_loaded: set[str] = set()


@cache
def _version() -> str:
    """Changes whenever the code that generates kernels does, so that no stale machine code is loaded."""
    sources = sorted((f.name, f.read_bytes()) for f in files(__package__).iterdir() if f.name.endswith(".py"))
    return sha256(repr((sources, numba_target(), llvm.llvm_version_info)).encode()).hexdigest()


def kernel_name(plan: Plan) -> str:
    """A hash of all that the emitter reads."""
    cells = Frame(plan).lane_functions

    def described(sweep: Sweep, step: Step) -> Any:
        if not isinstance(step.action, Compute):
            return step
        # Of an op without a vector form, a kernel knows only which of the frame's functions to call.
        op = cells.get(signature_of(sweep, step)) or structure_of(step.action.op)
        return op, step.action.steps, step.dtype

    sweeps = [(replace(sweep, steps=()), [described(sweep, step) for step in sweep.steps]) for sweep in plan.sweeps]
    phases = [(phase.tiled, len(phase.sweeps)) for phase in plan.phases]
    return "ofg_" + sha256(repr((_version(), replace(plan, phases=()), phases, sweeps)).encode()).hexdigest()


@cache
def _engine() -> Any:
    """MCJIT, which Numba uses too. llvmlite's newer linker is missing on Windows."""
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), numba_target().machine())


def optimized_module(plan: Plan, name: str, target: Target) -> Any:
    module, machine = llvm.parse_assembly(str(emit_kernel(plan, name, target))), target.machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The vectors are explicit already. What is needed is to merge the work that two functions share.
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(module, passes)
    return module


def _object_code(plan: Plan, name: str) -> bytes:
    path = NUMBA_CACHE_PATH / f"{name}.o"
    if config.numba__cache and path.exists():
        # A file that was cut short, as by a full disk or a power failure, is made again.
        stored = path.read_bytes()
        if stored[:32] == sha256(stored[32:]).digest():
            return stored[32:]
    code = numba_target().machine().emit_object(optimized_module(plan, name, numba_target()))
    if config.numba__cache:
        # Not a temporary file, which only its owner could read.
        with TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(sha256(code).digest() + code)
            # Atomic, so that other processes see all of it or none. Windows refuses while one reads its own copy.
            with suppress(PermissionError):
                draft.replace(path)
    return code


@global_compiler_lock
def load_kernel(plan: Plan) -> str:
    """The name under which Numba's code can call the kernel."""
    name = kernel_name(plan)
    if name not in _loaded:
        _engine().add_object_file(llvm.ObjectFileRef.from_data(_object_code(plan, name)))
        _engine().finalize_object()
        llvm.add_symbol(name, _engine().get_function_address(name))
        _loaded.add(name)
    return name
