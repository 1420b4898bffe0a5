"""An op that draws passes on each generator's next state, as a random variable does. PyMC looks for that."""

from collections.abc import Sequence

from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.type import RandomType


def with_next_generators(outputs: Sequence[Variable], inputs: Sequence[Variable] = ()) -> list[Variable]:
    """The outputs, and then the generators that the graph below `inputs` has advanced and used no further."""
    nodes = list(toposort(outputs, inputs))
    used = {*outputs, *(variable for node in nodes for variable in node.inputs)}
    return [*outputs, *(v for node in nodes for v in node.outputs if isinstance(v.type, RandomType) and v not in used)]
