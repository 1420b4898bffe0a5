"""The Numba backend: compiles elementwise work, reductions and indexing into SIMD loops.

`partition` picks regions of a graph, `planner` describes each as loops, and `kernel` writes those in LLVM.
Importing this package only registers it; Numba is loaded when a function first needs it.
"""

from pkgutil import resolve_name

from pytensor.compile.mode import optdb
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.link.numba.linker import NumbaLinker

from ofg import compilation
from ofg.compat import get_active_mode
from ofg.import_hook import import_after


class _Pass(GraphRewriter):
    def __init__(self, function_name: str) -> None:
        self._function_name = function_name

    def apply(self, fgraph: FunctionGraph) -> None:
        if compilation.current(fgraph) and isinstance(get_active_mode(fgraph).linker, NumbaLinker):
            resolve_name(f"{__name__}.{self._function_name}")(fgraph)


# After the branches of a lazy `ifelse` are set apart, and just before stock fusion takes what is left.
optdb.register("ofg_loops", _Pass("region:fuse_regions"), "fast_run", "fusion", position=48.95)
# In every mode, and before stock fuses lookups into its loops.
optdb.register("ofg_bounds", _Pass("bounds:guard_lookups"), "minimum_compile", position=48.96)
# Once it is settled which writes are in place.
optdb.register(
    "ofg_computed_writes", _Pass("computed_writes:fuse_writes"), "fast_run", "fusion", "inplace", position=99
)
# Last, once stock has finished each scan's step and has no more use for its own classes.
optdb.register("ofg_substitutes", _Pass("substitutes:substitute_ops"), "fast_run", position=100.5)
for _module in ("calling", "unalias", "view_writes"):
    import_after("pytensor.link.numba.dispatch", f"{__name__}.{_module}")
