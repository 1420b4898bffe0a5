"""Random nested programs, run through ofg and through dual numbers, which know nothing of the wrapping.

Some calls are vectorized, which the dual numbers do a row at a time. Others are the step of a scan, or a branch.

As a program, this checks a range of seeds: `python -m tests.ofg.random_graphs 0 10000`.
"""

import itertools
import sys
import traceback
import warnings
from dataclasses import dataclass

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.testing import assert_allclose
from pytensor.compile import builders
from pytensor.conditional.op import ifelse
from pytensor.gradient import disconnected_grad, grad, pushforward, undefined_grad
from pytensor.graph.replace import vectorize_graph
from pytensor.scan.utils import until

import ofg
from ofg.autodiff.links import is_null
from tests.ofg import duals
from tests.support import PLAIN, REWRITTEN, evaluate, jaxified

LENGTH, N_INPUTS = 3, 3
DEPTHS = 1, 2, 1, 3, 1, 2, 1, 2  # by seed, as each level takes about three times as long


def surrogates():
    """tanh with 1.5 times its true derivative, stated in each way that there is."""

    def pullback(inputs, outputs, cotangents):
        return [1.5 * (1 - outputs[0] ** 2) * cotangents[0]]

    ops = [ofg.op(lambda x: pt.tanh(x), inline=inline) for inline in (None, False, None)]
    for op in ops[0], ops[2]:
        op.pullback(pullback)
    for op in ops[1], ops[2]:
        op.pushforward(lambda inputs, tangents, op=op: [1.5 * (1 - op(inputs[0]) ** 2) * tangents[0]])
    return ops


def ragged_surrogate():
    """The same again, where only the rule has a length that depends on values."""
    op = ofg.op(lambda x: pt.tanh(x))

    @op.pullback
    def _(inputs, outputs, cotangents):
        term, k = (1 - outputs[0] ** 2) * cotangents[0], count(inputs[0])
        return 1.5 * pt.concatenate([term[:k], term[k:]])

    return op


def with_residual():
    """exp, whose rule reads a second output that it gives no derivative, and whose length depends on values."""
    op = ofg.op(lambda x: (pt.exp(pt.sin(x)), pt.tile(pt.cos(x), 1 + count(x))))
    op.pullback(lambda inputs, outputs, cotangents: cotangents[0] * outputs[0] * outputs[1][:LENGTH])
    return lambda x: op(x)[0]


def count(x):
    return (x > CUT).sum()


def first(x):
    return np.arange(LENGTH) < count(x)


def element(x, position):
    return duals.matmul(x, np.outer(EYE[position], np.ones(LENGTH)))


def both(function):
    return (lambda *xs: function(pt, *xs)), (lambda *xs: function(duals, *xs))


def linear(in_pytensor, *matrices):
    return in_pytensor, lambda *xs: sum(duals.matmul(x, np.array(m)) for x, m in zip(xs, matrices, strict=True))


def total(x):
    return duals.matmul(x, np.ones((LENGTH, LENGTH)))


def dual_surrogate(x):
    return duals.lift(x, np.tanh, dual_surrogate, lambda _, y: 1.5 * (1 - y * y))


def dual_root(x):
    return duals.exp(0.5 * duals.log(x))


def two_taps(x, y):
    return pytensor.scan(
        lambda e, a, b: pt.sin(a * b + e), [x], [{"initial": y[:2], "taps": [-2, -1]}], return_updates=False
    )


def dual_two_taps(x, y):
    rows = [element(y, 0), element(y, 1)]
    for i in range(LENGTH):
        rows.append(duals.sin(rows[-2] * rows[-1] + element(x, i)))
    return sum(row * unit for row, unit in zip(rows[2:], EYE, strict=True))


def stops_early(x, y):
    return pytensor.scan(lambda e, s: (pt.sin(s + e), until(e > CUT)), [x], [y], return_updates=False)[-1]


def dual_stops_early(x, y):
    for i in range(LENGTH):
        y = duals.sin(y + element(x, i))
        if (x > CUT)[i]:
            break
    return y


def dual_cumprod(x):
    a, b, c = (element(x, i) for i in range(LENGTH))
    return a * (EYE[0] + b * (EYE[1] + c * EYE[2]))


