"""A sandbox's shape, its quota and its worker through a resize, whether that works or not."""

import asyncio

import pytest

from caisson_lib.base.errors import Reason
from caisson_scheduler.model.shape import Shape
from tests.scheduler.cluster import eventually, refused
from tests.scheduler.engine.test_recovery import crash_during
from tests.scheduler.operations.test_quotas import ONE, held, limit, over, usage
from tests.scheduler.stand_ins import LOST, RUNNING

USUAL = (1, 512, 4096)
COLD = {"cold": True, "wait_seconds": 0}


async def shape_of(scheduler, box):
    return Shape.of((await scheduler.do("Get", box)).shape)


async def written(scheduler, worker, **fields):
    box = await scheduler.create(**fields)
    worker.machines[box.id].contents = "files"
    return box


async def test_only_a_larger_disk_does_without_a_reboot(scheduler, worker):
    box = await written(scheduler, worker, caller="acme")
    vm = worker.machines[box.id]
    for shape in ({"cpus": 2}, {"memory_mib": 256}, {"disk_mib": 4095}):
        with refused(Reason.INVALID_ARGUMENT, "needs a reboot. Pass `--cold`"):
            await scheduler.do("Resize", box, shape=shape)
    with refused(Reason.IMPOSSIBLE_SIZE, "allows a disk of 8192 MiB"):
        await scheduler.do("Resize", box, shape={"disk_mib": 8193})
    for shape in ({"memory_mib": 1}, {"memory_mib": 8193}, {"cpus": 5}):
        with refused(Reason.IMPOSSIBLE_SIZE):
            await scheduler.do("Resize", box, shape=shape, **COLD)

    await scheduler.do("Resize", box, shape={"disk_mib": 5000})
    assert worker.machines[box.id] is vm and vm.shape.disk_mib == 5000
    assert await held(scheduler, "acme") == (1, 1, 512, 5512)
    await scheduler.do("Resize", box, shape={"cpus": 2, "memory_mib": 256}, **COLD)
    vm = worker.machines[box.id]
    assert (Shape.of(vm.shape), vm.contents) == ((2, 256, 5000), "files")
    assert await held(scheduler, "acme") == (1, 2, 256, 5256)

    (fork,) = await scheduler.fork(box)
    assert Shape.of(fork.shape) == Shape.of((await scheduler.snapshot(box)).shape) == (2, 256, 5000)
    events = await scheduler.events(sandbox_id=box.id)
    assert [event.kind for event in events[:3]] == ["created", "resized", "resized"]
    assert "to 2 CPUs, 256 MiB of memory and 5000 MiB of disk" in events[2].detail


async def test_a_quota_and_the_meter_count_the_difference(scheduler, worker):
    await limit(scheduler, "acme", cpus=3, memory_mib=1024, storage_mib=6000)
    box = await scheduler.create(caller="acme")
    for shape, saying in (({"cpus": 4}, "3 CPUs"), ({"memory_mib": 1025}, "1024 MiB")):
        with over(saying):
            await scheduler.do("Resize", box, shape=shape, **COLD)
    with over("6000 MiB of storage"):
        await scheduler.do("Resize", box, shape={"disk_mib": 5489}, wait_seconds=0)
    assert await held(scheduler, "acme") == ONE and "SnapshotMachine" not in worker.calls

    await scheduler.do("Resize", box, shape={"cpus": 3, "memory_mib": 1024}, **COLD)
    first, second = [(await usage(scheduler, "acme")).consumed for _ in range(2)]
    seconds = second.sandbox_seconds - first.sandbox_seconds
    assert seconds > 0 and second.cpu_seconds - first.cpu_seconds == pytest.approx(3 * seconds)
    await scheduler.do("Delete", box)
    assert await held(scheduler, "acme") == (0, 0, 0, 0)


@pytest.mark.parametrize("before", ["Resume", "Pause", "Suspend"])
async def test_a_failed_shrinking_is_undone_even_past_the_quota(scheduler, worker, before):
    box = await written(scheduler, worker, caller="acme")
    await scheduler.do(before, box)
    state, holds = await scheduler.state(box), await held(scheduler, "acme")
    await limit(scheduler, "acme", memory_mib=256, storage_mib=1)
    small = {"memory_mib": 256, "disk_mib": 64}
    worker.fail("StartMachine", Reason.IMPOSSIBLE_SIZE)
    with refused(Reason.IMPOSSIBLE_SIZE):
        await scheduler.do("Resize", box, shape=small, **COLD)
    assert (await shape_of(scheduler, box), await scheduler.state(box)) == (USUAL, state)
    assert await held(scheduler, "acme") == holds
    assert (await scheduler.kinds(box))[-1] == "resize_failed"

    await scheduler.do("Resize", box, shape=small, **COLD)
    assert await held(scheduler, "acme") == (1, 1, 256, 320)
    assert (worker.machines[box.id].contents, worker.machines[box.id].state) == ("files", RUNNING)


async def test_a_drive_that_may_have_grown_is_paid_for(scheduler, worker):
    box = await scheduler.create(caller="acme")
    worker.fail("GrowMachineDisk", Reason.WRONG_STATE)
    with refused(Reason.WRONG_STATE):
        await scheduler.do("Resize", box, shape={"disk_mib": 5000})
    assert await held(scheduler, "acme") == ONE
    worker.machines[box.id].hung = True
    with refused(Reason.GUEST_FAULT, "Repeat the resize"):
        await scheduler.do("Resize", box, shape={"disk_mib": 5000})
    assert await held(scheduler, "acme") == (1, 1, 512, 5512)


