"""Nested arguments and results, and the ways that a rule may state its terms."""

import pickle
from collections import namedtuple

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from numpy.testing import assert_allclose
from pytensor.gradient import NullTypeGradError, grad

import ofg
from ofg.backends.torch import to_torch
from tests.ofg.routes import each_route
from tests.support import Opaque, T, X, Y, evaluate

x, y, a = pt.dvector("x"), pt.dvector("y"), pt.dscalar("a")
POINT, Pair = {x: X, y: Y, a: 2.0}, namedtuple("Pair", "first second")


def layer(parameters, v):
    scaled = parameters["gain"] * v
    return {"out": scaled + parameters["shifts"][0], "parts": Pair(scaled, [parameters["shifts"][1]])}


def test_arguments_and_results_keep_their_structure():
    result = ofg.op(layer)({"gain": a, "shifts": (y, x[:2])}, x)
    assert result["out"].owner is result["parts"].second[0].owner
    assert_allclose(evaluate(ofg.vjp(result["out"], [x, y], T), POINT), [2 * T, T])
    assert list(ofg.connections(result["out"].owner.op).tolist()[2]) == ["disconnected", "disconnected", "connected"]


def test_torch_takes_and_gives_the_same_structures():
    gain, v = (torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in (2.0, X))
    result = to_torch(ofg.op(layer))({"gain": gain, "shifts": (0.5, v)}, v)
    assert_allclose(result["out"].detach(), 2 * X + 0.5)
    assert_allclose(np.hstack(torch.autograd.grad(result["parts"].first.sum(), [gain, v])), [X.sum(), 2, 2, 2])


def test_check_op_looks_into_nested_results():
    op = ofg.op(lambda v: {"right": v, "wrong": [v * v]})
    op.pushforward(lambda inputs, tangents: [{"right": tangents[0], "wrong": tangents}])
    with pytest.raises(ofg.testing.CheckFailed, match="finite differences"):
        ofg.testing.check_op(op, X)


def test_the_order_of_a_dict_s_keys_does_not_matter():
    op = ofg.op(lambda given: given["a"] - given["b"])
    assert_allclose(evaluate([op({"a": x, "b": y}), op({"b": y, "a": x})], POINT), [X - Y] * 2)


def test_a_list_of_numbers_is_still_one_array():
    assert_allclose(evaluate(ofg.op(lambda v: v.sum(1))([[1.0, 2.0], [3.0, 4.0]]), {}), [3, 7])


def test_a_rule_sees_and_returns_the_same_structures():
    op = ofg.op(layer)

    @op.pullback
    def _(inputs, outputs, cotangents):
        return [{"shifts": None, "gain": 3 * cotangents[0]["out"]}, inputs[0]["gain"] * cotangents[0]["out"]]

    out = pickle.loads(pickle.dumps(op))({"gain": a, "shifts": (y, y)}, x)["out"]
    assert_allclose(np.hstack(evaluate(ofg.vjp(out, [a, x, y], T), POINT)), [3 * T.sum(), *2 * T, 0, 0, 0])


def test_a_rule_with_the_wrong_keys_is_refused():
    op = ofg.op(lambda given: given["a"] * 2)
    op.pullback(lambda inputs, outputs, cotangents: [{"b": cotangents[0]}])
    with pytest.raises(ofg.RuleError, match=r"expected a dict with the keys \['a'\]"):
        grad(op({"a": x}).sum(), x)


def test_annotations_are_not_evaluated():
    @ofg.op
    def double(v: OnlyForTypeCheckers):  # noqa: F821
        return 2 * v

    @double.pullback
    def _(inputs, outputs, cotangents: OnlyForTypeCheckers):  # noqa: F821
        return cotangents

    assert repr(double) == "<ofg.op double(v: OnlyForTypeCheckers)>"
    assert_allclose(evaluate(ofg.vjp(double(x), x, T), POINT), T)


def test_none_means_no_dependence():
    op = ofg.op(lambda u, v: u * v)
    op.pullback(lambda inputs, outputs, cotangents: [cotangents[0], None])
    assert ofg.connections(op(x, y)).tolist() == [["connected"], ["disconnected"]]


@each_route
@pytest.mark.parametrize("is_last", [False, True])
def test_a_pushforward_may_read_the_outputs(route, is_last):
    black_box = Opaque()
    op = ofg.op(lambda v: black_box(v))
    if is_last:
        op.pushforward(lambda inputs, tangents, outputs: [tangents[0] * pt.sqrt(1 + outputs[0] ** 2)])
    else:
        op.pushforward(lambda inputs, outputs, tangents: [tangents[0] * pt.sqrt(1 + outputs[0] ** 2)])
    slope = route(result := op(x), x, pt.constant(T))
    assert_allclose(
        evaluate([result, slope, grad(slope.sum(), x)], POINT), [np.sinh(X), T * np.cosh(X), T * np.sinh(X)]
    )
    assert black_box.calls == 1


def test_a_term_is_summed_to_an_input_of_lower_rank():
    op, matrix = ofg.op(lambda m, v, s: m * v * s), pt.dmatrix()
    op.pullback(lambda inputs, outputs, cotangents: cotangents * 3)
    result, values = op(matrix, x, a), POINT | {matrix: np.ones((2, 3))}
    terms = [*ofg.vjp(result, [x, a], np.array([T, X])), ofg.jvp(result, a, 1.0).ravel()]
    assert_allclose(np.hstack(evaluate(terms, values)), [*T + X, (T + X).sum(), *np.ones(6)])


@pytest.mark.parametrize(
    "jump", [lambda v: pt.floor(v * a), lambda v: pt.where(v > a, v, 0), lambda v: v + a.astype("int64")]
)
def test_a_captured_variable_behind_a_jump_is_null(jump):
    op = ofg.op(jump)
    assert evaluate(grad(op(x).sum(), a), POINT) == 0
    op.pullback(lambda inputs, outputs, cotangents: cotangents)
    with pytest.raises(NullTypeGradError, match="Make that an argument"):
        grad(op(x).sum(), a)


def test_a_captured_variable_with_a_slope_gets_the_body_s():
    scale = pytensor.shared(2.0)
    op = ofg.op(lambda v: pt.round(v) * scale)
    op.pullback(lambda inputs, outputs, cotangents: cotangents)
    assert evaluate(grad(op(x).sum(), scale), POINT) == np.round(X).sum()
