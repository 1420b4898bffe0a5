import atexit
import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Before PyTensor is imported: start from an empty compile cache, and let no rewrite fail quietly.
_cache = Path(tempfile.mkdtemp(prefix="ofg-tests-"))
atexit.register(shutil.rmtree, _cache, ignore_errors=True)
os.environ["PYTENSOR_FLAGS"] = f"base_compiledir={_cache.as_posix()},on_opt_error=raise,on_shape_error=raise"
os.environ["JAX_PLATFORMS"] = "cpu"

pytest_plugins = ["ofg.testing.fixtures"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Graphs are full of cycles, and the collector would keep walking all of Torch, JAX and PyMC to find them."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def source_lines_only_where_they_are_tested(request):
    """Recording where each variable was made is much of the cost of building a graph."""
    import pytensor

    wanted = {"backends", "distributions", "gradients"}.isdisjoint(
        request.path.relative_to(request.config.rootpath).parts
    )
    with pytensor.config.change_flags(traceback__limit=pytensor.config.traceback__limit if wanted else 0):
        yield


@pytest.fixture(autouse=True)
def c_only_where_it_is_tested(request):
    """Even the Python linker compiles C for inner graphs if it may, which takes most of a test's time."""
    import pytensor

    parameters = request.node.callspec.params.values() if hasattr(request.node, "callspec") else ()
    wanted = any(isinstance(value, str) and value in ("c", "CVM", "DebugMode") for value in parameters)
    with pytensor.config.change_flags(cxx=pytensor.config.cxx if wanted else ""):
        yield
