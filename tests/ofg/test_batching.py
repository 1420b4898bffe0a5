"""Vectorized ops: against the same op called on one row at a time, and against closed forms."""

import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.gradient import grad, undefined_grad, zero_grad
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.raise_op import Assert
from pytensor.scan.utils import until
from pytensor.tensor.blockwise import Blockwise

import ofg
from ofg import OpFromGraph
from ofg.autodiff.derivatives import Definition
from ofg.autodiff.rules import Mode, Rule
from ofg.composite.batching import _BatchedRule
from tests.ofg.routes import each_inline
from tests.support import PLAIN, REWRITTEN, T, Y, compile_graph, evaluate, ops_of

x, y, n, M, N = pt.dvector("x"), pt.dvector("y"), pt.lscalar("n"), pt.dmatrix("M"), pt.lvector("N")
# A first row that is longer than a later one of length 1 is what stock's loop would stretch.
ROWS, COUNTS = np.array([[0.4, 0.8, 0.5], [0.6, 0.1, 0.2], [0.9, 0.2, 0.7]]), np.array([3, 1, 2])
HEAD = np.arange(3) < COUNTS[:, None]
TABLE = {M: ROWS, N: COUNTS}


def batched(outputs):
    return vectorize_graph(outputs, {x: M, n: N})


def has_loop(output):
    return any(isinstance(node.op, Blockwise) for node in toposort(output.owner.op.body.outputs))


def derivatives(out, wrt):
    slope = ofg.vjp(pt.sin(out).sum(), wrt, 1.0)
    seed = pt.second(wrt, T)
    return [out, slope, ofg.jvp(out, wrt, seed), ofg.jvp(slope, wrt, seed), grad((slope * T).sum(), wrt)]


def last_state(step, n_steps):
    return pytensor.scan(step, outputs_info=x, non_sequences=x, n_steps=n_steps, return_updates=False)[-1]


RAGGED = {
    "slice": lambda: (x[:n] ** 3).sum(),
    "arange": lambda: pt.sin(pt.arange(n) * x[0]).sum(),
    "mask": lambda: (x[x > 0.3] ** 3).sum(),
    "nonzero": lambda: (x[pt.nonzero(x > 0.3)[0]] ** 3).sum(),
    "alloc": lambda: pt.alloc(x[0] ** 3, n).sum(),
    "reshape": lambda: (pt.tile(x, 2).reshape((n, -1))[0] ** 3).sum(),
    "repeat": lambda: pt.repeat(x**3, n).sum(),
    "split": lambda: (pt.split(x, [n, 3 - n], n_splits=2)[0] ** 3).sum(),
    "solve": lambda: pt.linalg.solve(pt.outer(x, x)[:n, :n] + pt.eye(n), x[:n]).sum(),
    "steps": lambda: last_state(lambda state, x: pt.sin(state * x), n),
    "until": lambda: last_state(lambda state, x: (1.5 * state + x * x, until(state.sum() > 3)), 9),
    "nested": lambda: pt.sin(ofg.op(lambda x, n: x[:n] ** 2)(x, n)).sum(),
    # Only the derivatives of these are ragged.
    "written slice": lambda: x[:n].set(x[0] ** 3) ** 2,
    "written mask": lambda: x[x > 0.3].inc(x[0] ** 3) ** 2,
}


@pytest.mark.sampled(7)
@pytest.mark.parametrize("name", RAGGED)
def test_each_row_may_have_lengths_of_its_own(name):
    out = OpFromGraph([x, n], [RAGGED[name]()])(x, n)
    one_row = compile_graph([x, n], derivatives(out, x), PLAIN)
    expected = map(np.stack, zip(*map(one_row, ROWS, COUNTS, strict=True), strict=True))
    for got, wanted in zip(evaluate(derivatives(batched(out), M), TABLE, PLAIN), expected, strict=True):
        assert_allclose(got, wanted, rtol=1e-12, atol=1e-14, strict=True)


@pytest.mark.parametrize("mode", [pytest.param(REWRITTEN, id="py"), "CVM", "NUMBA", "OFG_TORCH"])
def test_every_backend_runs_the_loop(mode):
    out = batched(ofg.op(lambda x, n: (x[:n] ** 3).sum())(x, n))
    value, slope = evaluate([out, grad(out.sum(), M)], TABLE, mode)
    assert_allclose(value, (ROWS**3 * HEAD).sum(1))
    assert_allclose(slope, 3 * ROWS**2 * HEAD)


