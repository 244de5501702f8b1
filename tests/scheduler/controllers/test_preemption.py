"""A sandbox that is suspended for its worker's want of memory loses nothing that its owner set."""

import asyncio

import pytest

from caisson_lib.base.errors import Reason
from caisson_scheduler.clients.retry import Backoff
from tests.scheduler.cluster import eventually, refused
from tests.scheduler.controllers.test_timers import SUSPENDS

# As E2B's SDKs set them.
TIMERS = {"timeout_seconds": 3600, "manual_wake": True, "retention_seconds": 1}


@pytest.fixture
def short(worker):
    """Each VM uses 100 MiB. Add the id of one to `short` and the worker lacks as much."""
    wanted_gone, listed = set(), worker._ListMachines
    worker.held = set()

    def with_memory(request):
        answer = listed(request)
        answer.memory_shortfall_mib = 100 * len(wanted_gone & worker.machines.keys())
        wanted_gone.intersection_update(worker.machines)
        for each in answer.machines:
            each.memory_mib, each.held_seconds = 100, 9 * (each.machine.sandbox_id in worker.held)
        return answer

    worker._ListMachines = with_memory
    return wanted_gone


@pytest.fixture
def preempt(cluster, scheduler, worker, short):
    async def idle_one(box):
        await cluster.sql("UPDATE sandboxes SET wake_time = now() - interval '1 min'")
        worker.machines[box.id].idle_seconds = 60
        short.add(box.id)
        await scheduler.reaches(box, "suspended")
        await eventually(lambda: not short)
        return await scheduler.do("Get", box)

    return idle_one


async def test_an_idle_one_keeps_its_timeout_and_wakes_on_a_call(scheduler, worker, preempt):
    bystander, box = await scheduler.create(), await scheduler.create(timers=TIMERS)
    worker.machines[box.id].contents = "kept"
    asleep = await preempt(box)
    assert asleep.preempted and "memory" in asleep.state_reason and asleep.deadline == box.deadline
    running = {"states": ["SANDBOX_STATE_RUNNING"]}
    assert await scheduler.listed(**running) == [bystander.id]
    assert await scheduler.listed(**running, preempted_as_running=True) == [box.id, bystander.id]
    await scheduler.call("LocateSandbox", sandbox_id=box.id)
    awake = await scheduler.do("Get", box)
    assert not awake.preempted and awake.deadline == box.deadline
    assert worker.machines[box.id].contents == "kept"
    assert await scheduler.kinds(bystander) == ["created"]


async def test_it_keeps_its_quota(scheduler, preempt):
    await scheduler.call("SetQuota", scope="a", quota={"cpus": 1})
    await preempt(await scheduler.create(caller="a"))
    with refused(Reason.QUOTA_EXCEEDED):
        await scheduler.create(caller="a", wait_seconds=0)


async def test_its_timeout_still_deletes_it(scheduler, preempt):
    box = await preempt(await scheduler.create(timers=TIMERS))
    await scheduler.do("Update", box, timers={"timeout_seconds": 1})
    await scheduler.reaches(box, "deleted")
    assert "timeout" in (await scheduler.do("Get", box)).state_reason


@pytest.mark.parametrize("by", ["owner", "timeout_seconds", "idle_suspend_seconds"])
async def test_what_would_have_suspended_it_begins_its_retention(scheduler, preempt, by):
    timers = SUSPENDS | {"retention_seconds": 7200, "manual_wake": True}
    box = await preempt(await scheduler.create(timers=timers))
    await (
        scheduler.do("Suspend", box)
        if by == "owner"
        else scheduler.do("Update", box, timers={by: 1})
    )

    async def stays():
        found = await scheduler.do("Get", box)
        return not found.preempted and found

    assert (await eventually(stays)).deadline.seconds > box.deadline.seconds + 3000
    with refused(Reason.WRONG_STATE, "not to wake"):
        await scheduler.call("LocateSandbox", sandbox_id=box.id)


@pytest.mark.parametrize("paused", ["before", "after"])
async def test_a_pause_holds(scheduler, preempt, paused):
    box = await scheduler.create(timers=TIMERS)
    if paused == "before":
        await scheduler.do("Pause", box)
    await preempt(box)
    if paused == "after":
        await scheduler.do("Pause", box)
    with refused(Reason.WRONG_STATE, "not to wake"):
        await scheduler.call("LocateSandbox", sandbox_id=box.id)
    await scheduler.do("Resume", box)
    assert await scheduler.state(box) == "running"


