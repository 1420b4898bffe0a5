"""What PyTensor's JAX linker needs of ofg. Importing this package only registers it."""

from typing import Any

from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter

from ofg.graph.body import Body
from ofg.graph.marks import Mark
from ofg.graph.rebuilding import replace_outputs
from ofg.import_hook import import_after
from ofg.rewriting import compilation
from ofg.rewriting.enabling import is_enabled
from ofg.rewriting.inlining import holds_ofg_op
from ofg.rewriting.positions import register_pass


class Source(Mark):
    """Holds a function's graph from before the rewrites that lose its rules, for JAX's derivatives to come from.

    Stock has no lowering for it, and so raises if `derivatives.py` has failed to load.
    """

    def __init__(self, body: Body) -> None:
        self.body = body


def keep_source(fgraph: FunctionGraph) -> None:
    vars(fgraph)["ofg_source"] = Body(fgraph.inputs, fgraph.outputs)


class _KeepSource(GraphRewriter):
    def apply(self, fgraph: Any) -> None:
        if fgraph.outputs and not compilation.current(fgraph) and (is_enabled() or holds_ofg_op(fgraph)):
            keep_source(fgraph)


class _AttachSource(GraphRewriter):
    def apply(self, fgraph: Any) -> None:
        if (body := vars(fgraph).pop("ofg_source", None)) is not None:
            replace_outputs(fgraph, Source(body).make_node(fgraph.outputs[0]).outputs, reason="ofg_jax_mark")


register_pass("ofg_jax_source", _KeepSource(), "jax")
register_pass("ofg_jax_mark", _AttachSource(), "jax")
for _module in ("lowerings", "derivatives"):
    import_after("pytensor.link.jax.dispatch", f"{__name__}.{_module}")
