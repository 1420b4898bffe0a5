"""Custom rules: their forms, what they survive, and the errors for bad ones."""

import copy
import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.compile.builders import OpFromGraph as StockOpFromGraph
from pytensor.gradient import DisconnectedType, NullTypeGradError, disconnected_grad, disconnected_type, grad
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.rewriting.utils import rewrite_graph

import ofg
from ofg import OpFromGraph, RuleError
from tests.ofg.routes import FORWARD, REVERSE, each_inline, each_route
from tests.support import PLAIN, Opaque, T, X, Y, compile_graph, evaluate, run_python

x, y, out, g, tx, ty = pt.dvectors("x", "y", "out", "g", "tx", "ty")
seed = pt.constant(T)

# Each says that the derivative of round(x) + y is 3 y in x, and 1 in y.
FORMS = {
    "pullback": {"pullback": lambda i, o, g: [3 * i[1] * g[0], g[0]]},
    "pullback tuple": {"pullback": lambda i, o, g: (3 * i[1] * g[0], g[0])},
    "pullback op": {"pullback": OpFromGraph([x, y, out, g], [3 * y * g, g])},
    "pullback stock op": {"pullback": StockOpFromGraph([x, y, out, g], [3 * y * g, g])},
    "pullback list": {"pullback": [lambda i, o, g: 3 * i[1] * g[0], None]},
    "pullback list of ops": {"pullback": [StockOpFromGraph([x, y, out, g], [3 * y * g]), None]},
    "pushforward": {"pushforward": lambda i, t: [3 * i[1] * t[0] + t[1]]},
    "pushforward op": {"pushforward": OpFromGraph([x, y, tx, ty], [3 * y * tx + ty])},
    "pushforward list": {"pushforward": [lambda i, t: 3 * i[1] * t[0] + t[1]]},
    "pushforward list of ops": {"pushforward": [StockOpFromGraph([x, y, tx, ty], [3 * y * tx + ty])]},
}
FORMS["both"] = FORMS["pullback list"] | FORMS["pushforward"]


def rounding(form="pullback", **options):
    return OpFromGraph([x, y], [pt.round(disconnected_grad(x)) + y], **FORMS[form], **options)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("form", FORMS)
@each_inline
def test_any_form_of_rule_gives_every_route(form, inline):
    result = rounding(form, inline=inline)(x, y)
    routes = (REVERSE | FORWARD).values()
    terms = [[route(result, x, seed), route(result, y, seed)] for route in routes]
    second = [ofg.jvp(first, y, seed) for first, _ in terms] + [grad(first @ seed, y) for first, _ in terms]
    got = evaluate([*(term for pair in terms for term in pair), *second], {x: X, y: Y}, PLAIN)
    assert_allclose(got, [3 * Y * T, T] * len(routes) + [3 * T * T] * len(second))


@pytest.mark.parametrize(("old", "new"), [("lop_overrides", "pullback"), ("rop_overrides", "pushforward")])
def test_stock_s_older_names(old, new):
    with pytest.warns(FutureWarning, match=old):
        op = OpFromGraph([x, y], [pt.round(x) + y], **{old: FORMS[new][new]})
    assert_allclose(evaluate(grad(op(x, y).sum(), x), {x: X, y: Y}), 3 * Y)


def test_with_two_rules_each_mode_uses_its_own():
    op = OpFromGraph([x], [x], pullback=lambda i, o, g: [2 * g[0]], pushforward=lambda i, t: [5 * t[0]])
    for routes, slope in ((REVERSE, 2), (FORWARD, 5)):
        got = evaluate([route(op(x), x, seed) for route in routes.values()], {x: X})
        assert_allclose(got, [slope * T] * len(routes))


@each_route
def test_a_rule_that_uses_its_outputs_and_other_ruled_ops(route):
    @ofg.op
    def sinh(x):
        return Opaque()(x)

    @ofg.op
    def cosh(x):
        return pt.sqrt(1 + Opaque()(x) ** 2)

    sinh.pullback(lambda inputs, outputs, cotangents: cosh(inputs[0]) * cotangents[0])
    cosh.pushforward(lambda inputs, tangents: sinh(inputs[0]) * tangents[0])
    terms = [route(sinh(x), x, seed)]
    for _ in range(3):
        terms.append(ofg.jvp(terms[-1], x, np.ones(3)))
    assert_allclose(evaluate(terms, {x: X}), T * np.array([np.cosh(X), np.sinh(X)] * 2))