async def test_a_held_one_says_so_and_comes_back_by_itself(scheduler, worker, short):
    reserved, box = await scheduler.create(reserve_memory=True), await scheduler.create()
    assert worker.machines[reserved.id].binding.reserve_memory
    worker.held.add(box.id)

    async def is_held():
        return (await scheduler.do("Get", box)).held

    await eventually(is_held)
    first = worker.machines[box.id]
    short.add(box.id)
    await eventually(lambda: worker.machines.get(box.id, first) is not first)
    worker.held.clear()
    await scheduler.reaches(box, "running")
    assert (await scheduler.kinds(box))[:4] == [
        "created",
        "memory_wait_began",
        "suspended",
        "resumed",
    ]
    assert await scheduler.kinds(reserved) == ["created"]


async def test_a_fork_inherits_the_reservation(scheduler):
    (fork,) = await scheduler.fork(await scheduler.create(reserve_memory=True), count=1)
    assert fork.reserve_memory


@pytest.fixture
def without_room(cluster, scheduler, worker, preempt):
    async def busy_one(box):
        """Returns once it waits for the room of the sandbox that this gives."""
        await preempt(box)
        worker.capacity.memory_mib = 512
        await scheduler.heartbeat()
        filler = await scheduler.create()
        await cluster.sql("UPDATE sandboxes SET preempted = 'busy' WHERE id = $1", box.id)
        await eventually(lambda: cluster.sql("SELECT 1 FROM waiters WHERE cause = 'room'"))
        return filler

    return busy_one


async def test_a_resize_that_is_refused_leaves_its_wake_alone(scheduler, without_room):
    await scheduler.call("SetQuota", scope="a", quota={"cpus": 1})
    box = await scheduler.create(caller="a", timers=TIMERS)
    filler = await without_room(box)
    with refused(Reason.QUOTA_EXCEEDED, "even if it held nothing else"):
        await scheduler.do("Resize", box, shape={"cpus": 2}, cold=True, wait_seconds=60)
    await scheduler.do("Delete", filler)
    await scheduler.reaches(box, "running")


async def test_a_resize_for_more_memory_does_not_go_first(cluster, scheduler, worker, preempt):
    box = await preempt(await scheduler.create())
    worker.capacity.memory_mib = 1024
    await scheduler.heartbeat()
    filler = await scheduler.create()
    larger = {"shape": {"memory_mib": 1024}, "cold": True, "wait_seconds": 60}
    resize = asyncio.create_task(scheduler.do("Resize", box, **larger))
    (row,) = await eventually(lambda: cluster.sql("SELECT urgent FROM waiters"))
    await scheduler.do("Delete", filler)
    await resize
    assert not row["urgent"]


async def test_an_update_does_not_put_off_its_turn(scheduler, without_room):
    box = await scheduler.create(timers=TIMERS)
    await without_room(box)
    before = await scheduler.do("Get", box)
    after = await scheduler.do("Update", box, timers={"timeout_seconds": 7200})
    assert after.deadline != before.deadline and after.update_time == before.update_time


async def test_a_wake_that_fails_does_not_begin_its_retention(
    cluster, scheduler, worker, preempt, monkeypatch
):
    monkeypatch.setattr(Backoff, "add", lambda *_: None)
    box = await preempt(await scheduler.create(timers=TIMERS))
    worker.fail("StartMachine", Reason.DISK_FULL)
    await cluster.sql("UPDATE sandboxes SET preempted = 'busy'")
    await scheduler.reaches(box, "running")
    assert (await scheduler.kinds(box))[-2:] == ["resume_failed", "resumed"]


async def test_its_timeout_starts_again_after_a_stop_and_not_after_a_crash(
    cluster, scheduler, preempt
):
    idle = await preempt(await scheduler.create(timers=TIMERS))
    paused = await preempt(await scheduler.create(timers=TIMERS | {"retention_seconds": 0}))
    await scheduler.do("Pause", paused)
    await scheduler.restart()
    assert (await scheduler.do("Get", idle)).deadline == idle.deadline
    await scheduler.call("Quiesce")
    await scheduler.stop()
    await cluster.sql("UPDATE sandboxes SET deadline = now(), expire_time = now()")
    await scheduler.start()
    after = await scheduler.do("Get", idle)
    assert after.preempted and after.deadline.ToNanoseconds() > idle.deadline.ToNanoseconds()
    assert not (await scheduler.do("Get", paused)).HasField("deadline")
    assert await scheduler.state(paused) == "suspended"


async def test_a_snapshot_of_its_disks_wakes_it(scheduler, preempt):
    box = await preempt(await scheduler.create(timers=TIMERS))
    await scheduler.snapshot(box, disks_only=True)
    assert (await scheduler.kinds(box))[-2:] == ["resumed", "snapshotted"]