def vanishing(x):
    """An exact zero in the middle, which has a slope."""
    return x - (disconnected_grad(x) if hasattr(x, "owner") else duals.value(x)) * EYE[1]


EYE, CUT = np.eye(LENGTH), 0.1234
WITH_ZERO, LIMITS = np.array([0.0, 1.0, 0.5]), np.array([np.inf, 1.0, -np.inf])
MIDDLE, PADDED = np.outer(EYE[1], EYE[1]), np.array([[0, 1, 0], [0, 0, 0], [0, 0, 1]])
# name: (arity, in PyTensor, on duals). Every value is a vector of one length, and stays of moderate size.
PRIMITIVES = {
    "sin": (1, pt.sin, duals.sin),
    "gauss": (1, *both(lambda xp, x: xp.exp(-1 * x * x))),
    "reverse": (1, *linear(lambda x: x[::-1], EYE[::-1])),
    "center": (1, *linear(lambda x: x - x.mean(), EYE - 1 / LENGTH)),
    "gather": (1, *linear(lambda x: x[[2, 0, 2]], EYE[:, [2, 0, 2]])),
    "softmax": (1, pt.special.softmax, lambda x: duals.exp(x) / total(duals.exp(x))),
    "log_sum_exp": (1, lambda x: x - pt.log(pt.exp(x).sum()), lambda x: x - duals.log(total(duals.exp(x)))),
    "masked_log": (1, *both(lambda xp, x: xp.where(x > CUT, xp.log(1 + x * x), 0))),
    "count": (1, *both(lambda xp, x: (x > CUT).astype("int64").cumsum() * 0.5)),
    "add": (2, *both(lambda xp, x, y: x + y)),
    "mul": (2, *both(lambda xp, x, y: xp.sin(x * y))),
    "ratio": (2, *both(lambda xp, x, y: x / (2 + y * y))),
    "dot": (2, lambda x, y: pt.cos(x @ y) * x, lambda x, y: duals.cos(total(x * y)) * x),
    "join": (2, *linear(lambda x, y: pt.concatenate([x[1:], y[:1]]), np.eye(LENGTH, k=-1), np.eye(LENGTH, k=2))),
    "choose": (2, *both(lambda xp, x, y: xp.where(x > CUT, x, y))),
    "length": (2, lambda x, y: x / y.shape[0], lambda x, y: x / LENGTH),
    "set": (2, *linear(lambda x, y: x[1].set(y[0]), EYE - MIDDLE, np.outer(EYE[0], EYE[1]))),
    "inc": (2, *linear(lambda x, y: x[[0, 0]].inc(y[1:]), EYE, np.outer([0, 1, 1], EYE[0]))),
    "constant": (0, lambda: pt.constant([0.5, -1.0, 2.0]), lambda: np.array([0.5, -1.0, 2.0])),
    "stop": (1, disconnected_grad, duals.value),
    "null": (1, undefined_grad, duals.value),
    **{f"surrogate{i}": (1, op, dual_surrogate) for i, op in enumerate([*surrogates(), ragged_surrogate()])},
    "residual": (1, with_residual(), lambda x: duals.exp(duals.sin(x))),
    "pad": (1, *linear(lambda x: pt.join(0, pt.zeros(x.shape), x).reshape((x.shape[0], 2))[:, 1], PADDED)),
    # Ops, since stock's own derivatives of these are wrong.
    "two_taps": (2, ofg.op(two_taps), dual_two_taps),
    "cumprod": (1, ofg.op(lambda x: vanishing(pt.sin(x)).cumprod()), lambda x: dual_cumprod(vanishing(duals.sin(x)))),
    "tied_max": (2, ofg.op(lambda x, y: pt.stack([x, x - 1, x]).max(0) * pt.cos(y)), lambda x, y: x * duals.cos(y)),
    "zero_data": (
        2,
        ofg.op(lambda x, y: ((1 + x * x) * WITH_ZERO) ** (0.5 + pt.sin(y) / 4)),
        lambda x, y: (
            np.sign(WITH_ZERO) * duals.exp(duals.log((1 + x * x) * (WITH_ZERO + EYE[0])) * (0.5 + duals.sin(y) / 4))
        ),
    ),
    "untaken": (
        2,
        ofg.op(lambda x, y: pt.switch(x > CUT, pt.sqrt(x) * pt.sin(y + pt.log(x)), y)),
        lambda x, y: duals.where(x > CUT, dual_root(z := duals.where(x > CUT, x, 1)) * duals.sin(y + duals.log(z)), y),
    ),
    "limits": (
        2,
        ofg.op(lambda x, y: pt.sigmoid((LIMITS - x) / (2 + pt.sin(y)))),
        lambda x, y: EYE[0] + EYE[1] / (1 + duals.exp((x - 1) / (2 + duals.sin(y)))),
    ),
    "overwrite": (2, *linear(ofg.op(lambda x, y: x[[1, 1]].set(y[1:])), EYE - MIDDLE, np.outer(EYE[2], EYE[1]))),
    "pick": (2, lambda x, y: pt.sin(x * y[count(x) % LENGTH]), lambda x, y: duals.sin(x * element(y, count(x) % 3))),
}
# The lengths within these depend on values.
RAGGED = {
    "stops_early": (2, ofg.op(stops_early), dual_stops_early),
    "head": (2, lambda x, y: x + pt.sin(y[: count(x)]).sum(), lambda x, y: x + total(duals.sin(y) * first(x))),
    "mask": (2, lambda x, y: x + pt.cos(y[x > CUT]).sum(), lambda x, y: x + total(duals.cos(y) * (x > CUT))),
    "nonzero": (2, lambda x, y: x + y[(x > CUT).nonzero()[0]].sum() / 3, lambda x, y: x + total(y * (x > CUT)) / 3),
    "arange": (1, lambda x: x * (pt.arange(count(x)) / 3).sum(), lambda x: x * (np.arange(count(x)) / 3).sum()),
    "alloc": (1, lambda x: pt.alloc(pt.sin(x), count(x), LENGTH).sum(0), lambda x: duals.sin(x) * count(x)),
    "repeat": (1, lambda x: x + pt.repeat(x / 9, count(x)).sum(), lambda x: x + total(x / 9) * count(x)),
    "set_head": (2, lambda x, y: y[: count(x)].set(x[0]), lambda x, y: duals.where(first(x), element(x, 0), y)),
    "inc_mask": (2, lambda x, y: y[x > CUT].inc(x[0]), lambda x, y: y + element(x, 0) * (x > CUT)),
}
PRIMITIVES |= RAGGED
NOT_ON_JAX = {*RAGGED, "surrogate3", "residual", "null"}
# How an argument of a vectorized call is batched: (its batch shape, whether that is static). Its rows are the
# vector and its reverse, and the result is the sum of the output's rows with these weights.
BATCHES = [((), True), ((), True), ((2,), True), ((2,), False), ((1,), True), ((2, 1), True)]
WEIGHTS = np.array([[0.4, -0.3], [0.2, 0.5]])


