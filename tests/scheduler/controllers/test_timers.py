import asyncio

import pytest

from caisson_lib.base.errors import Reason
from caisson_scheduler.controllers import timers
from tests.scheduler.cluster import eventually, refused

SUSPENDS = {"timeout_seconds": 3600, "on_timeout": "TIMEOUT_ACTION_SUSPEND"}
SMALL = {"memory_mib": 128}


async def test_a_timeout_suspends_and_retention_then_deletes(cluster, scheduler, worker):
    timers = {"timeout_seconds": 1, "on_timeout": "TIMEOUT_ACTION_SUSPEND", "manual_wake": True}
    box = await scheduler.create(timers=timers)
    await eventually(lambda: not worker.machines)
    with refused(Reason.WRONG_STATE, "not to wake"):
        await scheduler.call("LocateSandbox", sandbox_id=box.id)
    assert not (await scheduler.call("GetSandbox", sandbox_id=box.id)).sandbox.HasField("deadline")
    await scheduler.call("UpdateSandbox", sandbox_id=box.id, timers={"retention_seconds": 1})
    await cluster.is_empty()
    ended = (await scheduler.call("GetSandbox", sandbox_id=box.id)).sandbox
    assert "retention" in ended.state_reason


async def fall(cluster, boxes):
    """Brings their timeouts forward to now."""
    query = "UPDATE sandboxes SET deadline = now(), expire_time = now() WHERE id = ANY($1)"
    await cluster.sql(query, [box.id for box in boxes])


async def test_no_timer_waits_behind_other_kinds_of_suspend(cluster, worker):
    scheduler = await cluster.scheduler(parallel_machines=2)
    gates = [worker.gate("SnapshotMachine") for _ in range(4)]
    for _ in range(3):
        idle = await scheduler.create(timers={"idle_suspend_seconds": 1})
        worker.machines[idle.id].idle_seconds = 9
    await gates[1].reached.wait()
    await fall(cluster, [await scheduler.create(timers=SUSPENDS) for _ in range(3)])
    await eventually(gates[3].reached.is_set)
    doomed = await scheduler.create(timers={"timeout_seconds": 3600})
    await fall(cluster, [doomed])
    await scheduler.reaches(doomed, "deleted")
    assert worker.calls.count("SnapshotMachine") == 4


async def test_failing_timers_hide_no_later_one(cluster, scheduler, worker, monkeypatch):
    monkeypatch.setattr(timers, "_PAGE", 3)
    failing = [await scheduler.create(timers=SUSPENDS) for _ in range(3)]
    mortal = await scheduler.create(timers=SUSPENDS | {"lifetime_seconds": 2})
    for _ in range(99):
        worker.fail("SnapshotMachine", Reason.DISK_FULL)
    await fall(cluster, failing)
    await fall(cluster, [mortal])
    later = await scheduler.create(timers={"timeout_seconds": 1})
    await scheduler.reaches(later, "deleted")
    await scheduler.reaches(mortal, "deleted")
    assert "lifetime" in (await scheduler.do("Get", mortal)).state_reason
    assert {await scheduler.state(box) for box in failing} == {"running"}


async def test_replicas_share_the_timers(cluster, worker):
    both = [await cluster.scheduler(parallel_machines=30) for _ in range(2)]
    boxes = [await both[0].create(shape=SMALL, timers=SUSPENDS) for _ in range(30)]
    gates = [worker.gate("SnapshotMachine") for _ in boxes]
    await asyncio.sleep(0.3)
    await fall(cluster, boxes)
    await eventually(gates[-1].reached.is_set)
    owners = await cluster.sql("SELECT DISTINCT abs(hashtext(id) % 2), owner FROM sandboxes")
    numbers = [each.runner.session.replica_id for each in both]
    assert sorted(map(tuple, owners)) == list(enumerate(numbers))


@pytest.mark.parametrize("method", ["CreateSnapshot", "ForkSandbox"])
async def test_a_sandbox_is_located_while_it_is_being_stored(scheduler, worker, method):
    box, upload = await scheduler.create(), worker.gate("SnapshotMachine")
    storing = asyncio.create_task(scheduler.call(method, sandbox_id=box.id))
    await upload.reached.wait()
    assert (await scheduler.call("LocateSandbox", sandbox_id=box.id)).address == worker.address
    upload.open()
    await storing
