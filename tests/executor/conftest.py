import importlib
import os
import sys
import tempfile
from pathlib import Path

import pytest

from ge_builder.ge_global import GeApi
from ge_builder.session import Session
from tests.support.boards import CANN


@pytest.fixture
def cann(monkeypatch):
    """The stand-in's state. Temporary files land in `tmp`."""
    monkeypatch.syspath_prepend(CANN)
    monkeypatch.setenv("GE_BUILDER_BACKEND", "ascend")
    Path("tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", os.path.abspath("tmp"))
    state = importlib.import_module("ge._state")
    yield state
    state.statuses.clear()
    GeApi.ge_finalize()
    for name in [name for name in sys.modules if name.partition(".")[0] == "ge"]:
        del sys.modules[name]


@pytest.fixture
def board(cann):
    GeApi.ge_initialize({"ge.exec.deviceId": "0"})
    with Session() as session:
        yield session
