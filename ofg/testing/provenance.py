"""Follow a NaN or an infinity back, element by element, to the op that made it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise

from ofg.autodiff.links import add_terms, disconnected, filled_term, is_live
from ofg.autodiff.reverse import node_pullback
from ofg.graph.body import HasBody
from ofg.graph.marks import Mark
from ofg.graph.rebuilding import brief, core_op
from ofg.testing.findings import index_of
from ofg.testing.programs import Program, Run, Step
from ofg.testing.scans import run_scan

type Index = tuple[int, ...]
type Test = Callable[[Any], np.ndarray]


@dataclass(frozen=True, eq=False)
class Place:
    """One element of one value."""

    program: Program
    values: dict[int, Any]
    value: int
    index: Index

    @property
    def step(self) -> Step | None:
        return self.program.tape.steps[self.value]

    @property
    def array(self) -> np.ndarray:
        return self.values[self.value][..., 0]

    def operands(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each operand, with a mask of the elements that this one may come from."""
        assert self.step is not None
        op: Any = self.step.node.op
        chosen = self.step.operands
        if isinstance(core_op(self.step.node), ps.Switch):
            chosen = (
                chosen[1:2]
                if np.broadcast_to(self.values[chosen[0]][..., 0], self.array.shape)[self.index]
                else chosen[2:]
            )
        elif isinstance(core_op(self.step.node), ps.Second):
            chosen = chosen[1:]
        for operand in chosen:
            if isinstance(batch := self.values[operand], np.ndarray) and batch.dtype.kind in "fiub":
                mask = np.zeros(batch.shape[:-1], bool)
                mask[_source_index(op, self.index, mask.shape)] = True
                yield operand, mask

    def earlier(self, test: Test) -> Place | None:
        """The first of those elements that passes the test."""
        if self.step is not None and isinstance(self.step.node.op, Scan) and (inner := self._in_scan(test)):
            return inner
        for operand, mask in self.operands() if self.step else ():
            if (found := mask & test(self.values[operand][..., 0])).any():
                return Place(self.program, self.values, operand, first_index(found))
        return None

    def _in_scan(self, test: Test) -> Place | None:
        """In the first step that makes such a result out of operands that have none."""
        assert self.step is not None
        body, made = self.step.body, list[Place]()

        def step(arguments: list[np.ndarray]) -> list[np.ndarray]:
            values = Run().values(body, arguments)
            for output in body.outputs if not made else ():
                if (found := test(values[output][..., 0])).any():
                    made.append(Place(body, values, output, first_index(found)))
            return [values[output] for output in body.outputs]

        run_scan(self.step.node.op, [self.values[operand] for operand in self.step.operands], step)
        return next((place for place in made if path_from(place, test)[-1].step is not None), None)


def name_of(node: Apply) -> str:
    """For the call of a derivative, that of the op that it is of."""
    return brief(core_op(node)).removesuffix("_pullback")


def first_index(mask: np.ndarray) -> Index:
    return index_of(mask.argmax(), mask.shape)


def _source_index(op: Any, index: Index, shape: tuple[int, ...]) -> Any:
    if isinstance(op, Elemwise):
        return tuple(i if length > 1 else 0 for i, length in zip(index, shape, strict=True))
    if isinstance(op, DimShuffle):
        return tuple(index[op.new_order.index(axis)] if axis in op.new_order else 0 for axis in range(len(shape)))
    if isinstance(op, CAReduce) and op.axis is not None:
        kept = iter(index)
        return tuple(slice(None) if axis in op.axis else next(kept) for axis in range(len(shape)))
    return ...


def path_from(place: Place, test: Test) -> list[Place]:
    path = [place]
    with np.errstate(all="ignore"):
        while (earlier := path[-1].earlier(test)) is not None:
            path.append(earlier)
    return path


