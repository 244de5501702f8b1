import pytest

from caisson import Client
from tests.support.installation import Installation
from tests.system.lifecycle.host import emptied_afterwards

SETTINGS = {
    "scheduler": {
        "default_memory_mib": 192,
        "default_disk_mib": 256,
        "pool_size": 0,
        "reconcile_seconds": 0.5,
        # A checkpoint that no test asked for would stop at a failpoint, or undo a loss.
        "default_checkpoint_seconds": 0,
        "parallel_checkpoints": 8,
        "max_recoveries": 1_000_000,
    },
    # Sandboxes here touch little of their memory, so the worker can promise more than it has.
    "vmm": {"memory_mib": 32768},
    # So that any namespace which exists is a sandbox's.
    "netgw": {"spare_namespaces": 0},
}


@pytest.fixture(scope="package")
def own_installation(needs_vm):
    """These tests kill its services, so they do not use the one that other tests share."""
    with Installation(SETTINGS) as installation:
        with Client(installation.url, installation.api_key) as client:
            client.templates.prepare("base")
        yield installation


@pytest.fixture
def host(own_installation):
    with emptied_afterwards(own_installation) as host:
        yield host


@pytest.fixture
def client(host):
    return host.client
