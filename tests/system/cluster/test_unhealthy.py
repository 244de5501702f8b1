"""A worker that answers, but cannot start VMs."""

import pytest

from caisson import Sandbox, errors
from caisson_vmm.host.layout import machines_folder
from tests.support.installation import wait_for
from tests.support.size import only_full
from tests.system.cluster.probes import create_on

pytestmark = only_full


def says(cluster, name, words):
    wait_for(lambda: words in cluster.worker_record(name).problem, f"{name} to say {words!r}")
    listed = cluster.cli("worker", "ls")
    assert [name, "unhealthy"] in [line.split()[:2] for line in listed.stdout.splitlines()]
    assert f"Worker {name} cannot start VMs." in listed.stderr and words in listed.stderr


def comes_back(cluster, name):
    wait_for(lambda: not cluster.worker_record(name).problem, f"{name} to be healthy")


def test_a_worker_without_netgw_is_passed_over_until_it_is_back(cluster):
    box, one = create_on(cluster, "one"), cluster.workers["one"]
    box.run("echo kept >/dev/shm/note", check=True)
    box.suspend()
    one.kill("netgw")
    try:
        # Before the worker has noticed, so that the resume is tried there first.
        box.resume()
        says(cluster, "one", "netgw")
        assert box.refresh().worker_id == "two"
        assert box.run("cat /dev/shm/note").stdout == "kept\n"
        assert Sandbox.create(client=cluster.client).info.worker_id == "two"
    finally:
        one.start("netgw")
    comes_back(cluster, "one")
    assert Sandbox.create(client=cluster.client).info.worker_id == "one"


def test_a_worker_whose_starts_fail_finds_out_by_a_test_vm(cluster):
    create_on(cluster, "one").delete()
    folder = machines_folder(cluster.workers["one"].home)
    wait_for(lambda: not any(folder.iterdir()), "every base to be made", 120)
    folder.rmdir()
    folder.touch()
    try:
        for _ in range(2):
            with pytest.raises(errors.InternalError):
                create_on(cluster, "one")
        says(cluster, "one", "Not a directory")
        assert Sandbox.create(client=cluster.client).info.worker_id == "two"
    finally:
        folder.unlink()
        folder.mkdir()
    comes_back(cluster, "one")
