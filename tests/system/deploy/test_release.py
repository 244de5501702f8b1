"""The real services, started from the pods that the chart puts in a kube-apiserver.

The tests share one release, and the last replaces it with a restored one.
"""

import asyncio
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

from caisson import CaissonError, Sandbox
from caisson_host.installation.postgres import programs
from caisson_lib.base.home import Home
from caisson_lib.settings.vmm import VmmSettings
from caisson_vmm.images import Images
from tests.support import seaweedfs
from tests.support.conda import conda_bin
from tests.support.installation import CACHE, wait_for
from tests.support.size import only_full
from tests.system.deploy.release import ADDRESSES, NAMESPACE, OUTSIDE, ROOT, Release

pytestmark = [pytest.mark.vm, only_full]

RCLONE = "rclone=1.73.3"
# Holds the backup up between its dump and its first copy.
_SLOW_RCLONE = """#!/bin/sh
touch dumped
until [ -e go ]; do sleep 0.1; done
exec {} "$@"
"""


@pytest.fixture(scope="module")
def release(kube):
    asyncio.run(Images(CACHE, VmmSettings()).build("base", print))
    # Now, since the release's network has no way out.
    for package in (seaweedfs.PACKAGE, RCLONE):
        conda_bin(package)
    with ExitStack() as stack:
        release = Release(kube, stack)
        stack.enter_context(release.outside.entered())
        try:
            release.install()
        except BaseException:
            print(release.complaints())
            raise
        yield release


@pytest.fixture(autouse=True)
def _complaints(release):
    yield
    print(release.complaints())


@pytest.fixture(scope="module")
def box(release):
    """It has a volume, and a process that would not outlive a boot."""
    release.client.volumes.create("work", size="64M")
    box = Sandbox.create(volumes={"/data": "work"}, client=release.client)
    box.processes.start(["sleep", "1d"])
    return box


def has_its_process(box):
    return box.run("grep -qx sleep /proc/[0-9]*/comm").ok


def test_policies_let_through_only_the_calls_of_the_manual(release):
    ports = {"api": 8470, "scheduler": 8472, "vault": 8473, "worker": 8474, "seaweedfs": 8333}
    targets = {name: (ADDRESSES[name], port) for name, port in ports.items()}
    targets["postgres"] = OUTSIDE, 5432

    def reached_from(name):
        return {each for each in targets if release.pods[name].reaches(*targets[each])} - {name}

    assert {name: reached_from(name) for name in ports} == {
        "api": {"scheduler", "vault", "worker"},
        "scheduler": {"vault", "worker", "postgres"},
        "vault": {"postgres"},
        "worker": {"scheduler", "vault", "seaweedfs"},
        # A pod that has no policy.
        "seaweedfs": {"api", "postgres"},
    }
    network = release.pods["worker"].network
    rules = network.run("nft", "list", "ruleset")
    network.run("nft", "flush", "ruleset")
    assert "postgres" in reached_from("worker")
    network.run("nft", "-f", "-", script=rules)


def test_every_port_that_is_named_for_metrics_has_them(release):
    scraped = []
    for pod in release.pods.values():
        for name, container in pod.containers.items():
            for port in (p for p in container.get("ports", ()) if p["name"].endswith("metrics")):
                url = f"http://{pod.address}:{port['containerPort']}/metrics"
                assert "caisson_" in httpx.get(url, trust_env=False, timeout=60).text
                scraped.append(name)
    assert sorted(scraped) == ["api", "netgw", "scheduler", "scheduler", "vault", "vmm"]


def test_a_service_outlives_many_probes_at_once(release):
    """They once raced with gRPC's loading of the certificate, and crashed it."""
    vault = release.pods["vault"]
    for _ in range(250):
        with vault.network.entered(), ExitStack() as stack:
            address = vault.address, 8473
            probes = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(8)]
            for probe in probes:
                probe.shutdown(socket.SHUT_WR)
            for probe in probes:
                with suppress(ConnectionResetError):
                    probe.recv(1)
    assert vault.processes["vault"].poll() is None


def test_a_misspelt_setting_stops_an_upgrade_before_any_pod_changes(release):
    before = release.kube.objects(NAMESPACE, "deployments,daemonsets")
    assert release.upgrade("--set", "settings.vmm.memory_mb=1").returncode
    assert "Did you mean vmm.memory_mib?" in release.pods["migrate"].log("migrate")
    assert release.kube.objects(NAMESPACE, "deployments,daemonsets") == before
    release.kubectl("delete", "job", "caisson-migrate")


def test_an_upgrade_stops_at_a_database_that_it_cannot_verify(release):
    assert release.upgrade("--set", "secrets.databaseTls=").returncode
    assert "has a certificate that is refused" in release.pods["migrate"].log("migrate")
    release.kubectl("delete", "job", "caisson-migrate")


def test_replicas_are_alive_but_not_ready_while_the_database_takes_no_writes(release):
    pods = {name: release.pods[name] for name in ("scheduler", "vault")}
    release.database.configure(default_transaction_read_only="on")
    try:
        for name, pod in pods.items():
            wait_for(lambda name=name, pod=pod: not pod.passes(name, "readinessProbe"), name)
            assert pod.passes(name, "livenessProbe")
    finally:
        release.database.configure(default_transaction_read_only="off")
    for name in (*pods, "scheduler-2"):
        release.pods[name].wait_ready()


