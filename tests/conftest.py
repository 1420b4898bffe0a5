import atexit
import os
import shutil
import tempfile

from hypothesis import HealthCheck, settings

# Before PyTensor is imported: start from an empty compile cache, and let no rewrite fail quietly.
# Even the Python linker compiles C for inner graphs if it may, so only the tests of C turn that on.
_cache = tempfile.mkdtemp(prefix="ofg-tests-")
atexit.register(shutil.rmtree, _cache, ignore_errors=True)
os.environ["PYTENSOR_FLAGS"] = f"base_compiledir={_cache},on_opt_error=raise,on_shape_error=raise,cxx="
os.environ["JAX_PLATFORMS"] = "cpu"

pytest_plugins = ["ofg.testing.fixtures"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
