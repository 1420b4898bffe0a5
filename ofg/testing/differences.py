"""Directional derivatives by extrapolated central differences, each with a bound on its error.

No one step suits every function: `sin` at 1e6 wants steps far below its argument, and `exp` at 1e-8 far
above. So we take a ladder of steps over both scales, extrapolate each three rungs to step zero, and choose
among the results for each element of the output apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_RATIO = 3.1  # not a round number, so that the rungs share no rounding pattern
_SAFETY = 10
STENCIL = 1, -1, 2, -2
_LARGEST_STEP, _WIDEST_SPAN = 0.2, 1e12


@dataclass(frozen=True)
class Estimate:
    value: np.ndarray
    error: np.ndarray
    kinked: np.ndarray  # where the slopes on the two sides differ


def ladders(magnitudes: Sequence[float], eps: float) -> np.ndarray:
    """A column of steps for each direction, which moves an input by its `magnitude`. NaN fills the shorter ones."""
    unit = np.clip(1 / np.asarray(magnitudes), 1 / _WIDEST_SPAN, _WIDEST_SPAN)
    smallest = np.maximum(eps**0.45 * np.minimum(unit, 1), 8 * eps)
    counts = np.maximum(np.log(_LARGEST_STEP * np.maximum(unit, 1) / smallest) // np.log(_RATIO) + 1, 6)
    rungs = np.arange(counts.max())[:, None]
    return np.where(rungs < counts, smallest * _RATIO**rungs, np.nan)


@np.errstate(all="ignore")
def slope(
    steps: np.ndarray, centre: np.ndarray, above: np.ndarray, below: np.ndarray, eps: float, hidden_size: Any = 0
) -> Estimate:
    """The derivative at `centre`, from the results at plus and minus each step. Rungs are on the first axis.

    `hidden_size` is that of any terms that may have cancelled in the results.
    """
    quotients = (above - below) / (2 * steps)

    # The smallest steps disagree only through rounding, so they measure it. The input is rounded too.
    noise = np.fmax.reduce(abs(np.diff(quotients[:4], axis=0)) * steps[:3], initial=0)
    rounding = (noise + eps * (abs(above) + abs(below) + abs(quotients) + hidden_size)) / steps
    once = quotients[:-1] + (quotients[:-1] - quotients[1:]) / (_RATIO**2 - 1)
    values = once[:-1] + (once[:-1] - once[1:]) / (_RATIO**4 - 1)
    # The gap to the next rung up is mostly that rung's truncation, which is far larger than this one's.
    gaps = abs(np.diff(values, axis=0))
    values, errors = values[:-1], _SAFETY * rounding[:-3] + np.maximum(gaps, abs(values - once[:-1])[:-1] / _SAFETY)
    errors = np.where(np.isfinite(errors), errors, np.inf)
    value, error = _choose(np.where(np.isfinite(values), values, 0), errors)

    bend = abs(above[:3] + below[:3] - 2 * centre) / steps[:3]
    kinked = (bend[0] > _SAFETY * rounding[0]) & (bend[0] > bend[2] / 2)
    return Estimate(value, error, kinked)


def fixed_slope(step: float, results: np.ndarray) -> Estimate:
    """From the results at `STENCIL` times one step, for a function that is too rough for any smaller."""
    near, far = (results[0] - results[1]) / (2 * step), (results[2] - results[3]) / (4 * step)
    error = np.where(np.isfinite(near - far), abs(near - far) / _SAFETY, np.inf)
    return Estimate(near + (near - far) / 3, error, np.zeros(near.shape, bool))


def _choose(values: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One interval from those of all the rungs.

    Large steps can settle on a wrong slope by straddling a kink, and small ones on zero by rounding.
    """
    # Climb from the smallest step, taking each rung that is sharper and agrees with what went before.
    value, error = values[0], errors[0]
    for rung_value, rung_error in zip(values[1:], errors[1:], strict=True):
        take = (rung_error < error) & (abs(rung_value - value) <= rung_error + error)
        value, error = np.where(take, rung_value, value), np.where(take, rung_error, error)

    # If a rung that is sure of a nonzero slope disagrees, and is not clearly the blunter, admit both.
    sure_errors = np.where(errors < 1e-3 * abs(values), errors, np.inf)
    sharpest = sure_errors.argmin(axis=0)[None]
    rival, rival_error = (np.take_along_axis(table, sharpest, axis=0)[0] for table in (values, sure_errors))
    disputed = (abs(rival - value) > rival_error + error) & ((rival_error < error) | (value == 0))
    low, high = np.minimum(value - error, rival - rival_error), np.maximum(value + error, rival + rival_error)
    return np.where(disputed, (low + high) / 2, value), np.where(disputed, (high - low) / 2, error)
