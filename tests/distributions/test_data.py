"""Columns as people have them give the clean data's result, or an error that names the first bad row."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from ofg.distributions import CensoredMixture
from ofg.gradients.likelihoods.family import Status
from tests.distributions.models import REWRITTEN, compile_rows, rows

DAYS = np.array([1, 2, 3], "timedelta64[D]")
COUNTS = pm.Poisson.dist([1.0, 4.0])


def lifetimes(**arguments):
    """An event at t has the log probability -log(4) - t / 4, and a survivor -t / 4."""
    return CensoredMixture("y", [1.0], [pm.Exponential.dist(0.25)], **arguments)


def expected(times, event):
    return -np.array(times, float) / 4 - np.log(4) * np.array(event)


def counts(**arguments):
    return CensoredMixture("y", [1.0], [pm.Poisson.dist(3.0)], **arguments)


CONTAINERS = {
    "tuple": tuple,
    "uint8": np.uint8,
    "float32": np.float32,
    "masked": np.ma.array,
    "xarray": xr.DataArray,
    **{kind: lambda v, kind=kind: pd.Series(v, dtype=kind) for kind in ["Int64", "Float32", "category", object]},
    "pm.Data": lambda v: pm.Data(f"data{len(pm.modelcontext(None).named_vars)}", v),
}


@pytest.mark.parametrize("column", CONTAINERS.values(), ids=map(str, CONTAINERS))
def test_any_container_holds_times_events_and_limits(column):
    got = rows(lambda: lifetimes(observed=column([1, 200, 7]), event=column([1, 0, 1]), upper=column([9, 200, 9])))
    assert_allclose(got, expected([1, 200, 7], [1, 0, 1]))


@pytest.mark.parametrize(
    "arguments",
    [
        {"event": [True, False]},
        {"event": pd.Series([True, False], dtype="boolean")},
        {"event": ~pt.constant([False, True])},
        {"censoring": ["none", "right"], "observed": [Decimal(1), Decimal(3)]},
        {"censoring": [Status.NONE, Status.RIGHT]},
    ],
)
def test_events_and_named_statuses_are_not_ambiguous(arguments):
    assert_allclose(rows(lambda: lifetimes(**{"observed": [1.0, 3.0]} | arguments)), expected([1, 3], [1, 0]))


NAMES = ["None", "LEFT", " right", "interval"]


@pytest.mark.parametrize(
    "column",
    [np.array(NAMES), pd.Series(NAMES, dtype="category"), pd.Series([0, -1, 1, 2], dtype="Int64"), [0.0, -1, 1, 2]],
)
def test_statuses_come_in_any_spelling(column):
    dist = CensoredMixture.dist(
        [1.0], pm.Normal.dist(), censoring=column, interval_end=pd.Series([None, None, None, 1.0])
    )
    assert_array_equal(dist.owner.inputs[3].data, [0, -1, 1, 2])


BAD_DATA = [
    ({"upper": 1.5}, "Row 1 has the value 2.0, above its upper limit 1.5"),
    ({"lower": [0, 0, 4]}, "Row 2 has the value 3.0, below its lower limit 4.0"),
    ({"lower": [0, 9, 0], "upper": 5}, "Row 1 has a lower limit of 9.0, not below"),
    ({"upper": [5, np.nan, 5]}, "Row 1 has no upper limit"),
    ({"upper": [5, 5]}, r"upper has shape \(2,\) and observed has shape \(3,\), so row 2"),
    ({"censoring": ["none", "rihgt", 3]}, "Row 1 has the unknown status 'rihgt'"),
    ({"censoring": [0, 0, None]}, "Row 2 has the unknown status None"),
    ({"censoring": pd.Series([True, False, True])}, "True may mean an event, or a censored row"),
    ({"censoring": [1, 0, 1]}, "only 0s and 1s.*event="),
    ({"censoring": pd.Series([0.0, 0, 0], dtype="category")}, "only 0s and 1s.*event="),
    ({"censoring": pt.constant([1, 0, 1])}, "only 0s and 1s.*event="),
    ({"censoring": np.ma.array([0, -1, 1], mask=[0, 0, 1])}, "Row 2 has the unknown status None"),
    ({"censoring": "right", "event": [1, 0, 1]}, "censoring or event, not both"),
    ({"event": [1, 2, 2]}, "Row 1 has the event 2"),
    ({"event": pt.constant([1, 0, 0.5])}, "Row 2 has the event 0.5"),
    ({"event": pd.Series([True, None, False], dtype="boolean")}, "Row 1 has the event None"),
    ({"event": np.ma.array([1, 0, 1], mask=[0, 0, 1])}, "Row 2 has the event None"),
    ({"event": ["dead", "alive", "dead"]}, "Row 0 has the event 'dead'"),
    ({"event": [1, 0]}, r"event has shape \(2,\) and observed has shape \(3,\)"),
    ({"observed": pd.Series([1, 2, None], dtype="Int64")}, "Row 2 of observed is missing"),
    ({"observed": np.ma.array([1, 2, 3], mask=[0, 1, 0])}, "Row 1 of observed is missing"),
    ({"observed": [1, None, 3]}, "Row 1 of observed is missing"),
    ({"observed": pd.Series(["1.0", "<0.5", "3"])}, "Row 1 of observed is '<0.5', which is not a number"),
    ({"observed": DAYS}, "Row 0 of observed is 1 days, a date or timedelta"),
    ({"observed": DAYS.astype("timedelta64[ns]")}, "Row 0 of observed .* no unit"),
    ({"observed": [1, DAYS[1].item(), 3]}, "Row 1 of observed .* no unit"),
    ({"observed": pd.Series(pd.date_range("2020-01-01", periods=3, tz="UTC"))}, "Row 0 of observed .* no unit"),
    ({"upper": pd.Timedelta(days=9)}, "of upper .* no unit"),
    ({"lower": np.timedelta64(0, "ns")}, "of lower .* no unit"),
    ({"censoring": "interval", "interval_end": pd.Series(2 * DAYS)}, "Row 0 of interval_end .* no unit"),
    ({"upper": np.ma.array([9, 9, 9], mask=[0, 1, 0])}, "Row 1 has no upper limit"),
    ({"observed": np.ones((3, 1)), "w": np.full((3, 2), 0.5)}, r"rows of w have shape \(3,\)"),
    ({"comp_dists": [pm.Normal.dist([0.0, 1.0])]}, r"a weight for each component \(1 in the list\)"),
    ({"w": [1.0]}, r"a weight for each component \(2 on comp_dists' last axis\)"),
    ({"comp_dists": COUNTS, "observed": [1, 2.5, 3]}, "Row 1 has the value 2.5, which is not censored"),
    ({"comp_dists": COUNTS, "censoring": "interval", "interval_end": [2, 2.9, 4]}, "Row 1 is a reversed or empty"),
    ({"censoring": [0, 2, 0]}, "Row 1 is an interval, but no interval_end"),
    ({"censoring": [0, 2, 2], "interval_end": [0, 3, 2.5]}, "Row 2 is a reversed or empty interval"),
    ({"censoring": [0, 2, 0], "interval_end": [9, np.nan, 9]}, "Row 1 is an interval, but its interval_end is missing"),
    ({"interval_end": [4, 4, 4], "event": [1, 0, 1]}, "interval_end needs censoring in place of event"),
    ({"interval_end": [4, 1, 4]}, "Row 1 is a reversed or empty interval, from 2.0 to 1.0"),
    ({"interval_end": [4, None, 4], "observed": [1, None, 3]}, "Row 1 has neither bound"),
    ({"interval_end": [4, 4, np.inf], "observed": [1, 2, -np.inf]}, "Row 2 has neither bound"),
    ({"interval_end": [4, 4, 9], "observed": [1, 2, None], "upper": 5}, "Row 2 has the value 9.0, above its upper"),
    ({"truncation": ([0, 2, 0], None)}, "Row 1 has the value 2.0, outside its truncation, which needs 2.0 < X <= inf"),
    ({"truncation": (None, 2.5)}, "Row 2 has the value 3.0, outside its truncation"),
    ({"truncation": (1.5, None), "event": [0, 0, 1]}, "Row 0 has the value 1.0, outside its truncation"),
    ({"truncation": (0, 3), "event": [0, 1, 0]}, "Row 2 has the value 3.0, outside its truncation"),
    ({"truncation": (1.5, None), "interval_end": [1.5, 3, 4]}, "Row 0 has the value 1.0, outside its truncation"),
    ({"truncation": ([0, 9, 0], 5)}, "Row 1 has a truncation from 9.0 to 5.0, which is reversed"),
    ({"truncation": ([0, None, 0], None)}, r"Row 1 has no truncation\[0\], but a missing value"),
    ({"truncation": ([0, 0], None)}, r"truncation\[0\] has shape \(2,\) and observed has shape \(3,\)"),
    ({"truncation": np.zeros(3)}, "truncation must be a pair"),
    ({"truncation": [0.1, 0.2], "observed": [1.0, 2.0]}, "Row 0 has the value 1.0, outside its truncation"),
    ({"counts": [1, -2, -1]}, "Row 1 of counts is -2.0"),
    ({"counts": pd.Series([1, 2, None], dtype="Int64")}, "Row 2 of counts is nan"),
    ({"counts": [1, 2]}, r"counts has shape \(2,\)"),
    ({"observed": [1, np.nan, 3]}, "Row 1 of observed is missing"),
    ({"w": [0.2, 0.3, 0.5]}, r"a weight for each component \(2 on comp_dists' last axis\)"),
    ({"w": [0.5, 0.6]}, "must sum to 1"),
    ({"w": np.full((4, 2), 0.5)}, r"rows of w have shape \(4,\), and those of observed have shape \(3,\)"),
    ({"comp_dists": [pm.Normal.dist(), pm.Normal.dist([0, 1])]}, r"rows of component 1 have shape \(2,\)"),
    ({"comp_dists": [pm.Normal.dist(), pm.Poisson.dist(1)]}, "all discrete or all continuous"),
    ({"comp_dists": [pm.Normal.dist(), 1.0]}, "must be a distribution"),
]


@pytest.mark.parametrize(("change", "message"), BAD_DATA)
def test_impossible_data_names_its_first_row(change, message):
    arguments = {"w": [0.5, 0.5], "comp_dists": pm.Normal.dist([0.0, 1.0]), "observed": [1.0, 2.0, 3.0]} | change
    with pm.Model(), pytest.raises((ValueError, TypeError), match=message):
        CensoredMixture("y", **arguments)


def test_set_data_changes_rows_and_statuses_and_is_checked():
    with pm.Model() as model:
        y, codes = pm.Data("rows", [0.0, 1.0]), pm.Data("codes", np.array([0, -1]))
        CensoredMixture("y", [0.5, 0.5], pm.Normal.dist([0.0, 0.0]), censoring=codes, upper=5.0, observed=y)
        logp = model.compile_logp(mode=REWRITTEN)
        pm.set_data({"rows": [0.0, 1.0, 2.0], "codes": np.array([1, -1, 0])})
        assert_allclose(logp({}), np.log(0.5) + stats.norm.logcdf(1) + stats.norm.logpdf(2))
        pm.set_data({"rows": [0.0, 6.0, 2.0]})
        assert logp({}) == -np.inf
        with pytest.raises(ValueError, match=r"Row 1 has the value 6\.0"):
            model.logp()


def test_events_in_data_follow_set_data_and_are_checked():
    with pm.Model() as model:
        lifetimes(event=pm.Data("event", [1, 0]), observed=pm.Data("times", [1.0, 3.0]))
        function = compile_rows(model)
        pm.set_data({"event": [0, 0, 1], "times": [2.0, 4.0, 6.0]})
        assert_allclose(function(), expected([2, 4, 6], [0, 0, 1]))
        pm.set_data({"event": [0, 2, 1]})
        assert_array_equal(np.isfinite(function()), [True, False, True])
        with pytest.raises(ValueError, match="Row 1 has the event 2"):
            model.logp()


def test_codes_in_data_are_ambiguous_only_when_the_variable_is_made():
    with pm.Model() as model:
        codes = pm.Data("codes", [1.0, 0.0])
        with pytest.raises(ValueError, match="event="):
            lifetimes(censoring=codes, observed=[1.0, 3.0])
        pm.set_data({"codes": [1.0, -1.0]})
        lifetimes(censoring=codes, observed=[1.0, 3.0])
        pm.set_data({"codes": [1.0, 0.0]})
        function = compile_rows(model)
        assert_allclose(function(), expected([1, 3], [0, 1]))
        pm.set_data({"codes": [1.0, 0.5]})
        assert_allclose(function(), [-0.25, -np.inf])


def test_every_row_of_a_minibatch_is_checked():
    times, event = pm.Minibatch(np.arange(1.0, 5), np.array([1, 0, 1, 2]), batch_size=2)
    with pm.Model():
        with pytest.raises(ValueError, match="Row 3 has the event 2"):
            lifetimes(event=event, observed=times, total_size=4)
        with pytest.raises(ValueError, match="only 0s and 1s"):
            lifetimes(censoring=event % 2, observed=times, total_size=4)
        with pytest.raises(ValueError, match=r"separate calls of pm\.Minibatch"):
            lifetimes(event=pm.Minibatch(np.ones(4), batch_size=2), observed=times, total_size=4)
        assert np.isfinite(
            pm.logp(lifetimes(event=event % 2, observed=times, total_size=4), times).eval(mode=REWRITTEN)
        ).all()


def test_data_from_observe_is_checked():
    with pm.Model() as model:
        lifetimes(upper=5.0, shape=2)
    assert_allclose(compile_rows(pm.observe(model, {"y": [1.0, 5.0]}))(), expected([1, 5], [1, 0]))
    with pytest.raises(ValueError, match=r"Row 1 has the value 6\.0"):
        pm.observe(model, {"y": [1.0, 6.0]}).logp()


def test_the_model_keeps_its_own_copy_of_each_column():
    times, limits = np.array([1.0, 3.0]), np.array([2.0, 3.0])
    with pm.Model() as model:
        lifetimes(upper=limits, observed=times)
    assert_array_equal([times, limits], [[1, 3], [2, 3]])
    times[:], limits[:] = 7, 8
    assert_allclose(compile_rows(model)(), expected([1, 3], [1, 0]))


@pytest.mark.parametrize(
    ("value", "limit", "event"),
    [
        (120.0, 120 + 1e-6, 1),
        (1.7e9, 1.7e9 + 30, 1),
        (0.7, 0.7 + 1e-9, 1),
        (float(np.float32(0.7)), 0.7, 0),
        (0.1, np.float32(0.1), 0),
        (np.float32(1234567.3), 1234567.3, 0),
    ],
)
def test_a_row_is_at_its_limit_only_if_float32_alone_parts_them(value, limit, event):
    got = rows(lambda: lifetimes(observed=np.array([value]), upper=limit))
    assert_allclose(got + value / 4, -np.log(4) * event, atol=0.1)


def test_a_float32_reading_in_data_is_at_its_limit():
    got = rows(lambda: lifetimes(observed=pm.Data("times", np.float32([0.1, 0.7])), upper=[0.1, 0.7]))
    assert_allclose(got, expected([0.1, 0.7], [0, 0]))


@pytest.mark.parametrize("column", [np.array, lambda values: pm.Data("values", values)])
def test_a_count_may_be_censored_at_a_fraction(column):
    law, statuses = stats.poisson(3), ["right", "left", "interval", "none"]
    got = rows(lambda: counts(censoring=statuses, interval_end=4.5, observed=column([2.5, -0.5, 0.5, 2])))
    assert_allclose(got, [law.logsf(2), -np.inf, np.log(law.cdf(4) - law.cdf(0)), law.logpmf(2)])


def test_fractional_limits_of_counts_hold_for_rows_and_for_draws():
    law = stats.poisson(3)
    with pm.Model() as model:
        rv = counts(lower=1.5, upper=3.5, observed=[1.5, 2, 3, 3.5])
    assert_allclose(compile_rows(model)(), [law.logcdf(1), *law.logpmf([2, 3]), law.logsf(3)])
    assert_array_equal(np.unique(pm.draw(rv, 30, random_seed=0, mode=REWRITTEN)), [1.5, 2, 3, 3.5])


def test_whole_counts_stay_integers_and_a_limit_may_become_a_fraction():
    with pm.Model() as model:
        rv = counts(upper=pm.Data("limit", 3.0), observed=[2, 3])
        pm.set_data({"limit": 2.5})
    draws = pm.draw(rv, 30, random_seed=0, mode=REWRITTEN)
    assert (draws.dtype, draws.max()) == (np.int64, 3)
    assert_allclose(compile_rows(model)(), [stats.poisson(3).logpmf(2), stats.poisson(3).logsf(2)])


def test_a_compiled_function_gives_a_fractional_count_no_mass():
    with pm.Model() as model:
        counts(event=[1, 0], observed=pm.Data("values", [2.0, 2.0]))
        function = compile_rows(model)
        pm.set_data({"values": [2.5, 2.5]})
    assert_allclose(function(), [-np.inf, stats.poisson(3).logsf(2)])


@pytest.mark.parametrize("name", ["scales", "limits", "event"])
@pytest.mark.parametrize("length", [1, 4])
def test_a_compiled_function_refuses_a_column_of_another_length(name, length):
    with pm.Model() as model:
        columns = {"scales": np.ones(3), "limits": np.full(3, 9.0), "event": np.array([1.0, 0, 1])}
        columns[name] = pm.Data(name, columns[name])
        life = pm.Weibull.dist(1.5, columns["scales"])
        CensoredMixture("y", [1.0], [life], event=columns["event"], upper=columns["limits"], observed=[1.0, 1, 1])
        function = model.compile_logp(mode=REWRITTEN)
        pm.set_data({name: np.ones(length)})
    with pytest.raises((AssertionError, ValueError), match=r"(?i)shape|broadcast"):
        function({})
