"""Write a planned loop in LLVM IR, inside a Numba function."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.scalar as ps
from llvmlite import ir

from ofg.backends.numba import elementary
from ofg.backends.numba.arrays import Arrays, Reader, Strided, element_address, tile_buffer
from ofg.backends.numba.plan import Compute, Literal, Load, LoopPlan, PartialSum, Stage, Total
from ofg.backends.numba.scalar_ops import vector_form
from ofg.backends.numba.sums import RunningSum
from ofg.backends.numba.tiles import INDEX, Tile, counting, each_tile, smaller
from ofg.backends.numba.vectors import Lanes, Vector, numba_type

# The polynomials are long chains of dependent operations, and the processor needs a second, independent
# chain to stay busy. More than two only spill registers.
_REGISTERS_PER_VECTOR = 2


def _target_lanes(context: Any, builder: Any, plan: LoopPlan) -> Lanes:
    triple, _, features = context.codegen().magic_tuple()
    features = features.split(",")
    register_bytes = 64 if "+avx512f" in features else 32 if "+avx" in features else 16
    floats = [np.dtype(step.dtype).itemsize for step in plan.at(Stage.LOOP).values() if "float" in step.dtype]
    width = _REGISTERS_PER_VECTOR * register_bytes // max(floats, default=8)
    return Lanes(builder, width, has_fma="+fma" in features or triple.startswith(("aarch64", "arm64")))


class LoopEmitter:
    """`arguments` are Numba's array structures, and `lane_functions` holds a jitted scalar function for
    each step that has no vector form."""

    def __init__(
        self,
        context: Any,
        builder: Any,
        plan: LoopPlan,
        arguments: Sequence[Any],
        lane_functions: Mapping[int, Any],
    ) -> None:
        self.context, self.builder, self.plan = context, builder, plan
        self.arguments, self.lane_functions = arguments, lane_functions
        self.wide = _target_lanes(context, builder, plan)
        self.single = replace(self.wide, width=1)
        self.loads, self.totals, self.partial_sums = (
            plan.actions(Load, Stage.LOOP),
            plan.actions(Total, Stage.AFTER),
            plan.actions(PartialSum, Stage.AFTER),
        )
        self.power_bases = {
            compute.operands[0]
            for position, compute in plan.actions(Compute, Stage.LOOP).items()
            if type(compute.op) is ps.Pow and plan.steps[position].dtype == "float64"
        }
        self.uniform: dict[int, Vector] = {}
        self.sums = {i: RunningSum(self.wide, total.accumulator) for i, total in self.totals.items()}

    def emit(self) -> list[ir.Value]:
        """Emit the loop, and return its results."""
        builder, steps, results = self.builder, self.plan.steps, self.plan.results
        arrays = Arrays(self.context, self.wide, self.plan.rank, list(self.loads.values()), self.arguments)
        self._run_uniform(Stage.BEFORE)

        made, targets = [], []
        for result in results:
            if result.step in self.partial_sums:
                made.append(arrays.zeros(result, self.partial_sums[result.step].accumulator))
            else:
                made.append(arrays.empty(result, steps[result.step].dtype))
            targets.append((result.step, Strided.of(builder, made[-1], result.axes)))
        self._run_loop(arrays.extents, targets)

        self._run_uniform(Stage.AFTER)
        for position, result in enumerate(results):
            if result.step in self.uniform:
                self.uniform[result.step].store(made[position].data)
            elif result.step in self.partial_sums:
                dtypes = self.partial_sums[result.step].accumulator, steps[result.step].dtype
                made[position] = arrays.converted(made[position], result, *dtypes)
        return [array._getvalue() for array in made]

    def _run_loop(self, extents: Sequence[ir.Value], targets: Sequence[tuple[int, Strided]]) -> None:
        builder, wide, steps = self.builder, self.wide, self.plan.steps
        broadcast = {i: wide.splat(value.lane(0), value.dtype) for i, value in self.uniform.items()}
        readers = {
            i: Reader(wide, Strided.of(builder, self.arguments[load.argument], load.axes), np.dtype(steps[i].dtype))
            for i, load in self.loads.items()
        }
        # The terms of a partial sum are gathered in a buffer, and added into place after each tile.
        buffers = {i: tile_buffer(wide, np.dtype(partial.accumulator)) for i, partial in self.partial_sums.items()}

        with each_tile(builder, extents, wide.width) as tile:
            sources = {i: reader.address(tile) for i, reader in readers.items()}
            stores = [(i, steps[i].dtype, array.corner(tile)) for i, array in targets if steps[i].stage is Stage.LOOP]
            stores += [(partial.operand, partial.accumulator, buffers[i]) for i, partial in self.partial_sums.items()]
            self._run_tile(tile, dict(broadcast), sources, stores)
            for running in self.sums.values():
                running.end_tile()
            for i, array in targets:
                if i in buffers:
                    dtype = np.dtype(self.partial_sums[i].accumulator)
                    tile.accumulate(array.corner(tile), array.strides, buffers[i], dtype)

    def _run_tile(
        self,
        tile: Tile,
        values: dict[int, Vector],
        sources: Mapping[int, ir.Value],
        stores: Sequence[tuple[int, str, ir.Value]],
    ) -> None:
        builder, wide, intp = self.builder, self.wide, np.dtype(np.intp)
        with counting(builder, tile.size, wide.width) as index:
            remaining = builder.sub(tile.size, index)
            n_valid = smaller(builder, remaining, INDEX(wide.width))
            for i, step in self.plan.at(Stage.LOOP).items():
                if i in sources:
                    values[i] = wide.load(element_address(builder, sources[i], index, step.dtype), np.dtype(step.dtype))
                else:
                    values[i] = self._compute(i, values, wide, n_valid)
            for i, dtype, address in stores:
                values[i].astype(dtype).store(element_address(builder, address, index, dtype))

            for i, running in self.sums.items():
                running.offer(values[self.totals[i].operand])
            with builder.if_then(builder.icmp_signed("<", remaining, INDEX(wide.width)), likely=False):
                padding = wide.constant(range(wide.width), intp) >= wide.splat(remaining, intp)
                for running in self.sums.values():
                    running.discard(padding)
            for running in self.sums.values():
                running.add_offered()

    def _run_uniform(self, stage: Stage) -> None:
        for position, step in self.plan.at(stage).items():
            dtype = np.dtype(step.dtype)
            match step.action:
                case Literal(data):
                    self.uniform[position] = self.single.constant(np.frombuffer(data, dtype), dtype)
                case Load(argument):
                    self.uniform[position] = self.single.load(self.arguments[argument].data, dtype)
                case Total():
                    self.uniform[position] = self.sums[position].result(self.single).astype(dtype)
                case Compute():
                    self.uniform[position] = self._compute(position, self.uniform, self.single, INDEX(1))

    def _compute(self, position: int, values: Mapping[int, Vector], lanes: Lanes, n_valid: ir.Value) -> Vector:
        step = self.plan.steps[position]
        assert isinstance(step.action, Compute)
        op, operands = step.action.op, [values[operand] for operand in step.action.operands]
        if type(op) is ps.Log and step.dtype == "float64" and step.action.operands[0] in self.power_bases:
            return elementary.log_of_base(operands[0].astype(step.dtype))
        if (form := vector_form(op, [operand.dtype.name for operand in operands], step.dtype)) is not None:
            return form(*operands)
        return self._call_by_lane(self.lane_functions[position], operands, np.dtype(step.dtype), lanes, n_valid)

    def _call_by_lane(
        self, function: Any, operands: Sequence[Vector], dtype: np.dtype, lanes: Lanes, n_valid: ir.Value
    ) -> Vector:
        """Call a scalar function on each valid lane, and leave the rest of the loop in vectors."""
        context, builder = self.context, self.builder
        function_type = context.typing_context.resolve_value_type(function)
        argument_types = tuple(numba_type(operand.dtype) for operand in operands)
        signature = function_type.get_call_type(context.typing_context, argument_types, {})
        # Going through memory spares each call the saving and restoring of whole vectors.
        *sources, target = (lanes.scratch(d) for d in (*(operand.dtype for operand in operands), dtype))
        for operand, source in zip(operands, sources, strict=True):
            operand.store(source)
        with counting(builder, n_valid) as lane:
            arguments = [
                context.cast(builder, context.unpack_value(builder, given, builder.gep(source, [lane])), given, wanted)
                for source, given, wanted in zip(sources, argument_types, signature.args, strict=True)
            ]
            result = context.get_function(function_type, signature)(builder, arguments)
            result = context.cast(builder, result, signature.return_type, numba_type(dtype))
            context.pack_value(builder, numba_type(dtype), result, builder.gep(target, [lane]))
        return lanes.load(target, dtype)
