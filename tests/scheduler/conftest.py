import pytest

from tests.scheduler.cluster import Cluster
from tests.support.postgres import postgres  # noqa: F401


@pytest.fixture
async def cluster(postgres):  # noqa: F811
    # Dropping a schema is much quicker than making a database.
    async with Cluster(postgres.url) as cluster:
        await cluster.sql("DROP SCHEMA IF EXISTS scheduler CASCADE")
        yield cluster


@pytest.fixture
async def scheduler(cluster):
    return await cluster.scheduler()


@pytest.fixture
def worker(cluster):
    return cluster.worker


@pytest.fixture
def vault(cluster):
    return cluster.vault