@dataclass
class Program:
    n_inputs: int
    steps: list  # (a primitive's name or a Program, positions of its operands)
    outputs: list
    inline: bool | None = None
    decorated: bool = False
    pattern: list | None = None
    batches: list | None = None
    checkpoint: bool = False
    holder: str | None = None  # what the call is made in


def draw(rng, n_inputs, depth, names):
    steps, n_values = [], n_inputs

    def recent(count):
        return [int(n_values * rng.random() ** 0.5) for _ in range(count)]

    for _ in range(rng.integers(1, 5)):
        earlier = [what for what, _ in steps if isinstance(what, Program)]
        if earlier and rng.random() < 0.2:
            what = earlier[-1]
        elif depth and rng.random() < 0.45:
            what = draw(rng, rng.integers(1, 4), depth - 1, names)
        else:
            what = names[rng.integers(len(names))]
        steps.append((what, recent(what.n_inputs if isinstance(what, Program) else PRIMITIVES[what][0])))
        n_values += len(what.outputs) if isinstance(what, Program) else 1
    outputs = [n_values - 1, *recent(rng.integers(3))]
    pattern = (rng.random((n_inputs, len(outputs))) < 0.7).tolist() if rng.random() < 0.15 else None
    batches = [BATCHES[i] for i in rng.integers(len(BATCHES), size=n_inputs)] if rng.random() < 0.35 else None
    inline = [None, True, False][rng.integers(3)]
    holder = rng.choice(["scan", "branch", "stock", None], p=[0.12, 0.12, 0.06, 0.7])
    return Program(n_inputs, steps, outputs, inline, rng.random() < 0.3, pattern, batches, rng.random() < 0.15, holder)


