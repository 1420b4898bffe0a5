"""The one op of this backend. It is defined without loading Torch."""

from ofg.graph.marks import Mark


class LoweredByOfg(Mark):
    """Tells stock's linker to use ofg's lowering.

    Stock has no lowering for it, and so raises if `pytorch_mode.py` has failed to load.
    """

    __props__ = ()