def test_a_forward_rule_may_reach_its_own_op_through_a_helper():
    grow = ofg.op(lambda v: pt.exp(v))
    helper = ofg.op(lambda v, tangent: 2 * grow(v) * tangent)
    grow.pushforward(lambda inputs, tangents: helper(inputs[0], tangents[0]))
    terms = [grad(grow(x).sum(), x), grad(helper(x, y).sum(), x)]
    assert_allclose(evaluate(terms, {x: X, y: Y}), [2 * np.exp(X), 4 * np.exp(X) * Y])


def test_a_linear_op_may_be_its_own_forward_rule():
    @ofg.op
    def running_total(x):
        return x.cumsum()

    running_total.pushforward(lambda inputs, tangents: running_total(tangents[0]))
    got = evaluate([ofg.vjp(running_total(x), x, T), ofg.jvp(running_total(x), x, T)], {x: X})
    assert_allclose(got, [T[::-1].cumsum()[::-1], T.cumsum()])


def test_a_rule_that_ignores_missing_seeds_has_them_removed():
    rule = lambda i, o, g: [g[0] / (2 * o[0]) + 2 * g[1], -g[1][::-1]]  # noqa: E731
    root, rest = OpFromGraph([x, y], [pt.sqrt(x), 2 * x - y[::-1]], pullback=rule)(x, y)
    assert ofg.connections(root).tolist() == [["connected", "connected"], ["disconnected", "connected"]]
    assert_allclose(evaluate(grad(rest.sum(), x), {x: 0 * X, y: Y}, PLAIN), [2, 2, 2])


def test_a_rule_may_act_on_which_seeds_are_missing():
    def rule(inputs, outputs, cotangents):
        if not isinstance(cotangents[1].type, DisconnectedType):
            raise NotImplementedError("only the first output has a derivative")
        return [7 * cotangents[0]]

    first, second = OpFromGraph([x], [x + 1, x + 2], pullback=rule)(x)
    assert_allclose(evaluate([grad(first.sum(), x), ofg.jvp(first, x, np.ones(3))], {x: X}), 7)
    assert "only the first output" in ofg.connections(second).reason(0, 1)


def test_a_rule_need_not_be_linear():
    clip = OpFromGraph([x], [x, 2 * x], pullback=lambda i, o, g: [pt.clip(g[0] + 2 * g[1], -1, 1)])
    assert_allclose(evaluate(ofg.vjp(clip(x)[1], x, T), {x: X}), np.clip(2 * T, -1, 1))


def test_a_rule_s_term_is_summed_over_broadcast_axes():
    @ofg.op
    def scale(a, b):
        return a * b

    scale.pullback(lambda i, o, g: [g[0] * i[1], g[0] * i[0]])
    assert_allclose(evaluate(grad(scale(x.sum(keepdims=True), y).sum(), x), {x: X, y: Y}), [Y.sum()] * 3)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"pullback": lambda i, o, g: [g[0]]}, r"pullback of f \(<lambda> at .*test_rules.py:\d+\).*expected 2, got 1"),
        ({"pushforward": lambda i, t: t}, "pushforward of f.*one term per output: expected 1, got 2"),
        ({"pullback": lambda i, g: g}, r"must take \(inputs, outputs, cotangents\)"),
        ({"pullback": lambda i, o, g: [g[0], g[0].sum()]}, r"input 1: expected Vector\(float64.*got Scalar\(float64"),
        ({"pullback": lambda i, o, g: [g[0].astype(int), g[0]]}, r"input 0: expected .*float64.*got .*int64"),
        ({"pushforward": lambda i, t: [t[0].astype("float32")]}, r"output 0: expected .*float64.*got .*float32"),
        ({"pullback": lambda i, o, g: [g[0], 0.0]}, r"input 1: .*got float.*return None"),
        ({"pullback": lambda i, o, g: None}, "returned None, as a function without `return` does"),
        ({"pullback": [None, lambda i, o, g: g[0][None]]}, r"input 1: expected Vector.*got Matrix"),
        ({"pullback": OpFromGraph([x, g], [g, g])}, "wrong number of inputs: expected 4, got 2"),
        ({"pullback": [None]}, "one entry per input: expected 2, got 1"),
        ({"pullback": [None, y]}, "Entry 1 of the pullback list"),
        ({"pushforward": 3}, "must be a callable, an op or a list"),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_a_bad_rule_is_named_with_what_it_got_wrong(rules, message, nested):
    def differentiate():
        result = OpFromGraph([x, y], [x * y], name="f", **rules)(x, y)
        grad((OpFromGraph([x, y], [result])(x, y) if nested else result).sum(), x)

    with pytest.raises(RuleError, match=message):
        differentiate()


