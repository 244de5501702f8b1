import asyncio
from contextlib import aclosing

from caisson_lib.base.errors import Reason
from caisson_scheduler.controllers import gc
from caisson_scheduler.db import objects, sandboxes, timers, wakes, workers
from caisson_scheduler.model.paging import Page
from caisson_scheduler.model.states import State
from tests.scheduler.cluster import refused


async def test_a_follower_misses_nothing_of_concurrent_writers(cluster):
    both = [await cluster.scheduler(), await cluster.scheduler()]

    async def life(scheduler):
        await scheduler.do("Delete", await scheduler.create())

    async def follow():
        seen = []
        while len(seen) < 30:
            after = seen[-1] if seen else 0
            async with aclosing(both[0].stream("WatchEvents", after=after, follow=True)) as stream:
                seen += [(await anext(stream)).event.sequence for _ in range(10)]
        return seen

    seen, *_ = await asyncio.gather(follow(), *(life(both[n % 2]) for n in range(15)))
    assert seen == list(range(1, 31))


async def test_old_history_goes_and_a_reader_is_told_of_the_gap(cluster, scheduler):
    old, live = await scheduler.create(), await scheduler.create()
    await scheduler.do("Delete", old)
    await cluster.sql("SELECT publish_events()")
    await cluster.sql("UPDATE events SET time = time - interval '31 days'")
    await cluster.sql("UPDATE sandboxes SET update_time = update_time - interval '31 days'")
    await scheduler.do("Pause", live)
    await gc.prune(scheduler.runner.database, scheduler.runner.settings)
    for after in (0, 3):
        assert [event.kind for event in await scheduler.events(after=after)] == ["paused"]
    with refused(Reason.NOT_FOUND, "no longer kept"):
        await scheduler.events(after=2)
    with refused(Reason.INVALID_ARGUMENT, "no event"):
        await scheduler.events(after=2**64 - 1)
    with refused(Reason.SANDBOX_NOT_FOUND):
        await scheduler.do("Get", old)
    assert await scheduler.listed() == [live.id]


async def test_ended_sandboxes_are_not_read(cluster, scheduler):
    live = await scheduler.create()
    await cluster.sql(
        """INSERT INTO sandboxes (id, scope, template, cpus, memory_mib, disk_mib, labels, env,
            secrets, parent_id, from_pool, state, policy, rights, in_vault, timers, mounts,
            last_worker_id, driver, emulated)
        SELECT n::text, '', 'base', 1, 512, 4096, '{}', '{}', '{}', '', false, 'deleted', '', '',
            false, '{}', '[]', 'one', 'qemu', false
        FROM generate_series(1, 20000) n"""
    )
    await cluster.sql("ANALYZE sandboxes")
    rows_read = """SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables
        WHERE relid = 'sandboxes'::regclass"""
    async with scheduler.runner.database.transaction() as connection:
        before = await connection.fetchval(rows_read)
        # PostgreSQL may turn to a generic plan after five runs.
        for _ in range(7):
            running = sandboxes.SandboxFilter([State.RUNNING])
            listed = await sandboxes.page(connection, "", running, Page.asked(0, ""))
            await workers.load(connection)
            await sandboxes.vm_records(connection, "one")
            await sandboxes.busy(connection, 1)
            await timers.expiring(connection, 2, timers.Shard(0, 2), ["a"], 1000)
            await wakes.to_wake(connection)
            await sandboxes.with_vms(connection)
            await sandboxes.prune(connection, 3600, 1000)
            await objects.mark_garbage(connection, 1000)
        assert 0 < await connection.fetchval(rows_read) - before < 1000
    assert [box.id for box in listed] == [live.id]


async def test_a_temporary_snapshot_ends_with_its_sandbox(scheduler):
    ending, living = await scheduler.create(), await scheduler.create()
    await scheduler.snapshot(ending, temporary=True)
    kept = [await scheduler.snapshot(ending), await scheduler.snapshot(living, temporary=True)]
    await scheduler.do("Delete", ending)
    own = scheduler.runner
    await gc.GarbageCollector(own.database, own.vmm, own.worker_cache, own.tasks, False).collect()
    left = (await scheduler.call("ListSnapshots")).snapshots
    assert {each.id for each in left} == {each.id for each in kept}
