"""The compile cache, after a process has died while writing it."""

import pickle
import signal
import subprocess
import sys

import numpy as np
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from tests.support import fused, run_python

pytestmark = pytest.mark.slow

CALL = """
import pickle, numpy
function = pickle.load(open("function", "rb"))
print(function(numpy.ones(4)), len(function.vm.jit_fn.stats.cache_hits))
"""
# The system kills a process at the write that takes a file past this size.
DIE_IN_A_WRITE = """
import resource, signal, ofg.backends.numba.calling
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
"""


def test_a_killed_writer_and_a_lost_kernel_leave_the_cache_usable(tmp_path, monkeypatch):
    (tmp_path / "function").write_bytes(pickle.dumps(fused(lambda x: pt.exp(x).sum(), pt.dvector())))
    monkeypatch.setenv("PYTENSOR_FLAGS", f"base_compiledir={tmp_path},cxx=")
    killed = subprocess.run([sys.executable, "-B", "-c", DIE_IN_A_WRITE + CALL], cwd=tmp_path)
    assert killed.returncode == -signal.SIGXFSZ
    assert [path.stat().st_size for path in tmp_path.rglob("*.o")] == [500]
    assert not list(tmp_path.glob("numba/*.o"))

    # The second time, Numba's entry is there, and the kernel that it calls is not.
    for hits in (0, 1):
        assert_allclose(list(map(float, run_python(CALL, cwd=tmp_path).split())), [4 * np.e, hits])
        entries = tmp_path.glob("numba/*.nbi")
        (kernel,) = (path for path in tmp_path.glob("numba/*.o") if "dispatch" not in path.name)
        assert kernel.stat().st_mode == next(entries).stat().st_mode  # whoever can read one can read both
        kernel.unlink()
