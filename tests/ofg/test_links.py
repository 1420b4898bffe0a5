"""Connected, disconnected and null links, in both modes."""

import inspect
import itertools

import numpy as np
import pytensor
import pytensor.sparse as sparse
import pytensor.tensor as pt
import pytest
import scipy.sparse
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pytensor.gradient import (
    DisconnectedInputError,
    NullTypeGradError,
    disconnected_grad,
    disconnected_type,
    grad,
    grad_not_implemented,
    pushforward,
    undefined_grad,
)
from pytensor.typed_list import TypedListType

import ofg
from ofg import OpFromGraph
from ofg.autodiff.links import disconnected, is_disconnected, is_live, is_null, null, why_null
from tests.ofg import random_graphs
from tests.ofg.routes import each_inline, each_route
from tests.support import PLAIN, Opaque, T, X, Y, evaluate

x, y, z = pt.dvectors("xyz")
seed = pt.constant(T)


def kind(term):
    return "connected" if is_live(term) else "null" if is_null(term) else "disconnected"


@pytest.mark.parametrize("seed", range(4))
def test_a_few_nested_programs_agree_with_dual_numbers(seed):
    random_graphs.check(seed)


@pytest.mark.slow
@settings(max_examples=4, phases=[Phase.generate])
@given(st.integers(0, 2**32))
def test_random_nested_programs_agree_with_dual_numbers(seed):
    with pytensor.config.change_flags(traceback__limit=0):
        random_graphs.check(seed)


@each_route
@each_inline
def test_one_output_of_two(route, inline):
    _, product = OpFromGraph([x, y], [x + y, x * y], inline=inline)(x, y)
    assert_allclose(evaluate(route(product, x, seed), {x: X, y: Y}), T * Y)


@each_route
def test_an_integer_input_that_only_chooses(route):
    n = pt.lvector("n")
    out = OpFromGraph([x, n], [x + pt.switch(pt.eq(n, 0), -1, 1)])(x, n)
    assert_allclose(evaluate(route(out, x, seed), {x: X, n: [0, 1, 2]}), T)


@pytest.mark.parametrize("mode", ["pullback", "pushforward"])
def test_every_mix_of_seeds(mode):
    op = OpFromGraph([x, y, z], [x * y, undefined_grad(y) + z, disconnected_grad(x) * z])
    table = np.array(ofg.connections(op).tolist())
    assert table.tolist() == [
        ["connected", "disconnected", "disconnected"],
        ["connected", "null", "disconnected"],
        ["disconnected", "connected", "connected"],
    ]
    slopes = np.array([[Y, 0 * X, 0 * X], [X, 0 * X, 0 * X], [0 * X, 1 + 0 * X, X]])
    if mode == "pushforward":
        table, slopes = table.T, slopes.transpose(1, 0, 2)
    outputs, checked, expected = op(x, y, z), [], []
    for seeds in itertools.product([seed, disconnected(), null("given")], repeat=3):
        terms = getattr(op, mode)([x, y, z], outputs, seeds)
        for term, links, slope in zip(terms, table, slopes, strict=True):
            met = {(link, kind(s)) for link, s in zip(links, seeds, strict=True)}
            met = {pair for pair in met if "disconnected" not in pair}
            assert kind(term) == ("null" if any("null" in p for p in met) else "connected" if met else "disconnected")
            if is_live(term):
                checked.append(term)
                expected.append(T * slope[list(map(is_live, seeds))].sum(axis=0))
    assert_allclose(evaluate(checked, {x: X, y: Y, z: X}, PLAIN), expected)


def test_a_missing_seed_is_never_a_zero():
    """With zeros in its place, the infinite slope of the other output would give NaN."""
    _, doubled = OpFromGraph([x], [pt.sqrt(x), 2 * x])(x)
    assert_allclose(evaluate(grad(doubled.sum(), x), {x: [0.0]}, PLAIN), [2])
    total = OpFromGraph([x, y], [2 * x + pt.sqrt(y)])(x, y)
    assert_allclose(evaluate(ofg.jvp(total, x, [1.0]), {x: [1.0], y: [0.0]}, PLAIN), [2])


