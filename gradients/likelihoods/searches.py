"""Searches of the real line, element by element, for the least point at which a rising function passes zero."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.scalar import ScalarType

from ofg.composite.op_from_graph import OpFromGraph
from ofg.graph.rebuilding import captured_variables, placeholder

type Step = Callable[..., Any]  # from a state, and then what is given, to the next state

_TINY, _FAR, _FAR_COUNT = np.array([1e-300, 1e150, 2.0**53])  # a Python float would be cast to floatX
_N_HALVINGS = 74  # one finds the sign, up to 19 the exponent, and the rest every digit
_N_GUESSES = 30  # after which a function is taken to have a jump, and only halving will do
_BLOCK = 8


def bisection(is_past: Callable[[Any, Any], Any], probability: Any, is_discrete: bool) -> Any:
    """The least x of which `is_past(x, probability)` holds, to its last digit. It has no slope."""
    far, least = (_FAR_COUNT, np.float64(0.5)) if is_discrete else (_FAR, _TINY)

    def search(probability: Any) -> Any:
        x = placeholder(probability)
        test, given = _closed(x, is_past(x, probability), inline=True)

        def step(low: Any, high: Any, *given: Any) -> list[Any]:
            has_passed = test(middle := _middle(low, high, least), *given)
            return [pt.switch(has_passed, low, middle), pt.switch(has_passed, middle, high)]

        ends = [pt.full_like(probability, end) for end in (-far, far)]
        if is_discrete:
            ends = _while(lambda low, high: (pt.floor(high) - pt.floor(low) > 1).any(), step, ends, given, _N_HALVINGS)
        else:
            ends = _repeated(step, ends, given, _N_HALVINGS)
        return _root(ends[0], ends[1], far, is_discrete)

    return _as_a_call(search, probability)


def interpolation(cdf: Callable[[Any], Any], uniform: Any, lower: Any, upper: Any) -> Any:
    """A draw between the bounds: a point at which the cdf is as good as equal to the uniform, or jumps past it."""

    def search(uniform: Any) -> Any:
        x, tolerance = placeholder(uniform), 1e-9 * pt.sqrt(uniform * (1 - uniform))
        excess, given = _closed(x, cdf(x) - uniform, inline=True)

        def step(low: Any, high: Any, x: Any, at_low: Any, at_high: Any, count: Any, *rest: Any) -> list[Any]:
            tolerance, *given = rest
            has_passed, is_near = (at_x := excess(x, *given)) > 0, abs(at_x) < tolerance
            kept = pt.switch(has_passed, low, high), pt.switch(has_passed, at_low, at_high)
            dropped = pt.switch(has_passed, high, low), pt.switch(has_passed, at_high, at_low)
            guess = _inverse_quadratic((x, at_x), kept, dropped)
            low, high = pt.switch(has_passed & ~is_near, low, x), pt.switch(has_passed | is_near, x, high)
            x = pt.switch((count < _N_GUESSES) & (low < guess) & (guess < high), guess, _middle(low, high, _TINY))
            return [low, high, x, pt.switch(has_passed, at_low, at_x), pt.switch(has_passed, at_x, at_high), count + 1]

        def is_open(low: Any, high: Any, x: Any, *_: Any) -> Any:
            return ((low < x) & (x < high)).any()

        low, high = (pt.zeros_like(uniform) + pt.clip(end, -_FAR, _FAR) for end in (lower, upper))
        start = [low, high, _middle(low, high, _TINY), -uniform, 1 - uniform, pt.constant(0, dtype="int64")]
        low, high, *_ = _while(is_open, step, start, [tolerance, *given], _N_GUESSES + _N_HALVINGS)
        return _root(low, high, _FAR, is_discrete=False)

    return _as_a_call(search, uniform)


def _inverse_quadratic(*points: tuple[Any, Any]) -> Any:
    """Of the newest point, the other end and the end that was dropped. NaN unless the parabola is monotone there.

    That test is from Chandrupatla, Advances in Engineering Software 28 (1997).
    """
    (a, at_a), (b, at_b), (c, at_c) = points
    run, rise = (a - b) / (c - b), (at_a - at_b) / (at_c - at_b)
    step = at_a / (at_c - at_b) * ((c - a) * at_b / (at_c - at_a) - (b - a) * at_c / (at_b - at_a))
    return pt.switch((rise**2 < run) & ((1 - rise) ** 2 < 1 - run), a + step, np.nan)


def _middle(low: Any, high: Any, least: Any) -> Any:
    near, far = pt.maximum(pt.minimum(abs(low), abs(high)), least), pt.maximum(abs(low), abs(high))
    # Few roots are many powers of ten from 1, so the exponent is doubled outwards before it is halved.
    geometric = pt.clip(pt.sqrt(near) * pt.sqrt(far), pt.minimum(far, 1) ** 2 / 4, 4 * pt.maximum(near, 1) ** 2)
    middle = pt.switch(far > 2 * near, pt.sign(low + high) * geometric, low + (high - low) / 2)
    return pt.switch((low < 0) & (high > 0), 0, middle)


def _repeated(step: Step, state: Sequence[Any], given: Sequence[Any], n_steps: int) -> list[Any]:
    return [rows[-1] for rows in pytensor.scan(step, None, state, given, n_steps=n_steps, return_updates=False)]


def _while(is_open: Callable[..., Any], step: Step, state: Sequence[Any], given: Sequence[Any], most: int) -> list[Any]:
    """JAX has no scan that stops early. A step that is skipped still copies the state, so whole blocks are skipped."""

    def if_open(step: Step) -> Step:
        return lambda *now: pytensor.ifelse(is_open(*now[: len(state)]), step(*now), list(now[: len(state)]))

    def block(*now: Any) -> list[Any]:
        return _repeated(if_open(step), now[: len(state)], now[len(state) :], _BLOCK)

    return _repeated(if_open(block), state, given, math.ceil(most / _BLOCK))


def _root(low: Any, high: Any, far: Any, is_discrete: bool) -> Any:
    root = pt.floor(high) if is_discrete else pt.switch(abs(high) < _TINY, 0, high)
    return pt.switch(high >= far, np.inf, pt.switch(low <= -far, -np.inf, root))


def _closed(argument: Any, result: Any, inline: bool) -> tuple[OpFromGraph, list[Any]]:
    """An op, and what it takes after the argument: tensors, as a scan needs, and not the generators behind them."""
    given = captured_variables([argument], [result], is_own=lambda node: isinstance(node.outputs[0].type, ScalarType))
    return OpFromGraph([argument, *given], [result], inline=inline, name="search"), given


def _as_a_call(search: Callable[[Any], Any], probability: Any) -> Any:
    """PyTensor would fold a scan of constants by compiling each op of its step to C, which takes half a minute."""
    own: Any = placeholder(probability := probability.astype("float64"))
    call, given = _closed(own, pt.switch(own >= 0, search(own), np.nan), inline=False)
    return disconnected_grad(call(probability, *given))
