"""The hook that plugs ofg into optional libraries: when a plugin fails, and when threads import at once."""

import importlib
import importlib.util
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import PathFinder, SourceFileLoader
from threading import Event
from types import SimpleNamespace

import pytest

from ofg.import_hook import import_after
from tests.support import run_python

PATIENCE = 60  # only a deadlock takes this long
# Each module tells when it has started, and goes on when it is told to.
PAUSE = "import signals; signals.{0}_started.set(); signals.{0}_may_go_on.wait()\n"
MODULES = {
    "library/__init__.py": PAUSE.format("library") + "from library.part import registry",
    "library/part.py": "import library; library.signals.library_may_go_on.is_set() or 1 / 0; registry = []",
    "plugin.py": "from library.part import registry; registry.append('plugged in')",
    "broken.py": "raise OSError('a fault in the plugin')",
    "bystander.py": "",
}


@pytest.fixture
def signals(tmp_path, monkeypatch):
    for name, code in MODULES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(code)
    events = SimpleNamespace(library_started=Event(), library_may_go_on=Event())
    events.library_may_go_on.set()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setitem(sys.modules, "signals", events)
    yield events
    events.library_may_go_on.set()
    for name in ("library", "library.part", "plugin", "bystander"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("library_first", [False, True])
def test_the_plugin_is_imported_once_both_are_there(signals, library_first):
    if library_first:
        importlib.import_module("library")
    import_after("library", "plugin")
    assert ("library" in sys.modules, "plugin" in sys.modules) == (library_first, library_first)
    assert importlib.util.find_spec("library").loader.get_source("library")
    library = importlib.import_module("library")
    assert library.registry == ["plugged in"]
    assert type(library.__loader__) is type(library.__spec__.loader) is SourceFileLoader


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("library_first", [False, True])
def test_a_fault_in_the_plugin_is_logged_and_spares_the_library(signals, caplog, library_first):
    if library_first:
        importlib.import_module("library")
    import_after("library", "broken")
    assert importlib.import_module("library").registry == []
    assert "Importing broken failed" in caplog.text
    assert "a fault in the plugin" in caplog.text
    with pytest.raises(OSError, match="a fault in the plugin"):
        importlib.import_module("broken")


def test_another_module_of_the_same_loader_does_not_set_the_hook_off(signals, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name, code in MODULES.items():
            archive.writestr(name, code)
    monkeypatch.syspath_prepend(tmp_path / "all.zip")
    import_after("library", "plugin")
    importlib.util.find_spec("library")
    importlib.import_module("bystander")
    assert "library" not in sys.modules
    assert importlib.import_module("library").registry == ["plugged in"]


def while_the_library_is_half_imported(signals, action):
    signals.library_may_go_on.clear()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(importlib.import_module, "library")
        assert signals.library_started.wait(PATIENCE)
        second = pool.submit(action)
        with pytest.raises(TimeoutError):  # it has to wait
            second.result(0.2)
        signals.library_may_go_on.set()
        second.result(PATIENCE)
        assert first.result(PATIENCE).registry == ["plugged in"]


def test_a_thread_may_set_the_hook_while_another_imports_the_library(signals):
    while_the_library_is_half_imported(signals, lambda: import_after("library", "plugin"))


def test_a_thread_may_import_the_plugin_while_another_imports_the_library(signals):
    import_after("library", "plugin")
    while_the_library_is_half_imported(signals, lambda: importlib.import_module("plugin"))


def test_a_library_that_was_found_just_before_the_hook_was_set_gets_its_plugin(signals):
    class Slow(SourceFileLoader):
        def create_module(self, spec):  # the module is not in sys.modules yet
            signals.library_started.set()
            signals.library_may_go_on.wait()

    def find_spec(name, path=None, target=None):
        if name == "library":
            spec = PathFinder.find_spec(name)
            spec.loader = Slow(name, spec.origin)
            return spec

    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))
    while_the_library_is_half_imported(signals, lambda: import_after("library", "plugin"))


@pytest.mark.slow
@pytest.mark.parametrize("order", [("ofg.distributions", "pymc"), ("pymc", "ofg")], ids="-".join)
def test_two_threads_import_ofg_and_pymc(order):
    """The second starts when the first is in the middle of PyTensor, which both need."""
    code = f"""
        import importlib, sys, time
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor() as pool:
            first = pool.submit(importlib.import_module, {order[0]!r})
            while "pytensor" not in sys.modules and not first.done():
                time.sleep(0.001)
            pool.submit(importlib.import_module, {order[1]!r}).result()
            first.result()
        print(hasattr(sys.modules["ofg.distributions"], "CensoredMixture"))
    """
    assert run_python(code).strip() == "True"


@pytest.mark.slow
def test_without_their_plugins_pymc_and_torch_import_and_then_raise_on_an_op():
    code = """
        import sys, pytest, ofg
        sys.modules["ofg.distributions.logprob"] = sys.modules["ofg.backends.torch.link.pytorch_mode"] = None
        import pymc as pm, pytensor, pytensor.tensor as pt
        assert "ofg.distributions" not in sys.modules
        double, x = ofg.op(lambda x: 2 * x), pt.dvector()
        with pytest.raises(NotImplementedError, match="Logprob method not implemented"):
            pm.logp(double(pm.Normal.dist()), 0.0)
        with pytest.raises(NotImplementedError, match="LoweredByOfg"):
            pytensor.function([x], double(x), mode="PYTORCH")
    """
    run_python(code)
