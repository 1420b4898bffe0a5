"""Truncated draws, as a function of their uniform numbers."""

import mpmath as mp
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.printing import Print
from scipy import stats

from ofg.gradients.likelihoods import families
from ofg.gradients.likelihoods.inverses import INVERSES
from ofg.gradients.likelihoods.quantiles import truncated_draws
from ofg.gradients.likelihoods.restricted import Truncated
from ofg.gradients.likelihoods.searches import bisection, interpolation
from tests.gradients.exact_families import FAMILIES
from tests.support import PLAIN, REWRITTEN, compile_graph


def drawer(family, n_parameters):
    inputs = [pt.dvector() for _ in range(n_parameters + 3)]
    draws = truncated_draws(Truncated(family), *inputs)
    assert ("search" in pytensor.dprint(draws, file="str")) == (family not in INVERSES)
    function = compile_graph(inputs, draws, REWRITTEN)
    return lambda *given: function(*np.broadcast_arrays(*map(np.atleast_1d, given)))


def exact_tails(case, x, parameters):
    if np.isinf(x) or x <= case.low:
        return (1, 0) if x > 0 else (0, 1)
    return case.exact(*map(mp.mpf, (x, *parameters)))[1:]


@pytest.mark.parametrize("name", [name for name, case in FAMILIES.items() if case.family in INVERSES])
@mp.workdps(50)
def test_a_draw_has_its_share_of_the_window_below_it_in_every_tail(name):
    case, rng = FAMILIES[name], np.random.default_rng(0)
    draw = drawer(case.family, len(case.draw(rng)) - 1)
    for _ in range(20):
        (point, *parameters), share = case.draw(rng), rng.random()
        for low, high in (point, np.inf), (-np.inf, point), (point, point + abs(point)):
            (x,) = draw(share, *parameters, low, high)
            # The exact quantile is within rounding of the draw.
            slack = 1e-11 * (abs(x) + (case.low < 0))
            tails = [exact_tails(case, y, parameters) for y in (low, x - slack, x + slack, high)]
            start, before, after, end = (tail[0] if tails[0][0] < 0.5 else -tail[1] for tail in tails)
            assert before <= start + share * (end - start) <= after, (x, low, high, parameters)


def test_a_window_too_narrow_for_the_tails_is_filled_evenly():
    assert_allclose(drawer(families.NORMAL, 2)([0.25, 0.5], 0.0, 1.0, 1e-20, 3e-20), [1.5e-20, 2e-20])


def test_a_uniform_of_zero_gives_the_lower_bound():
    assert_allclose(drawer(families.LOG_NORMAL, 2)(0.0, 0.0, 1.0, [-np.inf, 2.0], np.inf), [0, 2])


def test_a_search_finds_small_and_large_counts():
    shares, means, lows = np.array([0.3, 0.9, 0.5]), np.array([0.5, 3.0, 1e4]), np.array([0, 4, 1e4])
    wanted = stats.poisson.ppf(1 - (1 - shares) * stats.poisson.sf(lows - 1, means), means)
    assert drawer(families.POISSON, 1)(shares, means, lows, np.inf).tolist() == wanted.tolist()


def test_a_search_finds_a_draw_that_has_no_closed_form():
    shares, shapes = np.array([0.3, 1e-7, 1 - 1e-7, 0.5, 0.6]), np.array([2.0, 3.0, 0.5, 1e3, 0.01])
    lows, highs = np.array([1, 0, 300, -np.inf, 0]), np.array([4, np.inf, np.inf, np.inf, 1])
    draws = drawer(families.GAMMA, 2)(shares, shapes, 1.0, lows, highs)
    start, reached, end = (stats.gamma.sf(x, shapes) for x in (lows, draws, highs))
    assert_allclose((start - reached) / (start - end), shares, rtol=1e-5)
    assert_allclose((reached - end) / (start - end), 1 - shares, rtol=1e-5)


def test_a_smooth_cdf_is_inverted_in_few_steps():
    shares, seen = np.random.default_rng(0).random(1000), []
    counted = Print(global_fn=lambda op, x: seen.append(x))
    draws = interpolation(lambda x: -pt.expm1(-counted(x) / 30), pt.as_tensor(shares), 0.0, np.inf).eval(mode=PLAIN)
    assert_allclose(draws, -30 * np.log1p(-shares), rtol=1e-6)
    assert len(seen) <= 16


@pytest.mark.parametrize("mode", [PLAIN, "JAX"], ids=["Python", "JAX"])
def test_a_draw_lands_on_a_point_mass_to_the_last_digit(mode):
    def cdf(x):
        return (pt.clip(x, 0, 1) + (x >= 0) + (x >= np.float64(0.3))) / 4  # with the last quarter at infinity

    shares = pt.tensor(shape=[4])
    function = compile_graph([shares], interpolation(cdf, shares, -np.inf, np.inf), mode)
    draws = np.asarray(function(np.array([0.1, 0.5, 0.8, 0.7])))
    assert draws[:3].tolist() == [0, 0.3, np.inf]
    assert_allclose(draws[3], 0.8, rtol=1e-8)


def test_bisection_reaches_every_digit_at_any_exponent():
    roots = np.pi * 10.0 ** np.arange(-299, 150) * [[1], [-1]]
    found = bisection(lambda x, _: x >= roots, pt.zeros(roots.shape), is_discrete=False).eval(mode=PLAIN)
    assert found.tolist() == roots.tolist()
