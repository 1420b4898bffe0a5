"""What PyTensor's JAX linker needs of ofg. Importing this package only registers it."""

from typing import Any

from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter

from ofg.graph.body import Body
from ofg.import_hook import import_after
from ofg.rewriting import compilation
from ofg.rewriting.enabling import is_enabled
from ofg.rewriting.inlining import holds_ofg_op
from ofg.rewriting.positions import register_pass


class _KeepSource(GraphRewriter):
    """Rewriting loses the rules, so the function keeps its graph as it was, for JAX's derivatives to come from."""

    def apply(self, fgraph: Any) -> None:
        if not compilation.current(fgraph) and (is_enabled() or holds_ofg_op(fgraph)):
            keep_source(fgraph)


def keep_source(fgraph: FunctionGraph) -> None:
    fgraph.ofg_source = Body(fgraph.inputs, fgraph.outputs)  # type: ignore[attr-defined]


register_pass("ofg_jax_source", _KeepSource(), "jax")
for _module in ("lowerings", "derivatives"):
    import_after("pytensor.link.jax.dispatch", f"{__name__}.{_module}")
