import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from ge_builder.ge_global import GeApi
from ge_builder.session import Session

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

_JOB_VARIABLES = ("RANK", "DEVICE_ID", "ASCEND_", "HCCL_", "DUMP_G", "GE_BUILDER_", "NPU_", "MASTER_", "NODE_RANK")
for _name in [name for name in os.environ if name.startswith(_JOB_VARIABLES)]:
    del os.environ[_name]
for _name in ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"):  # tests import these libraries themselves too
    os.environ.setdefault(_name, "1")
os.environ["GE_BUILDER_BACKEND"] = "cpu"  # so the tests also pass on a machine with boards
os.environ["GE_BUILDER_CACHE_DIR"] = os.path.abspath(f"{os.path.dirname(__file__)}/../build/cache")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test runs in its own empty folder, and leaves GE finalised."""
    monkeypatch.chdir(tmp_path)
    yield
    GeApi.ge_finalize()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def session():
    GeApi.ge_initialize({"ge.exec.deviceId": "0"})
    with Session() as session:
        yield session
