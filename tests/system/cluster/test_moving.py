"""Sandboxes go from one worker to another: by plan, and after a worker is lost."""

from contextlib import contextmanager

import pytest

from caisson import Sandbox
from caisson.errors import NoCapacityError, SandboxLostError
from tests.support.installation import wait_for
from tests.support.size import only_full
from tests.system.cluster.probes import BEACON_RULE, create_on, listening_beacon
from tests.system.lifecycle.host import checkpointed, kinds


def test_a_drain_moves_processes_volumes_and_secrets_and_a_leave_waits_for_room(cluster):
    client, one, two = cluster.client, *cluster.workers.values()
    client.volumes.create("moved", size=64)
    client.secrets.set("MOVED", "moved-secret-value", hosts=["api.test"])
    options = {"allow": ["api.test", BEACON_RULE], "secrets": ["MOVED"]}
    box = create_on(cluster, "one", volumes={"/data": "moved"}, **options)
    # The other replica remembers the first worker.
    remote = Sandbox.connect(box.id, client=cluster.clients[1])
    remote.run("echo volume >/data/f; echo memory >/dev/shm/f", check=True)
    with listening_beacon(cluster) as beacon:
        beacon.light(box)
        cluster.cli("worker", "drain", "one")
        assert "drained" in cluster.cli("worker", "ls").stdout
        beacon.wait_from("two")
        assert remote.run("cat /data/f /dev/shm/f").stdout == "volume\nmemory\n"
        remote.run('curl -fsS https://api.test/moved -H "Authorization: Bearer $MOVED"', check=True)
        assert cluster.internet.ledger.saw("Bearer moved-secret-value")
        assert (one.sandbox_ids(), two.sandbox_ids()) == (set(), {box.id})

        # With nowhere to go, a drain leaves it running, and a create is refused.
        refused = cluster.cli("worker", "drain", "two", "--timeout", "3s", check=False)
        assert "still has 1 sandboxes" in refused.stderr
        assert box.refresh().state == "running"
        with pytest.raises(NoCapacityError, match="being drained"):
            Sandbox.create(client=client, wait=0)
        cluster.cli("worker", "undrain", "two")

        two.cli("cluster", "leave")
        assert box.refresh().state == "suspended"
        cluster.cli("worker", "undrain", "one")
        beacon.wait_from("one")
        assert beacon.places == ["one", "two", "one"]
    two.kill("vmm")
    two.start("vmm")
    wait_for(lambda: not cluster.worker_record("two").draining, "the leave to end")


def restart_schedulers(cluster, lost_seconds):
    for machine in cluster.control:
        machine.kill("scheduler")
        machine.env_of["scheduler"]["CAISSON_SCHEDULER_WORKER_LOST_SECONDS"] = str(lost_seconds)
        machine.start("scheduler")


@contextmanager
def impatient_schedulers(cluster):
    restart_schedulers(cluster, 1)
    try:
        yield
    finally:
        restart_schedulers(cluster, 3600)


def test_a_worker_that_is_cut_off_freezes_and_is_given_up_only_after_that(cluster):
    client, one = cluster.client, cluster.workers["one"]
    client.volumes.create("held", size=64)
    box = create_on(cluster, "one", allow=[BEACON_RULE])
    writer = create_on(cluster, "one", volumes={"/data": "held"})
    writer.run("echo written >/data/f; sync", check=True)
    with listening_beacon(cluster) as beacon:
        beacon.light(box)
        box.files.write("f", "saved")
        box.snapshot()
        box.files.write("f", "later")

        # Back in time, it has lost nothing.
        with cluster.cut_off(one):
            wait_for(lambda: one.vm_state(box.id) == "T", "the VM to be frozen")
        beacon.wait_from("one")
        assert box.files.read_text("f") == "later"

        # The store can thaw it before its next heartbeat, and until that it would be overdue.
        wait_for(lambda: cluster.worker_record("one").online, "the worker's heartbeat")
        with impatient_schedulers(cluster), cluster.cut_off(one):
            wait_for(lambda: box.refresh().state == "lost", "the sandbox to be lost")
            assert one.vm_state(box.id) == one.vm_state(writer.id) == "T"
            assert "worker one is lost" in box.info.state_reason
            assert "lost" in cluster.cli("worker", "ls").stdout
            with pytest.raises(SandboxLostError, match="roll it back"):
                box.run("true")
            box.rollback()
            assert box.info.worker_id == "two"
            assert box.files.read_text("f") == "saved"
            beacon.wait_from("two")
            with pytest.raises(SandboxLostError, match="has its disk, and is lost"):
                writer.resume(cold=True)
        wait_for(lambda: box.id not in one.sandbox_ids(), "the old VM to be removed")
        assert one.vm_state(writer.id) == ""
        beacon.wait_from("two")
        assert beacon.places == ["one", "two"]
    writer.resume(cold=True)
    assert writer.files.read_text("/data/f") == "written\n"


@only_full
def test_a_worker_that_reaches_only_the_store_runs_on_until_it_finds_its_fence(cluster):
    one = cluster.workers["one"]
    box = create_on(cluster, "one", allow=[BEACON_RULE])
    with listening_beacon(cluster) as beacon:
        beacon.light(box)
        box.snapshot()
        blocked = [f"blackhole {machine.address}" for machine in cluster.control]
        one.namespace.ip(*(f"route add {route}" for route in blocked))
        try:
            # The control: its heartbeats' lease has long run out, and it is not frozen.
            silent = "SELECT now() - online_until > '5 s' FROM scheduler.workers WHERE id = 'one'"
            wait_for(lambda: cluster.database.value(silent) == "t", "the lease to run out")
            assert one.vm_state(box.id) not in ("", "T")
            with impatient_schedulers(cluster):
                wait_for(lambda: box.refresh().state == "lost", "the sandbox to be lost")
                assert one.vm_state(box.id) in ("", "T")
                wait_for(lambda: one.vm_state(box.id) == "", "the VM to be ended")
                box.rollback()
                beacon.wait_from("two")
        finally:
            one.namespace.ip(*(f"route del {route}" for route in blocked))
        wait_for(lambda: cluster.worker_record("one").online, "the worker to return")
        assert beacon.places == ["one", "two"]


@only_full
def test_a_lost_workers_sandbox_comes_back_elsewhere_and_never_runs_twice(cluster):
    one = cluster.workers["one"]
    cluster.client.volumes.create("kept", size=64)
    box = create_on(cluster, "one", allow=[BEACON_RULE], volumes={"/data": "kept"})
    with listening_beacon(cluster) as beacon:
        beacon.light(box)
        box.run("echo saved | tee f /data/f /dev/shm/f", check=True)
        box.set_timers(checkpoint_every=2)
        checkpointed(box)
        with impatient_schedulers(cluster), cluster.cut_off(one):
            wait_for(lambda: "recovered" in kinds(box), "the sandbox to come back")
            assert one.vm_state(box.id) == "T"
            beacon.wait_from("two")
            assert box.run("cat f /data/f /dev/shm/f").stdout == "saved\n" * 3
        wait_for(lambda: box.id not in one.sandbox_ids(), "the old VM to be removed")
        beacon.wait_from("two")
        assert beacon.places == ["one", "two"]
    (event,) = [event for event in box.events() if event.kind == "recovered"]
    assert "s of work was lost" in event.detail and "out of reach" in event.detail
