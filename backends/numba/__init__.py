"""The Numba backend: compiles elementwise work, and sums over it, into SIMD loops.

`partition` picks regions of a graph, `plan` describes each as a loop, and `emit` writes that loop in LLVM.
Importing this package only registers the pass; Numba is loaded when a function first needs it.
"""

from pytensor.compile.mode import optdb
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.link.numba.linker import NumbaLinker

from ofg import compilation
from ofg.compat import get_active_mode


class FuseLoops(GraphRewriter):
    def apply(self, fgraph: FunctionGraph) -> None:
        if compilation.current(fgraph) and isinstance(get_active_mode(fgraph).linker, NumbaLinker):
            from ofg.backends.numba.region import fuse_regions

            fuse_regions(fgraph)


# After the branches of a lazy `ifelse` are set apart, and just before stock fusion takes what is left.
optdb.register("ofg_loops", FuseLoops(), "fast_run", "fusion", position=48.95)