class Sources:
    """Which op of a graph each stack trace belongs to. Rewrites hand traces on, and so do derivatives here."""

    def __init__(self, output: Variable, line_of: Callable[[Apply], str | None]) -> None:
        self._output, self._line_of, self._nodes = output, line_of, dict[int, Apply]()
        for node in toposort([output]):
            node.outputs[0].tag.trace = [list(stack) for stack in getattr(node.outputs[0].tag, "trace", None) or [[]]]
            self._note(node)

    def _note(self, node: Apply) -> None:
        self._nodes |= dict.fromkeys(map(id, getattr(node.outputs[0].tag, "trace", ())), node)
        for inner in node.op.body.nodes if isinstance(node.op, HasBody) else ():
            self._note(inner)

    def gradient(self, wrt: Variable) -> Variable:
        """As `pytensor.grad` gives it, but with each op's trace on the nodes of its derivative."""
        cost: Any = self._output
        nodes, moving, totals, absent = list(toposort([cost])), {wrt}, {cost: cost.ones_like()}, disconnected()
        for node in nodes:
            moving.update(node.outputs if moving.intersection(node.inputs) else ())
        for node in (node for node in reversed(nodes) if node.outputs[0] in moving):
            seeds = [totals.get(output, absent) for output in node.outputs]
            terms = node_pullback(node, seeds)
            for variable in ancestors(list(filter(is_live, terms)), [*node.inputs, *node.outputs, *seeds]):
                if variable.owner and not getattr(variable.tag, "trace", None):
                    variable.tag.trace = node.outputs[0].tag.trace
            for variable, term in zip(node.inputs, terms, strict=True):
                totals[variable] = add_terms(totals.get(variable, absent), term)
        return filled_term(totals.get(wrt, absent), wrt)

    def blame(self, place: Place, forward: Program) -> tuple[dict[str, Any], list[Place]]:
        """Where the element was made, and any infinity that it was made of, as a failure's fields. Then the way there.

        `forward` computes the graph's own values.
        """
        is_nan, steps = np.isnan(place.array[place.index]), set(forward.all_steps())
        path = path_from(place, np.isnan if is_nan else np.isinf)
        found = dict(zip(("op", "source"), self._describe(path, steps), strict=True))
        if is_nan and (further := path_from(path[-1], np.isinf)[1:]):
            found["cause"] = ", at ".join(filter(None, self._describe(path := path + further, steps)))
        return found, path

    def _describe(self, path: Sequence[Place], forward: set[Step]) -> tuple[str, str | None]:
        """What happened at the end of the path, and the source line."""
        *_, last = path
        number = f"{last.array[last.index]:g}"
        if last.step is None:
            root = last.program.tape.roots.get(last.value)
            if last.array.size == 1 and len(path) > 1 and not getattr(root, "name", None):  # as a switch may choose
                last = next(place for place in reversed(path) if place.step is not None)
            else:
                name = f"the data {root.name!r}" if root is not None and root.name else "a constant of the model"
                return f"{name} holds {number} at {list(last.index)}", None
        assert last.step is not None
        node, made_at = last.step.node, path[: path.index(last) + 1]
        text = brief(core_op(node))
        if isinstance(node.op, Elemwise):
            operands = (
                np.broadcast_to(last.values[v][..., 0], last.array.shape)[last.index] for v in last.step.operands
            )
            text += f"({', '.join(f'{float(operand):g}' for operand in operands)})"
        origins = [origin for place in reversed(made_at) for origin in self._origins(place.step)]
        text += f" gave {number}"
        if origins and last.step not in forward:
            text += f", in the derivative of {name_of(origins[0])}"
        own = (origin for origin in origins if origin is origins[0] or isinstance(origin.op, HasBody))
        return text, next(filter(None, map(self._line_of, own)), None)

    def _origins(self, step: Step | None) -> Iterator[Apply]:
        """The graph's own node that the step came from, and then the calls around it."""
        node, call = (step.node, step.call) if step else (None, None)
        while node is not None:
            stacks = getattr(getattr(node.outputs[0], "tag", None), "trace", ())
            found = [self._nodes[id(stack)] for stack in stacks if id(stack) in self._nodes]
            yield from [own for own in found if not isinstance(own.op, Mark)] or [node] * isinstance(node.op, HasBody)
            node, call = call or (None, None)
