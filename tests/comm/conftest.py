import pytest

from benchmarks._network import Network
from tests.comm.jobs import Jobs


@pytest.fixture
def jobs(_isolated):
    jobs = Jobs()
    yield jobs
    jobs.end_all()


@pytest.fixture
def network():
    with Network() as network:
        yield network
