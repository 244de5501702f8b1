"""A scheduler stops between a worker's work and its answer, and another takes over."""

import asyncio
from contextlib import suppress

import pytest

from caisson_lib.base.errors import CaissonError, Reason
from tests.scheduler.cluster import eventually, refused
from tests.scheduler.stand_ins import RUNNING

POLICY = {"allow": [{"host": "example.com"}]}


async def crash_during(scheduler, gate, call):
    task = asyncio.create_task(call)
    await gate.reached.wait()
    await scheduler.stop()
    gate.open()
    with suppress(CaissonError, asyncio.CancelledError):
        await task


@pytest.mark.parametrize(
    ("before", "verb", "step", "after"),
    [
        ("Resume", "Pause", "PauseMachine", "paused"),
        ("Pause", "Resume", "UnpauseMachine", "running"),
        ("Resume", "Suspend", "SnapshotMachine", "suspended"),
        ("Resume", "Suspend", "DestroyMachine", "suspended"),
        ("Suspend", "Resume", "StartMachine", "running"),
        ("Resume", "Delete", "DestroyMachine", "deleted"),
    ],
)
async def test_another_scheduler_finishes_the_operation(cluster, worker, before, verb, step, after):
    doomed, survivor = await cluster.scheduler(), await cluster.scheduler()
    box = await doomed.create(policy=POLICY)
    await doomed.do(before, box)
    events = len(await survivor.events())
    await crash_during(doomed, worker.gate(step), doomed.do(verb, box))
    await survivor.reaches(box, after)
    assert len(await survivor.events()) == events + 1
    await survivor.do("Delete", box)
    await cluster.is_empty()


async def test_a_live_schedulers_operation_is_left_alone(cluster, worker):
    slow, other = await cluster.scheduler(), await cluster.scheduler()
    starting = worker.gate("StartMachine")
    create = asyncio.create_task(slow.create())
    await starting.reached.wait()
    worker.calls.clear()
    await eventually(lambda: worker.calls.count("ListMachines") >= 6)
    starting.open()
    assert [(await create).id] == await other.listed() == list(worker.machines)


async def test_sandboxes_that_no_one_was_told_of_are_removed(cluster, worker):
    doomed, survivor = await cluster.scheduler(), await cluster.scheduler()
    create = doomed.create(policy=POLICY, idempotency_key="k")
    await crash_during(doomed, worker.gate("StartMachine"), create)
    await cluster.is_empty()
    box = await survivor.create(policy=POLICY, idempotency_key="k")
    await doomed.start()
    await crash_during(doomed, worker.gate("StartMachine"), doomed.fork(box, count=5))
    await survivor.do("Resume", box)
    assert await survivor.listed() == list(cluster.vault.grants) == [box.id]
    await survivor.do("Delete", box)
    await cluster.is_empty()


async def test_a_volume_that_no_one_was_told_of_is_collected(cluster, worker):
    doomed, _ = await cluster.scheduler(), await cluster.scheduler()
    await crash_during(doomed, worker.gate("FormatVolume"), doomed.call("CreateVolume", name="v"))
    await cluster.is_empty()


async def test_a_suspend_that_fails_when_repeated_lets_the_held_vm_go(cluster, worker):
    scheduler = await cluster.scheduler()
    box = await scheduler.create()
    await crash_during(scheduler, worker.gate("SnapshotMachine"), scheduler.do("Suspend", box))
    worker.fail("SnapshotMachine", Reason.DISK_FULL)
    await scheduler.start()
    await scheduler.call("LocateSandbox", sandbox_id=box.id)
    assert worker.machines[box.id].state == RUNNING
    await eventually(lambda: not worker.objects)


async def test_an_operation_outlasts_a_workers_outage_and_its_callers_timeout(cluster, worker):
    scheduler = await cluster.scheduler(patience_seconds=0)
    box = await scheduler.create()
    worker.down = True
    for call in (scheduler.do("Suspend", box), scheduler.create()):
        with refused(Reason.UNAVAILABLE):
            await call
    assert await scheduler.listed() == [box.id]
    worker.down = False
    await scheduler.reaches(box, "suspended")


async def test_a_call_rides_out_a_database_crash(postgres, scheduler, worker):
    box = await scheduler.create()
    storing = worker.gate("SnapshotMachine")
    suspend = asyncio.create_task(scheduler.do("Suspend", box))
    await storing.reached.wait()
    postgres.kill()
    storing.open()
    await asyncio.to_thread(postgres.start)
    with suppress(CaissonError):
        await suspend
    await scheduler.reaches(box, "suspended")
    assert await scheduler.kinds(box) == ["created", "suspended"]
