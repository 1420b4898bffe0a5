import importlib
import os
import platform
import sys
import tempfile
import warnings

NAMES = ["fusion", "censored", "torch_backend", "likelihood", "indexing", "checking", "scaling"]

# One core for every contender, and an empty compile cache, both settled before any of them is imported.
os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
with tempfile.TemporaryDirectory() as cache:
    os.environ["PYTENSOR_FLAGS"] = f"base_compiledir={cache},on_opt_error=raise"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    os.environ["JAX_ENABLE_X64"] = "1"
    from llvmlite.binding import get_host_cpu_name

    print(f"{platform.machine()} ({get_host_cpu_name()}), one core, Python {platform.python_version()}")
    for name in sys.argv[1:] or NAMES:
        module = importlib.import_module(f"benchmarks.{name}")
        print(f"\n## {module.__doc__.splitlines()[0]}\n")
        module.main()
    # PyTensor looks for its C modules once more at exit, when the cache is gone.
    warnings.filterwarnings("ignore", "A module that was loaded")