def interpret(program, inputs, primitive, call):
    values = list(inputs)
    for what, operands in program.steps:
        arguments = [values[position] for position in operands]
        values += call(what, arguments) if isinstance(what, Program) else [primitive(what, arguments)]
    return [values[position] for position in program.outputs]


def in_pytensor(program, inputs):
    return interpret(program, inputs, lambda name, arguments: PRIMITIVES[name][1](*arguments), call_as_op)


def call_as_op(program, arguments):
    def in_scan(first, *rest):
        def step(state, *rest):
            update, *others = call_batched(program, [state, *rest])
            return [pt.specify_shape(pt.sin(state + update), LENGTH), *others]

        start = pt.specify_shape(first, LENGTH)
        given = [start, *[None] * (len(program.outputs) - 1)]
        results = pytensor.scan(step, outputs_info=given, non_sequences=list(rest), n_steps=2, return_updates=False)
        states, *rows = results if isinstance(results, list) else [results]
        return [states[-1], *(each.sum(0) for each in rows)]

    def in_branch(*xs):
        return [ifelse(xs[0][0] > CUT, y, xs[0]) for y in call_batched(program, xs)]

    def in_stock(*xs):
        inputs = [x.type() for x in xs]
        return builders.OpFromGraph(inputs, call_batched(program, inputs))(*xs, return_list=True)

    holder = {"scan": in_scan, "branch": in_branch, "stock": in_stock}.get(program.holder)
    return ofg.op(holder)(*arguments) if holder else call_batched(program, arguments)


def call_batched(program, arguments):
    if program.batches is None:
        return call_one_row(program, arguments)
    rows = [pt.dvector() for _ in arguments]
    batched = {row: batch_of(x, *how) for row, x, how in zip(rows, arguments, program.batches, strict=True)}
    return [
        (output * WEIGHTS[..., None]).sum((0, 1)) for output in vectorize_graph(call_one_row(program, rows), batched)
    ]


def batch_of(x, shape, is_static):
    if 2 not in shape:
        return pt.shape_padleft(x, len(shape))
    rows = pt.stack([x, x[::-1]])[: None if is_static else x.shape[0]]
    return rows[:, None] if len(shape) == 2 else rows


def call_one_row(program, arguments):
    options = {"inline": program.inline, "checkpoint": program.checkpoint}
    if program.decorated and program.pattern is None:
        return ofg.op(lambda xs: in_pytensor(program, xs), **options)(list(arguments))
    inputs, options = [pt.dvector() for _ in arguments], options | {"connection_pattern": program.pattern}
    return ofg.OpFromGraph(inputs, in_pytensor(program, inputs), **options)(*arguments, return_list=True)


def on_duals(program, inputs):
    return interpret(program, inputs, lambda name, arguments: PRIMITIVES[name][2](*arguments), call_on_duals)


def call_on_duals(program, arguments):
    if program.holder == "branch" and not (arguments[0] > CUT)[0]:
        return [arguments[0]] * len(program.outputs)
    if program.holder != "scan":
        return batch_on_duals(program, arguments)
    (state, *rest), totals = arguments, [0] * (len(program.outputs) - 1)
    for _ in range(2):
        update, *others = batch_on_duals(program, [state, *rest])
        state, totals = duals.sin(state + update), [t + other for t, other in zip(totals, others, strict=True)]
    return [state, *totals]


def batch_on_duals(program, arguments):
    if program.batches is None:
        return row_on_duals(program, arguments)
    totals = [0] * len(program.outputs)
    for i, j in itertools.product(range(2), repeat=2):
        is_reversed = [{(2,): j, (2, 1): i}.get(shape) for shape, _ in program.batches]
        row = [duals.matmul(x, EYE[::-1]) if flag else x for x, flag in zip(arguments, is_reversed, strict=True)]
        totals = [t + output * WEIGHTS[i, j] for t, output in zip(totals, row_on_duals(program, row), strict=True)]
    return totals


