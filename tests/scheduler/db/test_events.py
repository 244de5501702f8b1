"""Events are numbered after their commit, and wake only those whom they concern."""

import asyncio
import random
from contextlib import aclosing

from caisson_lib.database import open_database
from caisson_scheduler.db import MIGRATIONS, SCHEMA, events
from caisson_scheduler.db.replicas import scope_topic
from tests.scheduler.cluster import eventually
from tests.scheduler.locking import transaction


def record(kind, sandbox_id="box", scope="a", function="record_event"):
    return f"SELECT {function}('{sandbox_id}', '{scope}', '{kind}', 'running', '')"


async def test_an_event_that_commits_late_holds_up_no_other_and_is_not_skipped(cluster, scheduler):
    async with transaction(cluster, record("slow")):
        await cluster.sql(record("quick"))
        (quick,) = await scheduler.events()
    (slow,) = await scheduler.events(after=quick.sequence)
    assert [(e.sequence, e.kind) for e in (quick, slow)] == [(1, "quick"), (2, "slow")]
    assert slow.time.ToDatetime() >= quick.time.ToDatetime()


async def test_racing_writers_and_publishers_leave_no_gap_and_keep_each_order(cluster):
    replicas = [await cluster.scheduler(), await cluster.scheduler()]
    writers, steps = 8, 20

    async def write(number):
        chance, database = random.Random(number), replicas[number % 2].runner.database
        for step in range(steps):
            # A replica of the last release calls `announce`.
            function = chance.choice(["record_event"] * 4 + ["announce"])
            async with database.transaction() as connection:
                await connection.execute(record(step, number, function=function))
                await asyncio.sleep(chance.random() / 200)
            if chance.random() < 0.3:
                await database.query(events.publish)

    async def follow(scheduler):
        async with aclosing(scheduler.stream("WatchEvents", after=0, follow=True)) as stream:
            return [(await anext(stream)).event for _ in range(writers * steps)]

    seen, also_seen, *_ = await asyncio.gather(*map(follow, replicas), *map(write, range(writers)))
    assert seen == also_seen
    assert [event.sequence for event in seen] == list(range(1, writers * steps + 1))
    for number in range(writers):
        assert [int(e.kind) for e in seen if e.sandbox_id == str(number)] == list(range(steps))


async def test_a_replica_of_the_last_release_publishes_by_itself(cluster):
    async with open_database(cluster.url, SCHEMA, MIGRATIONS):
        for statement in (
            record("new"),
            "SELECT charge('a', 7)",
            record("old", function="announce"),
        ):
            await cluster.sql(statement)
    logged = await cluster.sql("SELECT sequence, kind FROM events ORDER BY 1")
    assert list(map(tuple, logged)) == [(1, "new"), (2, "old")]
    assert [row[0] for row in await cluster.sql("SELECT storage_mib FROM accounts")] == [7, 7]


async def test_a_change_wakes_only_those_who_wait_for_it(cluster):
    writer, reader = await cluster.scheduler(), await cluster.scheduler()
    box, other = await writer.create(caller="a/x"), await writer.create(caller="b")
    session = reader.runner.session
    # Notifications keep their order, so after this one those of the creates have come.
    marker = session.next_change("marker")
    await cluster.sql(record("", "marker"))
    await eventually(marker.is_set)

    topics = (box.id, scope_topic("a/x"), scope_topic(""), other.id, scope_topic("b"))
    changes = [session.next_change(topic) for topic in topics]
    await writer.do("Pause", box)
    await eventually(changes[0].is_set)
    assert [change.is_set() for change in changes] == [True, True, True, False, False]

    # Too many to name in one notification.
    await cluster.sql(
        "SELECT record_event(md5(n::text), '', '', '', '') FROM generate_series(1, 300) n"
    )
    await eventually(changes[3].is_set)
