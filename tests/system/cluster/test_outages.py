"""Every part fails in turn, under steady use."""

import pytest

from caisson import Sandbox
from caisson.errors import StoreUnavailableError
from tests.support.installation import wait_for
from tests.support.size import only_full
from tests.system.cluster.probes import create_on, leftovers
from tests.system.cluster.steady_use import SteadyUse


def names_in(box, folder):
    return set(box.run(["ls", folder], check=True).stdout.split()) - {"lost+found"}


def kill_each_process(cluster, use):
    for machine in cluster.machines:
        for service in machine.services:
            machine.kill(service)
            if service in ("scheduler", "vault"):
                use.goes_on()
            machine.start(service)
            use.goes_on()


def lose_a_control_machine(cluster, use):
    """Its scheduler's operations pass to the other, though no connection was closed."""
    living = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND mode = 'ExclusiveLock'"
    living += " AND classid = 1"
    with cluster.cut_off(cluster.control[1]):
        wait_for(lambda: cluster.database.value(living) == "1", "its lock to be released")
        Sandbox.create(client=cluster.client).delete()
    use.goes_on()


@only_full
def test_nothing_acknowledged_is_lost_and_no_limit_is_passed(cluster):
    client = cluster.client
    client.scopes.create("full")
    client.quotas.set("full", sandboxes=1)
    client.volumes.create("cycled", size=64)
    keeper = Sandbox.create(client=client, scope="full")
    with SteadyUse(cluster.clients, keeper, "cycled") as use:
        use.goes_on()
        kill_each_process(cluster, use)
        lose_a_control_machine(cluster, use)

        cluster.database.crash()
        cluster.database.start()
        use.goes_on()

        with cluster.store.stopped():
            with pytest.raises(StoreUnavailableError):
                keeper.suspend()
            assert keeper.refresh().state == "running"
            use.goes_on("keep", "push")
        use.goes_on()

    assert use.kept and names_in(keeper, "/dev/shm/kept") == set(use.kept)
    assert [box.id for box in Sandbox.list(client=client)] == [keeper.id]
    assert client.quotas.usage("").held.sandboxes == 1
    with Sandbox.create(client=client, volumes={"/data": "cycled"}) as reader:
        assert use.stored and names_in(reader, "/data") == set(use.stored)
    assert not any(event.kind == "lost" for event in keeper.events())
    cluster.cli("audit", "--verify")


@only_full
def test_a_write_that_lands_after_its_removal_is_removed_too(cluster):
    bucket = cluster.bucket
    cluster.client.volumes.create("late", size=16)
    key = "objects/" + cluster.database.value("SELECT revision_id FROM scheduler.volumes")
    manifest = bucket.get(key)
    cluster.client.volumes.delete("late")
    wait_for(lambda: not leftovers(cluster), "the removal")
    bucket.put(key, manifest)
    assert leftovers(cluster) == [key]
    wait_for(lambda: not bucket.exists(key), "the second removal")


def test_sandboxes_outlast_the_whole_control_plane(cluster):
    box, one = create_on(cluster, "one"), cluster.workers["one"]
    box.processes.start("while sleep 0.2; do date +%s; done >/dev/shm/ticks")
    lease = one.home.runtime / "lease"
    for machine in cluster.control:
        machine.kill(*machine.services)
    cluster.database.crash()
    try:
        # Until a lease is given that begins after the last heartbeat's has run out.
        last = float(lease.read_text())
        span = cluster.control[0].settings.scheduler.worker_timeout_seconds

        def outlasted():
            assert one.vm_state(box.id) not in ("", "T")
            return float(lease.read_text()) > last + span

        wait_for(outlasted, "the store to renew the lease")
    finally:
        cluster.database.start()
        for machine in cluster.control:
            machine.launch()
        for machine in cluster.control:
            machine.wait_ready()
    assert box.run("pgrep -f 'do date'").ok
    assert [event.kind for event in box.events()] == ["created"]
