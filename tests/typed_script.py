"""A user's script, for mypy. Each `type: ignore` marks a mistake that it must find."""

from collections.abc import Sequence
from typing import assert_type

import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

import ofg
from ofg.distributions import hazard, survival
from ofg.testing import Report, check_op


@ofg.op
def standardize(x: TensorVariable, *, axis: int = -1) -> tuple[TensorVariable, TensorVariable]:
    return x / x.std(axis), x.std(axis)


@ofg.op(inline=False)
def named(x: TensorVariable) -> dict[str, TensorVariable]:
    return {"twice": 2 * x}


@named.pullback
def rule(inputs: list[TensorVariable], outputs: list[object], cotangents: list[dict[str, TensorVariable]]) -> object:
    return 2 * cotangents[0]["twice"]


x = pt.as_tensor_variable([1.0, 2.0])
assert_type(standardize(x, axis=0), tuple[TensorVariable, TensorVariable])
assert_type(named(x), dict[str, TensorVariable])
assert_type(ofg.softmax([1.0, 2.0]), TensorVariable)
assert_type(ofg.logsumexp(x, axis=(0,), keepdims=True), TensorVariable)
assert_type(ofg.split(x, [1, 1]), list[TensorVariable])
assert_type(ofg.split(x, [2], n_splits=1), TensorVariable)
assert_type(ofg.set_subtensor(x[:1], 0), TensorVariable)
assert_type(ofg.piecewise(x > 0, pt.log, lambda x: 0, x), TensorVariable)
assert_type(ofg.implicit(lambda z: z["a"] - x, {"a": x}), dict[str, TensorVariable])
assert_type(ofg.vjp([x, x], x, [x, None]), TensorVariable)
assert_type(ofg.vjp(x, [x], x), Sequence[TensorVariable])
assert_type(ofg.jvp(x, x, x, return_disconnected="none"), TensorVariable | None)
assert_type([survival(x, [1.0]), hazard(x, x)], list[TensorVariable])
assert_type(check_op(standardize, [1.0, 3.0], modes="reverse"), Report)

standardize(x, 0)  # type: ignore[call-arg]
standardize(x, axis="last")  # type: ignore[arg-type]
named(x, x)  # type: ignore[call-arg]
ofg.softmax(x, axis=1.5)  # type: ignore[arg-type]
ofg.vjp(x, x, x, null_gradients="ignore")  # type: ignore[call-overload]
