"""What a release stored still loads, and gives the gradients that it gave then. It ran on Python 3.12."""

import inspect
import io
import lzma
import pickle
import sys
from pathlib import Path

import cloudpickle
import pytest
import torch
from numpy.testing import assert_allclose

from ofg import migration
from ofg.migration import interpreter
from tests.stored import functions
from tests.stored.objects import GRADIENTS, ruled_op, torch_function

HERE, OLD_PYTHONS = Path(__file__).parent, ["3.12", "3.13"]


def version_1(make):
    return pickle.loads(lzma.decompress((HERE / "version_1.pickle.xz").read_bytes()))[make.__name__]


def stored_functions(python, which="working"):
    return migration.loads(pickle.loads((HERE / f"functions_{python}.pickle").read_bytes())[which])


@pytest.mark.sampled(2)
@pytest.mark.parametrize("make", GRADIENTS)
def test_version_1_gives_the_same_gradients_once_migrated_and_stored_again(make):
    stored, expected = version_1(make)
    for got, wanted in zip(
        GRADIENTS[make](pickle.loads(cloudpickle.dumps(migration.loads(stored)))), expected, strict=True
    ):
        assert wanted.any()
        assert_allclose(got, wanted, rtol=1e-10, equal_nan=False, strict=True)


@pytest.mark.parametrize("make", GRADIENTS)
def test_plain_pickle_refuses_another_python_s_functions(make):
    with pytest.raises(pickle.UnpicklingError, match=r"load the file with ofg\.migration\.load"):
        pickle.loads(version_1(make)[0])


def test_a_new_pickle_names_the_python_that_it_needs(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 99, 0))
        stored = pickle.dumps(ruled_op())
    with pytest.raises(pickle.UnpicklingError, match=r"only Python 3\.99"):
        pickle.loads(stored)


def test_torch_load_takes_the_module_and_this_python_s_own_pickles():
    torch.save({"function": torch_function()}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), pickle_module=migration, weights_only=False)["function"]
    assert_allclose(GRADIENTS[torch_function](loaded), version_1(torch_function)[1])


@pytest.mark.parametrize("python", OLD_PYTHONS)
def test_a_stored_function_does_what_its_source_does(python):
    migrated = stored_functions(python)
    for each in migrated, pickle.loads(cloudpickle.dumps(migrated)):
        for old, new in zip(each, functions.FUNCTIONS, strict=True):
            assert inspect.signature(old) == inspect.signature(new)
            assert old(6) == new(6)


def test_this_python_s_own_functions_load_as_they_are():
    loaded = migration.loads(cloudpickle.dumps(function := lambda n: sum(i for i in range(n))))
    assert loaded.__code__.co_code == function.__code__.co_code


def test_those_functions_run_every_instruction(monkeypatch):
    unused = set(interpreter.INSTRUCTIONS)
    for name, action in interpreter.INSTRUCTIONS.items():
        monkeypatch.setitem(
            interpreter.INSTRUCTIONS, name, lambda *given, n=name, a=action: (unused.discard(n), a(*given))
        )
    for python in OLD_PYTHONS:
        for function in stored_functions(python):
            function(6)
    assert not unused


@pytest.mark.parametrize("python", OLD_PYTHONS)
def test_a_function_that_cannot_be_migrated_is_named_as_it_loads(python):
    with pytest.raises(NotImplementedError, match="function asynchronous uses `async`"):
        stored_functions(python, "refused")
