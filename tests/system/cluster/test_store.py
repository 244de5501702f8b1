"""`caisson store` and `caisson usage`, from a control host, on a bucket."""

import json

from caisson import Sandbox
from tests.support.size import only_full
from tests.support.stored import flip
from tests.system.cluster.probes import create_on


@only_full
def test_verify_names_the_sandbox_that_a_changed_chunk_affects(cluster):
    cluster.client.scopes.create("checked")
    box = Sandbox.create(client=cluster.client, scope="checked")
    box.suspend()
    assert "Damaged: 0" in cluster.cli("store", "verify").stdout
    assert "Objects encrypted: 0" in cluster.cli("store", "upgrade").stdout
    (usage,) = json.loads(cluster.cli("usage", "--scope", "checked", "--json").stdout)
    tag = cluster.database.value(
        "SELECT encode(owner, 'hex') FROM scheduler.tenant_keys WHERE tenant = 'checked'"
    )
    own = [chunk for chunk in cluster.bucket.list("chunks") if f"/{tag}" in chunk.key]
    assert usage["stored_bytes"] == sum(chunk.size for chunk in own) > 0

    key, sound = own[0].key, cluster.bucket.get(own[0].key)
    cluster.bucket.put(key, flip(sound))
    found = cluster.cli("store", "verify", check=False)
    assert found.returncode == 3 and key[-64:] in found.stdout
    assert f"affects sandbox {box.id} in scope checked" in found.stdout
    cluster.bucket.put(key, sound)
    assert not cluster.client.store.verify().damage
    assert cluster.database.value("SELECT count(*) FROM scheduler.key_loans") == "0"


@only_full
def test_what_one_worker_records_another_replays(cluster):
    fetch, options = "curl -fsS https://api.test/recorded", {"allow": ["api.test"]}
    with create_on(cluster, "one", record="shared", **options) as recorder:
        assert recorder.run(fetch).stdout == "hello from api.test"
    with create_on(cluster, "two", replay="shared", **options) as player:
        assert player.run(fetch).stdout == "hello from api.test"
    assert len(cluster.internet.ledger.marked("/recorded")) == 1
    cluster.client.recordings.delete("shared")
