import asyncio

from caisson_lib.base.errors import Reason
from tests.scheduler.cluster import eventually, refused


async def passes(cluster, seconds):
    await cluster.sql("UPDATE lease_clock SET seconds = seconds + $1", seconds)


async def renew(scheduler, box, seconds=900, **fields):
    await scheduler.call("RenewLease", sandbox_id=box.id, seconds=seconds, **fields)


async def test_only_a_lease_that_is_not_renewed_ends_its_sandbox(cluster, scheduler):
    left, kept, freed = [await scheduler.create(lease_seconds=900) for _ in range(3)]
    (fork,) = await scheduler.fork(left)
    child = await scheduler.create(template=(await scheduler.snapshot(left)).id)
    assert [box.lease_seconds for box in (left, fork, child)] == [900, 0, 0]
    await passes(cluster, 800)
    await renew(scheduler, kept)
    await renew(scheduler, freed, 0)
    await passes(cluster, 800)
    await scheduler.reaches(left, "deleted")
    assert set(await scheduler.listed()) == {kept.id, freed.id, fork.id, child.id}
    with refused(Reason.SANDBOX_NOT_FOUND, "stopped renewing"):
        await renew(scheduler, left)
    with refused(Reason.SANDBOX_NOT_FOUND):
        await renew(scheduler, kept, caller="stranger")


async def test_a_renewal_is_no_use_and_changes_no_timer(cluster, scheduler):
    box = await scheduler.create(timers={"lifetime_seconds": 500, "retention_seconds": 400})
    asleep = await scheduler.do("Suspend", box)
    unseen = "SELECT turn, wake_time, expire_time FROM sandboxes"
    before = await cluster.sql(unseen), await scheduler.kinds(box)
    await renew(scheduler, box)
    asleep.lease_seconds = 900
    assert await scheduler.do("Get", box) == asleep
    assert (await cluster.sql(unseen), await scheduler.kinds(box)) == before


async def test_time_in_which_no_api_was_there_does_not_count(cluster, scheduler):
    await scheduler.call("TickLeases")
    brief, box = [await scheduler.create(lease_seconds=seconds) for seconds in (1, 900)]
    await cluster.sql("UPDATE lease_clock SET tick_time = tick_time - interval '1 day'")
    await scheduler.call("TickLeases")
    await passes(cluster, 2)
    await scheduler.reaches(brief, "deleted")
    assert await scheduler.state(box) == "running"


async def test_ticks_alone_run_a_lease_out(scheduler):
    box = await scheduler.create(lease_seconds=1)
    await scheduler.call("TickLeases")
    await scheduler.reaches(box, "deleted")


async def test_a_renewal_saves_a_sandbox_whose_delete_is_queued(cluster, worker):
    scheduler = await cluster.scheduler(parallel_machines=1)
    _, late, last = [await scheduler.create(lease_seconds=n) for n in (100, 200, 300)]
    gate = worker.gate("DestroyMachine")
    await passes(cluster, 400)
    await gate.reached.wait()
    await renew(scheduler, late)
    gate.open()
    await scheduler.reaches(last, "deleted")
    assert await scheduler.listed() == [late.id]


async def test_a_renewal_waits_for_no_operation_and_none_undoes_it(scheduler, worker):
    box, upload = await scheduler.create(), worker.gate("SnapshotMachine")
    suspending = asyncio.create_task(scheduler.do("Suspend", box))
    await eventually(upload.reached.is_set)
    await renew(scheduler, box)
    upload.open()
    assert (await suspending).lease_seconds == 900
