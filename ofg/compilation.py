"""What ofg's passes share while one function is compiled."""

from dataclasses import dataclass, field
from typing import Any

from pytensor.graph.fg import FunctionGraph

from ofg import compat


@dataclass
class Compilation:
    # Results that a pass wants once per function, such as a rewritten body, by a key of its own.
    memo: dict[Any, Any] = field(default_factory=dict)


def current(fgraph: FunctionGraph) -> Compilation | None:
    """None unless ofg's passes apply to the function that this graph, or an outer one, belongs to."""
    return getattr(compat.get_active_mode(fgraph), "ofg_compilation", None)


def begin(fgraph: FunctionGraph) -> None:
    if current(fgraph) is None:
        # Inner graphs inherit the mode. Modes are shared between functions, so the mark goes on a copy.
        mode = compat.get_active_mode(fgraph)
        marked = object.__new__(type(mode))
        marked.__dict__.update(mode.__dict__, ofg_compilation=Compilation())
        compat.set_active_mode(fgraph, marked)
