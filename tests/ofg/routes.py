"""Every way of asking for a derivative, each as a function of (output, input, seed)."""

import warnings

import pytest
from pytensor import gradient

import ofg
from ofg.autodiff.links import disconnected


def quietly(function):
    def call(*arguments, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            return function(*arguments, **options)

    return call


def by_l_op(y, x, seed):
    node = y.owner
    cotangents = [seed if output is y else disconnected() for output in node.outputs]
    return node.op.L_op(node.inputs, node.outputs, cotangents)[node.inputs.index(x)]


def by_r_op(y, x, seed):
    node = y.owner
    return node.op.R_op(node.inputs, [seed if given is x else None for given in node.inputs])[y.index]


REVERSE = {
    "grad": lambda y, x, seed: gradient.grad((y * seed).sum(), x),
    "pullback": gradient.pullback,
    "Lop": quietly(gradient.Lop),
    "L_op": by_l_op,
    "vjp": ofg.vjp,
}
FORWARD = {
    "pushforward": gradient.pushforward,
    "direct": lambda y, x, seed: gradient.pushforward(y, x, seed, use_op_pushforward=True),
    "Rop": quietly(gradient.Rop),
    "R_op": by_r_op,
    "jvp": ofg.jvp,
}
# For elementwise ops, whose Jacobian is diagonal, the two modes give the same answer.
each_route = pytest.mark.parametrize("route", (REVERSE | FORWARD).values(), ids=REVERSE | FORWARD)
each_inline = pytest.mark.parametrize("inline", [None, True, False])
