import pytest

from tests.support.postgres import database_url, postgres  # noqa: F401
from tests.support.vault import Replicas


@pytest.fixture
def replicas(tmp_path, database_url):  # noqa: F811
    return Replicas(tmp_path, database_url)


@pytest.fixture
async def vault(replicas):
    async with replicas.start("a") as vault:
        yield vault


@pytest.fixture
async def other(replicas, vault):
    async with replicas.start("b") as other:
        yield other
