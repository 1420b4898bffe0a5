"""The graph of a censored mixture's likelihood. Each row computes only the term that its status needs."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pytensor import config
from pytensor.raise_op import CheckAndRaise

from ofg.distributions.censoring import Censoring
from ofg.distributions.columns import is_data
from ofg.distributions.components import Group, Other, read_components
from ofg.distributions.lifting import from_selected_data
from ofg.distributions.mixtures import Mixture
from ofg.distributions.other_families import FromPyMC
from ofg.distributions.rows import Rows, known_value, rows_with
from ofg.distributions.weights import is_softmax, split_weights
from ofg.gradients.likelihoods.families import Status
from ofg.gradients.likelihoods.mixture import log_mixture, responsibilities

type Whole = tuple[Any, Any, Any]  # a status's mask, value and interval end, in the shape of all the data

_SAME_LENGTH = CheckAndRaise(ValueError, "A parameter or a limit has not as many rows as the value.")


class Likelihood:
    def __init__(self, value: Any, mixture: Mixture, censoring: Censoring) -> None:
        self._weights, self._groups, self._censoring = mixture.weights, read_components(mixture), censoring
        # Another family is evaluated on all rows at once, so only known ones can share a term between rows.
        self._rows_are_alike = _is_shared(self._weights) and all(
            isinstance(group, Group) and all(map(_is_shared, group.parameters)) for group in self._groups
        )
        self._given = _broadcast(value, [*censoring.columns, *mixture.rows()])
        self._value = self._given.astype("float64")
        self._size = self._value.size

    def logp(self, *conditions: Any) -> Any:
        """If any of the conditions fails, so does every row."""
        checks = [check for check in conditions if (known := known_value(check)) is None or not known.all()]
        checks += [check for group in self._groups if isinstance(group, Group) for check in group.conditions]
        if not is_softmax(weights := self._weights):
            checks += [weights >= 0, weights <= 1, pt.isclose(weights.sum(-1), 1)]
        message = "valid parameters, ordered limits, 0 <= weights <= 1, sum(weights) == 1"
        total = pt.zeros((self._size,), "float64")
        for rows, whole in self._rows():
            terms = log_mixture(*self._weighted_terms(rows, whole))
            total = rows.spread(check_parameters(terms, *checks, msg=message), total)
        impossible = self._censoring.is_impossible(self._given)
        if (known := known_value(impossible)) is None or known.any():
            total = pt.switch(self._column(impossible), -np.inf, total)
        return self._unflattened(total).astype("float64" if self._given.dtype == "float64" else config.floatX)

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
        if _is_shared(operand):
            return operand.dimshuffle("x", operand.ndim - 1)
        if self._value.ndim == 1 and is_data(self._value):
            return pt.specify_shape(operand, (self._size, None))
        if self._value.ndim == 1:  # a shape that is read from a batched value could not be specified
            return _SAME_LENGTH(operand, pt.eq(operand.shape[0], self._size))
        spread = pt.second(self._value[..., None], operand)
        flat = spread.reshape((self._size, spread.shape[-1]))
        return pt.specify_shape(flat, (None, spread.type.shape[-1]))

    def _column(self, data: Any) -> Any:
        return self._by_row(data[..., None])[:, 0]

    def _rows(self) -> Iterator[tuple[Rows, Whole]]:
        for status, mask, point in self._censoring.split(self._given):
            end = (self._censoring.end if status is Status.INTERVAL else pt.constant(0.0)).astype("float64")
            mask, point = pt.second(self._value, mask), point.astype("float64")
            if rows := rows_with(status, mask.ravel(), self._column(point), self._column(end), self._rows_are_alike):
                yield rows, (mask, pt.second(self._value, point), end)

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


def _is_shared(operand: Any) -> bool:
    """Whether all rows share an operand that has the components on its last axis."""
    return all(operand.type.broadcastable[:-1])


def _broadcast(value: Any, others: Sequence[Any]) -> Any:
    """The value, spread along any axis that only something else has. Observed data is left as it is."""
    for other in others:
        value = pt.atleast_Nd(value, n=other.ndim)
        pairs = zip(value.type.broadcastable[::-1], other.type.broadcastable[::-1], strict=False)
        if any(own and not theirs for own, theirs in pairs):
            value = pt.second(other, value)
    return value
