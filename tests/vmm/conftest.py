import pytest

from tests.support.installation import Installation
from tests.support.worker import WORKER_SETTINGS


@pytest.fixture(scope="module")
def installation(needs_vm):
    with Installation(WORKER_SETTINGS) as own:
        yield own
