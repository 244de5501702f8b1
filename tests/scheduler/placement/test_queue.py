import asyncio
from functools import partial

import pytest

from caisson_lib.base.errors import Reason
from caisson_lib.rpc.dial import dial
from caisson_proto.api.v1.sandbox_pb2 import CreateSandboxRequest
from caisson_proto.api.v1.sandbox_pb2_grpc import SandboxServiceStub
from caisson_scheduler.controllers.metrics import OperationAges, read_gauges
from caisson_scheduler.db import waiters
from caisson_scheduler.model.shape import Shape
from caisson_scheduler.model.turns import Cause, Demand
from caisson_scheduler.model.worker import PlacementRequest
from caisson_scheduler.placement.queue import Queue
from tests.scheduler.cluster import eventually, refused
from tests.scheduler.stand_ins import LOST

LONG = 600


class Calls:
    """Calls that are made one after another, each left waiting."""

    def __init__(self, scheduler):
        self._scheduler, self.tasks = scheduler, []

    async def queued(self, **fields):
        return (await self._scheduler.call("ListQueue", **fields)).calls

    async def until(self, length):
        async def has():
            return len(await self.queued()) == length

        await eventually(has)

    async def start(self, call):
        before = len(await self.queued())
        self.tasks.append(task := asyncio.create_task(call))
        await self.until(before + 1)
        return task

    async def create(self, scheduler=None, **fields):
        return await self.start((scheduler or self._scheduler).create(wait_seconds=LONG, **fields))


@pytest.fixture
async def calls(scheduler):
    made = Calls(scheduler)
    yield made
    for task in made.tasks:
        task.cancel()
    await asyncio.gather(*made.tasks, return_exceptions=True)


async def room_for(scheduler, worker, sandboxes):
    worker.capacity.memory_mib = 512 * sandboxes
    await scheduler.heartbeat()


async def fill(scheduler, worker, sandboxes=1):
    await room_for(scheduler, worker, sandboxes)
    return [await scheduler.create() for _ in range(sandboxes)]


async def first_done(tasks):
    (done,), _ = await asyncio.wait(tasks, timeout=60, return_when=asyncio.FIRST_COMPLETED)
    return done


async def test_a_create_waits_by_default_and_room_may_come_with_a_heartbeat(
    scheduler, worker, calls
):
    await scheduler.restart(default_wait_seconds=LONG)
    await fill(scheduler, worker)
    waiting = await calls.start(scheduler.create(caller="acme/a", idempotency_key="k"))
    (call,) = await calls.queued(caller="acme/a", call_key="k")
    assert (call.verb, call.scope, call.waits_for, call.ahead) == ("create", "acme/a", "room", 0)
    assert await calls.queued(caller="acme") and not await calls.queued(caller="acme-labs")
    assert not await calls.queued(caller="acme/a", call_key="other")
    await room_for(scheduler, worker, 2)
    assert (await waiting).id in worker.machines
    await calls.until(0)


async def test_a_create_that_finds_room_does_not_touch_the_queue(scheduler, worker):
    async with scheduler.runner.database.transaction() as connection, asyncio.timeout(60):
        await connection.execute("LOCK waiters")
        assert (await scheduler.create(wait_seconds=LONG)).id in worker.machines


async def test_a_call_that_only_passes_through_the_queue_sends_no_others_there(scheduler):
    """Or under steady load, every create would go that way for ever after one had waited."""
    database, demand = scheduler.runner.database, Demand("a", PlacementRequest(Shape(1, 512, 64)))
    queue, call = Queue(scheduler.runner.settings, database, 0), waiters.Call("id", "create")
    for cause in (None, Cause.ROOM):
        await database.query(waiters.join, call, demand, cause, 999, LONG, None)
        await queue.advance()
        assert queue.is_ahead_of("b") == bool(cause)


async def test_past_its_wait_or_the_operators_a_call_is_refused(scheduler, worker, calls):
    await scheduler.restart(max_wait_seconds=1)
    await fill(scheduler, worker)
    with refused(Reason.NO_CAPACITY, r"no room for another.* waited \d+ s"):
        await scheduler.create(wait_seconds=LONG)
    await calls.until(0)


async def test_tenants_take_turns_across_replicas(cluster, scheduler, worker, calls):
    other = await cluster.scheduler()
    (box,) = await fill(scheduler, worker)
    tasks = {}
    for number, scope in enumerate(("a/1", "a/2", "a/3", "b/1", "b/2")):
        tasks[await calls.create((scheduler, other)[number % 2], caller=scope)] = scope
    served = []
    while tasks:
        await other.do("Delete", box)
        done = await first_done(tasks)
        served.append(tasks.pop(done))
        box = done.result()
    assert served in (["a/1", "a/2", "b/1", "a/3", "b/2"], ["a/1", "b/1", "a/2", "b/2", "a/3"])


