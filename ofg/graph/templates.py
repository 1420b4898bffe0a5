"""Build a small graph once for each set of input types, and copy it from then on.

PyTensor spends about 100 us on each new node, mostly to infer its type. A copy takes a tenth of that.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from pytensor import config
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.graph.type import Type
from pytensor.tensor.elemwise import DimShuffle

from ofg.graph.rebuilding import constant_of, placeholder


class _Template:
    def __init__(self, inputs: Sequence[Variable], results: Sequence[Variable]) -> None:
        self._inputs, self._results, self._nodes = inputs, results, list[Apply]()
        self._fixed: dict[Variable, Variable] = {}
        needs: dict[Variable, int] = {}  # a bit for each result
        for position, result in enumerate(results):
            needs[result] = needs.get(result, 0) | 1 << position
        for node in reversed(list(toposort(results, inputs))):
            op, first = node.op, node.inputs[0]
            if type(op) is DimShuffle and isinstance(first, Constant) and not first.type.ndim:
                self._fixed[node.outputs[0]] = constant_of(np.reshape(first.data, node.outputs[0].type.shape))
                continue
            self._nodes.insert(0, node)
            for output in node.outputs:
                for variable in [*node.inputs, node.outputs[0]]:
                    needs[variable] = needs.get(variable, 0) | needs.get(output, 0)
        self._needs = [needs[node.outputs[0]] for node in self._nodes]

    def copy(self, arguments: Sequence[Variable], source: Variable, wanted: int) -> list[Any]:
        new, trace = self._fixed | dict(zip(self._inputs, arguments, strict=True)), getattr(source.tag, "trace", None)
        for node, needs in zip(self._nodes, self._needs, strict=True):
            if needs & wanted:
                for old in node.outputs:
                    new[old] = placeholder(old)
                    if trace:
                        new[old].tag.trace = trace
                Apply(node.op, [new.get(v, v) for v in node.inputs], [new[v] for v in node.outputs])
        return [new.get(result, result) if wanted >> i & 1 else None for i, result in enumerate(self._results)]


@lru_cache(maxsize=4096)
def _template(build: Callable[..., Any], setting: Hashable, types: tuple[Type, ...], *flags: str) -> _Template:
    inputs = [type_.variable_type(type_, None) for type_ in types]
    with config.change_flags(traceback__limit=0):
        return _Template(inputs, build(setting, *inputs))


def from_template(
    build: Callable[..., Sequence[Variable]],
    setting: Hashable,
    arguments: Sequence[Variable],
    source: Variable,
    wanted: int = -1,
) -> list[Any]:
    """`build(setting, *arguments)`, which must look only at the arguments' types.

    New nodes get the source line of `source`. A result that is not in the mask `wanted` is None.
    """
    types = tuple([argument.type for argument in arguments])
    return _template(build, setting, types, config.floatX, config.cast_policy).copy(arguments, source, wanted)


def from_node_template(
    build: Callable[..., Sequence[Variable]],
    node: Apply,
    terms: Sequence[Variable],
    *settings: Hashable,
    wanted: int = -1,
) -> list[Any]:
    """`build(node, terms, *settings)`, in the same way."""
    setting = build, node.op, len(node.inputs), len(node.outputs), settings
    return from_template(_on_a_node, setting, [*node.inputs, *node.outputs, *terms], node.outputs[0], wanted)


def _on_a_node(setting: Any, *arguments: Variable) -> Sequence[Variable]:
    build, op, n_inputs, n_outputs, settings = setting
    node = Apply(op, arguments[:n_inputs], arguments[n_inputs : n_inputs + n_outputs])
    return build(node, list(arguments[n_inputs + n_outputs :]), *settings)


def applied(function: Callable[..., Variable], *arguments: Variable, source: Variable | None = None) -> Any:
    """`function(*arguments)`, in the same way."""
    return from_template(_call, function, arguments, arguments[0] if source is None else source)[0]


def _call(function: Any, *arguments: Variable) -> list[Variable]:
    return [function(*arguments)]
