"""The graph of a censored mixture's likelihood. Each row computes only the term that its status needs."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pytensor.tensor.type import discrete_dtypes

from ofg.distributions.components import FromPyMC, Group, Other, read_components
from ofg.distributions.lifting import from_selected_data
from ofg.distributions.rows import Rows, is_at, known_value, rows_with
from ofg.distributions.weights import is_softmax, split_weights
from ofg.gradients.families import Status
from ofg.gradients.mixture import log_mixture, responsibilities

type Whole = tuple[Any, Any, Any]  # a status's mask, value and interval end, in the shape of all the data


def is_unlimited(limit: Any) -> bool:
    known = known_value(limit)
    return known is not None and bool(np.isinf(known).all())


class Likelihood:
    """`codes` holds each row's status, or is None for the limits to decide. `end` is None without intervals."""

    def __init__(
        self, value: Any, weights: Any, components: Sequence[Any], lower: Any, upper: Any, codes: Any, end: Any
    ) -> None:
        self._weights, self._groups = weights, read_components(components)
        self._is_discrete = any(component.dtype in discrete_dtypes for component in components)
        data = [column for column in (value, lower, upper, codes, end) if column is not None]
        # Each of these has the components on its last axis.
        wide = [weights]
        for group in self._groups:
            if isinstance(group, Group):
                wide += group.parameters
            else:
                wide.append(pt.zeros(group.dist.shape) if group.is_batched else pt.zeros((*group.dist.shape, 1)))
        self._rows_are_alike = all(all(operand.type.broadcastable[:-1]) for operand in wide)
        self._value = _broadcast(value.astype("float64"), [*data, *(operand[..., 0] for operand in wide)])
        self._size = self._value.size
        self._lower, self._upper = (
            None if is_unlimited(limit) else limit.astype("float64") for limit in (lower, upper)
        )
        self._codes, self._end = codes, end

    def logp(self) -> Any:
        conditions = [check for group in self._groups if isinstance(group, Group) for check in group.conditions]
        if not is_softmax(weights := self._weights):
            conditions += [weights >= 0, weights <= 1, pt.isclose(weights.sum(-1), 1)]
        message = "scales and shapes > 0, 0 <= weights <= 1, sum(weights) == 1"
        total = pt.zeros((self._size,), "float64")
        for rows, whole in self._rows():
            terms = log_mixture(*self._weighted_terms(rows, whole))
            total = rows.spread(check_parameters(terms, *conditions, msg=message), total)
        impossible = self._is_impossible()
        if (known := known_value(impossible)) is None or known.any():
            total = pt.switch(self._column(impossible), -np.inf, total)
        return self._unflattened(total)

    def membership(self) -> Any:
        total = pt.zeros((self._size, self._weights.shape[-1]), "float64")
        for rows, whole in self._rows():
            total = rows.spread(responsibilities(*self._weighted_terms(rows, whole)), total)
        return self._unflattened(total)

    def _unflattened(self, by_row: Any) -> Any:
        shape = [*self._value.shape, *tuple(by_row.shape)[1:]]
        result = by_row if self._value.ndim == 1 else by_row.reshape(shape)
        return pt.specify_shape(result, [*self._value.type.shape, *by_row.type.shape[1:]])

    def _by_row(self, operand: Any) -> Any:
        """A matrix with a column for each component, and either one row or all of them."""
        operand = pt.atleast_Nd(operand, n=self._value.ndim + 1)
        if all(operand.type.broadcastable[:-1]):
            return operand.dimshuffle("x", operand.ndim - 1)
        if self._value.ndim == 1:
            return pt.specify_shape(operand, (self._size, None))
        spread = pt.second(self._value[..., None], operand)
        flat = spread.reshape((self._size, spread.shape[-1]))
        return pt.specify_shape(flat, (None, spread.type.shape[-1]))

    def _column(self, data: Any) -> Any:
        return self._by_row(data[..., None])[:, 0]

    def _at_limit(self, limit: Any) -> Any:
        return pt.constant(np.False_) if limit is None else is_at(self._value, limit, self._is_discrete)

    def _is_impossible(self) -> Any:
        value, impossible = self._value, pt.constant(np.False_)
        for limit, is_beyond in ((self._lower, pt.lt), (self._upper, pt.gt)):
            if limit is not None:
                impossible |= is_beyond(value, limit) & ~self._at_limit(limit)
        if self._codes is not None:
            impossible |= (self._codes < Status.LEFT) | (
                self._codes > (Status.RIGHT if self._end is None else Status.INTERVAL)
            )
        return impossible

    def _masks(self) -> Iterator[tuple[Status, Any, Any]]:
        """Each status that may occur, where it does, and the value that it speaks of."""
        if self._codes is not None:
            statuses = [status for status in Status if status is not Status.INTERVAL or self._end is not None]
            yield from ((status, pt.eq(self._codes, int(status)), self._value) for status in statuses)
            return
        at_lower, at_upper = self._at_limit(self._lower), self._at_limit(self._upper)
        yield Status.NONE, ~(at_lower | at_upper), self._value
        if self._lower is not None:
            yield Status.LEFT, at_lower & ~at_upper, self._lower
        if self._upper is not None:
            yield Status.RIGHT, at_upper & ~at_lower, self._upper

    def _rows(self) -> Iterator[tuple[Rows, Whole]]:
        for status, mask, value in self._masks():
            end = self._end.astype("float64") if status is Status.INTERVAL else pt.constant(0.0, dtype="float64")
            mask = pt.second(self._value, mask)
            if rows := rows_with(status, mask.ravel(), self._column(value), self._column(end), self._rows_are_alike):
                yield rows, (mask, pt.second(self._value, value), end)

    def _from_data(self, operand: Any, rows: Rows) -> Any | None:
        if operand.ndim != 2 or self._value.ndim != 1 or not isinstance(rows.positions, np.ndarray):
            return None
        return (
            None
            if operand.type.broadcastable[0]
            else from_selected_data(operand, rows.positions, self._value.type.shape[0])
        )

    def _take(self, operand: Any, rows: Rows) -> Any:
        selected = self._from_data(operand, rows)
        return rows.take(self._by_row(operand)) if selected is None else selected

    def _terms(self, group: Group | Other, rows: Rows, whole: Whole) -> Any:
        if isinstance(group, Group):
            parameters = (self._take(parameter, rows) for parameter in group.parameters)
            return group.family.log_probability(rows.status, rows.value[:, None], rows.end[:, None], *parameters)
        mask, value, end = (data[..., None] if group.is_batched else data for data in whole)
        terms = FromPyMC(group.dist, mask).log_probability(rows.status, value, end)
        return rows.take(self._by_row(terms if group.is_batched else terms[..., None]))

    def _weighted_terms(self, rows: Rows, whole: Whole) -> tuple[Any, Any]:
        blocks = [self._terms(group, rows, whole) for group in self._groups]
        if len(blocks) > 1:
            tall = [block[:, :1] for block in blocks if not block.type.broadcastable[0]][:1]
            blocks = [pt.second(*tall, block) if tall and block.type.broadcastable[0] else block for block in blocks]
        terms = pt.concatenate(blocks, axis=1) if len(blocks) > 1 else blocks[0]
        if (weights := self._from_data(self._weights, rows)) is None:
            exponents, factors = (
                part if part is None else self._take(part, rows) for part in split_weights(self._weights)
            )
        else:
            exponents, factors = split_weights(weights)
        return terms if exponents is None else terms + exponents, factors


def _broadcast(value: Any, others: Sequence[Any]) -> Any:
    """The value, spread along any axis that only something else has. Observed data is left as it is."""
    for other in others:
        value = pt.atleast_Nd(value, n=other.ndim)
        pairs = zip(value.type.broadcastable[::-1], other.type.broadcastable[::-1], strict=False)
        if any(own and not theirs for own, theirs in pairs):
            value = pt.second(other, value)
    return value
