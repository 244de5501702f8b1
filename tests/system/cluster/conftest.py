import pytest

from caisson import Sandbox
from tests.support.cluster.whole import running_cluster
from tests.support.installation import wait_for
from tests.system.cluster.probes import leftovers


@pytest.fixture(scope="session")
def shared_cluster(needs_vm):
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """Each test must leave a cluster that can be emptied of all that it made."""
    yield shared_cluster
    client = shared_cluster.client
    for each in client.workers.list():
        client.workers.undrain(each.id)
    for box in Sandbox.list(client=client):
        box.delete()
    for snapshot in client.snapshots.list():
        client.snapshots.delete(snapshot)
    for volume in client.volumes.list():
        client.volumes.delete(volume.name)
    try:
        wait_for(lambda: not leftovers(shared_cluster), "the cluster to be empty", 90)
    except AssertionError:
        assert not leftovers(shared_cluster)
