"""Random fusible graphs and their gradients, on many shapes and strides, against the Python linker.

As a program, it checks a range of seeds.
"""

import inspect
import sys
import warnings
from contextlib import suppress

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.gradient import disconnected_grad
from pytensor.graph.traversal import toposort
from pytensor.tensor.math import Max

import ofg
from ofg.graph.rebuilding import copy_node, replay
from tests.backends.numba.random_extras import EXTRAS, Draw
from tests.support import PLAIN, REWRITTEN, loops_of

UNARY = [pt.tanh, pt.sigmoid, pt.softplus, pt.sin, pt.erf, pt.neg, pt.arctan, lambda v: pt.log1p(v * v)]
BINARY = [
    pt.add,
    pt.mul,
    pt.sub,
    lambda a, b: pt.maximum(a, b - 0.125),
    lambda a, b: pt.switch(a > 0.3, a, b),
    lambda a, b: a / (2 + b * b),
]
REDUCTIONS = [pt.sum, pt.mean, pt.max, pt.min, pt.logsumexp]
# Each takes two arrays and indices along their first axis, and gives an array shaped like the first.
MOVES = [
    lambda a, b, at: a[::-1],
    lambda a, b, at: pt.concatenate([a[1:], pt.tanh(a[:1])]),
    lambda a, b, at: pt.concatenate([a[1::2], -a[::2]]),
    lambda a, b, at: pt.zeros_like(a)[1:].inc(a[:-1] * a[1:]),
    lambda a, b, at: pt.cos(a)[:-2].inc(a[2:]),
    lambda a, b, at: a - a[-1],
    lambda a, b, at: a[at],
    lambda a, b, at: pt.zeros_like(a)[at].inc(pt.sin(a)),
    lambda a, b, at: pt.logsumexp(pt.stack([a, a * b, -a], axis=-1), axis=-1),
    lambda a, b, at: pt.special.softmax(pt.stack([a, a + b]), axis=0)[1],
    lambda a, b, at: pt.special.softmax(a, axis=0),
    lambda a, b, at: pt.concatenate(ofg.split(a, [a.shape[0] // 2, a.shape[0] - a.shape[0] // 2])[::-1]),
    lambda a, b, at: pt.tanh(a[:, None] - a[None, :7]).mean(1),
]
LAYOUTS = [
    lambda a: a,
    np.asfortranarray,
    lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    lambda a: np.flip(np.flip(a).copy()),
    lambda a: np.broadcast_to(a[..., :1], a.shape),
    lambda a: _unaligned(a, gap=0),
    lambda a: _unaligned(a, gap=3),
]
SHAPES = {
    1: [(0,), (1,), (7,), (64,), (519,), (4103,)],
    2: [(0, 3), (3, 0), (1, 1), (2, 5), (1100, 4), (3, 2100), (33, 100), (150, 70), (40, 16)],
    3: [(2, 0, 2), (2, 3, 4), (600, 2, 2), (5, 20, 37), (2, 2, 600), (17, 1, 13), (3, 200, 5)],
}


def _unaligned(array, gap):
    """A copy at an odd address, with this many bytes between elements, as in a field of packed records."""
    record = np.dtype([("value", array.dtype), ("gap", "u1", gap)])
    copy = np.zeros(1 + array.size * record.itemsize, "u1")[1:].view(record)["value"].reshape(array.shape)
    copy[...] = array
    return copy


def _sharing_ties(node, inputs):
    """Stock gives each of several equal maxima the whole cotangent, and a broadcast argument is full of those."""
    outputs = copy_node(node, inputs)
    if not isinstance(node.op, Max):
        return outputs
    (x,), axis = inputs, node.op.axis
    is_top = pt.eq(x, x.max(axis, keepdims=True)).astype(x.dtype)
    return [disconnected_grad(outputs[0]) + ((x - disconnected_grad(x)) * is_top).sum(axis) / is_top.sum(axis)]


def check(seed, extra=None):
    """`extra` is one of `EXTRAS`, which the seed picks by default."""
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    def some_axes():
        return tuple(np.flatnonzero(rng.random(rank) < 0.5).tolist())

    rank, dtype = pick([1, 2, 2, 3]), pick(["float64", "float64", "float64", "float32"])
    patterns = [[False] * rank, *(rng.random((2, rank)) < 0.4)]
    inputs = [pt.tensor(dtype=dtype, shape=[1 if unit else None for unit in pattern]) for pattern in patterns]
    axis, at = int(rng.integers(rank)), pt.vector(dtype=pick(["int64", "int16"]))
    pool = [pt.tanh(inputs[0]) * inputs[1], *inputs]
    # An extreme's gradient jumps at ties, which the other precision would break differently.
    reductions = REDUCTIONS if dtype == "float64" else REDUCTIONS[:2]
    squash = pt.tanh if dtype == "float64" else pt.arctan  # near 1, the slope 1 - tanh**2 has few digits in float32
    for kind in rng.random(pick([2, 4, 6])):
        a, b = pool[0], pick(pool)
        if kind < 0.25:
            reduce = pick(reductions)
            terms = inputs[0] if reduce in (pt.max, pt.min) else a
            pool.append(squash(reduce(terms, some_axes(), keepdims=True) / 10))
            pool.insert(0, pick(BINARY)(a, pool[-1]))
        elif kind < 0.55:
            pool.insert(0, pick(MOVES)(a.swapaxes(0, axis), b.swapaxes(0, axis), at).swapaxes(0, axis))
        else:
            pool.insert(0, pick(UNARY)(a) if kind < 0.7 else pick(BINARY)(a, b))
    outputs = [pt.sin(pool[0]).sum(), pick(pool), pt.tanh(pool[1] + inputs[0]).sum(some_axes())]

    short, state = inputs[0].type(), pytensor.shared(np.zeros([0] * rank, dtype))
    rows = [variable.swapaxes(0, axis) for variable in (pool[0].astype(dtype), inputs[0], short)]
    draw = Draw(rng, *rows, at, state.swapaxes(0, axis))
    extras = (extra or pick(EXTRAS))(draw)
    updates = [(state, new.swapaxes(0, axis)) for new in draw.updates]

    def compiled(outputs, extra, mode):
        results = [*outputs, *pytensor.grad(outputs[0], inputs, disconnected_inputs="ignore"), extra]
        # PyTensor refuses an unaligned array only where it checks its inputs, which samplers turn off.
        options = {"mode": mode, "updates": updates, "trust_input": True, "on_unused_input": "ignore"}
        return pytensor.function([*inputs, short, at], results, **options)

    def outcome(function, arguments, held):
        """The results and then the new state, or None if the function raises."""
        state.set_value(held, borrow=True)
        with np.errstate(all="ignore"), suppress(ValueError, IndexError):
            return [*function(*arguments), state.get_value()]

    ours = compiled(ofg.OpFromGraph([*inputs, at], outputs)(*inputs, at), extras[0], "NUMBA")
    outputs = replay(toposort(outputs), outputs, {}, _sharing_ties)
    theirs = compiled(outputs, extras[1], PLAIN)
    assert loops_of(ours)
    layouts = LAYOUTS if rng.random() < 0.8 else LAYOUTS[:1]
    if layouts is LAYOUTS:
        _compile_for_any_layout(ours)
    for shape in SHAPES[rank]:
        n_short = 1 if shape[axis] and rng.random() < 0.5 else max(shape[axis] - 1, 0)
        shapes = [*(np.where(pattern, 1, shape) for pattern in patterns), (*shape[:axis], n_short, *shape[axis + 1 :])]
        arrays = [pick(layouts)(rng.normal(size=own).astype(dtype)) for own in shapes]
        arrays.append(pick(layouts)(rng.integers(-shape[axis], max(shape[axis], 1), shape[axis]).astype(at.dtype)))
        held = rng.normal(size=shape).astype(dtype)
        if rng.random() < 0.5:  # the first input is the state, or part of it, and the second is part of the first
            arrays[0] = pick([held, np.flip(held)] if layouts is LAYOUTS else [held])[...]
            arrays[1] = arrays[0][tuple(map(slice, shapes[1]))] if layouts is LAYOUTS and held.size else arrays[1]
        for array in arrays:
            array.flags.writeable = False
        copies = [array.copy() for array in arrays]
        expected, initial = outcome(theirs, copies, held.copy()), held.copy()
        results = outcome(ours, arrays, held)
        assert expected is not None or 0 in shape  # the last or the largest of nothing
        if 0 in shape and results is not None and (expected is None or _count_nans(results) > _count_nans(expected)):
            # Stock's rewrites may drop a read of nothing, or move a mean of nothing out of a sum. ofg may do no more.
            expected = outcome(compiled(outputs, extras[1], REWRITTEN), copies, initial)
        assert (results is None) == (expected is None), f"{seed=} {shape=}"
        if results is None:
            continue
        tolerance = 1e-10 if dtype == "float64" else 1e-3
        for position, (got, wanted) in enumerate(zip(results, expected, strict=True)):
            label = f"{seed=} {shape=} {position=}"
            assert got.dtype == wanted.dtype, label
            if wanted is expected[-2] and not wanted.size and not got.size:
                continue  # a scan over no rows cannot tell their shape
            assert got.shape == wanted.shape, label
            own = tolerance * (got.dtype.kind == "f")
            scale = np.abs(np.nan_to_num(wanted)).max(initial=1)
            assert_allclose(got, wanted, rtol=own, atol=own * scale, err_msg=label)
        for array, copy in zip(arrays, copies, strict=True):
            if not (updates and np.may_share_memory(array, held)):
                assert_array_equal(array, copy, err_msg=f"{seed=} {shape=}")
            assert not any(np.shares_memory(result, array) for result in results[:-1])


def _count_nans(arrays):
    return sum(np.isnan(array).sum() for array in arrays)


def _compile_for_any_layout(function):
    """Numba would otherwise compile the function anew for each mix of layouts."""
    types = (
        numba.types.Array(numba.from_dtype(v.type.numpy_dtype), v.type.ndim, "A", readonly=not given.implicit)
        for v, given in zip(function.maker.fgraph.inputs, function.maker.inputs, strict=True)
    )
    jitted = function.vm.jit_fn
    takes_a_tuple = inspect.getfullargspec(jitted.py_func).varargs  # as a function that can be cached does
    jitted.compile((numba.types.Tuple(list(types)),) if takes_a_tuple else tuple(types))
    jitted.disable_compile()


if __name__ == "__main__":
    pytensor.config.cxx = ""  # stock's C code for a maximum over no axis is broken
    pytensor.config.on_opt_error = "raise"
    warnings.filterwarnings("ignore", "Numba will use object mode")
    for seed in range(*map(int, sys.argv[1:])):
        check(seed)
