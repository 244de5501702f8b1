"""A sandbox that is suspended for its worker's want of memory loses nothing that its owner set."""

import pytest

from caisson_lib.base.errors import Reason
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
