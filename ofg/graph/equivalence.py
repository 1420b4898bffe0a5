"""Two kinds of sameness: classes of things that are known to be equal, and graphs that differ only in names."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any


class UnionFind[T: Hashable]:
    """Disjoint sets, where the caller picks which member represents a merged set."""

    def __init__(self) -> None:
        self._parents: dict[T, T] = {}

    def find(self, member: T) -> T:
        while member in self._parents:
            member = self._parents[member]
        return member

    def copy(self) -> UnionFind[T]:
        twin = UnionFind[T]()
        twin._parents = dict(self._parents)
        return twin

    def merge(self, member: T, into: T) -> None:
        member, into = self.find(member), self.find(into)
        if member != into:
            self._parents[member] = into


def structural_key(
    inputs: Sequence[Any],
    steps: Iterable[tuple[Hashable, Sequence[Any], Sequence[Any]]],
    outputs: Sequence[Any],
    constant_key: Callable[[Any], Hashable],
) -> Hashable:
    """The graph with each variable replaced by where it is defined. Each step is an op's key, operands and results."""
    labels: dict[Any, Hashable] = {variable: position for position, variable in enumerate(inputs)}

    def labelled(variables: Sequence[Any]) -> tuple[Hashable, ...]:
        return tuple(labels[v] if v in labels else (constant_key(v),) for v in variables)

    keys = list[Hashable]()
    for op, operands, results in steps:
        keys.append((op, *labelled(operands)))
        labels |= {result: (len(keys), position) for position, result in enumerate(results)}
    return tuple(keys), labelled(outputs)
