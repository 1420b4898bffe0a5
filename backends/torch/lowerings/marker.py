"""The one op of this backend. It is defined without loading Torch."""

from typing import Any

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op


class LoweredByOfg(Op):
    """An identity that tells stock's linker to use ofg's lowering. As an op, it survives copying and pickling.

    Stock has no lowering for it, and so raises if `pytorch_mode.py` has failed to load.
    """

    __props__ = ()
    view_map = {0: [0]}  # noqa: RUF012

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [inputs[0].type()])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = inputs[0]
