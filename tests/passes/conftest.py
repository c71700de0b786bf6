import pytest

from ge_builder import passes
from tests.executor.conftest import cann  # noqa: F401


@pytest.fixture(autouse=True)
def _no_passes_left():
    yield
    passes.clear_registered_passes()