@each_inline
@pytest.mark.parametrize("rule", ["pullback", "pushforward"])
def test_a_rule_may_be_ragged_where_the_body_is_not(rule, inline):
    op = ofg.op(lambda x, n: 2 * x, inline=inline)

    def head_of_product(inputs, *rest):
        term = (inputs[0] * rest[-1][0])[inputs[1] :].set(0) + 0 * inputs[0][: inputs[1]].sum()
        return [term, pytensor.gradient.disconnected_type()] if rule == "pullback" else term

    getattr(op, rule)(head_of_product)
    out = batched(op(x, n))
    slope = grad(out.sum(), M)
    assert not has_loop(out)
    got = evaluate([slope, ofg.jvp(out, M, ROWS), grad(slope.sum(), M)], TABLE, PLAIN)
    assert_allclose(got, [ROWS * HEAD, ROWS**2 * HEAD, HEAD])


def test_a_ragged_output_raises_only_if_it_is_used_and_its_rows_differ():
    op = ofg.op(lambda x, n: (pt.exp(x[:n]).sum(), pt.exp(x[:n])))
    op.pullback(lambda i, o, g: [pt.zeros_like(i[0])[: i[1]].set(g[0] * o[1]), pytensor.gradient.disconnected_type()])
    total, terms = batched(op(x, n))
    slope = grad(total.sum(), M)
    assert_allclose(evaluate([slope, grad(slope.sum(), M)], TABLE), [np.exp(ROWS) * HEAD] * 2)
    compiled = compile_graph([M, N], terms)
    assert_allclose(compiled(ROWS, [2, 2, 2]), np.exp(ROWS[:, :2]))
    with pytest.raises(ValueError, match="different lengths in different rows"):
        compiled(ROWS, [3, 1, 1])


def test_an_argument_that_rows_share_gets_their_sum_and_each_output_its_own_batch():
    column, one = pt.dtensor3(shape=(None, 1, None)), pt.dvector(shape=(1,))
    op = OpFromGraph([x, n, y], [(x[:n] * y.sum()).sum(), 2 * y, x.shape[0] * y])
    total, doubled, scaled = vectorize_graph(op(x, n, one), {x: column, n: N})
    assert [v.type.shape for v in (total, doubled, scaled)] == [(None, None), (1,), (None, 1, 1)]
    values = {column: ROWS[:2, None], N: COUNTS, one: [2.0]}
    to_column, to_one = evaluate(grad(total.sum() + doubled.sum(), [column, one]), values, PLAIN)
    assert_allclose(to_column, [[2 * HEAD.sum(0)]] * 2)
    assert_allclose(to_one, [(ROWS[:2] @ HEAD.T).sum() + 2])


def test_a_looped_op_keeps_its_links_and_takes_other_dtypes():
    op = OpFromGraph(
        [x, n, y], [x[:n].sum() * undefined_grad(y), x[:n].sum() + y], connection_pattern=[[1, 0], [1, 1], [1, 1]]
    )
    outputs = batched(op(x, n, y))
    assert ofg.connections(outputs).tolist() == ofg.connections(op).tolist()
    A, b = pt.fmatrix(), pt.fvector()
    narrow = pickle.loads(pickle.dumps(outputs[1].owner.op))(A, N, b)[1]
    got = evaluate(narrow, {A: ROWS.astype("float32"), N: COUNTS, b: Y.astype("float32")}, PLAIN)
    assert_allclose(got, ((ROWS * HEAD).sum(1, keepdims=True) + Y).astype("float32"), rtol=1e-6, strict=True)


def test_only_the_taken_branch_runs():
    out = batched(OpFromGraph([x, n], [pytensor.ifelse(n < 3, x[n], x[0])])(x, n))
    assert_allclose(evaluate(out, TABLE), [0.4, 0.1, 0.7])


def test_an_overwritten_value_gets_no_gradient():
    out = batched(OpFromGraph([x], [pt.zeros(2)[[0, 0, 1]].set(x)])(x))
    assert_allclose(evaluate(grad(out.sum(), M), TABLE), [[0, 1, 1]] * 3)