def test_a_bug_in_a_rule_is_not_hidden():
    result = OpFromGraph([x], [x, x], pullback=lambda i, o, g: [g[0].no_such_method()])(x)
    with pytest.raises(AttributeError, match="no_such_method"):
        grad(result[0].sum(), x)


def test_ops_are_equal_only_with_equal_body_rules_and_pattern():
    def make(constant=0.0, **options):
        a, b = pt.dvectors(2)
        return OpFromGraph([a, b], [a * b + np.float64(constant)], **options)

    rule, cut = FORMS["pullback"]["pullback"], disconnected_type
    variants = [
        {},
        {"constant": -0.0},
        {"inline": False},
        {"connection_pattern": [[True], [False]]},
        {"connection_pattern": [[False], [True]]},
        {"pullback": rule},
        {"pullback": FORMS["pullback tuple"]["pullback"]},
        {"pullback": [None, cut()]},
        {"pullback": [cut(), None]},
        FORMS["pushforward"],
    ]
    first, second = ([make(**variant) for variant in variants] for _ in range(2))
    assert np.array_equal([[a == b for a in first] for b in second], np.eye(len(variants)))
    assert list(map(hash, first)) == list(map(hash, second))


@pytest.mark.parametrize("wrapper", [OpFromGraph, StockOpFromGraph])
def test_ops_with_one_body_keep_their_own_rules_when_nested(wrapper):
    ops = [OpFromGraph([x], [x], pullback=lambda i, o, g, k=k: [k * g[0]]) for k in (2, 3)]
    wrapped = [wrapper([x], [op(x)]) for op in ops]
    assert_allclose(evaluate([grad(op(x).sum(), x) for op in wrapped], {x: X}), [[2] * 3, [3] * 3])


@each_inline
@pytest.mark.parametrize("include", [("fast_run",), ("canonicalize", "stabilize")])
def test_rules_survive_rewriting_before_the_gradient(inline, include):
    nested = OpFromGraph([x, y], [rounding(inline=inline)(x, y)], inline=inline)(x, y)
    cost = rewrite_graph(nested.sum(), include=include, exclude=("inplace", "fusion"))
    assert_allclose(evaluate(grad(cost, x), {x: X, y: Y}), 3 * Y)


@pytest.mark.parametrize("form", ["pullback", "pullback stock op", "pushforward", "both"])
@pytest.mark.parametrize("batches", [((2,), ()), ((), (4,)), ((2, 1), (5,)), ((0,), ())])
def test_rules_survive_vectorizing(form, batches):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=(*batch, 3)) for batch in batches)
    A, B = (pt.tensor(shape=[1 if n == 1 else None for n in value.shape]) for value in (a, b))
    result = vectorize_graph(rounding(form)(x, y), {x: A, y: B})
    weights = rng.normal(size=np.broadcast_shapes(a.shape, b.shape))
    surrogate = 3 * disconnected_grad(B) * A + B
    ours, expected = ([*ofg.vjp(r, [A, B], weights), ofg.jvp(r, [A, B], [a, b])] for r in (result, surrogate))
    compiled = compile_graph([A, B], [result, *ours])
    assert not any(isinstance(node.op, pt.blockwise.Blockwise) for node in compiled.maker.fgraph.apply_nodes)
    for got, wanted in zip(compiled(a, b), [np.round(a) + b, *evaluate(expected, {A: a, B: b})], strict=True):
        assert_allclose(got, wanted, strict=True)


@pytest.mark.parametrize("duplicate", [lambda op: pickle.loads(pickle.dumps(op)), copy.deepcopy, copy.copy])
@pytest.mark.parametrize("form", FORMS)
def test_rules_survive_pickling_and_copying_after_a_gradient(form, duplicate):
    op = rounding(form)
    grad(grad(op(x, y).sum(), x).sum(), y)
    twin = duplicate(op)
    assert twin == op
    assert_allclose(evaluate(grad(twin(x, y).sum(), x), {x: X, y: Y}, PLAIN), 3 * Y)