def test_a_sandbox_outlives_the_workers_containers_and_a_scheduler(release, box):
    worker = release.pods["worker"]
    worker.kill()
    release.pods["scheduler"].kill()
    worker.start()
    release.pods["scheduler"].start()
    worker.wait_ready()
    assert has_its_process(box)
    release.pods["scheduler"].wait_ready()


def test_a_new_node_with_an_old_name_joins_and_takes_the_sandboxes(release, box):
    (old,) = release.client.workers.list()
    worker = release.pods["worker"]
    worker.stop()
    assert box.refresh().state == "suspended"
    worker.node.destroy()
    name = release.start_worker(release.new_node(worker.node.name))
    assert name != old.id and name.startswith("ip-10-0-1-5-")
    wait_for(lambda: box.refresh().state == "running", "the sandbox to move")
    assert has_its_process(box)


class Operator:
    """Runs the commands of docs/operating/backup.md as they stand there."""

    def __init__(self, release):
        self.folder = release.folder
        self.rclone = conda_bin(RCLONE) / "rclone"
        manual = (ROOT / "docs/operating/backup.md").read_text()
        self.backup, self.restore_database, self.restore_bucket = re.findall(
            r"```sh\n(.*?)```", manual, re.DOTALL
        )
        tools = (Path(sys.executable).parent, programs(Home(self.folder)), self.rclone.parent)
        self.env = {
            "PATH": ":".join(map(str, (self.folder / "first", *tools, os.defpath))),
            "HOME": str(self.folder),
            "CAISSON_HOME": str(self.folder),
            "CAISSON_DATABASE_URL": release.database.url,
            "PGHOST": OUTSIDE,
            "PGUSER": "caisson",
            "PGDATABASE": "postgres",
            "BUCKET": "store:caisson",
            "RCLONE_CONFIG_STORE_TYPE": "s3",
            "RCLONE_CONFIG_STORE_PROVIDER": "SeaweedFS",
            "RCLONE_CONFIG_STORE_ENDPOINT": f"http://{ADDRESSES['seaweedfs']}:8333",
            "RCLONE_CONFIG_STORE_ACCESS_KEY_ID": "trial",
            "RCLONE_CONFIG_STORE_SECRET_ACCESS_KEY": "trial",
        }

    def begin(self, script):
        return subprocess.Popen(
            ["sh", "-ec", script], cwd=self.folder, env=self.env, stdout=subprocess.PIPE, text=True
        )

    def run(self, script):
        process = self.begin(script)
        output, _ = process.communicate()
        assert process.returncode == 0
        return output

    def back_up_around(self, change):
        slow = self.folder / "first/rclone"
        slow.parent.mkdir()
        slow.write_text(_SLOW_RCLONE.format(self.rclone))
        slow.chmod(0o755)
        with self.begin(self.backup) as backup:
            try:
                wait_for(lambda: backup.poll() or (self.folder / "dumped").exists(), "the dump")
                change()
            finally:
                (self.folder / "go").touch()
        assert backup.returncode == 0


def test_a_backup_taken_in_use_restores_to_its_moment(release, box):
    client, operator = release.client, Operator(release)
    client.secrets.set("TOKEN", "value-of-the-token", hosts=["example.com"])
    box.run("echo before > /data/note", user="root", check=True)
    box.suspend()
    running = Sandbox.create(secrets=["TOKEN"], allow=["example.com"], client=client)
    running.files.write("note", "in the snapshot")
    running.snapshot()
    running.files.write("note", "on the worker alone")
    image = release.database.value(
        f"SELECT image_id FROM scheduler.sandboxes WHERE id = '{box.id}'"
    )

    def change():
        box.run("echo after > /data/note", user="root", check=True)
        box.delete()
        client.secrets.set("LATER", "value-set-later", hosts=["example.com"])

    operator.back_up_around(change)
    wait_for(lambda: image not in operator.run("rclone lsf $BUCKET/v1/objects"), "the collector")

    for name, pod in release.pods.items():
        if name != "seaweedfs":
            pod.kill()
    release.pods["worker"].node.destroy()
    shutil.rmtree(release.folder / "keys")
    release.database.value("DROP SCHEMA scheduler, vault CASCADE")

    operator.run(operator.restore_database)
    release.give_keys(release.folder / "backup/keys")
    assert release.upgrade().returncode == 0
    release.start_control()
    release.give_token()
    release.start_worker(release.new_node())

    # The bucket has moved on, so the database alone is not enough.
    with pytest.raises(CaissonError, match=f"{image} is missing"):
        box.resume()
    release.pods["worker"].kill()
    operator.run("rclone delete $BUCKET")
    operator.run(operator.restore_bucket)
    release.pods["worker"].start()
    release.pods["worker"].wait_ready()

    assert box.run("cat /data/note").stdout == "before\n"
    assert has_its_process(box)
    assert [secret.name for secret in client.secrets.list()] == ["TOKEN"]
    release.caisson("audit", "--verify")
    wait_for(lambda: running.refresh().state == "lost", "the old worker to be given up")
    running.rollback()
    assert running.files.read_text("note") == "in the snapshot"
