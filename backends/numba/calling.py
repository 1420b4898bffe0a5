"""The Numba function that calls a region's kernel: it fills the frame, wraps the results, and raises."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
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
from pytensor.scalar import ScalarType

from ofg.backends.loops.codegen.abi import Frame
from ofg.backends.loops.codegen.memory import c_strides
from ofg.backends.loops.fusion.fixed_data import plan_for_data
from ofg.backends.loops.fusion.region import Region, fuse_regions, region_of
from ofg.backends.loops.ir.errors import FIRST_SITE
from ofg.backends.loops.ir.plan import Plan, Signature
from ofg.backends.loops.planning.planner import may_be_strided
from ofg.backends.loops.runtime.cache import Kernel
from ofg.backends.loops.runtime.variants import SharedData, Variants, last_exception
from ofg.backends.loops.simd.builder import CACHE_LINE, CELL, WORD, Code, Int, Integer, as_value
from ofg.backends.loops.simd.target import Target, host_target
from ofg.backends.numba import lane_functions  # as a module: importing it first is what imports this one
from ofg.backends.numba.profiling import timed
from ofg.backends.numba.results import Result
from ofg.gradients.rewriting.inc_views import IncViews
from ofg.graph.rebuilding import placeholder


class KernelError(Exception):
    """Numba can raise only a class that is fixed when compiling. Calling this one gives the real exception."""

    def __new__(cls) -> Any:
        return last_exception()


def fuse_for_this_machine(fgraph: FunctionGraph) -> None:
    fuse_regions(fgraph, host_target().tuning)


def variants_of(region: Region, target: Target) -> Variants:
    data = SharedData(region.data, partial(plan_for_data, region, target.tuning)) if region.is_prepared else None
    return Variants(partial(region.plan, target.tuning), target, data, region.n_threads)


def _numba_type(dtype: str) -> Any:
    return numba.from_dtype(np.dtype(dtype))


@register_funcify_and_cache_key(IncViews)
def _compile_writes(op: IncViews, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], str | None]:
    """With regions turned off, these writes still take a kernel."""
    inputs = list(map(placeholder, node.inputs))
    region = region_of(inputs, IncViews(op.paths).make_node(*inputs).outputs)
    return _compile_region(region.overwriting(op.destroy_map), node)


@register_funcify_and_cache_key(Region)
def _compile_region(op: Region, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], str | None]:
    target = host_target()
    own = variants_of(op, target)
    plan, (variants, table) = own.plan, own.named()  # a kernel that is shared may call other functions lane by lane
    dispatcher = timed(variants.dispatcher, op.profiled, node) if op.profiled else variants.dispatcher
    by_lane = {signature: lane_functions.lane_function(*signature[:2]) for signature in plan.lane_calls}

    def result_type(position: int, output: Any, arguments: Sequence[Any]) -> Any:
        if position in op.destroy_map:
            return arguments[op.destroy_map[position][0]]
        if isinstance(output.type, ScalarType):
            return _numba_type(output.type.dtype)
        layout = "A" if may_be_strided(output) and output.type.ndim else "C"
        if position in op.returned and output.type.ndim < 2 and layout == "C":
            return Result(_numba_type(output.type.dtype), output.type.ndim)
        return numba.types.Array(_numba_type(output.type.dtype), output.type.ndim, layout)

    @numba.extending.intrinsic
    def ofg_region(typing_context: Any, *arguments: Any) -> Any:
        types = [result_type(position, output, arguments) for position, output in enumerate(op.body.outputs)]
        returned = types[0] if len(types) == 1 else numba.types.Tuple(types)

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            call, given = _Call(context, builder, plan), cgutils.unpack_tuple(builder, values[0])
            call.describe(list(zip(arguments, given, strict=True)))
            call.provide({signature: function for signature, (function, _) in by_lane.items()})
            call.run(dispatcher, table)
            results = [
                call.reused(type_, given[op.destroy_map[i][0]]) if i in op.destroy_map else call.result(i, type_)
                for i, type_ in enumerate(types)
            ]
            return results[0] if len(results) == 1 else context.make_tuple(builder, returned, results)

        return returned(numba.types.StarArgTuple.from_types(arguments)), generate

    ofg_region.variants = variants  # the compiled code needs them for as long as it lives
    keys = [*(key for _, key in by_lane.values()), None if op.profiled else table]
    kinds = [(type(output.type).__name__, output.type.dtype, may_be_strided(output)) for output in op.body.outputs]
    return ofg_region, None if None in keys else sha256(
        repr((keys, kinds, op.destroy_map, op.returned)).encode()
    ).hexdigest()


class _Call:
    def __init__(self, context: Any, builder: Any, plan: Plan) -> None:
        self.context, self.builder, self.plan = context, builder, plan
        self.code, self.frame = Code(builder), Frame(plan)
        self.address = self.code.stack(self.frame.size * CELL, CELL)

    def describe(self, arguments: Sequence[tuple[Any, ir.Value]]) -> None:
        context, builder, code = self.context, self.builder, self.code
        for cell, (dtype, _), (type_, value) in zip(self.frame.arguments, self.plan.arguments, arguments, strict=True):
            if isinstance(type_, numba.types.Array):
                array = context.make_array(type_)(context, builder, value)
                numbers = [*cgutils.unpack_tuple(builder, array.shape), *cgutils.unpack_tuple(builder, array.strides)]
                code.write(self.address, cell, code.address(array.data), *(Int(builder, n) for n in numbers))
            else:  # such as an index, which PyTensor passes as a plain number
                slot, wanted = code.stack(CELL, CELL), _numba_type(dtype)
                pointer = code.pointer(slot, context.get_data_type(wanted))
                context.pack_value(builder, wanted, context.cast(builder, value, type_, wanted), pointer)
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
        # An op that runs in object mode takes `*inputs`.
        packed = wanted.args[0] if isinstance(wanted.args[0], numba.types.BaseTuple) else None
        with code.loop(n) as lane:
            target, *sources = (
                builder.gep(code.pointer(slots + slot * slot_size, context.get_data_type(type_)), [lane.value])
                for slot, type_ in enumerate([result_type, *given])
            )
            arguments = [
                context.cast(builder, context.unpack_value(builder, type_, source), type_, new_type)
                for source, type_, new_type in zip(sources, given, packed or wanted.args, strict=True)
            ]
            arguments = [context.make_tuple(builder, packed, arguments)] if packed else arguments
            result = context.get_function(callee, wanted)(builder, arguments)
            context.pack_value(
                builder, result_type, context.cast(builder, result, wanted.return_type, result_type), target
            )
        context.call_conv.return_value(builder, context.get_constant(numba.int64, 0))
        return function

    def _owner(self, code: Code, cell_address: Integer) -> ir.Value:
        return code.pointer(code.read(cell_address), ir.IntType(8))

    def _release(self, code: Code, cell_address: Integer) -> None:
        self.context.nrt.decref(
            code.builder, numba.types.MemInfoPointer(numba.types.voidptr), self._owner(code, cell_address)
        )

    def _allocator(self) -> ir.Function:
        """Numba's `empty` would take longer to compile than most kernels, and leak the earlier results if it failed."""
        module, nrt = self.builder.module, self.context.nrt
        function = ir.Function(module, ir.FunctionType(WORD, [WORD, WORD]), module.get_unique_name("allocate"))
        function.linkage = "internal"
        code = Code(builder := ir.IRBuilder(function.append_basic_block()))
        owner, n_bytes = (Int(builder, parameter) for parameter in function.args)
        self._release(code, owner)  # from a variant that gave up
        code.write(
            owner, 0, code.address(memory := nrt.meminfo_alloc_aligned_unchecked(builder, n_bytes.value, CACHE_LINE))
        )
        with code.when(code.address(memory) == 0):
            code.ret(0)
        code.ret(code.address(nrt.meminfo_data(builder, memory)))
        return function

    def run(self, dispatcher: Kernel, table: str) -> None:
        code, builder, module = self.code, self.builder, self.builder.module
        code.write(self.address, Frame.ALLOCATE, code.address(self._allocator()))
        for cell in self.frame.results:
            code.write(self.address, cell, 0)
        # Declared as a function, since Numba will not cache code that refers to outside data.
        symbol = cgutils.get_or_insert_function(module, ir.FunctionType(ir.VoidType(), []), table)
        status = code.call_external(dispatcher.name, code.address(symbol), self.address)
        with code.when(status != 0, likely=False):
            for cell in self.frame.results:
                self._release(code, self.address + cell * CELL)
            with code.when(status <= FIRST_SITE):
                self.context.call_conv.return_user_exc(builder, KernelError, ())
            builder.ret(builder.trunc(status.value, ir.IntType(32)))

    def reused(self, type_: Any, argument: ir.Value) -> ir.Value:
        self.context.nrt.incref(self.builder, type_, argument)
        return argument

    def result(self, position: int, type_: Any) -> ir.Value:
        context, builder, code, cell = self.context, self.builder, self.code, self.frame.results[position]
        dtype, owner = getattr(type_, "dtype", type_), self.address + cell * CELL
        data = code.pointer(code.read(self.address, cell + 1), context.get_data_type(dtype))
        if not isinstance(type_, numba.types.Array):
            value = context.unpack_value(builder, dtype, data)
            self._release(code, owner)
            return value
        numbers = [code.read(self.address, cell + 2 + i) for i in range(2 * type_.ndim)]
        shape, itemsize = numbers[: type_.ndim], np.dtype(dtype.name).itemsize
        strides = c_strides(itemsize, shape) if type_.layout == "C" else numbers[type_.ndim :]
        array = context.make_array(type_)(context, builder)
        parts = ([as_value(number) for number in part] for part in (shape, strides))
        arrayobj.populate_array(array, data, *parts, itemsize, self._owner(code, owner))
        return array._getvalue()