async def test_room_is_kept_for_a_group_of_forks_on_every_replica(
    cluster, scheduler, worker, calls
):
    other = await cluster.scheduler()
    parent, *others = await fill(scheduler, worker, 4)
    forks = await calls.start(scheduler.fork(parent, count=3, wait_seconds=LONG))
    single = await calls.create(other, caller="b")
    for box in others[:2]:
        await scheduler.do("Delete", box)
        for replica in (scheduler, other):
            with refused(Reason.NO_CAPACITY, "other calls wait before"):
                await replica.create(caller="c")
    await scheduler.do("Delete", others[2])
    assert len(await forks) == 3 and not single.done()


async def test_a_caller_that_leaves_gives_up_its_place_and_the_room_kept_for_it(
    scheduler, worker, calls
):
    parent, box, _ = await fill(scheduler, worker, 3)
    forks = await calls.start(scheduler.fork(parent, count=2, wait_seconds=LONG))
    single = await calls.create()
    await scheduler.do("Delete", box)
    forks.cancel()
    await single
    await calls.until(0)
    assert len(worker.machines) == 3


async def test_a_wait_for_a_quota_holds_up_only_that_quota_and_ends_in_a_warm_vm(
    scheduler, worker, calls
):
    await scheduler.restart(pool_size=2, pool_max_size=2)
    await scheduler.call("SetQuota", scope="acme/a", quota={"sandboxes": 1})
    box = await scheduler.create(caller="acme/a")

    async def is_warm():
        (found,) = (await scheduler.call("ListWorkers")).workers
        return sum(pool.warm for pool in found.pools) == 2

    await eventually(is_warm)
    waiting = await calls.create(caller="acme/a")
    assert [call.waits_for for call in await calls.queued()] == ["quota"]
    for scope in ("other", "acme/b"):
        await scheduler.create(caller=scope)
    with refused(Reason.QUOTA_EXCEEDED, "scope acme/a past its quota of 1 sandboxes"):
        await scheduler.create(caller="acme/a")
    await eventually(is_warm)
    await scheduler.do("Delete", box)
    assert (await waiting).from_pool


async def test_what_could_never_fit_does_not_wait(scheduler, worker):
    (box,) = await fill(scheduler, worker)
    await scheduler.call("SetQuota", scope="acme", quota={"memory_mib": 256})
    with refused(Reason.IMPOSSIBLE_SIZE):
        await scheduler.create(shape={"memory_mib": 1024}, wait_seconds=LONG)
    with refused(Reason.IMPOSSIBLE_SIZE, "beside their parent"):
        await scheduler.fork(box, wait_seconds=LONG)
    with refused(Reason.QUOTA_EXCEEDED, "even if it held nothing else"):
        await scheduler.create(caller="acme", wait_seconds=LONG)


async def test_each_tenants_calls_are_bounded(scheduler, worker, calls):
    await scheduler.restart(max_waiting=2)
    await fill(scheduler, worker)
    for scope in ("acme/a", "acme/b", "other"):
        await calls.create(caller=scope)
    with refused(Reason.NO_CAPACITY, "scheduler.max_waiting"):
        await scheduler.create(caller="acme", wait_seconds=LONG)


async def test_a_resume_a_wake_and_a_rollback_share_their_sandboxs_place(
    cluster, scheduler, worker, calls
):
    other = await cluster.scheduler(default_wait_seconds=LONG)
    (box,) = await fill(scheduler, worker)
    await scheduler.snapshot(box)
    await scheduler.do("Suspend", box)
    filler = await scheduler.create()
    rollback = await calls.start(scheduler.do("Rollback", box, wait_seconds=LONG))
    resume = asyncio.create_task(scheduler.do("Resume", box, wait_seconds=LONG))
    wake = asyncio.create_task(other.call("LocateSandbox", sandbox_id=box.id))
    later = await calls.create()
    assert len(await calls.queued(sandbox_id=box.id)) == 1
    await scheduler.do("Delete", filler)
    await asyncio.gather(rollback, resume, wake)
    assert list(worker.machines) == [box.id] and not later.done()


async def test_a_wait_ends_when_its_sandbox_is_deleted(scheduler, worker, calls):
    (box,) = await fill(scheduler, worker)
    await scheduler.do("Suspend", box)
    await scheduler.create()
    resume = await calls.start(scheduler.do("Resume", box, wait_seconds=LONG))
    await scheduler.do("Delete", box)
    with refused(Reason.SANDBOX_NOT_FOUND):
        await resume
    await calls.until(0)


