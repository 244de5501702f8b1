import pytest
import urllib3.util.connection

from tests.support.policies import policy


@pytest.fixture
def holding(rig, guest, monkeypatch):
    """Makes a guest whose secret TOKEN has any binding. urllib3 then connects as that guest."""

    def make(*allow, value=None, scope=None, **binding):
        box = guest(scope=scope)
        box.value = value or box.value
        if not scope:
            binding.setdefault("hosts", allow[:1])
            rig.vault.SetSecret(name="TOKEN", scope=box.scope, value=box.value, binding=binding)
        box.grant = rig.vault.IssueGrant(
            sandbox_id=box.id,
            scope=box.scope,
            worker_id="local",
            policy=policy(*allow),
            secrets=["TOKEN"],
        ).grant
        rig.netgw.BindNetwork(sandbox_id=box.id, grant=box.grant)
        box.placeholder = box.grant.placeholders["TOKEN"]
        monkeypatch.setattr(
            urllib3.util.connection, "create_connection", lambda to, *_, **__: box.connect(*to)
        )
        return box

    return make


@pytest.fixture
def web(rig):
    """A client for the guest that `holding` made last."""
    with urllib3.PoolManager(ca_certs=rig.root, retries=False, timeout=60) as client:
        yield client
