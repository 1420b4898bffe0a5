"""An op's private copy of its graph, compared by structure.

PyTensor's frozen graphs cannot play this part: they are interned across the process, so they drop
source lines and may swap a constant for one that merely compares equal.
"""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.graph.traversal import toposort
from pytensor.graph.utils import MissingInputError
from pytensor.tensor.variable import TensorConstant, TensorConstantSignature

from ofg import compat
from ofg.graph.equivalence import structural_key
from ofg.graph.rebuilding import Remake, constant_key, copy_node, has_negative_zero, op_key, placeholder, replay


class Body:
    def __init__(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], order: Sequence[Apply] | None = None
    ) -> None:
        nodes = list(toposort(outputs, inputs)) if order is None else order
        _require_closed(inputs, outputs, nodes)
        self.inputs = [placeholder(variable) for variable in inputs]
        self.outputs, self.nodes = _copy(nodes, outputs, dict(zip(inputs, self.inputs, strict=True)))

    def bind(self, arguments: Sequence[Variable], remake: Remake = copy_node) -> list[Variable]:
        """Write the body out on other inputs."""
        return replay(self.nodes, self.outputs, dict(zip(self.inputs, arguments, strict=True)), remake)

    @cached_property
    def constants(self) -> dict[Constant, Hashable]:
        """Each constant, with a key that identifies its value."""
        used = dict.fromkeys([*(variable for node in self.nodes for variable in node.inputs), *self.outputs])
        return {variable: constant_key(variable) for variable in used if isinstance(variable, Constant)}

    @cached_property
    def size(self) -> int:
        """In nodes, with each op within it written out."""
        return sum(node.op.body.size if isinstance(node.op, HasBody) else 1 for node in self.nodes)

    @cached_property
    def largest_constant(self) -> int:
        """In elements, here or in an op within it."""
        inner = (node.op.body.largest_constant for node in self.nodes if isinstance(node.op, HasBody))
        return max([*inner, *(getattr(constant.data, "size", 1) for constant in self.constants)], default=0)

    def freeze(self) -> FrozenFunctionGraph:
        """The body in the form that PyTensor's linkers read."""
        exact: dict[Variable, Variable] = {
            constant: _SignedZeros(constant.type, constant.data)
            for constant in self.constants
            if type(constant) is TensorConstant and has_negative_zero(constant.data)
        }
        if not exact:
            return compat.freeze(self.inputs, self.outputs, self.nodes)
        outputs, nodes = _copy(self.nodes, self.outputs, exact)
        return compat.freeze(self.inputs, outputs, nodes)

    @cached_property
    def _structure(self) -> Hashable:
        # Each distinct op is listed once, or comparing nested ops would take exponential time.
        ops: dict[Hashable, int] = {}
        steps = [(ops.setdefault(op_key(node.op), len(ops)), node.inputs, node.outputs) for node in self.nodes]
        types = tuple(variable.type for variable in [*self.inputs, *self.outputs])
        return types, tuple(ops), structural_key(self.inputs, steps, self.outputs, self.constants.__getitem__)

    @cached_property
    def _hash(self) -> int:
        return hash(self._structure)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Body):
            return False
        if self is other or self._structure is other._structure:
            return True
        if self._hash != other._hash or self._structure != other._structure:
            return False
        other._structure = self._structure  # so that comparing them again is immediate
        return True

    def __getstate__(self) -> dict[str, Any]:
        # With the nodes first, pickle meets each one after its inputs and never recurses deeply.
        return {"inputs": self.inputs, "nodes": self.nodes, "outputs": self.outputs}


class HasBody:
    """An op that is defined by a body."""

    body: Body
    is_plain: bool  # whether writing the body out in its place changes no derivative
    is_transparent: bool  # whether the drivers may also differentiate that in its place

    @property
    def has_own_derivatives(self) -> bool:
        raise NotImplementedError

    def body_for(self, arguments: Sequence[Variable]) -> Body:
        """The body, with the static shapes of these arguments."""
        raise NotImplementedError


def _copy(
    nodes: Sequence[Apply], outputs: Sequence[Variable], replacements: dict[Variable, Variable]
) -> tuple[list[Variable], list[Apply]]:
    copies = []

    def record(node: Apply, arguments: list[Variable]) -> list[Variable]:
        results = copy_node(node, arguments)
        copies.append(results[0].owner)
        return results

    return replay(nodes, outputs, replacements, record), copies


def _require_closed(inputs: Sequence[Variable], outputs: Sequence[Variable], nodes: Sequence[Apply]) -> None:
    given = set(inputs)
    for variable in [*(variable for node in nodes for variable in node.inputs), *outputs]:
        if variable.owner is None and variable not in given and not isinstance(variable, Constant):
            kind = "shared variable" if isinstance(variable, SharedVariable) else "variable"
            raise MissingInputError(
                f"The outputs depend on the {kind} {variable}, which is not among the inputs. "
                "Add it to them, or use @ofg.op, which captures such variables."
            )


class _BitwiseSignature(TensorConstantSignature):
    __hash__ = TensorConstantSignature.__hash__

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and self[0] == other[0] and self[1].tobytes() == other[1].tobytes()


class _SignedZeros(TensorConstant):
    """A constant holding -0.0, which interning must not exchange for one holding 0.0."""

    def signature(self) -> TensorConstantSignature:
        return _BitwiseSignature((self.type, self.data))
