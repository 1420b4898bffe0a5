"""The graph of a censored mixture's likelihood. Each row computes only the term that its status needs."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pytensor.raise_op import CheckAndRaise

from ofg.distributions.censoring import Split
from ofg.distributions.columns import is_data
from ofg.distributions.components import Group, Other, conditions_of, read_components
from ofg.distributions.definitions import log_dtype
from ofg.distributions.lifting import from_selected_data
from ofg.distributions.marginal import INVALID, spread
from ofg.distributions.mixtures import Mixture
from ofg.distributions.other_families import FromPyMC
from ofg.distributions.rows import Rows, is_known_as, known_value, rows_with
from ofg.distributions.study import Study
from ofg.distributions.weights import split_weights
from ofg.gradients.likelihoods.mixture import log_mixture, responsibilities

type Whole = tuple[Any, Any, Any]  # an event's mask, value and interval end, in the shape of all the data

_SAME_LENGTH = CheckAndRaise(ValueError, "A parameter or a limit has not as many rows as the value.")


class Likelihood:
    def __init__(self, value: Any, mixture: Mixture, study: Study) -> None:
        self._mixture, self._study = mixture, study
        self._weights, self._groups = mixture.weights, read_components(mixture)
        # Another family is evaluated on all rows at once, so only known ones can share a term between rows.
        self._rows_are_alike = _is_shared(self._weights) and all(
            isinstance(group, Group) and all(map(_is_shared, group.parameters)) for group in self._groups
        )
        self._given = spread(value, [*study.columns, *mixture.rows()])
        self._value = self._given.astype("float64")
        self._size = self._value.size

    def logp(self, *conditions: Any) -> Any:
        """If any of the conditions fails, so does every row."""
        checks = [*conditions, *conditions_of(self._mixture, self._groups)]
        checks = [check for check in checks if not is_known_as(check, True)]
        counts = None if self._study.counts is None else self._column(self._study.counts.astype("float64"))
        total = pt.zeros((self._size,), "float64")
        for rows, whole in self._rows(self._events()):
            terms = self._log_probability(rows, whole)
            total = rows.spread(check_parameters(terms, *checks, msg=INVALID) if checks else terms, total, counts)
        if self._study.truncation.columns:
            for rows, whole in self._rows([self._study.truncation.window(None)]):
                terms = self._log_probability(rows, whole)
                # Where the window has no probability, neither has the row's own event.
                total = rows.spread(pt.switch(terms > -np.inf, -terms, 0), total, counts)
        impossible = self._study.is_impossible(self._given)
        if not is_known_as(impossible, False):
            total = pt.switch(self._column(impossible), -np.inf, total)
        return self._unflattened(total).astype(log_dtype(self._given))

    def membership(self) -> Any:
        total = pt.zeros((self._size, self._weights.shape[-1]), "float64")
        for rows, whole in self._rows(self._events()):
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
        full = pt.second(self._value[..., None], operand)
        return pt.specify_shape(full.reshape((self._size, full.shape[-1])), (None, full.type.shape[-1]))

    def _column(self, data: Any) -> Any:
        return self._by_row(data[..., None])[:, 0]

    def _events(self) -> Iterator[Split]:
        is_smooth = all(isinstance(group, Group) and group.family.is_smooth for group in self._groups)
        for split in self._study.censoring.split(self._given):
            yield from self._study.truncation.restrict(split, has_atoms=self._mixture.is_discrete or not is_smooth)

    def _rows(self, splits: Iterable[Split]) -> Iterator[tuple[Rows, Whole]]:
        for event, mask, point, end in splits:
            point, end = point.astype("float64"), (pt.constant(0.0) if end is None else end).astype("float64")
            is_all = mask is None and known_value(self._value) is None
            mask = pt.second(self._value, np.True_ if mask is None else mask)
            columns = self._column(point), self._column(end)
            if rows := rows_with(event, None if is_all else mask.ravel(), *columns, self._rows_are_alike):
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
            return group.family.log_probability(rows.event, rows.value[:, None], rows.end[:, None], *parameters)
        mask, value, end = (data[..., None] if group.is_batched else data for data in whole)
        terms = FromPyMC(group.dist, mask).log_probability(rows.event, value, end)
        return rows.take(self._by_row(terms if group.is_batched else terms[..., None]))

    def _log_probability(self, rows: Rows, whole: Whole) -> Any:
        if self._mixture.is_single:
            return self._terms(self._groups[0], rows, whole)[:, 0]
        return log_mixture(*self._weighted_terms(rows, whole))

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
