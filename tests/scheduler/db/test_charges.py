"""Quotas and metering in SQL, under transactions that overlap."""

import asyncio
import random
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta

import pytest

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import open_database
from caisson_proto.api.v1.quota_pb2 import Quota
from caisson_scheduler.db import MIGRATIONS, SCHEMA, quotas
from tests.scheduler.cluster import refused
from tests.scheduler.locking import blocked, transaction

# Checks a charge as its commit would, and leaves the transaction open with its locks.
CHECK = "SET CONSTRAINTS ALL IMMEDIATE"
# One slot of this admits 10 MiB, while no more than 1,120 are held.
QUOTA = 1280


@pytest.fixture
async def database(cluster):
    async with open_database(cluster.url, SCHEMA, MIGRATIONS) as database:
        yield database


async def limit(database, scope, storage_mib):
    await database.query(quotas.set_quota, scope, Quota(storage_mib=storage_mib), False)


async def charge(database, scope, storage_mib):
    async with database.connection() as connection:
        await connection.execute("SELECT charge($1, $2::bigint)", scope, storage_mib)


def charging(cluster, scope, storage_mib):
    return transaction(cluster, f"SELECT charge('{scope}', {storage_mib})", CHECK)


async def stored(database, scope):
    await database.query(quotas.post_charges)
    return (await database.query(quotas.get, scope)).reading.storage_mib


@pytest.mark.parametrize("quota", [None, QUOTA])
async def test_a_tenants_charges_do_not_wait_for_each_other(cluster, database, quota):
    await limit(database, "a", quota)
    async with asyncio.timeout(60), AsyncExitStack() as open_at_once:
        for _ in range(4):
            await open_at_once.enter_async_context(charging(cluster, "a/x", 10))
        await charge(database, "a/x", 10)
        assert await stored(database, "a") == 10
    assert await stored(database, "") == 50


@pytest.mark.parametrize(
    ("held", "first", "more"),
    [(0, 10, QUOTA - 9), (0, 700, QUOTA - 699), (QUOTA - 10, 10, 1), (QUOTA - 19, 10, 10)],
)
async def test_a_large_charge_or_one_near_the_limit_counts_those_under_way(
    cluster, database, held, first, more
):
    await limit(database, "a", QUOTA)
    await charge(database, "a", held)
    async with charging(cluster, "a/x", first):
        second = await blocked(cluster, charge(database, "a/y", more))
    with refused(Reason.QUOTA_EXCEEDED):
        await second
    await charge(database, "a/y", more - 1)
    assert await stored(database, "a") == QUOTA


async def test_slots_that_are_all_taken_leave_the_quota_whole(cluster, database):
    await limit(database, "a", QUOTA)
    await charge(database, "a", QUOTA - 170)
    async with asyncio.timeout(60), AsyncExitStack() as open_at_once:
        for _ in range(16):
            await open_at_once.enter_async_context(charging(cluster, "a", 10))
        last = await blocked(cluster, charge(database, "a", 10))
    await last
    assert await stored(database, "a") == QUOTA


async def test_a_new_quota_counts_what_was_admitted_before_it(cluster, database):
    async with charging(cluster, "a/x", 10):
        change = await blocked(cluster, limit(database, "a", 10))
    await change
    with refused(Reason.QUOTA_EXCEEDED):
        await charge(database, "a/y", 1)


async def test_racing_charges_fill_nested_quotas_exactly_and_never_deadlock(cluster, database):
    limits, admitted = {"": 2 * QUOTA, "a": QUOTA, "a/x": QUOTA // 4}, dict.fromkeys("ab", 0)
    for scope, most in limits.items():
        await limit(database, scope, most)

    async def lane(chance):
        largest = 10
        while largest:
            scopes = chance.sample(["a/x", "a/y", "b"], chance.randint(1, 2) if largest > 1 else 1)
            sizes = {scope: chance.randint(1, largest) for scope in scopes}
            try:
                async with database.transaction() as connection:
                    for scope, size in sizes.items():
                        await connection.execute("SELECT charge($1, $2::bigint)", scope, size)
                    await connection.execute(f"{CHECK}; SELECT pg_sleep(0.001)")
            except CaissonError as error:
                assert error.reason == Reason.QUOTA_EXCEEDED
                largest //= 2 if "scope / " in error.message else 1
            else:
                for scope, size in sizes.items():
                    admitted[scope[0]] += size

    async def meddle(lanes):
        while not lanes.done():
            for scope, most in limits.items():
                await limit(database, scope, most)
                assert await stored(database, scope) <= most

    lanes = asyncio.gather(*(lane(random.Random(seed)) for seed in range(14)))
    await asyncio.gather(lanes, meddle(lanes))
    assert await stored(database, "") == sum(admitted.values()) == 2 * QUOTA
    assert await stored(database, "a") == admitted["a"] <= QUOTA


@pytest.mark.parametrize("seed", range(3))
async def test_metering_is_the_same_however_charges_are_batched(database, seed):
    chance, hour = random.Random(seed), timedelta(hours=1)
    start = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) - 9 * hour
    times = sorted(start + timedelta(minutes=chance.randrange(8 * 60)) for _ in range(60))
    changes = [(time, chance.choice(["a", "a/x", "b"]), chance.randint(-3, 5)) for time in times]
    async with database.connection() as connection:
        for change in changes:
            await connection.execute(
                """INSERT INTO charges (time, scope, sandboxes, cpus, parked_cpus, memory_mib,
                    parked_memory_mib, storage_mib, refusable)
                VALUES ($1, $2, $3::integer, 3 * $3, $3, 5 * $3, 2 * $3, 4 * $3, false)""",
                *change,
            )
            if chance.random() < 0.1:
                await quotas.post_charges(connection)
        await quotas.post_charges(connection)
        records = await quotas.page(connection, "", "", 10)
        assert [record.scope for record in records] == ["", "a", "a/x", "b"]
        for moment in (start + n * hour for n in range(10)):
            readings = await quotas.before(connection, records, moment)
            for record, reading in zip(records, readings, strict=True):
                seconds = sum(
                    more * (moment - time).total_seconds()
                    for time, scope, more in changes
                    if time < moment and scope.startswith(record.scope)
                )
                assert reading.integrals(moment) == tuple(n * seconds for n in (1, 2, 3, 4))


async def test_a_charge_that_commits_late_is_posted_once(cluster, database):
    async with charging(cluster, "a", 1):
        await charge(database, "a", 2)
        assert await stored(database, "a") == 2
    assert await asyncio.gather(*(stored(database, "a") for _ in range(8))) == [3] * 8


async def test_usage_follows_a_change_of_shape(cluster, scheduler):
    await scheduler.call("SetQuota", scope="a", quota={"memory_mib": 1024})
    box = await scheduler.create(caller="a")

    async def reshape(columns):
        async with scheduler.runner.database.connection() as connection:
            await connection.execute(f"UPDATE sandboxes SET {columns}")
        held = (await scheduler.call("GetUsage", scope="a")).usage.held
        return held.sandboxes, held.cpus, held.memory_mib, held.storage_mib

    assert await reshape("cpus = 2, memory_mib = 1024, disk_mib = 5000") == (1, 2, 1024, 6024)
    with refused(Reason.QUOTA_EXCEEDED):
        await reshape("memory_mib = 1025")
    await scheduler.do("Suspend", box)
    assert await reshape("memory_mib = 2048") == (1, 0, 0, 7048)
    await scheduler.do("Delete", box)
    assert await reshape("cpus = 3") == (0, 0, 0, 0)
