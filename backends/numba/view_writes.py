"""Lower writes through views to one Numba function: a few lines of slicing, and a loop for each write."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pytensor.graph.basic import Apply
from pytensor.link.numba.dispatch.basic import register_funcify_and_cache_key
from pytensor.tensor.subtensor import unflatten_index_variables

from ofg.backends.numba.source import compile_source
from ofg.gradients.rewriting.inc_views import IncViews, Index, Reshape, Scatter, Unshuffle, View, operands_by_write

_OUT_OF_BOUNDS = 'raise IndexError("index is out of bounds for its axis")'
_MISMATCH = 'raise ValueError("a value does not have the shape of the part that it is written to")'


def _subscript(entries: Sequence[Any]) -> str:
    def text(entry: Any) -> str:
        if isinstance(entry, slice):
            return ":".join("" if part is None else part for part in (entry.start, entry.stop, entry.step))
        return str(entry)

    return f"[{', '.join(map(text, entries))}]"


def _bounds_check(index: str, length: str) -> str:
    return f"if not -{length} <= {index} < {length}: {_OUT_OF_BOUNDS}"


class WriteSource:
    """The lines for one write into `buffer`. Each view gets a new name, because Numba gives a name one type."""

    def __init__(self, number: int, ndim: int) -> None:
        self._number, self._ndim, self._target, self._lines = number, ndim, "buffer", list[str]()
        self._scatter: str | None = None

    def _name(self, expression: str) -> None:
        self._target = f"view{self._number}_{len(self._lines)}"
        self._lines.append(f"{self._target} = {expression}")

    def take(self, view: View, operands: Sequence[str]) -> None:
        match view:
            case Index(idx_list):
                entries = unflatten_index_variables([f"np.int64({name})" for name in operands], idx_list)
                for axis, entry in enumerate(entries):
                    if isinstance(entry, str):
                        self._lines.append(_bounds_check(entry, f"{self._target}.shape[{axis}]"))
                        self._ndim -= 1
                if self._ndim:
                    self._name(self._target + _subscript(entries or [slice(None)]))
                else:
                    self._target += _subscript(entries)
            case Unshuffle():
                drop, permutation, restore = view.parts
                self._name(f"{self._target}{_subscript(drop)}.transpose({tuple(permutation)}){_subscript(restore)}")
                self._ndim = view.ndim
            case Reshape():
                # The view is contiguous, so this copies nothing. It only tells Numba so.
                lengths = "".join(f"{name}.item(), " for name in operands)
                self._name(f"np.ascontiguousarray({self._target}).reshape(({lengths}))")
                self._ndim = len(operands)
            case Scatter():
                (self._scatter,) = operands

    def write(self, values: Mapping[str, Sequence[bool]], operator: str = "+=", formula: str = "{}") -> Iterator[str]:
        """Write a formula of the named values, each given with the axes along which it is known to broadcast."""
        yield from self._lines
        lengths = [f"{self._target}.shape[{axis}]" for axis in range(self._ndim)]
        places = [f"i{axis}" for axis in range(self._ndim)]
        if self._scatter is not None:
            places[0] = f"np.int64({self._scatter}[i0])"
            yield f"for i0 in range(len({self._scatter})):"
            yield "    " + _bounds_check(places[0], lengths[0])
            lengths[0] = f"len({self._scatter})"
        target = self._target + _subscript(places) if places else self._target
        # For each value, its length and the loop's axis, on each of its axes that is not known to broadcast.
        varying = {
            name: [
                None if unit else (f"{name}.shape[{own}]", own + self._ndim - len(units))
                for own, unit in enumerate(units)
            ]
            for name, units in values.items()
        }

        def loop(index: Callable[[str, int], str], indent: int) -> Iterator[str]:
            for axis, length in enumerate(lengths):
                yield "    " * (indent + axis) + f"for i{axis} in range({length}):"
            elements = (
                name + (_subscript([index(*axis) if axis else 0 for axis in axes]) if axes else ".item()")
                for name, axes in varying.items()
            )
            yield "    " * (indent + self._ndim) + f"{target} {operator} {formula.format(', '.join(elements))}"

        pairs = [(axis[0], lengths[axis[1]]) for axes in varying.values() for axis in axes if axis]
        if not pairs:
            yield from loop(lambda *_: "", 0)
            return
        yield f"if {' and '.join(f'{own} == {wanted}' for own, wanted in pairs)}:"
        yield from loop(lambda _, axis: f"i{axis}", 1)
        # As in stock's writes, a value whose length is 1 only at run time broadcasts too.
        by_axis = {wanted: " == ".join(own for own, other in pairs if other == wanted) for _, wanted in pairs}
        yield f"elif {' and '.join(f'({own} == {wanted} or {own} == 1)' for wanted, own in by_axis.items())}:"
        yield from loop(lambda own, axis: f"i{axis} % {own}", 1)
        yield f"else: {_MISMATCH}"


@register_funcify_and_cache_key(IncViews)
def _compile(op: IncViews, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], str]:
    types = {f"a{position}": variable.type for position, variable in enumerate(node.inputs)}
    lines = [f"buffer = {'np.ascontiguousarray(a0)' if op.inplace else 'a0.copy()'}"]
    for number, (value, views) in enumerate(operands_by_write(op.paths, list(types)[1:])):
        source = WriteSource(number, types["a0"].ndim)
        for view, operands in views:
            source.take(view, operands)
        lines += source.write({value: types[value].broadcastable})
    return compile_source("write_views", len(types), [*lines, "return buffer"])
