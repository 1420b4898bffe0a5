"""The Numba function that calls a region's kernel: it fills the frame, allocates the results, and raises."""

from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.np import arrayobj
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.link.numba.dispatch.basic import register_funcify_and_cache_key

from ofg.backends.loops.codegen.abi import Frame
from ofg.backends.loops.codegen.tiling import product
from ofg.backends.loops.fusion.region import Region, fuse_regions
from ofg.backends.loops.ir.plan import ErrorCode, Plan, Signature
from ofg.backends.loops.runtime.cache import load_kernel
from ofg.backends.loops.simd.builder import CELL, Code, Int, MutableInt, as_value
from ofg.backends.loops.simd.target import host_target
from ofg.backends.numba import lane_functions  # as a module: importing it first is what imports this one


def fuse_for_this_machine(fgraph: FunctionGraph) -> None:
    fuse_regions(fgraph, host_target().tuning)


def _numba_type(dtype: str) -> Any:
    return numba.from_dtype(np.dtype(dtype))


@register_funcify_and_cache_key(Region)
def _compile_region(op: Region, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], str | None]:
    target = host_target()
    plan = op.plan(target.tuning)
    name = load_kernel(plan, target).name
    by_lane = {signature: lane_functions.lane_function(*signature[:2]) for signature in plan.lane_calls}
    types = [numba.types.Array(_numba_type(result.dtype), len(result.shape), "C") for result in plan.results]
    returned = types[0] if len(types) == 1 else numba.types.Tuple(types)

    @numba.extending.intrinsic
    def ofg_region(typing_context: Any, *arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            call = _Call(context, builder, plan, name)
            call.describe(list(zip(arguments, cgutils.unpack_tuple(builder, values[0]), strict=True)))
            call.provide({signature: function for signature, (function, _) in by_lane.items()})
            results = call.run(types)
            return results[0] if len(results) == 1 else context.make_tuple(builder, returned, results)

        return returned(numba.types.StarArgTuple(arguments)), generate

    keys = [key for _, key in by_lane.values()]
    return ofg_region, None if None in keys else sha256(repr((name, keys)).encode()).hexdigest()


class _Call:
    def __init__(self, context: Any, builder: Any, plan: Plan, name: str) -> None:
        self.context, self.builder, self.name = context, builder, name
        self.code, self.frame = Code(builder), Frame(plan)
        self.address = self.code.stack(self.frame.size * CELL, CELL)

    def describe(self, arguments: Sequence[tuple[Any, ir.Value]]) -> None:
        context, builder, code = self.context, self.builder, self.code
        for cell, (type_, value) in zip(self.frame.arguments, arguments, strict=True):
            if isinstance(type_, numba.types.Array):
                array = context.make_array(type_)(context, builder, value)
                numbers = [*cgutils.unpack_tuple(builder, array.shape), *cgutils.unpack_tuple(builder, array.strides)]
                code.write(self.address, cell, code.address(array.data), *(Int(builder, n) for n in numbers))
            else:  # an index, which PyTensor passes as a plain integer
                slot = code.stack(CELL, CELL)
                code.write(slot, 0, Int(builder, context.cast(builder, value, type_, numba.int64)))
                code.write(self.address, cell, slot)

    def provide(self, functions: Mapping[Signature, Any]) -> None:
        for signature, cell in self.frame.lane_functions.items():
            self.code.write(self.address, cell, self.code.address(self._by_lane(signature, functions[signature])))
            exception = self.context.call_conv._get_excinfo_argument(self.builder.function)
            self.code.write(self.address, Frame.EXCEPTION, self.code.address(exception))

    def _by_lane(self, signature: Signature, scalar_function: Any) -> ir.Function:
        """A function of `slots, slot_size, n` that computes the first slot from the others."""
        context, module = self.context, self.builder.module
        result_type, *given = map(_numba_type, [signature[2], *signature[1]])
        function_type = context.call_conv.get_function_type(numba.int64, [numba.int64] * 3)
        function = ir.Function(module, function_type, module.get_unique_name("by_lane"))
        function.linkage = "internal"
        code = Code(builder := ir.IRBuilder(function.append_basic_block()))
        slots, slot_size, n = (Int(builder, value) for value in context.call_conv.get_arguments(function))
        callee = context.typing_context.resolve_value_type(scalar_function)
        wanted = callee.get_call_type(context.typing_context, tuple(given), {})
        with code.loop(n) as lane:
            target, *sources = (
                builder.gep(code.pointer(slots + slot * slot_size, context.get_data_type(type_)), [lane.value])
                for slot, type_ in enumerate([result_type, *given])
            )
            arguments = [
                context.cast(builder, context.unpack_value(builder, type_, source), type_, new_type)
                for source, type_, new_type in zip(sources, given, wanted.args, strict=True)
            ]
            result = context.get_function(callee, wanted)(builder, arguments)
            context.pack_value(
                builder, result_type, context.cast(builder, result, wanted.return_type, result_type), target
            )
        context.call_conv.return_value(builder, context.get_constant(numba.int64, 0))
        return function

    def run(self, types: Sequence[Any]) -> list[ir.Value]:
        code = self.code
        self._raise_for(code.call_external(self.name, self.address, 0))
        status = MutableInt(code, 0)
        results = [self._allocate(type_, cell, status) for type_, cell in zip(types, self.frame.results, strict=True)]
        with code.when(status.get() == 0, likely=True):
            status.set(code.call_external(self.name, self.address, 1))
        with code.when(status.get() != 0, likely=False):
            for type_, result in zip(types, results, strict=True):
                self.context.nrt.decref(self.builder, type_, result)
        self._raise_for(status.get())
        return results

    def _allocate(self, type_: Any, cell: int, status: MutableInt) -> ir.Value:
        """Numba's `empty` would take longer to compile than most kernels, and leak the earlier results if it failed."""
        context, builder, code, itemsize = self.context, self.builder, self.code, np.dtype(type_.dtype.name).itemsize
        shape = [code.read(self.address, cell + 1 + axis) for axis in range(type_.ndim)]
        n_bytes, *strides = (as_value(product([itemsize, *shape[axis:]])) for axis in range(type_.ndim + 1))
        memory = context.nrt.meminfo_alloc_aligned_unchecked(builder, n_bytes, 64)
        with code.either(code.address(memory) == 0) as (failed, succeeded):
            with failed:
                status.set(ErrorCode.MEMORY.status)
            with succeeded:
                code.write(self.address, cell, code.address(context.nrt.meminfo_data(builder, memory)))
        array = context.make_array(type_)(context, builder)
        data = code.pointer(code.read(self.address, cell), context.get_data_type(type_.dtype))
        arrayobj.populate_array(array, data, [length.value for length in shape], strides, itemsize, memory)
        return array._getvalue()

    def _raise_for(self, status: Int) -> None:
        with self.code.when(status != 0, likely=False):
            for error in ErrorCode:
                with self.code.when(status == error.status):
                    exception, message = error.value
                    self.context.call_conv.return_user_exc(self.builder, exception, (message,))
            self.builder.ret(self.builder.trunc(status.value, ir.IntType(32)))