@each_route
def test_a_declared_pattern_cuts_without_a_rule(route):
    first, second = OpFromGraph([x, y], [x * y, x * x * y], connection_pattern=[[True, False], [True, True]])(x, y)
    assert_allclose(evaluate([route(first, x, seed), route(second, y, seed)], {x: X, y: Y}), [T * Y, T * X * X])
    assert_allclose(evaluate(grad((first + second).sum(), x), {x: X, y: Y}), Y)
    with pytest.raises(DisconnectedInputError):
        grad(second.sum(), x)


@pytest.mark.parametrize("pattern", [[[True]], [[True], [True, False]], [True, False]])
def test_a_pattern_of_the_wrong_shape_is_refused(pattern):
    with pytest.raises(ValueError, match="a row for each of 2 input"):
        OpFromGraph([x, y], [x * y], connection_pattern=pattern)


@each_route
def test_unused_constant_repeated_and_dependent_outputs(route):
    square = x * x
    outputs = OpFromGraph([x, y], [square, square, pt.sin(square), x, pt.constant(Y)])(x, y)
    got = evaluate([route(output, x, seed) for output in outputs[:4]], {x: X, y: Y})
    assert_allclose(got, T * np.array([2 * X, 2 * X, 2 * X * np.cos(X * X), 1 + 0 * X]))
    assert ofg.connections(outputs).tolist() == [["connected"] * 4 + ["disconnected"], ["disconnected"] * 5]
    assert_allclose(evaluate(grad(pt.add(*outputs).sum(), x), {x: X, y: Y}), 1 + 2 * X * (2 + np.cos(X * X)))


@each_route
def test_a_null_link_is_harmless_until_it_is_asked_for(route):
    out = OpFromGraph([x, y], [x * Opaque()(y)])(x, y)
    assert_allclose(evaluate(route(out, x, seed), {x: X, y: Y}), T * np.sinh(Y))
    for ask in (lambda: grad(out.sum(), y), lambda: ofg.vjp(out, y, T), lambda: ofg.jvp(out, y, T)):
        with pytest.raises(NullTypeGradError, match="pullback not implemented for Opaque"):
            ask()


def test_a_null_names_its_op_and_line_through_nesting():
    @ofg.op
    def inner(a, b):
        return a + undefined_grad(b), a

    line = inspect.currentframe().f_lineno - 2
    table = ofg.connections(OpFromGraph([x, y], [*inner(x, 2 * y)], name="<outer>"))
    assert table["y", 0] == "null"
    assert table.reason("y", 0).startswith(f"UndefinedGrad at {__file__}:{line}: ")
    assert table.reason("x", 0) is None
    assert str(table).splitlines() == [
        "<outer>  output 0   output 1",
        "x        connected  connected",
        "y        null [1]   disconnected",
        f"[1] {table.reason(1, 0)}",
    ]
    html = table._repr_html_()
    assert "<th>&lt;outer&gt;</th>" in html
    assert "<tr><th>y</th><td>null [1]</td><td>disconnected</td></tr>" in html


def test_connections_refuses_what_is_not_one_call():
    for given_ in (x, [x * 2, y * 2], 3):
        with pytest.raises(TypeError, match="result of one call"):
            ofg.connections(given_)
    with pytest.raises(KeyError, match="no single input named 'w'"):
        ofg.connections(x * y)["w", 0]
    with pytest.raises(IndexError, match="2 input"):
        ofg.connections(x * y)[2, 0]


def test_rules_shape_the_table():
    entries = [disconnected_type(), grad_not_implemented("mine", 1, y, "Hard."), lambda i, o, g: 4 * g[0]]
    out = OpFromGraph([x, y, z], [x * y], pullback=entries)(x, y, z)
    assert ofg.connections(out).tolist() == [["disconnected"], ["null"], ["connected"]]
    assert "Hard." in ofg.connections(out).reason(1, 0)
    assert is_disconnected(ofg.jvp(out, x, T, return_disconnected="disconnected"))
    assert "Hard." in why_null(ofg.jvp(out, y, T, null_gradients="return"))
    assert_allclose(evaluate(ofg.jvp(out, z, T), {x: X, y: Y, z: X}), 4 * T)


