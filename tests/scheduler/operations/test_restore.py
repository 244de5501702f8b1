"""Cold resumes of lost sandboxes, and rollbacks that name no snapshot."""

import asyncio

import pytest

from caisson_lib.base.errors import Reason
from tests.scheduler.cluster import eventually, refused
from tests.scheduler.engine.test_recovery import POLICY, crash_during
from tests.scheduler.stand_ins import LOST


async def lose(scheduler, worker):
    """A lost sandbox whose suspension holds `good`, and whose disks hold `latest`."""
    box = await scheduler.create(policy=POLICY)
    assert box.worker_id == worker.name
    worker.machines[box.id].contents = "good"
    await scheduler.do("Suspend", box)
    await scheduler.do("Resume", box)
    worker.machines[box.id].contents, worker.machines[box.id].state = "latest", LOST
    await scheduler.reaches(box, "lost")
    worker.calls.clear()
    return box


async def surveyed(worker):
    worker.calls.clear()
    await eventually(lambda: worker.calls.count("ListMachines") >= 3)


async def test_a_failed_boot_keeps_the_disks_and_the_suspension(scheduler, worker):
    box = await lose(scheduler, worker)
    worker.fail("StartMachine", Reason.GUEST_FAULT)
    with refused(Reason.GUEST_FAULT):
        await scheduler.do("Resume", box, cold=True)
    assert await scheduler.state(box) == "lost"
    assert "SnapshotMachine" not in worker.calls
    await surveyed(worker)
    await scheduler.do("Resume", box, cold=True)
    assert worker.machines[box.id].contents == "latest"
    assert (await scheduler.kinds(box))[-3:] == ["lost", "cold_resume_failed", "cold_resumed"]
    worker.machines[box.id].state = LOST
    await scheduler.reaches(box, "lost")
    await scheduler.do("Rollback", box)
    assert worker.machines[box.id].contents == "good"


async def test_disks_that_a_new_vm_took_are_kept_if_the_boot_then_fails(cluster, worker):
    scheduler = await cluster.scheduler()
    box = await lose(scheduler, worker)
    booting = worker.gate("StartMachine")
    await crash_during(scheduler, booting, scheduler.do("Resume", box, cold=True))
    worker.machines[box.id].state = LOST
    worker.fail("StartMachine", Reason.SANDBOX_LOST)
    await scheduler.start()
    await scheduler.do("Update", box)
    await surveyed(worker)
    await scheduler.do("Resume", box, cold=True)
    assert worker.machines[box.id].contents == "latest"


@pytest.mark.parametrize("trouble", ["drained", "unhealthy", "full", "failing"])
async def test_it_boots_where_its_disks_are_unless_it_cannot(cluster, worker, trouble):
    scheduler = await cluster.scheduler()
    box = await lose(scheduler, worker)
    if trouble == "drained":
        await scheduler.call("DrainWorker", id="one")
    elif trouble == "unhealthy":
        worker.problem = "Its disk is full."
    elif trouble == "failing":
        worker.refusals[None] = Reason.INTERNAL
    else:
        worker.capacity.sandboxes = 0
        await scheduler.heartbeat()
        with refused(Reason.IMPOSSIBLE_SIZE):
            await scheduler.do("Resume", box, cold=True)
    two = await cluster.add_worker("two")
    await scheduler.heartbeat()
    lifecycle = trouble in ("full", "failing")
    if lifecycle:
        two.fail("StartMachine", Reason.SNAPSHOT_CORRUPT)
        with refused(Reason.SNAPSHOT_CORRUPT):
            await scheduler.do("Resume", box, cold=True)
        await surveyed(worker)
    resumed = await scheduler.do("Resume", box, cold=True)
    assert resumed.worker_id == ("two" if lifecycle else "one")
    last = worker if trouble == "unhealthy" else two  # A drain goes on to move it.
    await eventually(lambda: box.id in last.machines)
    assert last.machines[box.id].contents == "latest"
    if lifecycle:
        await eventually(lambda: not worker.machines)
        await eventually(lambda: list(worker.objects.values()) == [("good", {})])


async def test_without_its_worker_it_stays_lost_and_can_be_rolled_back(cluster, worker):
    scheduler = await cluster.scheduler()
    box = await lose(scheduler, worker)
    two = await cluster.add_worker("two")
    cluster.workers.remove(worker)
    await scheduler.heartbeat()
    await cluster.sql(
        "UPDATE workers SET removed = true, condemned = true, lost_time = now() WHERE id = 'one'"
    )
    with refused(Reason.SANDBOX_LOST, "was removed"):
        await scheduler.do("Resume", box, cold=True)
    await scheduler.do("Rollback", box)
    assert two.machines[box.id].contents == "good"


async def test_a_bare_rollback_of_a_copy_goes_back_to_its_start(cluster, scheduler, worker):
    parent = await scheduler.create()
    worker.machines[parent.id].contents = "start"
    snapshot = await scheduler.snapshot(parent)
    copies = [*await scheduler.fork(parent), await scheduler.create(template=snapshot.id)]
    await scheduler.call("DeleteSnapshot", snapshot=snapshot.id)
    await scheduler.do("Delete", parent)
    for box in copies:
        for verbs in ([], ["Suspend", "Resume"], ["Suspend"]):
            worker.machines[box.id].contents = "later"
            for verb in verbs:
                await scheduler.do(verb, box)
            await asyncio.sleep(0.15)  # For the collector.
            await scheduler.do("Rollback", box)
            assert worker.machines[box.id].contents == "start"
        await scheduler.do("Delete", box)
    await cluster.is_empty()
