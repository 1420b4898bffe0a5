"""Compile a plan's kernel to machine code once, keep that on disk, and make its name callable from Numba.

Numba would optimize and compile the kernel again for each function that it is linked into, and again for
each layout of the arguments. As an object file it is compiled once, at a low level of optimization.
"""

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

from ofg.backends.numba.frame import numba_target
from ofg.backends.numba.kernel import emit_kernel
from ofg.backends.numba.plan import Compute, Plan, Step
from ofg.backends.numba.scalar_ops import structure_of

_loaded: dict[str, Any] = {}  # the code of a kernel lasts as long as its entry here


@cache
def _version() -> str:
    """Changes whenever the code that generates kernels does, so that no stale machine code is loaded."""
    sources = sorted((f.name, f.read_bytes()) for f in files(__package__).iterdir() if f.name.endswith(".py"))
    return sha256(repr((sources, numba_target(), llvm.llvm_version_info)).encode()).hexdigest()


def kernel_name(plan: Plan) -> str:
    def described(step: Step) -> Any:
        action = step.action
        return (structure_of(action.op), action.steps, step.dtype) if isinstance(action, Compute) else step

    sweeps = [[(replace(s, steps=()), *map(described, s.steps)) for s in phase.sweeps] for phase in plan.phases]
    rest = replace(plan, phases=tuple(replace(phase, sweeps=()) for phase in plan.phases))
    return "ofg_" + sha256(repr((_version(), rest, sweeps)).encode()).hexdigest()


@cache
def target_machine() -> Any:
    target = numba_target()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )


@cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(use_jit_link=True)


def optimized_module(plan: Plan, name: str) -> Any:
    module = llvm.parse_assembly(str(emit_kernel(plan, name)))
    module.triple, module.data_layout = numba_target().triple, str(target_machine().target_data)
    module.verify()
    # The vectors are explicit already. What is needed is to merge the work that two functions share.
    passes = llvm.create_pass_builder(target_machine(), llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(module, passes)
    return module


def _object_code(plan: Plan, name: str) -> bytes:
    path = NUMBA_CACHE_PATH / f"{name}.o"
    if config.numba__cache and path.exists():
        # A file that was cut short, as by a full disk or a power failure, is made again.
        stored = path.read_bytes()
        if stored[:32] == sha256(stored[32:]).digest():
            return stored[32:]
    code = target_machine().emit_object(optimized_module(plan, name))
    if config.numba__cache:
        # Not a temporary file, which only its owner could read.
        with TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(sha256(code).digest() + code)
            draft.replace(path)  # atomic, so that other processes see all of it or none
    return code


@global_compiler_lock
def load_kernel(plan: Plan) -> str:
    """The name under which Numba's code can call the kernel."""
    name = kernel_name(plan)
    if name not in _loaded:
        library = llvm.JITLibraryBuilder().add_object_img(_object_code(plan, name)).add_current_process()
        _loaded[name] = library.export_symbol(name).link(_linker(), name)
        llvm.add_symbol(name, _loaded[name][name])
    return name