@pytest.mark.slow
@each_inline
def test_a_fresh_process_unpickles_a_graph_whose_rules_refer_to_their_op(tmp_path, inline):
    @ofg.op(inline=inline)
    def grow(x):
        return pt.exp(x)

    grow.pullback(lambda inputs, outputs, cotangents: 2 * grow(inputs[0]) * cotangents[0])
    grow.pushforward(lambda inputs, tangents: 2 * grow(inputs[0]) * tangents[0])
    slope = grad(grow(x).sum(), x)
    (tmp_path / "saved").write_bytes(pickle.dumps((x, slope, compile_graph([x], slope), grow)))
    code = """
        import pickle, pytensor
        x, slope, compiled, grow = pickle.load(open("saved", "rb"))
        terms = [pytensor.grad(slope.sum(), x), pytensor.grad(grow(x[0]), x)]
        print(*compiled([0.0]), *(term.eval({x: [0.0]}, mode="FAST_COMPILE")[0] for term in terms))
    """
    assert run_python(code, cwd=tmp_path).split() == ["2.0", "4.0", "2.0"]


def curvatures(cost, wrt):
    slope = grad(cost, x)
    return [grad(slope @ T, wrt), ofg.jvp(slope, wrt, T), grad(ofg.jvp(cost, x, T), wrt)]


@each_inline
@pytest.mark.parametrize("how", ["outputs", "call", "forward", "pattern"])
def test_an_output_that_only_the_rule_reads_has_its_second_derivative(how, inline):
    def pullback(inputs, outputs, cotangents):
        root = (op(*inputs) if how == "call" else outputs)[1]
        return cotangents[0] / root**2

    op = ofg.op(lambda v: (pt.log(v).sum(), pt.sqrt(v)), inline=inline)
    if how == "forward":
        op.pushforward(lambda i, t: [(t[0] / op(*i)[1] ** 2).sum(), disconnected_type()])
    elif how == "pattern":
        op = OpFromGraph([x], list(op(x)), pullback=pullback, connection_pattern=[[True, False]], inline=inline)
    else:
        op.pullback(pullback)
    assert ofg.connections(op(x)).tolist() == [["connected", "disconnected"]]
    assert_allclose(evaluate(curvatures(op(x)[0], x), {x: X}, PLAIN), [-T / X**2] * 3)


def test_a_second_derivative_sees_a_cut_input_through_an_output_and_the_rule_through_the_rest():
    op = OpFromGraph([x, y], [pt.exp(x * y)], pullback=lambda i, o, g: [5 * o[0] * g[0], disconnected_type()])
    got = evaluate([*curvatures(op(x, y).sum(), y), *curvatures(op(x, y).sum(), x)], {x: X, y: Y}, PLAIN)
    assert_allclose(got, [5 * X * np.exp(X * Y) * T] * 3 + [25 * np.exp(X * Y) * T] * 3)


def test_a_slope_that_a_black_box_returns_has_a_null_derivative():
    op = OpFromGraph([x], [Opaque()(x), pt.sqrt(1 + Opaque()(x) ** 2)], pullback=lambda i, o, g: g[0] * o[1])
    out = op(x)[0]
    slope = grad(out.sum(), x)
    got = evaluate([slope, ofg.jvp(out, x, T), FORWARD["pushforward"](out, x, seed)], {x: X}, PLAIN)
    assert_allclose(got, [np.cosh(X), np.cosh(X) * T, np.cosh(X) * T])
    with pytest.raises(NullTypeGradError, match="Opaque"):
        grad(slope.sum(), x)


def test_a_rule_is_believed_that_a_black_box_does_not_depend_on_its_starting_point():
    def pullback(inputs, outputs, cotangents):
        return [pt.sqrt(1 + outputs[0] ** 2) * cotangents[0], disconnected_type()]

    out = OpFromGraph([x, y], [Opaque()(x + 0 * y)], pullback=pullback)(x, 2 * x)
    assert_allclose(evaluate(curvatures(out.sum(), x), {x: X}, PLAIN), [np.sinh(X) * T] * 3)


def test_a_subclass_may_override_the_methods():
    class Steep(OpFromGraph):
        def pullback(self, inputs, outputs, cotangents):
            return [10 * term for term in super().pullback(inputs, outputs, cotangents)]

    inner = Steep([x], [x * x])(x)
    for result in (inner, OpFromGraph([x], [inner])(x)):
        compiled = compile_graph([x], [result, grad(result.sum(), x), ofg.jvp(result, x, np.ones(3))])
        assert_allclose(compiled(X), [X * X, 20 * X, 20 * X])
        assert any(isinstance(node.op, Steep) for node in compiled.maker.fgraph.apply_nodes)


def test_rules_inside_a_scan():
    start = pt.dvector("start")
    step = rounding()
    states = pytensor.scan(step, outputs_info=start, non_sequences=y, n_steps=2, return_updates=False)
    got = evaluate([grad(states[-1].sum(), start), ofg.jvp(states[-1], start, np.ones(3))], {start: X, y: Y})
    assert_allclose(got, [9 * Y * Y] * 2)
