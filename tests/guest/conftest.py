import pytest

from tests.support.guest import Guest
from tests.support.installation import Installation
from tests.support.worker import WORKER_SETTINGS, Worker


@pytest.fixture(scope="session")
def worker(needs_vm):
    with Installation(WORKER_SETTINGS) as installation, Worker(installation) as worker:
        yield worker


@pytest.fixture(scope="module")
def guest(worker):
    with worker.machine() as ref:
        yield Guest(worker, ref)


@pytest.fixture
def fresh(worker):
    with worker.machine() as ref:
        yield Guest(worker, ref)
