"""The conditions that every benchmark runs in. They must be set before the libraries are imported."""

import os
import tempfile
import warnings
from contextlib import contextmanager


@contextmanager
def empty_caches(n_cores=1):
    """Every contender gets the same cores."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-n_cores:])
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["PYTENSOR_FLAGS"] = f"base_compiledir={cache},on_opt_error=raise"
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1", "JAX_ENABLE_X64": "1"}
        os.environ["OMP_NUM_THREADS"] = "1"
        yield
