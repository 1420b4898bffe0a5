"""The Numba backend: what PyTensor's Numba linker needs to run the loop compiler's kernels, and the ops around them.

Importing this package only registers it; Numba is loaded when a function first needs it.
"""

from pkgutil import resolve_name

from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.link.numba.linker import NumbaLinker

from ofg.compat import get_active_mode
from ofg.import_hook import import_after
from ofg.rewriting import compilation
from ofg.rewriting.positions import register_pass


class _Pass(GraphRewriter):
    """Names its function, so that the module is imported only when Numba is the linker."""

    def __init__(self, function_name: str) -> None:
        self._function_name = function_name

    def apply(self, fgraph: FunctionGraph) -> None:
        if compilation.current(fgraph) and isinstance(get_active_mode(fgraph).linker, NumbaLinker):
            resolve_name(f"ofg.backends.{self._function_name}")(fgraph)


register_pass("ofg_batched_scans", _Pass("loops.rewriting.scans:merge_batches"), "fast_run", "scan")
register_pass("ofg_loops", _Pass("numba.calling:fuse_for_this_machine"), "fast_run", "fusion")
register_pass("ofg_bounds", _Pass("loops.rewriting.bounds:guard_lookups"), "minimum_compile")
register_pass("ofg_regions_in_place", _Pass("loops.fusion.in_place:overwrite_arguments"), "fast_run", "inplace")
for _module in ("calling", "identities"):
    import_after("pytensor.link.numba.dispatch", f"{__name__}.{_module}")
