"""`connections`: an op's table of links, for people and for programs."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, Literal

from pytensor.graph.basic import Apply, Variable

from ofg.autodiff.links import Table
from ofg.autodiff.reverse import node_table
from ofg.composite.op_from_graph import OpFromGraph
from ofg.graph.rebuilding import placeholder

type Kind = Literal["connected", "disconnected", "null"]


@dataclass(frozen=True, repr=False)
class Connections:
    """`table[i, j]` is the kind of link between input i, by position or name, and output j."""

    title: str
    inputs: list[str]
    outputs: list[str]
    links: Table

    def __getitem__(self, cell: tuple[int | str, int]) -> Kind:
        position, output = self._locate(*cell)
        if not self.links[output].mask >> position & 1:
            return "disconnected"
        return "connected" if self.reason(position, output) is None else "null"

    def reason(self, input: int | str, output: int) -> str | None:
        """Which op, at which line, made this link null. None if it is not."""
        position, output = self._locate(input, output)
        return self.links[output].reason(position)

    def tolist(self) -> list[list[Kind]]:
        return [[self[i, j] for j in range(len(self.outputs))] for i in range(len(self.inputs))]

    def _locate(self, input: int | str, output: int) -> tuple[int, int]:
        if isinstance(input, str):
            if self.inputs.count(input) != 1:
                raise KeyError(f"{self.title} has no single input named {input!r}; its inputs are {self.inputs}.")
            input = self.inputs.index(input)
        if not (-len(self.inputs) <= input < len(self.inputs) and -len(self.outputs) <= output < len(self.outputs)):
            raise IndexError(f"{self.title} has {len(self.inputs)} input(s) and {len(self.outputs)} output(s).")
        return input % len(self.inputs), output

    def _layout(self) -> tuple[list[list[str]], list[str]]:
        """The cells, headings included, and a numbered note for each reason."""
        notes: dict[str, int] = {}

        def cell(i: int, j: int) -> str:
            reason = self.reason(i, j)
            return self[i, j] if reason is None else f"null [{notes.setdefault(reason, len(notes) + 1)}]"

        rows = [[name, *(cell(i, j) for j in range(len(self.outputs)))] for i, name in enumerate(self.inputs)]
        return [[self.title, *self.outputs], *rows], [f"[{number}] {reason}" for reason, number in notes.items()]

    def __repr__(self) -> str:
        rows, notes = self._layout()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join([*("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows), *notes])

    def _repr_html_(self) -> str:
        (headings, *rows), notes = self._layout()
        head = "".join(f"<th>{escape(heading)}</th>" for heading in headings)
        body = "".join(
            f"<tr><th>{escape(name)}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>" for name, *cells in rows
        )
        footer = "".join(f"<p>{escape(note)}</p>" for note in notes)
        return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{footer}"


def connections(call: Variable | Sequence[Variable] | OpFromGraph) -> Connections:
    """Say whether each input-output pair of an op is connected, disconnected or null, and why it is null.

    Parameters
    ----------
    call : Variable, list of them, or OpFromGraph
        What calling any op returned, or one of its outputs, or the op itself.

    Returns
    -------
    Connections
        It prints as a table. `table[i, j]` is the kind of link from input i, by position or name, to output j,
        `table.reason(i, j)` says why it is null, and `table.tolist()` gives all the rows.

    Examples
    --------
    >>> import ofg
    >>> import pytensor.tensor as pt
    >>> filled = ofg.op(lambda x, like: x * pt.ones(like.shape))
    >>> ofg.connections(filled(pt.dscalar(), pt.dvector())).tolist()
    [['connected'], ['disconnected']]
    """
    node = _node_of(call)
    own_names = getattr(node.op, "input_names", [None] * len(node.inputs))
    inputs = [
        own or given.name or f"input {i}" for i, (own, given) in enumerate(zip(own_names, node.inputs, strict=True))
    ]
    outputs = [output.name or f"output {j}" for j, output in enumerate(node.outputs)]
    return Connections(str(node.op), inputs, outputs, node_table(node))


def _node_of(call: Any) -> Apply:
    if isinstance(call, OpFromGraph):
        return call.make_node(*map(placeholder, call.body.inputs))
    outputs = call if isinstance(call, list | tuple) else [call]
    nodes = {output.owner if isinstance(output, Variable) else None for output in outputs}
    if len(nodes) != 1 or (node := nodes.pop()) is None:
        raise TypeError(f"Pass the result of one call of an op, as in connections(f(x, y)), not {call!r}.")
    return node
