"""Which arguments of a call may move together. A zero in one is a constant to another only if they cannot."""

from collections import defaultdict
from collections.abc import Sequence
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.type import discrete_dtypes

from ofg.autodiff.links import positions
from ofg.autodiff.reverse import Shared
from ofg.autodiff.slopes import Hazard, inner_hazards
from ofg.graph.rebuilding import dtype_of

# Stock's driver asks for one call at a time, so without this a chain of calls would take quadratic time.
_ROOTS: WeakKeyDictionary[Variable, frozenset[object]] = WeakKeyDictionary()
_lock = Lock()


def overlaps(op: Any, arguments: Sequence[Variable], shared: Shared) -> Shared:
    """`shared` in a standard form, so that calls that are alike share their derivative. None if it cannot matter."""
    if len(arguments) < 2 or not inner_hazards(op) & (Hazard.POLE | Hazard.ROOT | Hazard.SATURATES):
        return None
    groups: dict[int, int] = defaultdict(int)
    for position, mask in enumerate(shared or roots_of(arguments)):
        for bit in positions(mask):
            groups[bit] |= 1 << position
    if not (together := sorted({group for group in groups.values() if group.bit_count() > 1})):
        return None
    n = len(arguments)
    return tuple(1 << i | sum(1 << n + g for g, group in enumerate(together) if group >> i & 1) for i in range(n))


def roots_of(variables: Sequence[Variable]) -> list[int]:
    """For each variable, a bit for each root of the graph that can move it."""
    bits: dict[object, int] = {}
    with _lock:
        return [sum(bits.setdefault(root, 1 << len(bits)) for root in _roots(variable)) for variable in variables]


def _roots(start: Variable) -> frozenset[object]:
    stack = [start]
    while stack:
        variable, node = stack[-1], stack[-1].owner
        if variable in _ROOTS:
            stack.pop()
        elif node is None:
            _ROOTS[variable] = frozenset([] if isinstance(variable, Constant) else [object()])
        elif dtype_of(variable) in discrete_dtypes:
            _ROOTS[variable] = frozenset()
        elif waiting := [given for given in node.inputs if given not in _ROOTS]:
            stack += waiting
        else:
            sets = sorted((_ROOTS[given] for given in node.inputs), key=len) or [frozenset()]
            _ROOTS[variable] = sets[-1] if all(each <= sets[-1] for each in sets) else sets[-1].union(*sets)
    return _ROOTS[start]
