import atexit
import gc
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Before PyTensor is imported: start from an empty compile cache, and let no rewrite fail quietly.
_cache = Path(tempfile.mkdtemp(prefix="ofg-tests-"))
atexit.register(shutil.rmtree, _cache, ignore_errors=True)
_flags = f"base_compiledir={_cache.as_posix()},on_opt_error=raise,on_shape_error=raise"
# The C compiler and XLA get none of our kernels, and their optimizers cost more time here than they save.
os.environ["PYTENSOR_FLAGS"], os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = f"{_flags},gcc__cxxflags=-O0", "1"
os.environ["JAX_PLATFORMS"] = "cpu"
# Threads that spin while they wait would take the cores of the other workers.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

ON_C = {"c", "cvm", "debugmode"}

pytest_plugins = ["ofg.testing.fixtures"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def backends_of(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return {value.lower() for value in parameters if isinstance(value, str)}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Also slow: what needs the C compiler, the Numba case of a test for each backend, and what a sample leaves out."""
    counts = Counter()
    for item in items:
        compiled = ON_C if "backends" in item.path.relative_to(item.config.rootpath).parts else ON_C | {"numba"}
        is_slow = bool(backends_of(item) & compiled)
        if not is_slow and (sampled := item.get_closest_marker("sampled")):
            is_slow = counts[item.function] % sampled.args[0] > 0
            counts[item.function] += 1
        if is_slow:
            item.add_marker("slow")


def pytest_collection_finish():
    """Graphs are full of cycles, and the collector would keep walking all of Torch, JAX and PyMC to find them."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(300_000)


@pytest.fixture(autouse=True, scope="module")
def frozen_survivors():
    """The same goes for what each module leaves behind, in caches and in libraries that load late."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def source_lines_only_where_they_are_tested(request):
    """Recording where each variable was made is much of the cost of building a graph."""
    import pytensor

    wanted = request.node.get_closest_marker("source_lines") or {"backends", "distributions", "gradients"}.isdisjoint(
        request.path.relative_to(request.config.rootpath).parts
    )
    with pytensor.config.change_flags(traceback__limit=pytensor.config.traceback__limit if wanted else 0):
        yield


@pytest.fixture(autouse=True)
def c_only_where_it_is_tested(request):
    """Even the Python linker compiles C for inner graphs if it may, which takes most of a test's time."""
    import pytensor

    with pytensor.config.change_flags(cxx=pytensor.config.cxx if backends_of(request.node) & ON_C else ""):
        yield
