"""A pytest plugin. Name it in `pytest_plugins`, or import its fixture into a conftest."""

import pytest

from ofg.testing.backends import installed_backends


@pytest.fixture(params=installed_backends())
def ofg_backend(request: pytest.FixtureRequest) -> str:
    """Runs the test once for each installed backend, with a name that `check_op(backends=...)` takes."""
    return request.param
