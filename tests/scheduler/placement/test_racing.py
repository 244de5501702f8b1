"""Schedulers that place at the same time, in a fleet too large to lock whole."""

import asyncio
import random
from collections import Counter

import pytest

from caisson_lib.base.errors import CaissonError, Reason
from caisson_scheduler.db import workers
from tests.scheduler.cluster import refused
from tests.scheduler.locking import blocked, transaction, waiting

WORKERS = 6
# Stops each placement after it has chosen, and before it has recorded its sandbox.
STALL = "LOCK sandboxes IN SHARE MODE"
AS_RELEASE_0_1_0_PLACES = "SELECT quiesced FROM fleet FOR UPDATE"


@pytest.fixture(autouse=True)
def however_slow_the_machine(monkeypatch):
    monkeypatch.setattr("caisson_scheduler.model.worker.RESPONSIVE_SECONDS", 3600)


async def fleet(cluster, room, replicas=2, **settings):
    for number in range(1, WORKERS):
        await cluster.add_worker(f"w{number}")
    for worker in cluster.workers:
        worker.capacity.sandboxes = room
    started = [await cluster.scheduler(**settings) for _ in range(replicas)]
    for scheduler in started:
        await scheduler.call("ListWorkers")
        assert not scheduler.runner.worker_cache.is_small
    return started


def outcomes(results):
    return Counter(each.reason if isinstance(each, Exception) else "made" for each in results)


async def race_for_the_last_room(cluster, replicas, calls=4):
    for _ in range(WORKERS - 1):
        await replicas[0].create()
    async with transaction(cluster, STALL):
        creates = (replicas[n % 2].create() for n in range(calls))
        racing = asyncio.gather(*creates, return_exceptions=True)
        await waiting(cluster, calls)
    return outcomes(await racing)


async def test_placements_that_are_under_way_together_each_hold_one_worker(cluster):
    replicas = await fleet(cluster, room=10)
    async with transaction(cluster, STALL) as connection:
        creates = asyncio.gather(*(replicas[n % 2].create() for n in range(WORKERS)))
        await waiting(cluster, WORKERS)
        awaited = await connection.fetch(
            "SELECT relation::regclass FROM pg_locks WHERE NOT granted"
        )
        assert {row[0] for row in awaited} == {"sandboxes"}
    assert len({box.worker_id for box in await creates}) == WORKERS


async def test_the_last_room_goes_to_one(cluster):
    replicas = await fleet(cluster, room=1)
    assert await race_for_the_last_room(cluster, replicas) == {"made": 1, Reason.NO_CAPACITY: 3}


async def test_without_the_locks_it_would_go_to_all(cluster, monkeypatch):
    async def lock_nothing(connection, ids, likely=(), most=0):
        return [*ids, *likely[:most]]

    replicas = await fleet(cluster, room=1)
    monkeypatch.setattr(workers, "lock_some", lock_nothing)
    assert await race_for_the_last_room(cluster, replicas) == {"made": 4}


async def test_a_burst_fills_every_worker_and_overfills_none(cluster):
    replicas = await fleet(cluster, room=4)
    creates = (replicas[n % 2].create() for n in range(40))
    results = await asyncio.gather(*creates, return_exceptions=True)
    assert outcomes(results) == {"made": 4 * WORKERS, Reason.NO_CAPACITY: 40 - 4 * WORKERS}
    assert [len(worker.machines) for worker in cluster.workers] == [4] * WORKERS


async def test_forks_resumes_refills_and_drains_race_without_a_deadlock(cluster):
    replicas = await fleet(cluster, room=3, pool_size=1)
    await replicas[0].call("SetQuota", scope="a", quota={"sandboxes": 1000})
    boxes, reasons = [await replicas[0].create()], Counter()
    fullest = """SELECT coalesce(max(count), 0) FROM (SELECT count(*) FROM (
        SELECT worker_id FROM sandboxes UNION ALL SELECT worker_id FROM warm_machines) AS vms
        WHERE worker_id IS NOT NULL GROUP BY worker_id) AS counts"""

    async def act(chance):
        scheduler, box = chance.choice(replicas), chance.choice(boxes)
        verb = chance.choice(["Create", "Create", "Fork", "Suspend", "Resume", "Delete", "Drain"])
        if verb == "Create":
            boxes.append(await scheduler.create(caller=chance.choice(["a/x", "a/y", "b"])))
        elif verb == "Fork":
            boxes.extend(await scheduler.fork(box, count=chance.randint(2, 5)))
        elif verb == "Drain":
            name = chance.choice(cluster.workers).name
            await scheduler.call("DrainWorker", id=name)
            await scheduler.call("UndrainWorker", id=name)
        else:
            await scheduler.do(verb, box)

    async def lane(chance):
        for _ in range(10):
            try:
                await act(chance)
            except CaissonError as error:
                reasons[error.reason] += 1
            async with replicas[0].runner.database.connection() as connection:
                assert await connection.fetchval(fullest) <= 3

    await asyncio.gather(*(lane(random.Random(seed)) for seed in range(10)))
    assert reasons[Reason.NO_CAPACITY] and not reasons[Reason.INTERNAL]


async def test_a_resume_waits_for_the_worker_that_has_its_files(cluster):
    (scheduler,) = await fleet(cluster, room=10, replicas=1)
    box = await scheduler.create()
    await scheduler.do("Suspend", box)
    async with transaction(cluster) as connection:
        await workers.lock_placement(connection, [box.worker_id])
        resume = await blocked(cluster, scheduler.do("Resume", box))
    assert (await resume).worker_id == box.worker_id


async def test_a_stop_waits_for_a_placement_and_lets_no_later_one_pass(cluster):
    (scheduler,) = await fleet(cluster, room=10, replicas=1)
    async with transaction(cluster, STALL):
        earlier = await blocked(cluster, scheduler.create())
        stop = asyncio.ensure_future(scheduler.call("Quiesce"))
        await waiting(cluster, 2)
        later = asyncio.ensure_future(scheduler.create())
        await waiting(cluster, 3)
    with refused(Reason.UNAVAILABLE, "stopping"):
        await later
    await stop
    assert await scheduler.state(await earlier) == "suspended"
    assert not any(worker.machines for worker in cluster.workers)


async def test_a_scheduler_of_the_last_release_takes_turns_with_this_one(cluster):
    (scheduler,) = await fleet(cluster, room=10, replicas=1)
    async with transaction(cluster, AS_RELEASE_0_1_0_PLACES):
        create = await blocked(cluster, scheduler.create())
    await create
    async with transaction(cluster) as connection:
        await workers.lock_placement(connection, ["one"])
        old = await blocked(cluster, cluster.sql(AS_RELEASE_0_1_0_PLACES))
    await old
