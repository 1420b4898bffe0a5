"""Scalar ops as users write them."""

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.tensor.elemwise import Elemwise


class Shift(ps.UnaryScalarOp):
    """Adds a number that `==` ignores. Numba runs it in object mode."""

    def __init__(self, by):
        self.by = by

    def impl(self, x):
        return x + self.by


class ComparedShift(Shift):
    __props__ = ("by",)


class JittedShift(ComparedShift):
    __props__ = ("by",)


@register_funcify_and_cache_key(JittedShift)
def _jit_shift(op, node, **kwargs):
    by = op.by
    return numba_njit(lambda x: x + by), f"shift by {by}"


class HalfLog(ps.Log):
    """A subclass of an op that has a vector form, with a value of its own."""

    nfunc_spec = None

    def impl(self, x):
        return super().impl(x) / 2


class NotAPower(ps.Pow):
    nfunc_spec = None

    def impl(self, x, y):
        return x * y


@register_funcify_and_cache_key(HalfLog)
def _jit_half_log(op, node, **kwargs):
    return numba_njit(lambda x: np.log(x) / 2), "half log"


@register_funcify_and_cache_key(NotAPower)
def _jit_not_a_power(op, node, **kwargs):
    return numba_njit(lambda x, y: x * y), "not a power"


class NumPyFunction(ps.UnaryScalarOp):
    __props__ = ("nfunc_spec",)

    def __init__(self, name):
        self.nfunc_spec = name, 1, 1


def shifted(kind, amounts, value):
    for by in amounts:
        value = pt.sin(Elemwise(kind(by))(value))
    return value
