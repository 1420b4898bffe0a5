"""Nested dual numbers over NumPy vectors: an oracle that shares nothing with ofg, and is far quicker than JAX.

A dual of a higher level holds duals of lower ones. Tangents carry extra leading axes, one for each level,
so a single evaluation gives the whole Jacobian and Hessian.
"""

from dataclasses import dataclass

import numpy as np


@dataclass
class Dual:
    primal: object
    tangent: object
    level: int
    __array_ufunc__ = None

    def __add__(self, other):
        top, (a, da), (b, db) = aligned(self, other)
        return Dual(a + b, da + db, top)

    def __mul__(self, other):
        top, (a, da), (b, db) = aligned(self, other)
        return Dual(a * b, da * b + a * db, top)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other):
        return self + -1 * other

    def __rsub__(self, other):
        return -1 * self + other

    def __truediv__(self, other):
        return self * reciprocal(other)

    def __rtruediv__(self, other):
        return other * reciprocal(self)

    def __gt__(self, other):
        return value(self) > other


def level(x):
    return x.level if isinstance(x, Dual) else 0


def split(x, at):
    return (x.primal, x.tangent) if level(x) == at else (x, np.zeros_like(value(x), float))


def aligned(a, b):
    top = max(level(a), level(b))
    return top, split(a, top), split(b, top)


def value(x):
    return value(x.primal) if isinstance(x, Dual) else x


def lift(x, on_arrays, on_duals, slope):
    if not isinstance(x, Dual):
        return on_arrays(x)
    y = on_duals(x.primal)
    return Dual(y, slope(x.primal, y) * x.tangent, x.level)


def reciprocal(x):
    return lift(x, lambda v: 1 / v, reciprocal, lambda _, y: -1 * y * y)


def exp(x):
    return lift(x, np.exp, exp, lambda _, y: y)


def log(x):
    return lift(x, np.log, log, lambda v, _: reciprocal(v))


def sin(x):
    return lift(x, np.sin, sin, lambda v, _: cos(v))


def cos(x):
    return lift(x, np.cos, cos, lambda v, _: -1 * sin(v))


def where(condition, a, b):
    return a * condition.astype(float) + b * (~condition).astype(float)


def matmul(x, matrix):
    return Dual(matmul(x.primal, matrix), matmul(x.tangent, matrix), x.level) if isinstance(x, Dual) else x @ matrix


def derivatives(function, point):
    """Values [output, element], the Jacobian with [input, element] appended, and the Hessian with that twice."""
    n, length = np.shape(point)
    basis = np.eye(n * length).reshape(n * length, n, length)
    outputs = function([Dual(Dual(x, basis[:, i], 1), basis[:, None, i], 2) for i, x in enumerate(point)])
    first = [split(output, 2)[1] for output in outputs]
    jacobian = [np.broadcast_to(value(term), (n * length, 1, length)) for term in first]
    hessian = [np.broadcast_to(split(term, 1)[1], (n * length, n * length, length)) for term in first]
    return (
        [value(output) for output in outputs],
        np.moveaxis(jacobian, -1, 1).reshape(len(outputs), length, n, length),
        np.moveaxis(hessian, -1, 1).reshape(len(outputs), length, n, length, n, length),
    )
