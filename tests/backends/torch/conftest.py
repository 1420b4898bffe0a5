import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True, scope="session")
def empty_compile_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
        yield


@pytest.fixture(autouse=True)
def no_earlier_compilations():
    torch.compiler.reset()
