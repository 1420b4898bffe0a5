"""Results of a loop's body or a branch, which the enclosing scope uses.

Usually that scope can work out their shapes, and allocates them. Where a shape depends on values inside, the array is
allocated inside too, and its address and shape are handed out through a small array of integers.
"""

from collections.abc import Sequence

from ofg.backends.loops.ir import errors, views
from ofg.backends.loops.ir.dataflow import Indirect, View
from ofg.backends.loops.ir.plan import SymInt
from ofg.backends.loops.lowering.scope import Scope


def hoisted(inner: Scope, outer: Scope, shape: Sequence[SymInt]) -> list[SymInt] | None:
    """The shape as the outer scope can compute it. It means nothing if the inner one does not run."""
    found = []
    for length in map(inner.sizes.canonical, shape):
        if (outside := inner.sizes.hoisted(length, outer.sizes)) is None:
            return None
        found.append(outside if outside == length else outer.sizes.max(outside, 0))
    return found


class Outlet:
    def __init__(self, outer: Scope, dtype: str, rank: int) -> None:
        self._outer, self._dtype, self._cells = outer, dtype, outer.assembled("int64", [1 + rank], "add")

    def send(self, inner: Scope, whole: View) -> None:
        inner.call("describe", [self._cells], [whole])

    def _numbers(self, scope: Scope) -> list[SymInt]:
        n_cells = int(scope.size(self._cells.shape))
        return [scope.number(views.row(scope.sizes, self._cells, cell)) for cell in range(n_cells)]

    def receive(self) -> View:
        """Empty, if nothing was sent."""
        address, *shape = self._numbers(self._outer)
        return View.of(Indirect(self._dtype, shape, [None] * len(shape), address))

    def allocate_once(self, body: Scope, counter: SymInt, shape: Sequence[SymInt]) -> View:
        """An array that each step of a loop gets again as the last one left it."""
        body.barrier()
        for length, before in zip(shape, self._numbers(body)[1:], strict=True):
            body.sizes.require_equal(length, body.sizes.select(counter, before, length), errors.ROWS)
        # Alone in its block, and of the same size each time, it stays where it is.
        array = body.assembled(self._dtype, shape)
        body.barrier()
        self.send(body, array)
        return array


class Rows:
    """An array that a loop's body fills, a row at a time."""

    def __init__(self, outer: Scope, body: Scope, counter: SymInt, n_rows: SymInt, row: View) -> None:
        self._outlet = None
        if (shape := hoisted(body, outer, row.shape)) is not None:
            self.inside = outer.assembled(row.dtype, [n_rows, *shape])
        else:
            self._outlet = Outlet(outer, row.dtype, 1 + len(row.axes))
            self.inside = self._outlet.allocate_once(body, counter, [n_rows, *row.shape])

    def outside(self) -> View:
        """Once the loop has ended."""
        return self._outlet.receive() if self._outlet else self.inside