@each_inline
def test_integer_and_bool_outputs_have_zero_derivatives(inline):
    square, mask, rank = OpFromGraph([x], [x * x, x > 1, pt.argmax(x)], inline=inline)(x)
    cost = (square * mask).sum() * rank
    terms = [grad(cost, x), grad((mask * 2.0).sum(), x), ofg.jvp(cost, x, T), ofg.jvp(mask, x, T)]
    for got, expected in zip(evaluate(terms, {x: X}), [[0, 0, 6], [0, 0, 0], 1.5, [0, 0, 0]], strict=True):
        assert_allclose(got, np.array(expected, float), strict=True)


@each_route
@each_inline
def test_generators_pass_through(route, inline):
    rng = pt.random.type.random_generator_type()
    next_rng, noise = pt.random.uniform(1, 2, size=(3,), rng=rng, return_next_rng=True)
    state = pytensor.shared(np.random.default_rng(0))
    out, next_state = OpFromGraph([x, rng], [x * x * noise, next_rng], inline=inline)(x, state)
    step = pytensor.function([x], [out, route(out, x, seed)], updates={state: next_state}, mode=PLAIN)
    (first, first_slope), (second, second_slope) = step(X), step(X)
    assert_allclose([first_slope, second_slope], [2 * T * first / X, 2 * T * second / X])
    assert not np.allclose(first, second)


@each_inline
def test_scalar_type_inputs_and_outputs(inline):
    s = pytensor.scalar.float64("s")
    out = OpFromGraph([s], [pytensor.scalar.sin(s) * s], inline=inline)(s)
    tangent = pytensor.scalar.constant(np.float64(2))
    terms = [grad(pt.tensor_from_scalar(out), s), ofg.jvp(out, s, tangent), ofg.vjp(out, s, tangent)]
    assert_allclose(evaluate(terms, {s: 0.5}, PLAIN), np.array([1, 2, 2]) * (np.sin(0.5) + 0.5 * np.cos(0.5)))


@each_inline
def test_sparse_inputs_and_outputs(inline):
    S, direction = sparse.csr_dmatrix("S"), sparse.csr_dmatrix("direction")
    matrix = scipy.sparse.csr_matrix([[1.0, 0, 2], [0, 3, 0], [4, 0, 0]])
    product, doubled = OpFromGraph([S, x], [sparse.dense_from_sparse(S) @ x, S + S], inline=inline)(S, x)
    values = {S: matrix, direction: matrix.T.tocsr(), x: X}
    terms = [grad(product @ T, x), ofg.jvp(product, x, T), grad(sparse.sp_sum(doubled, sparse_grad=True), S)]
    to_x, along_x, to_matrix, along_matrix = evaluate([*terms, ofg.jvp(doubled, S, direction)], values)
    assert_allclose([to_x, along_x], [matrix.T @ T, matrix @ T])
    assert_allclose(to_matrix.toarray(), 2 * (matrix.toarray() != 0))
    assert_allclose(along_matrix.toarray(), 2 * matrix.T.toarray())


@each_inline
def test_typed_list_inputs_and_outputs(inline):
    items = TypedListType(x.type)("items")
    out, longer = OpFromGraph([items, x], [items[0] * x, items.append(x)], inline=inline)(items, x)
    terms = [grad(out.sum(), x), ofg.jvp(out, x, T), longer[1]]
    assert_allclose(evaluate(terms, {items: [Y], x: X}), [Y, Y * T, X])
    assert ofg.connections(out).tolist() == [["null", "null"], ["connected", "null"]]


def test_a_cut_first_derivative_still_depends_on_the_cut_input():
    out = OpFromGraph([x, y], [x * x * y], connection_pattern=[[True], [False]])(x, y)
    assert_allclose(evaluate(grad(grad(out.sum(), x).sum(), y), {x: X, y: Y}), 2 * X)


def test_derivatives_are_ofg_ops():
    out = OpFromGraph([x], [pt.sin(x)], name="wave")(x)
    terms = [grad(out.sum(), x), pushforward(out, x, seed, use_op_pushforward=True)]
    assert [(type(t.owner.op), str(t.owner.op)) for t in terms] == [
        (OpFromGraph, "wave_pullback"),
        (OpFromGraph, "wave_pushforward"),
    ]
