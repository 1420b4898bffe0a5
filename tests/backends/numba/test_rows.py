"""Rows of constant data: runs of indices, rows that are alike, and splits by selection."""

from collections import Counter

import numpy as np
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.gradient import grad

from ofg.backends.loops.ir.row_orders import in_runs, n_runs, row_classes
from tests.backends.numba import random_rows
from tests.support import PLAIN, compile_enabled, compile_graph, loops_of, plan_for_host

N, N_GROUPS = 3000, 20
rng = np.random.default_rng(0)
GROUP, X, Y = rng.integers(N_GROUPS, size=N), rng.normal(size=N), rng.normal(size=N)
effects, scale = pt.vector(shape=(N_GROUPS,)), pt.dscalar()
POINT = rng.normal(size=N_GROUPS), 1.3


def checked(outputs, point=POINT):
    """The plan of their one region, whose results are those of the graph as it was written."""
    function = compile_enabled([effects, scale], outputs, "NUMBA")
    with np.errstate(all="ignore"):
        expected = compile_graph([effects, scale], outputs, PLAIN)(*point)
    for got, wanted in zip(function(*point), expected, strict=True):
        assert_allclose(got, wanted, rtol=1e-11, atol=1e-11)
    (region,) = loops_of(function)
    return plan_for_host(region)


def with_gradient(total):
    return [total, *grad(total, [effects, scale], disconnected_inputs="ignore")]


def lookups_of(plan):
    return [lookup for nest in plan.nests for operand in nest.operands for lookup in operand.lookups]


def most_rows(plan):
    return max(length for data in plan.constants for length in data.shape)


@given(st.lists(st.integers(1, 700), min_size=1, max_size=40), st.sampled_from([8, 16]))
def test_runs_are_an_order_of_all_rows_with_few_changes(sizes, lanes):
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    order = in_runs(groups, lanes)
    assert_array_equal(np.sort(order), np.arange(len(groups)))
    assert n_runs([groups[order]], lanes) <= 20 + len(sizes) + len(groups) / lanes / 20


@given(st.lists(st.tuples(*[st.sampled_from([0.0, -0.0, 1.0, np.nan, np.inf])] * 2), min_size=1, max_size=30))
def test_rows_are_alike_only_with_the_same_bits(rows):
    matrix = np.array(rows)
    classes, texts = row_classes(matrix.T, len(rows), len(rows)), np.array(list(map(repr, rows)))
    assert_array_equal(classes[:, None] == classes, texts[:, None] == texts)
    assert row_classes(matrix.T, len(rows), len(set(texts)) - 1) is None


@pytest.mark.parametrize(
    "group", [GROUP, np.minimum(rng.zipf(1.5, N), N_GROUPS) - 1, GROUP // 2 * 2], ids=["even", "skewed", "some empty"]
)
def test_groups_become_runs_that_are_checked_once(group):
    mean = effects[group] + effects[::-1][group] * X
    lookups = lookups_of(checked(with_gradient((-0.5 * ((Y - mean) / scale) ** 2 - pt.log(scale)).sum())))
    assert len(lookups) >= 3
    assert all(lookup.has_runs and lookup.is_inside for lookup in lookups)


def test_rows_of_a_table_with_a_prior_are_looked_up_by_columns():
    flat, users = pt.vector(shape=(200,)), rng.integers(40, size=N)
    table = flat.reshape((40, 5))
    total = ((Y - (table[users] * table[GROUP]).sum(1)) ** 2).sum() + (table**2).sum()
    outputs, point = [total, grad(total, flat)], rng.normal(size=200)
    function = compile_enabled([flat], outputs, "NUMBA")
    assert_allclose(function(point)[1], compile_graph([flat], outputs, PLAIN)(point)[1], rtol=1e-10)
    plan = plan_for_host(*loops_of(function))
    assert {len(nest.dims) for nest in plan.nests if any(operand.lookups for operand in nest.operands)} == {1}


def test_a_constant_with_short_rows_is_kept_by_columns():
    units, panel = pt.vector(shape=(300,)), rng.normal(size=(300, 12))
    function = compile_enabled([units], (panel - units[:, None]) ** 2, "NUMBA")
    assert_allclose(function(X[:300]), (panel - X[:300, None]) ** 2)
    assert plan_for_host(*loops_of(function)).constants[0].shape == (12, 300)


def test_an_empty_group_stays_zero_where_the_divisor_is():
    totals = pt.zeros(N_GROUPS)[GROUP // 2].inc((effects[GROUP // 2] ** 2 + X**2) / scale)
    assert all(lookup.has_runs for lookup in lookups_of(checked([totals], (POINT[0], 0.0))))


@pytest.mark.parametrize("bad", [N_GROUPS, -N_GROUPS - 1])
def test_a_constant_index_out_of_range_still_raises(bad):
    total = pt.tanh(effects[np.append(GROUP[1:], bad)] + X).sum()
    with pytest.raises(IndexError, match="out of bounds"):
        compile_enabled([effects], total, "NUMBA")(POINT[0])


def test_rows_that_are_alike_are_computed_once():
    dose, died = rng.integers(20, size=N) / 4, rng.integers(2, size=N)
    logit = effects[GROUP] + scale * dose
    plan = checked([*with_gradient((died * logit - pt.softplus(logit)).sum()), logit.max(), (logit > 0).sum()])
    assert most_rows(plan) == len(set(zip(GROUP, dose, died, strict=True))) < N / 2


def test_counted_rows_keep_an_infinite_total():
    counts = rng.poisson(2, N) * 1.0
    plan = checked([(pt.log(counts * scale) + effects[0]).sum(), pt.exp(np.tile([0.5], N) * counts * scale).mean()])
    assert all(data.size < 20 for data in plan.constants)


@pytest.mark.parametrize(
    "needs_order", [lambda x: x, lambda x: x[5], lambda x: pt.cumsum(x).sum(), lambda x: x @ x[::-1]]
)
def test_rows_stay_in_place_where_something_reads_their_order(needs_order):
    terms = pt.tanh(effects[GROUP] * scale)
    assert not any(lookup.has_runs for lookup in lookups_of(checked([terms.sum(), needs_order(terms)])))


def test_selections_split_the_rows_and_leave_no_lookup():
    rate, status = pt.exp(effects[0] + scale * X), rng.integers(3, size=N)
    first, second = (np.flatnonzero(status == code) for code in (0, 1))
    plan = checked(with_gradient(pt.log1p(rate[first]).sum() - (rate[second] * Y[second]).sum() + rate.mean()))
    assert not lookups_of(plan)
    assert most_rows(plan) == np.bincount(status).max()


@pytest.mark.slow
def test_random_likelihoods():
    assert sum(map(random_rows.check, [14, 17, 18, 19]), Counter()).keys() == {"prepared", "sorted", "counted", "split"}