async def test_repeats_of_a_call_share_its_place_and_its_sandbox(cluster, scheduler, worker, calls):
    other = await cluster.scheduler()
    (box,) = await fill(scheduler, worker)
    first = await calls.create(idempotency_key="k")
    (row,) = await cluster.sql("SELECT owner FROM waiters")
    repeat = asyncio.create_task(other.create(idempotency_key="k", wait_seconds=LONG - 1))
    await eventually(lambda: cluster.sql("SELECT 1 FROM waiters WHERE owner <> $1", row[0]))
    assert len(await calls.queued()) == 1
    await scheduler.do("Delete", box)
    assert [(await first).id] == [(await repeat).id] == list(worker.machines)


async def test_a_place_outlasts_a_restart_for_a_call_that_is_repeated(scheduler, worker, calls):
    (box,) = await fill(scheduler, worker)
    # The scheduler's own channel closes before it stops, as if the callers had left.
    async with dial(scheduler._home.socket("scheduler"), "scheduler") as channel:
        create, cut = SandboxServiceStub(channel).CreateSandbox, []
        for key in ("first", "second"):
            request = CreateSandboxRequest(idempotency_key=key, wait_seconds=LONG)
            cut.append(await calls.start(create(request)))
        await scheduler.restart()
        for task in cut:
            with refused(Reason.UNAVAILABLE, "while the call was waiting"):
                await task
    await scheduler.do("Delete", box)
    with refused(Reason.NO_CAPACITY, "other calls wait before"):
        await scheduler.create()
    second, first = (
        asyncio.create_task(scheduler.create(idempotency_key=key, wait_seconds=LONG))
        for key in ("second", "first")
    )
    calls.tasks.append(second)
    assert await first_done([first, second]) is first and first.result().id in worker.machines


async def test_the_place_of_a_call_that_is_not_repeated_lapses(
    cluster, scheduler, worker, calls, monkeypatch
):
    monkeypatch.setattr(waiters, "KEPT_SECONDS", 0)
    other = await cluster.scheduler()
    (box,) = await fill(scheduler, worker)
    await calls.create(other)
    later = await calls.create()
    await other.stop()
    await scheduler.do("Delete", box)
    await later
    assert not await cluster.sql("SELECT 1 FROM waiters WHERE owner IS NULL")


@pytest.mark.parametrize("displaced", ["stopped", "lost"])
async def test_a_sandbox_that_caisson_owes_a_vm_goes_before_callers(
    cluster, scheduler, worker, calls, displaced
):
    await room_for(scheduler, worker, 2)
    filler, box = await scheduler.create(), await scheduler.create(timers={"checkpoint_seconds": 1})
    if displaced == "lost":
        await eventually(lambda: cluster.sql("SELECT 1 FROM checkpoints WHERE image_id > ''"))
    await room_for(scheduler, worker, 1)
    earlier = await calls.create()
    if displaced == "lost":
        worker.machines[box.id].state = LOST
    else:
        await scheduler.do("Suspend", box)
        await cluster.sql("UPDATE sandboxes SET wake_after_start = true WHERE id = $1", box.id)
    await calls.until(2)
    await scheduler.do("Delete", filler)
    await scheduler.reaches(box, "running")
    assert not earlier.done()


async def test_a_resize_waits_for_the_quota_that_it_adds(scheduler, calls):
    await scheduler.call("SetQuota", scope="acme", quota={"memory_mib": 1024})
    box, other = [await scheduler.create(caller="acme") for _ in range(2)]
    resize = partial(scheduler.do, "Resize", box, cold=True, wait_seconds=LONG)
    with refused(Reason.QUOTA_EXCEEDED, "even if it held nothing else"):
        await resize(shape={"memory_mib": 1025})
    await calls.until(0)
    waiting = await calls.start(resize(shape={"memory_mib": 1024}))
    await scheduler.do("Delete", other)
    assert (await waiting).shape.memory_mib == 1024


async def test_the_gauges_show_the_queue_and_the_room(scheduler, worker, calls):
    await scheduler.call("SetQuota", scope="acme", quota={"sandboxes": 1})
    await room_for(scheduler, worker, 3)
    parent = await scheduler.create()
    await scheduler.create(caller="acme")
    await calls.create(caller="acme")
    await calls.start(scheduler.fork(parent, count=2, wait_seconds=LONG))
    found = {
        (sample.name.removeprefix("caisson_"), *sample.labels.values()): sample.value
        for metric in await read_gauges(scheduler.runner.database, OperationAges())
        for sample in metric.samples
    }
    assert (found["queue_calls", "room"], found["queue_calls", "quota"]) == (1, 1)
    assert found["queue_memory_bytes", "room"] == 1024 << 20
    assert found["queue_oldest_seconds", "quota"] > found["queue_oldest_seconds", "room"] > 0
    assert (found["fleet_room_bytes",], found["fleet_empty_room_bytes",]) == (512 << 20, 1536 << 20)
