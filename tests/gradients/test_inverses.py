"""Truncated draws, as a function of their uniform numbers."""

import mpmath as mp
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from ofg.gradients.likelihoods import families
from ofg.gradients.likelihoods.inverses import INVERSES
from ofg.gradients.likelihoods.quantiles import truncated_draws
from ofg.gradients.likelihoods.restricted import Truncated
from tests.gradients.exact_families import FAMILIES
from tests.support import REWRITTEN, compile_graph


def drawer(family, n_parameters):
    inputs = [pt.dvector() for _ in range(n_parameters + 3)]
    draws = truncated_draws(Truncated(family), *inputs)
    assert ("bisection" in pytensor.dprint(draws, file="str")) == (family not in INVERSES)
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
