"""What may import what."""

import ast
import re
from graphlib import TopologicalSorter
from importlib import import_module

import pytest

from ofg.moved import MOVED
from tests.support import ROOT, run_python

PLANNING = [
    f"backends/loops/{name}" for name in ("ir", "lowering", "lowering/readers", "planning", "rewriting", "fusion")
]
EMITTING = [f"backends/loops/{name}" for name in ("simd", "codegen", "runtime")]
LOOPS = PLANNING + EMITTING
TORCH = [f"backends/torch/{name}" for name in ("runtime", "fx", "lowerings", "link", "autograd")]
CORE = ["ofg", *(f"ofg/{name}" for name in ("migration", "graph", "autodiff", "composite", "rewriting", "testing"))]
SHARED = [*CORE, "gradients", "gradients/likelihoods", "gradients/rewriting"]
# A folder may import those before it in its list.
ORDERS = [
    [*SHARED, "backends", "backends/loops", *LOOPS, "backends/numba"],
    [*SHARED, "backends", "backends/loops", *LOOPS, *TORCH, "backends/torch"],
    [*SHARED, "backends", "backends/loops", *LOOPS, "backends/jax"],
    [*SHARED, "distributions"],
]
# These gather what their folders register.
ENTRY_POINTS = {"ofg/__init__.py", "gradients/__init__.py"}
ONLY_IN = {
    "pymc": ["distributions"],
    "llvmlite": [*EMITTING, "backends/numba"],
    "numba": [*EMITTING, "backends/numba"],
    "torch": TORCH,
    "jax": ["backends/jax", "distributions"],
}
FILES = {
    path.relative_to(ROOT).as_posix(): path
    for layer in ("ofg", "gradients", "backends", "distributions")
    for path in (ROOT / layer).rglob("*.py")
}


def folder_of(file):
    return file.rpartition("/")[0]


def file_of(name):
    """The file that defines a dotted name of ours."""
    parts = name.split(".")[name.split(".")[1:2] in (["gradients"], ["backends"], ["distributions"]) :]
    stems = ("/".join(parts[:length]) for length in range(len(parts), 0, -1))
    return next(file for stem in stems for file in (f"{stem}.py", f"{stem}/__init__.py") if file in FILES)


def imports_of(file):
    for node in ast.walk(ast.parse(FILES[file].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names)


def own_imports(file):
    return {file_of(name) for name in imports_of(file) if name.partition(".")[0] == "ofg"}


@pytest.mark.parametrize("folder", sorted(set(map(folder_of, FILES))))
def test_a_folder_imports_only_the_layers_below_it(folder):
    order = next(order for order in ORDERS if folder in order)
    for file in (file for file in FILES if folder_of(file) == folder and file not in ENTRY_POINTS):
        assert set(map(folder_of, own_imports(file))) <= set(order[: order.index(folder) + 1]), file
        for library in {name.partition(".")[0] for name in imports_of(file)} & ONLY_IN.keys():
            assert folder in ONLY_IN[library], (file, library)


def test_one_module_has_torch_s_private_names():
    private = re.compile(r"\b(torch|forward_ad)(\.\w+)*\._[a-zA-Z]|\._is_view")
    found = [file for file, path in FILES.items() if private.search(path.read_text(encoding="utf-8"))]
    assert found == ["backends/torch/runtime/private.py"]


def test_no_files_import_each_other():
    order = list(TopologicalSorter({file: own_imports(file) - {file} for file in FILES}).static_order())
    assert order.index("ofg/graph/body.py") < order.index("ofg/composite/op_from_graph.py")


def test_importing_ofg_and_planning_a_region_load_no_backend():
    code = """
        import sys, ofg, pytensor.tensor as pt
        assert "ofg.backends.loops" not in sys.modules
        from pytensor.graph.fg import FunctionGraph
        from ofg.backends.loops.fusion.region import fuse_regions
        from ofg.backends.loops.ir import printer, tuning
        fgraph = FunctionGraph(outputs=[pt.exp(pt.matrix(shape=(None, 3))).sum(1)])
        fuse_regions(fgraph, tuning.Tuning())
        assert "Exp" in printer.format_plan(fgraph.outputs[0].owner.op.plan(tuning.Tuning()))
        print([name for name in ("llvmlite", "numba", "torch", "pymc", "jax") if name in sys.modules])
    """
    assert run_python(code).strip() == "[]"


@pytest.mark.parametrize("old", MOVED)
def test_an_old_name_gives_the_module_that_moved(old):
    assert import_module(old) is import_module(MOVED[old])
    assert MOVED[old] == import_module(old).__name__ == import_module(old).__spec__.name
