"""Plans, which are checked as data and as text. Nothing here is compiled."""

from dataclasses import replace
from textwrap import dedent

import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import Shape_i

from ofg.backends.loops.ir import errors
from ofg.backends.loops.ir.plan import Check, Compute, Storage
from ofg.backends.loops.ir.printer import format_plan
from ofg.backends.loops.ir.tuning import TUNINGS
from tests.backends.loops.support import TUNING, plan_of, plans_of

x, y, M, at, a = pt.dvector(), pt.dvector(), pt.dmatrix(), pt.lvector(), pt.dscalar()


def ranks(plan):
    return [[len(nest.dims) for nest in loop.nests] for loop in plan.tile_loops]


def arrays_in(plan, storage):
    return [buffer for buffer in plan.buffers if buffer.storage is storage and buffer.shape]


def count(plan, kind):
    actions = [step.action for nest in plan.nests for step in nest.steps]
    return sum(isinstance(action, Compute) and type(action.op) is kind for action in actions)


def normalized(values, axis):
    return values / values.sum(axis, keepdims=True)


def test_a_row_s_sum_is_used_again_within_its_tile():
    assert format_plan(plan_of([M], [normalized(pt.exp(M), 1)])) == dedent("""\
        t0: tile float64[d0, d1]
        t1: tile float64[d0], from the identity of add
        r0: result float64[a0.shape[0], a0.shape[1]]
        for each tile of d0:
          for d0 < a0.shape[0], d1 < a0.shape[1]:
            v0 = a0[d0, d1]
            v1 = Exp(v0)
            t1[d0] += v1
            t0[d0, d1] = v1
          for d0 < a0.shape[0], d1 < a0.shape[1]:
            v0 = t0[d0, d1]
            v1 = t1[d0]
            v2 = TrueDiv(v0, v1)
            r0[d0, d1] = v2""")


def test_a_hundred_strided_elements_are_unrolled_only_in_a_sequential_loop():
    table = pt.matrix(shape=(100, 5))

    def columns(scale):
        return pt.add(*(table[:, i] * scale for i in range(5))).sum()

    assert "unrolled" not in format_plan(plan_of([table, a], [columns(a)]))
    steps = pytensor.scan(columns, None, [a], n_steps=3, return_updates=False)
    assert "unrolled for d" in format_plan(plan_of([table, a], [steps]))


def test_a_gather_and_a_strided_write():
    assert format_plan(plan_of([x, at], [pt.concatenate([x[at], x[::-1] * 2.5])])) == dedent("""\
        n2 = a0.shape[0] - 1
        n3 = a1.shape[0] + a0.shape[0]
        r0: result float64[n3]
        for each tile of d1:
          for d1 < a1.shape[0]:
            v0 = a0[a1[d1]]
            v1 = Identity(v0)
            r0[d1] = v1
        for each tile of d0:
          for d0 < a0.shape[0]:
            v0 = a0[n2 + -1 * d0]
            v1 = 2.5
            v2 = Mul(v0, v1)
            r0[a1.shape[0] + d0] = v2""")


def test_outputs_of_one_op_and_a_length_as_a_value_are_printed():
    u = ps.float64()
    both = Elemwise(ps.Composite([u], [ps.exp(u), ps.sin(u)]))(x)
    text = format_plan(plan_of([x], [both[1] * pt.shape_padleft(Shape_i(0)(x))]))
    assert "v1 = Composite(v0)\n    v2 = v1[1]\n    v3 = (a0.shape[0])\n" in text


def test_a_total_that_is_used_again_takes_a_second_loop_and_a_whole_temporary():
    plan = plan_of([x], [normalized(pt.exp(x), 0)])
    assert ranks(plan) == [[1], [1]]
    assert (len(arrays_in(plan, Storage.TEMPORARY)), count(plan, ps.Exp)) == (1, 1)


@pytest.mark.parametrize(("limit", "n_products", "n_temporaries"), [(3, 2, 0), (0, 1, 1)])
def test_a_cheap_value_is_computed_again_instead_of_being_stored(limit, n_products, n_temporaries):
    plan = plan_of([x, y], [normalized(x * y, 0)], replace(TUNING, max_recomputed_ops=limit))
    assert (count(plan, ps.Mul), len(arrays_in(plan, Storage.TEMPORARY))) == (n_products, n_temporaries)


def test_scalar_work_stays_outside_the_loop():
    plan = plan_of([x, a], [pt.log((pt.exp(a) * x).sum())])
    assert [len(nest.dims) for nest in plan.nests] == [0, 1, 0]
    assert [type(s.action.op) for s in plan.nests[1].steps if isinstance(s.action, Compute)] == [ps.Mul]


def test_lengths_are_required_to_match_only_where_arrays_meet():
    apart, together = (plan_of([x, y], outputs) for outputs in ([pt.exp(x), pt.exp(y)], [x * y, x + y]))
    assert (apart.every(Check), ranks(apart)) == ([], [[1], [1]])
    assert ([together.sites[check.site].error for check in together.every(Check)], ranks(together)) == (
        [errors.LENGTHS],
        [[1]],
    )


def test_an_array_that_meets_its_own_transpose_is_stored_whole():
    (temporary,) = arrays_in(plan_of([M], [(value := pt.exp(M)) * value.T]), Storage.TEMPORARY)
    assert len(temporary.shape) == 2


def test_each_op_without_a_vector_form_is_listed_once():
    plan = plan_of([x, y], [pt.arctan(x) + pt.arctan(y) + pt.exp(x)])
    assert plan.lane_calls == ((ps.arctan, ("float64",), "float64"),)


def test_a_node_that_no_region_holds_cuts_the_graph():
    assert len(plans_of([pt.tanh(pt.sort(pt.exp(x)))])) == 2


@pytest.mark.parametrize(("max_columns", "rank"), [(4, 1), (3, 2)])
def test_the_tuning_decides_what_is_unrolled(max_columns, rank):
    tall = pt.matrix(shape=(None, 4))
    (plan,) = plans_of([pt.log(pt.exp(tall).sum(1))], replace(TUNING, max_columns=max_columns))
    assert max(len(nest.dims) for nest in plan.nests) == rank


@pytest.mark.parametrize("register_bytes", TUNINGS)
def test_each_tuning_keeps_its_constraints(register_bytes):
    tuning = TUNINGS[register_bytes]
    registers = [tuning.registers, tuning.flat_registers, tuning.short_body_registers, tuning.many_totals_registers]
    assert all(n.bit_count() == 1 for n in [*registers, tuning.long_axis, tuning.pack_unroll])
    assert max(registers) * register_bytes <= 256
    assert tuning.max_segment % 64 == tuning.max_flat_segment % 64 == 0
    assert tuning.min_rows > tuning.max_columns
