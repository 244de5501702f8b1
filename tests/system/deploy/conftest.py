import pytest

from tests.support.kubernetes.server import api_server


@pytest.fixture(scope="session")
def kube(needs_download):
    with api_server() as server:
        yield server
