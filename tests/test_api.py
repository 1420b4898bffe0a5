"""The public names: their docstrings, the examples in those, and their types."""

import doctest
import inspect
from importlib import import_module

import mypy.api
import pytensor
import pytest

import ofg
from tests.support import REWRITTEN, ROOT

MODULES = list(map(import_module, ["ofg", "ofg.testing", "ofg.distributions", "ofg.backends.torch", "ofg.migration"]))
PUBLIC = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}
PUBLIC = {name: value for name, value in PUBLIC.items() if callable(value)}
PUBLIC |= {f"ofg.TracedOp.{name}": getattr(ofg.TracedOp, name) for name in ("pullback", "pushforward")}


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if inspect.isfunction(value)])
def test_a_function_documents_each_parameter_and_its_result(name):
    text = inspect.getdoc(PUBLIC[name])
    lines = text.partition("Parameters\n---")[2].partition("Returns\n---")[0].splitlines()[1:]
    entries = (line.partition(" :")[0] for line in lines if line[:1].strip())
    documented = {word.strip("* ") for entry in entries for word in entry.split(",")}
    assert documented == inspect.signature(PUBLIC[name]).parameters.keys() - {"self"}
    assert "Returns\n---" in text


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", PUBLIC)
def test_its_example_prints_what_it_shows(name):
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {}, name, None, None)
    assert any(step.want for step in example.examples)
    # Only what is about the loops waits for Numba.
    with pytensor.config.change_flags(mode="NUMBA" if name.endswith("enable") else REWRITTEN):
        assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed


def test_the_reference_has_each_public_module():
    page = (ROOT / "docs" / "api.md").read_text()
    assert all(f".. automodule:: {module.__name__}\n" in page for module in MODULES)


@pytest.mark.slow
def test_a_user_s_script_has_precise_types(monkeypatch):
    monkeypatch.chdir(ROOT)  # where `make lint` has left a cache
    report, _, status = mypy.api.run(["tests/typed_script.py"])
    assert status == 0, report