def test_a_subclass_differentiates_one_row_at_a_time():
    class Centred(OpFromGraph):
        def pullback(self, inputs, outputs, cotangents):
            return [cotangents[0] - cotangents[0].mean()]

    out = batched(Centred([x], [2 * x])(x))
    assert_allclose(evaluate(ofg.vjp(out, M, ROWS), TABLE), ROWS - ROWS.mean(1, keepdims=True))


def test_a_generator_is_refused_in_a_loop():
    rng = pt.random.rng()
    draws = pt.random.normal(size=n, rng=rng, return_next_rng=True)[1]
    with pytest.raises(NotImplementedError, match="a row at a time, which rules out a RandomGenerator"):
        batched(OpFromGraph([n, rng], [draws.sum()])(n, rng))


def test_batches_must_broadcast():
    with pytest.raises(ValueError, match=r"batch shapes \[\(2,\), \(3,\)\]"):
        vectorize_graph(OpFromGraph([x, y], [x + y])(x, y), {x: pt.dmatrix(shape=(2, 3)), y: pt.dmatrix(shape=(3, 3))})


@pytest.mark.parametrize(
    ("formula", "shape"),
    [
        (lambda: pt.diag(pt.exp(x)), (4, 4)),
        (lambda: pt.zeros(x.shape) + x[:n].sum(), (4,)),
        (lambda: x.reshape((2, x.shape[0] // 2)), (2, 2)),
        (lambda: x.shape[0] / 2, ()),
    ],
)
def test_static_shapes_are_kept(formula, shape):
    table, counts = pt.dtensor3(shape=(5, 1, 4)), pt.lmatrix(shape=(5, 1))
    out = vectorize_graph(OpFromGraph([x, n], [formula()])(x, n), {x: table, n: counts})
    assert out.type.shape == (5, 1, *shape)


def test_lengths_that_the_rows_share_need_no_loop():
    padded = pt.concatenate([Assert()(x, x[0] > 0, n > 0), pt.zeros(x.shape)]).reshape((2, x.shape[0]))
    out = vectorize_graph(OpFromGraph([x, n], [padded[:, :n] * pt.arange(x.shape[0]).sum()])(x, n), {x: M})
    assert not has_loop(out)
    assert_allclose(evaluate(out, {M: ROWS, n: 2}), np.stack([3 * ROWS, 0 * ROWS], 1)[..., :2])


@each_inline
@pytest.mark.parametrize("batch", [(4,), (0,), (2, 3)])
def test_vectorizing_needs_no_loop(batch, inline):
    M, m = pt.tensor(shape=(None,) * (len(batch) + 1)), np.random.default_rng(0).normal(size=(*batch, 3))
    op = OpFromGraph([x, y], [(pt.sin(x) * y).sum() + zero_grad(x)[0], 2 * y], inline=inline)
    total, doubled = vectorize_graph(op(x, y), {x: M})
    compiled = compile_graph([M, y], [total, doubled, *grad(total.sum(), [M, y]), ofg.jvp(total, y, T)])
    assert not any(isinstance(op, Blockwise) for op in ops_of(compiled))
    expected = [np.sin(m) @ Y + m[..., 0], 2 * Y, np.cos(m) * Y, np.sin(m).reshape(-1, 3).sum(0), np.sin(m) @ T]
    for got, wanted in zip(compiled(m, Y), expected, strict=True):
        assert_allclose(got, wanted, strict=True)


def test_a_pickle_that_holds_batched_rules_gives_their_gradients():
    """Such is the state of a vectorized op from before `Definition.core`."""
    core = OpFromGraph([x, y], [pt.round(x) + y], pullback=lambda i, o, g: [3 * i[1] * g[0], o[0] * g[0]])
    op = batched(core(x, y)).owner.op
    old = op.redefined(Definition(op.body, {Mode.REVERSE: Rule(Mode.REVERSE, _BatchedRule(core, Mode.REVERSE))}))
    del old.definition.__dict__["core"], old.definition.rules[Mode.REVERSE].from_python
    out = pickle.loads(pickle.dumps(old))(M, y)
    to_rows, to_shared = evaluate(grad(out.sum(), [M, y]), {M: ROWS, y: Y}, PLAIN)
    assert_allclose(to_rows, [3 * Y] * 3)
    assert_allclose(to_shared, (ROWS.round() + Y).sum(0))
