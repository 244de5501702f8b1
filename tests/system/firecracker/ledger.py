"""Checkpoints and recoveries on Firecracker, against a ledger."""

import pytest

from tests.support.installation import Installation
from tests.system.lifecycle.conftest import SETTINGS
from tests.system.lifecycle.host import emptied_afterwards
from tests.system.lifecycle.ledger import PATIENCE, keep_a_ledger


@pytest.fixture
def host(needs_vm):
    """An installation of its own, since the shared one is slow to notice a loss."""
    settings = SETTINGS | {"scheduler": SETTINGS["scheduler"] | {"reconcile_seconds": 2}}
    with Installation(settings, seeded=False) as own, emptied_afterwards(own) as host:
        yield host


@pytest.mark.timeout(PATIENCE)
def test_each_recovery_agrees_with_a_ledger(host):
    assert [worker.driver for worker in host.client.workers.list()] == ["firecracker"]
    # Here each service is slow to start again.
    keep_a_ledger(host, most_victims=1)