def row_on_duals(program, arguments):
    level = max(map(duals.level, arguments))
    if program.pattern is None or not level:
        return on_duals(program, arguments)
    primals, tangents = zip(*(duals.split(argument, level) for argument in arguments), strict=True)
    results = []
    for j, primal in enumerate(row_on_duals(program, primals)):
        cut = [
            duals.Dual(p, t * float(row[j]), level)
            for p, t, row in zip(primals, tangents, program.pattern, strict=True)
        ]
        results.append(duals.Dual(primal, duals.split(on_duals(program, cut)[j], level)[1], level))
    return results


def links(program, inputs):
    """For each output, a dict from the inputs that it is linked to, to whether the link is null."""

    def merged(dicts):
        return {source: any(d.get(source) for d in dicts) for d in dicts for source in d}

    def primitive(name, arguments):
        if name in ("stop", "null"):
            return dict.fromkeys(arguments[0], True) if name == "null" else {}
        return merged(arguments[:1] if name == "length" else arguments)

    def call(inner, arguments):
        if inner.holder == "branch":
            return [merged([found, arguments[0]]) for found in plain_call(inner, arguments)]
        if inner.holder != "scan":
            return plain_call(inner, arguments)
        state, *rest = arguments
        for _ in range(2):
            state = merged([state, plain_call(inner, [state, *rest])[0]])
        return [state, *plain_call(inner, [state, *rest])[1:]]

    def plain_call(inner, arguments):
        pattern = inner.pattern or np.ones((inner.n_inputs, len(inner.outputs)))
        return [
            links(inner, [found if row[j] else {} for found, row in zip(arguments, pattern, strict=True)])[j]
            for j in range(len(inner.outputs))
        ]

    return interpret(program, inputs, primitive, call)


def has_null(program):
    return any(has_null(what) if isinstance(what, Program) else what == "null" for what, _ in program.steps)