async def test_it_takes_over_its_own_room_and_moves_for_more(cluster, worker):
    two = await cluster.add_worker("two")
    worker.capacity.memory_mib, worker.capacity.sandboxes, two.problem = 2048, 2, "Not yet."
    scheduler = await cluster.scheduler()
    box, _ = await written(scheduler, worker), await scheduler.create()
    await scheduler.do("Resize", box, shape={"memory_mib": 1536}, **COLD)
    two.problem = ""
    await scheduler.heartbeat()
    vm, two.refusals[None] = worker.machines[box.id], Reason.INTERNAL
    with refused(Reason.INTERNAL):
        await scheduler.do("Resize", box, shape={"memory_mib": 1537}, **COLD)
    assert worker.machines[box.id] is vm and vm.state == RUNNING
    assert (await scheduler.do("Get", box)).worker_id == "one"

    two.refusals.clear()
    moved = await scheduler.do("Resize", box, shape={"memory_mib": 1537}, **COLD)
    assert (moved.worker_id, two.machines[box.id].contents) == ("two", "files")
    assert box.id not in worker.machines


async def test_a_resize_that_waits_for_room_leaves_the_sandbox_running(scheduler, worker):
    worker.capacity.memory_mib = 1024
    await scheduler.heartbeat()
    box, other = await scheduler.create(), await scheduler.create()
    with refused(Reason.NO_CAPACITY):
        await scheduler.do("Resize", box, shape={"memory_mib": 1024}, **COLD)
    waiting = scheduler.do("Resize", box, shape={"memory_mib": 1024}, cold=True, wait_seconds=60)
    call = asyncio.create_task(waiting)

    async def waits():
        return (await scheduler.call("ListQueue")).calls

    await eventually(waits)
    assert worker.machines[box.id].state == RUNNING
    await scheduler.do("Delete", other)
    assert (await call).shape.memory_mib == 1024


@pytest.mark.parametrize("step", ["GrowMachineDisk", "SnapshotMachine", "StartMachine"])
async def test_another_scheduler_finishes_it(cluster, worker, step):
    doomed, survivor = await cluster.scheduler(), await cluster.scheduler()
    box = await written(doomed, worker, caller="acme")
    call = doomed.do("Resize", box, shape={"disk_mib": 5000}, cold=step != "GrowMachineDisk")
    await crash_during(doomed, worker.gate(step), call)
    await survivor.do("Resume", box)
    vm = worker.machines[box.id]
    assert (vm.shape.disk_mib, vm.contents, vm.state) == (5000, "files", RUNNING)
    assert await survivor.kinds(box) == ["created", "resized"]
    assert await held(survivor, "acme") == (1, 1, 512, 5512)
    await survivor.do("Delete", box)
    await cluster.is_empty()


async def test_a_new_vm_that_ends_before_it_is_on_record_keeps_its_disk(scheduler, worker):
    box = await written(scheduler, worker)
    call = scheduler.do("Resize", box, shape={"cpus": 2, "disk_mib": 5000}, cold=True)
    await crash_during(scheduler, worker.gate("StartMachine"), call)
    worker.machines[box.id].state = LOST
    await scheduler.start()
    await scheduler.reaches(box, "lost")
    await scheduler.do("Resume", box, cold=True)
    vm = worker.machines[box.id]
    assert await shape_of(scheduler, box) == Shape.of(vm.shape) == (1, 512, 5000)
    assert vm.contents == "files"


async def test_a_snapshot_starts_in_the_shape_that_is_wanted(scheduler, worker):
    box = await written(scheduler, worker)
    await scheduler.snapshot(box, name="small")
    await scheduler.do("Resize", box, shape={"cpus": 2}, cold=True)
    with refused(Reason.INVALID_ARGUMENT, "`--cold`"):
        await scheduler.do("Rollback", box)
    await scheduler.do("Rollback", box, cold=True)
    larger = await scheduler.create(template="small", shape={"disk_mib": 5000})
    other = await scheduler.create(template="small", shape={"cpus": 3, "disk_mib": 64}, cold=True)
    for each, shape in ((box, (2, 512, 4096)), (larger, (1, 512, 5000)), (other, (3, 512, 64))):
        assert await shape_of(scheduler, each) == Shape.of(worker.machines[each.id].shape) == shape


async def test_a_worker_of_the_last_release_is_never_asked_for_another_shape(cluster, worker):
    new = await cluster.add_worker("new")
    worker.resizes, new.problem = False, "Not yet."
    scheduler = await cluster.scheduler()
    box = await written(scheduler, worker)
    await scheduler.snapshot(box, name="saved")
    with refused(Reason.WRONG_STATE, "earlier release"):
        await scheduler.do("Resize", box, shape={"disk_mib": 5000})
    new.problem, new.capacity.sandboxes = "", 1
    await scheduler.heartbeat()
    assert (await scheduler.do("Resize", box, shape={"cpus": 2}, **COLD)).worker_id == "new"
    with refused(Reason.NO_CAPACITY):
        await scheduler.create(template="saved", shape={"cpus": 2}, **COLD)

    await scheduler.do("Suspend", box)
    await scheduler.create(template="saved", shape={"cpus": 2}, **COLD)
    with refused(Reason.NO_CAPACITY):
        await scheduler.do("Resume", box, wait_seconds=0)
    assert (await scheduler.create(template="saved")).worker_id == "one"
