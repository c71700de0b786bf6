import pytest

from tests.comm.jobs import Jobs
from tests.comm.network import Network


@pytest.fixture
def jobs(_isolated):
    jobs = Jobs()
    yield jobs
    jobs.end_all()


@pytest.fixture
def network():
    network = Network()
    yield network
    network.close()
