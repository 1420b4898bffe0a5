"""Nested lists, tuples and dicts, and tensors with named dimensions, as plain leaves and a structure."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors

from ofg.graph.rebuilding import captured_variables, placeholder, substitute


@dataclass(frozen=True)
class Tree:
    """A container's type, its keys if it is a dict, and its children. A leaf has no type."""

    kind: Any = None
    keys: tuple[Any, ...] = ()
    children: tuple[Tree, ...] = ()
    dims: tuple[str, ...] | None = None  # of a leaf with named dimensions, which ops take as a plain tensor

    @property
    def size(self) -> int:
        return sum(child.size for child in self.children) if self.kind else 1

    @property
    def paths(self) -> list[str]:
        """For each leaf, the subscripts that lead to it."""
        keys = self.keys or range(len(self.children))
        below = (f"[{key!r}]{path}" for key, child in zip(keys, self.children, strict=True) for path in child.paths)
        return list(below) if self.kind else [""]

    def build(self, leaves: Iterable[Any]) -> Any:
        return self._build(iter(leaves))

    def _build(self, leaves: Iterator[Any]) -> Any:
        if self.kind is None:
            return _named(next(leaves), self.dims)
        children = [child._build(leaves) for child in self.children]
        if issubclass(self.kind, dict):
            return dict(zip(self.keys, children, strict=True))
        return getattr(self.kind, "_make", self.kind)(children)

    def leaves(self, value: Any) -> list[Any]:
        """Those of a value of this structure. None stands for itself at every leaf below it."""
        if value is None or self.kind is None:
            return [_unnamed(value, self.dims)] * self.size
        if issubclass(self.kind, dict):
            if not isinstance(value, dict) or value.keys() != set(self.keys):
                raise ValueError(f"expected a dict with the keys {list(self.keys)}, got {value!r}")
            value = [value[key] for key in self.keys]
        elif not isinstance(value, list | tuple) or len(value) != len(self.children):
            raise ValueError(f"expected {len(self.children)} entries, got {value!r}")
        return [leaf for child, part in zip(self.children, value, strict=True) for leaf in child.leaves(part)]


def flatten(value: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> tuple[list[Any], Tree]:
    if is_leaf(value) or not isinstance(value, list | tuple | dict):
        return [_unnamed(value, dims := _dims_of(value))], Tree(dims=dims)
    parts = [flatten(part, is_leaf) for part in (value.values() if isinstance(value, dict) else value)]
    tree = Tree(type(value), tuple(value) if isinstance(value, dict) else (), tuple(tree for _, tree in parts))
    return [leaf for leaves, _ in parts for leaf in leaves], tree


def _dims_of(value: Any) -> tuple[str, ...] | None:
    return getattr(value.type, "dims", None) if isinstance(value, Variable) else None


def _unnamed(value: Any, dims: tuple[str, ...] | None) -> Any:
    if dims is None or (own := _dims_of(value)) is None:
        return value
    # A term may have the dimensions that its input was broadcast along, and in any order.
    extra = [dim for dim in own if dim not in dims]
    value = value.sum(extra) if extra else value
    return (value if _dims_of(value) == dims else value.transpose(*dims)).values


def _named(value: Any, dims: tuple[str, ...] | None) -> Any:
    if dims is None or not hasattr(value.type, "shape"):
        return value
    from pytensor.xtensor import as_xtensor  # whose import registers rewrites

    return as_xtensor(value, dims)


def lowered(outputs: list[Any], inputs: list[Any]) -> list[Any]:
    """The graph without named dimensions, as those ops have no derivatives."""
    if not any(_dims_of(variable) is not None for variable in ancestors(outputs, inputs)):
        return outputs
    outer = captured_variables(inputs, outputs)
    # What is named outside comes in as a plain tensor.
    given = [*inputs, *(_unnamed(variable, _dims_of(variable)) for variable in outer)]
    roots = list(map(placeholder, given))
    seen = [*roots[: len(inputs)], *(_named(r, _dims_of(v)) for r, v in zip(roots[len(inputs) :], outer, strict=True))]
    graph = FunctionGraph(roots, substitute(outputs, dict(zip([*inputs, *outer], seen, strict=True))), clone=False)
    rewrite_graph(graph, include=("lower_xtensor",))
    return substitute(graph.outputs, dict(zip(roots, given, strict=True)))