def check(seed):
    rng = np.random.default_rng(seed)
    on_jax = seed % 17 == 1
    program = draw(
        rng, N_INPUTS, DEPTHS[seed % len(DEPTHS)], [name for name in PRIMITIVES if not (on_jax and name in NOT_ON_JAX)]
    )
    program.pattern = program.batches = program.holder = None
    xs = [pt.tensor(shape=[LENGTH if on_jax else None]) for _ in range(N_INPUTS)]
    point, tangents = (list(rng.normal(size=(N_INPUTS, LENGTH))) for _ in range(2))
    cotangents = list(rng.normal(size=(len(program.outputs), LENGTH)))
    # Some seeds are left out, which makes them disconnected.
    moved = [i for i in range(N_INPUTS) if rng.random() < 0.7] or [0]
    used = [j for j in range(len(cotangents)) if rng.random() < 0.7] or [0]
    tangents = [t * (i in moved) for i, t in enumerate(tangents)]
    cotangents = [c * (j in used) for j, c in enumerate(cotangents)]

    values, jacobian, hessian = duals.derivatives(lambda xs: on_duals(program, xs), point)
    jvps, vjps = np.einsum("jaib,ib->ja", jacobian, tangents), np.einsum("jaib,ja->ib", jacobian, cotangents)
    # Cut derivatives make this asymmetric: its last axes are those of the later differentiation.
    curvature = np.einsum("jaibkc,ja->ibkc", hessian, cotangents)
    hvps, reverse_hvps = (np.einsum(spec, curvature, tangents) for spec in ("ibkc,kc->ib", "ibkc,ib->kc"))

    bare, wrapped = in_pytensor(program, xs), call_as_op(program, xs)
    table = links(program, [{i: False} for i in range(N_INPUTS)])
    kinds = {None: "disconnected", False: "connected", True: "null"}
    assert ofg.connections(wrapped).tolist() == [[kinds[row.get(i)] for row in table] for i in range(N_INPUTS)]
    null_vjp = [any(table[j].get(i) for j in used) for i in range(N_INPUTS)]
    null_jvp = [any(row.get(i) for i in moved) for row in table]

    comparisons = {}

    def compare(route, terms, expected, nulls=None):
        if nulls is not None:
            assert list(map(is_null, terms)) == nulls, route
        for position, (term, value) in enumerate(zip(terms, expected, strict=True)):
            if not is_null(term):
                comparisons[route, position] = term, value

    wrt, seeds = [xs[i] for i in moved], [pt.constant(tangents[i]) for i in moved]
    quiet = {"null_gradients": "return"}
    for name, outputs in {"bare": bare, "wrapped": wrapped}.items():
        cost = pt.add(*(outputs[j] @ cotangents[j] for j in used))
        by_grad = grad(cost, xs, disconnected_inputs="ignore", **quiet)
        by_vjp = ofg.vjp([outputs[j] for j in used], xs, [cotangents[j] for j in used], **quiet)
        by_jvp = ofg.jvp(outputs, wrt, seeds, **quiet)
        compare(f"{name} value", outputs, values)
        compare(f"{name} grad", by_grad, vjps, null_vjp)
        compare(f"{name} vjp", by_vjp, vjps, null_vjp)
        compare(f"{name} jvp", by_jvp, jvps, null_jvp)

        first = [pt.zeros(LENGTH) + undefined_grad(x) if is_null(g) else g for g, x in zip(by_grad, xs, strict=True)]
        second = ofg.jvp(first, wrt, seeds, **quiet)
        second = [g if is_null(g) else h for g, h in zip(by_grad, second, strict=True)]
        compare(f"{name} jvp of grad", second, hvps, None if has_null(program) else [False] * N_INPUTS)

    # Stock's forward drivers are right only on one op.
    for j, output in enumerate(wrapped):
        if not null_jvp[j]:
            for direct in (False, True):
                term = pushforward(output, wrt, seeds, disconnected_outputs="ignore", use_op_pushforward=direct)
                compare(f"pushforward {direct} {j}", [term], [jvps[j]], [False])

    if not has_null(program):
        slope = pt.add(*(term @ tangent for term, tangent in zip(by_grad, tangents, strict=True)))
        compare("grad of grad", grad(slope, xs, disconnected_inputs="ignore"), reverse_hvps)
        by_stock = pt.add(*(term @ cotangent for term, cotangent in zip(by_jvp, cotangents, strict=True)))
        compare("grad of jvp", grad(by_stock, xs, disconnected_inputs="ignore"), reverse_hvps)
        compare("vjp of jvp", ofg.vjp(by_jvp, xs, cotangents), reverse_hvps)

    if on_jax:
        with jax.enable_x64():
            function = jaxified(xs, [pt.add(*(wrapped[j] @ cotangents[j] for j in used))])
            gradient = jax.grad(lambda point: function(*point)[0])
            got = jax.jit(lambda point: jax.jvp(gradient, [point], [tangents]))(point)
        assert_allclose(got, [vjps, hvps], rtol=1e-9, atol=1e-11, err_msg="jax.grad, and its jvp")

    mode = REWRITTEN if seed % 5 == 0 else PLAIN
    terms, arguments = [term for term, _ in comparisons.values()], dict(zip(xs, point, strict=True))
    try:
        results = evaluate(terms, arguments, mode)
    except AssertionError as error:
        if "max'ed out" not in str(error):
            raise
        # This stock rewrite and `local_dimshuffle_alloc` can undo each other for ever. By default that is only logged.
        results = evaluate(terms, arguments, mode.excluding("local_blockwise_alloc_inputs"))
    for got, (route, (_, expected)) in zip(results, comparisons.items(), strict=True):
        assert_allclose(got, np.asarray(expected), rtol=1e-9, atol=1e-11, err_msg=str(route), strict=True)


if __name__ == "__main__":
    pytensor.config.on_opt_error = pytensor.config.on_shape_error = "raise"
    pytensor.config.cxx = ""
    warnings.simplefilter("ignore")
    seeds, failed = range(int(sys.argv[1]), int(sys.argv[2])), []
    for seed in seeds:
        try:
            check(seed)
        except Exception:
            failed.append(seed)
            print(f"seed {seed}\n{traceback.format_exc(limit=-4)}", flush=True)
    print(f"{len(seeds) - len(failed)} passed, {len(failed)} failed")
    sys.exit(bool(failed))
