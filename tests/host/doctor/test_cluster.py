"""`caisson doctor` on a cluster's members, beside real servers under mutual TLS."""

import asyncio
import os
import tempfile
from datetime import timedelta

import pytest

from caisson_host.doctor import cluster
from caisson_host.doctor.diagnosis import diagnose
from caisson_host.services.cluster_keys import write_cluster_keys
from caisson_lib.cluster.certificates import ClusterAuthority, new_key, public_key_of
from caisson_lib.cluster.credentials import Credentials
from caisson_lib.cluster.identity import Identity, Kind
from caisson_lib.cluster.lease import LeaseFile, uptime
from caisson_lib.rpc.transport import Transport, worker_folder
from caisson_lib.settings import load_settings
from tests.support.loopback import loopback_cluster


@pytest.fixture
def keys(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("CAISSON_")]:
        monkeypatch.delenv(name)
    for key, value in loopback_cluster().items():
        monkeypatch.setenv(f"CAISSON_CLUSTER_{key.upper()}", str(value))
    monkeypatch.setenv("CAISSON_HOME", str(tmp_path / "home"))
    write_cluster_keys(tmp_path / "keys", 1, add_root_key=False)
    with tempfile.TemporaryDirectory() as runtime:
        monkeypatch.setenv("CAISSON_RUNTIME_DIR", runtime)
        load_settings().home.prepare()
        yield tmp_path / "keys"


def serving(keys, service, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CAISSON_CLUSTER_TLS_DIR", str(keys / service))
        return Transport(load_settings(), service).serve({})


async def statuses():
    return await asyncio.to_thread(lambda: {each.name: each.status for each in diagnose()})


async def test_a_control_service_is_asked_for_nothing_of_a_workers(keys, monkeypatch):
    assert await statuses() == {"settings": "ok", "cluster": "failed"}
    monkeypatch.setenv("CAISSON_CLUSTER_TLS_DIR", str(keys / "scheduler"))
    healthy = dict.fromkeys(("settings", "certificate", "scheduler", "cluster.vault"), "ok")
    async with serving(keys, "scheduler", monkeypatch), serving(keys, "vault", monkeypatch):
        assert await statuses() == healthy
    monkeypatch.setattr(cluster, "ANSWER_SECONDS", 0.1)
    assert await statuses() == healthy | {"scheduler": "failed", "cluster.vault": "failed"}


async def test_a_worker_needs_no_database_but_a_certificate_and_a_lease(keys, monkeypatch):
    monkeypatch.setenv("CAISSON_CLUSTER_JOIN_TOKEN_FILE", "token")
    settings, key = load_settings(), new_key()
    authority = ClusterAuthority(*((keys / "vault" / n).read_bytes() for n in ("ca.crt", "ca.key")))

    def certify(seconds):
        identity, lifetime = Identity(Kind.WORKER, "one", 1), timedelta(seconds=seconds)
        certificate = authority.certify(identity, public_key_of(key), lifetime)
        Credentials(authority.certificate, certificate, key).write(worker_folder(settings))

    found = await statuses()
    assert not {"postgres", "services"} & found.keys()
    # It has no bucket.
    assert found["cluster"] == found["vmm"] == found["certificate"] == "failed"
    certify(-1)
    assert (await statuses())["certificate"] == "failed"
    certify(600)
    async with (
        serving(keys, "scheduler", monkeypatch),
        serving(keys, "vault", monkeypatch),
        Transport(settings, "vmm").serve({}),
    ):
        assert (await statuses())["lease"] == "failed"
        LeaseFile(settings.home).extend(uptime() + 600)
        found = await statuses()
    for name in ("certificate", "vmm", "cluster.scheduler", "cluster.vault", "lease"):
        assert found[name] == "ok", name
