"""Which rows have which status, and the data and parameters of just those rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.exceptions import NotConstantValueError
from pymc.pytensorf import constant_fold
from pytensor.compile.builders import SymbolicOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.graph.traversal import graph_inputs

from ofg import compat
from ofg.gradients.likelihoods.family import Event
from ofg.rewriting import compilation
from ofg.rewriting.positions import register_pass


def known_value(variable: Any) -> np.ndarray | None:
    """The value of a graph of constants."""
    if isinstance(variable, Constant):
        return np.asarray(variable.data)
    if not all(isinstance(root, Constant) for root in graph_inputs([variable])):
        return None
    try:
        return np.asarray(constant_fold([variable])[0])
    except NotConstantValueError:
        return None


def is_known_as(variable: Any, number: float) -> bool:
    return (known := known_value(variable)) is not None and bool((known == number).all())


def as_limit(column: Any | None, far: float) -> Any | None:
    """None if it is missing, or known to be at this infinity throughout."""
    return None if column is None or is_known_as(column, far) else column


class _AtLeastRows(SymbolicOp):
    """The positions where a vector is true, and perhaps others: a tracing backend needs to know how many."""

    def build_inner_graph(self, mask: Any) -> list[Variable]:
        return [pt.flatnonzero(mask)]


def _all_rows(mask: Any) -> Any:
    # A bare `arange` would be rewritten to a slice, whose end JAX cannot trace.
    return pt.maximum(pt.arange(mask.shape[-1]), 0)


@compat.vectorize_node.register(_AtLeastRows)
def _batched_rows(op: _AtLeastRows, node: Apply, mask: Any) -> list[Variable]:
    """The masks of a batch have different counts."""
    return [_all_rows(mask) if mask.ndim > 1 else op(mask)]


@node_rewriter([_AtLeastRows])
def choose_rows(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    mask = pt.as_tensor(node.inputs[0])
    return [_all_rows(mask) if compilation.is_traced(fgraph) else pt.flatnonzero(mask)]


register_pass("ofg_choose_rows", dfs_rewriter(choose_rows), "minimum_compile")


@dataclass(frozen=True)
class Rows:
    """The rows of one event. Terms are computed at `value` and `end`, and `spread` puts them on those rows."""

    event: Event
    mask: Any
    positions: Any
    value: Any
    end: Any
    copies: np.ndarray | None = None  # for each row, which of the distinct values it has

    def take(self, by_row: Any) -> Any:
        return by_row if by_row.type.broadcastable[0] else by_row[self.positions]

    def spread(self, terms: Any, total: Any, counts: Any = None) -> Any:
        if self.copies is not None:
            terms = terms[self.copies]
        if counts is not None:
            terms = pt.switch(pt.eq(counts := self.take(counts), 0), 0, counts * terms)
        if isinstance(self.positions, Variable):
            terms = pt.switch(pt.shape_padright(self.mask[self.positions], terms.ndim - 1), terms, 0)
        return total[self.positions].inc(terms)


def rows_with(event: Event, mask: Any | None, value: Any, end: Any, rows_are_alike: bool) -> Rows | None:
    """None if there are known to be none. `value` may be a single limit for all of them, and no mask is every row.

    Where rows differ in nothing else, each distinct value is computed once.
    """
    if mask is None:
        return Rows(event, mask, slice(None), value, end)
    if (known := known_value(mask)) is None:
        positions = _AtLeastRows()(mask)
    elif not len(positions := np.flatnonzero(known)):
        return None
    value, end = (column if column.type.broadcastable[0] else column[positions] for column in (value, end))
    columns: list[Any] = [known_value(column) for column in (value, end)] if rows_are_alike else [None]
    if known is not None and all(column is not None for column in columns) and len(columns[0]) > 1:
        # Complex numbers sort as pairs, and much faster than rows of a matrix do.
        pairs = np.column_stack(np.broadcast_arrays(*columns)).view(complex)[:, 0]
        distinct, copies = np.unique(pairs, return_inverse=True)
        if 2 * len(distinct) <= len(positions):
            return Rows(event, mask, positions, pt.constant(distinct.real), pt.constant(distinct.imag), copies)
        # In order of value, neighbouring rows need the same form of a function, and as many steps of a series.
        order = np.argsort(copies, kind="stable")
        positions, value, end = positions[order], pt.constant(pairs.real[order]), pt.constant(pairs.imag[order])
    return Rows(event, mask, positions, value, end)
