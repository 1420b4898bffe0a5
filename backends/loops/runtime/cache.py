"""Compile a plan's kernel to machine code once, keep that on disk, and load it.

Numba would optimize and compile the kernel again for each function that it is linked into, and again for
each layout of the arguments. As an object file it is compiled once, at a low level of optimization.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import get_cython_function_address
from pytensor import config
from pytensor.link.numba.cache import NUMBA_CACHE_PATH

from ofg.backends.loops.codegen import blas
from ofg.backends.loops.codegen.kernel import emit_kernel
from ofg.backends.loops.ir.plan import Call, Plan
from ofg.backends.loops.simd.builder import WORD, define_function
from ofg.backends.loops.simd.target import Target


class Kernel(NamedTuple):
    name: str  # by which code that LLVM compiles later can call it
    address: int
    engine: Any  # which owns the code


_loaded: dict[str, Kernel] = {}
_SOURCES = Path(__file__).parents[2]


@cache
def _version(sources: Path) -> str:
    """Changes whenever the code that generates or calls kernels does, so that no stale machine code is loaded."""
    paths = sorted(path for folder in ("loops", "numba") for path in (sources / folder).rglob("*.py"))
    contents = [(path.relative_to(sources).as_posix(), path.read_bytes()) for path in paths]
    return sha256(repr((contents, llvm.llvm_version_info)).encode()).hexdigest()


def kernel_name(plan: Plan, target: Target) -> str:
    """A hash of all that the emitter reads. Of an op without a vector form, that is which function it calls."""
    cells = [plan.lane_calls.index(signature) for nest in plan.nests for signature in nest.lane_calls]
    return "ofg_" + sha256(repr((_version(_SOURCES), target, target.tuning, plan, cells)).encode()).hexdigest()


def optimized(source: ir.Module, target: Target) -> Any:
    # The loader puts its table of C functions' addresses with the writable data, but reserves no page for that itself.
    ir.GlobalVariable(source, WORD, f"{source.name}_data").initializer = WORD(1)
    module, machine = llvm.parse_assembly(str(source)), target.machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The vectors are explicit already. What is needed is to merge the work that two functions share.
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(module, passes)
    return module


def _object_code(name: str, emit: Callable[[], ir.Module], target: Target) -> bytes:
    path = NUMBA_CACHE_PATH / f"{name}.o"
    if config.numba__cache and path.exists():
        # A file that was cut short, as by a full disk or a power failure, is made again.
        stored = path.read_bytes()
        if stored[:32] == sha256(stored[32:]).digest():
            return stored[32:]
    code = target.machine().emit_object(optimized(emit(), target))
    if config.numba__cache:
        # Not a temporary file, which only its owner could read.
        with TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(sha256(code).digest() + code)
            # Atomic, so that other processes see all of it or none. Windows refuses while one reads its own copy.
            with suppress(PermissionError):
                draft.replace(path)
    return code


def load_kernel(plan: Plan, target: Target) -> Kernel:
    """The target must be one that this machine can run."""
    if plan.every(Call):
        _link_blas()
    return load(name := kernel_name(plan, target), lambda: emit_kernel(plan, name, target), target)


@cache
def _link_blas() -> None:
    for (routine, library), kind in product(blas.LIBRARIES.items(), "sd"):
        address = get_cython_function_address(f"scipy.linalg.cython_{library}", kind + routine)
        llvm.add_symbol(blas.PREFIX + kind + routine, address)


def load_function(stem: str, n_parameters: int, define: Callable[..., Any], target: Target) -> Kernel:
    """A function of words that is the same for every plan."""

    def emit() -> ir.Module:
        define_function(module := ir.Module(name), name, n_parameters, define)
        return module

    return load(name := f"{stem}_{sha256(repr((_version(_SOURCES), target)).encode()).hexdigest()}", emit, target)


@global_compiler_lock
def load(name: str, emit: Callable[[], ir.Module], target: Target) -> Kernel:
    """The function of this name, which must change whenever its module would."""
    if name not in _loaded:
        # MCJIT, as in Numba: llvmlite's newer linker is missing on Windows. The small code model needs a kernel's
        # constants near its code, and llvmlite's memory manager (`use_lmm`) puts all of an object in one block.
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine(), use_lmm=True)
        engine.add_object_file(llvm.ObjectFileRef.from_data(_object_code(name, emit, target)))
        engine.finalize_object()
        _loaded[name] = Kernel(name, engine.get_function_address(name), engine)
        llvm.add_symbol(name, _loaded[name].address)
    return _loaded[name]
