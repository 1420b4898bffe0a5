"""Run kernels with each buffer between two pages that cannot be touched, so that a stray access ends the process."""

import ctypes
import mmap
import sys
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from unittest.mock import patch

import llvmlite.binding as llvm
import numpy as np
from pytensor.graph.basic import Constant

from ofg.backends.loops.codegen import memory
from ofg.backends.loops.fusion.region import Region
from ofg.backends.loops.runtime import cache as kernel_cache
from ofg.backends.loops.runtime.launch import Launcher
from ofg.backends.loops.runtime.variants import Variants
from ofg.backends.loops.simd.target import host_target

PAGE, _WORD = mmap.PAGESIZE, ctypes.c_int64


def _forbid(page):
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(page, _WORD(PAGE), 1, ctypes.byref(ctypes.c_uint32()))
    else:
        assert ctypes.CDLL(None).mprotect(page, _WORD(PAGE), 0) == 0


class Pages:
    """A buffer can touch only one of its guards. `at_end` says which."""

    at_end = True
    held = {}  # noqa: RUF012
    n_allocations = 0

    @classmethod
    def allocate(cls, n_bytes):
        """Full of NaNs, so that what is read before it is written shows too."""
        inner = -(-n_bytes // PAGE) * PAGE
        block = np.frombuffer(mmap.mmap(-1, inner + 2 * PAGE), "uint8")
        block[PAGE : PAGE + inner] = 0xFF
        for guard in (0, PAGE + inner):
            _forbid(_WORD(block.ctypes.data + guard))
        start = PAGE + (inner - n_bytes) * cls.at_end
        return np.ndarray(n_bytes, "uint8", block, start)

    @classmethod
    def copy(cls, array):
        """With the same order of axes, and running backward where the array does."""
        order = np.argsort([-abs(stride) for stride in array.strides], kind="stable")
        dense = cls.allocate(array.nbytes).view(array.dtype).reshape([array.shape[axis] for axis in order])
        copy = dense.transpose(np.argsort(order))[
            (*(np.s_[:: -1 if stride < 0 else 1] for stride in array.strides), ...)
        ]
        copy[...] = array
        return copy


@cache
def _link_allocator():
    def malloc(n_bytes):
        Pages.n_allocations += 1
        block = Pages.allocate(n_bytes)
        Pages.held[block.ctypes.data] = block
        return block.ctypes.data

    def free(address):
        return address and Pages.held.pop(address) is None

    callbacks = {f"guarded_{f.__name__}": ctypes.CFUNCTYPE(_WORD, _WORD)(f) for f in (malloc, free)}
    for name, callback in callbacks.items():
        llvm.add_symbol(name, ctypes.cast(callback, ctypes.c_void_p).value)
    return callbacks


@contextmanager
def guarded(at_end=True):
    """Kernels that are compiled meanwhile give each temporary a block of its own, between guard pages."""
    _link_allocator()
    Pages.at_end = at_end
    changes = {"MALLOC": "guarded_malloc", "FREE": "guarded_free", "ALIGNMENT": 1, "_MAX_SCRATCH_ARRAY": -1}
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(memory, **changes, pools=lambda positions: [[p] for p in positions]))
        stack.enter_context(patch.object(kernel_cache, "_version", partial(_guarded_version, kernel_cache._version)))
        stack.enter_context(patch.object(Launcher, "allocate", Pages.allocate))
        yield
    assert not Pages.held, "a kernel has leaked memory"


def _guarded_version(version, sources):
    return "guarded " + version(sources)


class Interpreter:
    """Runs a function that was rewritten for Numba, without Numba: regions by a launcher, and the rest in Python."""

    def __init__(self, function):
        self.fgraph, target = function.maker.fgraph, host_target()
        self.launchers = {
            node: Launcher(Variants(partial(node.op.plan, target.tuning), target))
            for node in self.fgraph.apply_nodes
            if isinstance(node.op, Region)
        }

    def __call__(self, *arrays):
        values = dict(zip(self.fgraph.inputs, arrays, strict=True))

        def value(variable):
            return variable.data if isinstance(variable, Constant) else values[variable]

        for node in self.fgraph.toposort():
            operands = list(map(value, node.inputs))
            if node in self.launchers:
                given = (np.asarray(operand, v.type.dtype) for operand, v in zip(operands, node.inputs, strict=True))
                results = self.launchers[node](*map(Pages.copy, given))
            else:
                node.op.perform(node, operands, storage := [[None] for _ in node.outputs])
                results = [cell[0] for cell in storage]
            values |= zip(node.outputs, results, strict=True)
        return [np.asarray(value(output)) for output in self.fgraph.outputs]
