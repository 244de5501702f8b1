"""`caisson doctor` and `caisson store copy`, on a machine whose services are stopped."""

import json

import pytest

from caisson_vmm.store.cache import ChunkCache
from caisson_vmm.store.chunks import chunk_key
from caisson_vmm.store.shared import SharedObjects
from tests.support.installation import Installation
from tests.support.keys import FixedKeys
from tests.support.stored import KEY, local_store, noise, put_snapshot, read_back

pytestmark = pytest.mark.vm


@pytest.fixture
def host(seaweedfs):
    with Installation(env=seaweedfs.env, start=False) as stopped:
        yield stopped


def findings(host, **options):
    found = json.loads(host.cli("doctor", "--json", check=False, **options).stdout)
    return {each["name"]: each for each in found}


def test_doctor_tries_the_bucket_and_names_what_is_wrong(host, seaweedfs):
    table = seaweedfs.settings()
    host.configure({"store": table})
    assert findings(host)["store"]["status"] == "ok"
    assert not list(seaweedfs.bucket(table).list("probes"))
    for secret, fix in {"mistyped": "refused this worker's credentials", "": "Set both"}.items():
        found = findings(host, env={"AWS_SECRET_ACCESS_KEY": secret})["store"]
        assert found["status"] == "failed" and fix in found["fix"]
    host.configure({"store": {"timeout_seconds": 0.3}})
    with seaweedfs.frozen():
        found = findings(host)["store"]
    assert (found["status"], found["fix"]) == ("failed", "The store does not answer. Try again.")


def test_a_hosts_store_is_copied_whole_or_its_damage_is_named(host, seaweedfs, tmp_path):
    local = local_store(host.home.path / "store")
    local.put("image-a", noise(tmp_path / "image-a", 1), KEY)
    put_snapshot(local, "a", noise(tmp_path / "a", 2), "image-a")
    digest = local.put("b", noise(tmp_path / "b", 3), KEY).files["f"].segments[0].digest
    chunk = local.root / chunk_key(digest)
    chunk.write_bytes((sound := chunk.read_bytes())[:-1])
    assert "Set store.url" in host.cli("store", "copy", check=False).stderr

    host.configure({"store": (table := seaweedfs.settings())})
    shared = SharedObjects(
        seaweedfs.bucket(table), FixedKeys(), ChunkCache(tmp_path / "cache", 0), 3600
    )
    assert "caisson store copy" in findings(host)["local store"]["fix"]
    first = host.cli("store", "copy", check=False)
    assert first.returncode == 1 and f"Left out b: chunk {digest.hex()}" in first.stderr
    assert not shared.exists("b")
    chunk.write_bytes(sound)
    assert host.cli("store", "copy").stdout.endswith(": 1. Already there: 2.\n")
    for name in ("image-a", "a", "b"):
        assert read_back(shared, name, tmp_path / "out") == (tmp_path / name).read_bytes()
